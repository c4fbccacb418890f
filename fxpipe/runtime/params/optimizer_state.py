"""Lets an optimizer's state follow the weights when they are placed.

A resumed run loads its state before the first batch, while the weights are still where they began.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fxpipe._torch import patches
from fxpipe.storage.checkpoint.named_optimizer import move_state_to_parameters


def move_state_at_next_step(moved: Iterable[Tensor]) -> None:
    """At each optimizer's next step, its state for these weights moves to their devices."""
    waiting = weakref.WeakValueDictionary({id(w): w for w in moved if w.requires_grad})
    seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if optimizer in seen:
            return
        seen.add(optimizer)
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        found = [weight for weight in weights if waiting.pop(id(weight), None) is not None]
        if any(optimizer.state.get(weight) for weight in found):
            move_state_to_parameters(optimizer)
        if not waiting:  # A hook cannot be removed while its kind is being run.
            optimizer.register_step_post_hook(lambda *_: hook.remove())

    if waiting:
        hook = patches.before_optimizer_steps(before_step)
        weakref.finalize(next(iter(waiting.values())), hook.remove)
