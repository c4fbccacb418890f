"""Seeds the random operations of stages that are threads of one process, without serialising them.

An accelerator's generator is simply seeded and locked: ranks on other devices never need it, and
extension kernels may read it at any time. The CPU's generator belongs to all ranks. One of torch's
operations locks it for as long as it draws. Attention with dropout, and the user's code such as an
opaque module, may run for long, so they get a private generator. It replaces the default one:

- in their random operations, through a dispatch mode;
- for the user's code, in `torch.get_rng_state` and its relatives, with which a checkpoint redraws
  its masks.

Code that reaches the default generator in any other way has it to itself for the whole call. On a
CPU rank the first call runs like that, and is watched to see whether later ones must.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe._torch import compat, patches, rng
from fxpipe._torch.rng import CPU
from fxpipe.ir.graph import AutogradFunctionCall, info, is_random_node, op_of
from fxpipe.opaque.module import OpaqueModule

BACKWARD = -1  # takes the place of a random operation's serial number for a whole backward pass
_TORCHS_OWN = ("aten", "prim", "profiler")  # namespaces whose random operations are tagged as such


def _runs_user_code(node: Node) -> bool:
    """Whether a call runs code other than torch's own operators."""
    op = op_of(node)
    if op.steps is None or isinstance(node.target, AutogradFunctionCall):
        return True
    return any(step.op.namespace not in _TORCHS_OWN for step in op.steps)


class StageGenerators:
    """Seeds one stage's random operations, and remembers how its user code draws.

    `user_code` and `attention` have the serial numbers of the random calls of those kinds.
    """

    def __init__(
        self,
        device: torch.device,
        draws: bool,
        has_opaque: bool,
        user_code: Collection[int],
        attention: Collection[int],
    ) -> None:
        self._device = device
        self.draws = draws
        self._has_opaque = has_opaque
        self._user_code = user_code
        self._attention = attention if device.type == "cpu" else ()
        self._watched: set[int] = set()
        self._direct: set[int] = set()  # these use the default generator where no private one can
        self._saves_state = False

    @classmethod
    def of(cls, nodes: Sequence[Node], device: torch.device) -> StageGenerators:
        """For a stage of a traced program."""
        random = list(filter(is_random_node, nodes))  # only these have serial numbers
        attention = (node for node in random if node.target is F.scaled_dot_product_attention)
        return cls(
            device,
            draws=bool(random),
            has_opaque=any(isinstance(node.target, OpaqueModule) for node in nodes),
            user_code={info(node).serial for node in random if _runs_user_code(node)},
            attention={info(node).serial for node in attention},
        )

    def seeds_backward(self, threads_draw: bool) -> bool:
        """Whether the backward pass needs a seed. `threads_draw`: some stage draws in this step.

        A checkpoint inside an opaque module redraws its random numbers. Even if it has none, it
        sets the CPU's generator, which would disturb any thread that draws.
        """
        disturbs = threads_draw and self._has_opaque and self._device.type == "cpu"
        return bool(self._user_code) or disturbs

    def reseeded(self, serial: int, seed: int) -> AbstractContextManager[Any]:
        """Seeds what the node numbered `serial`, or the `BACKWARD` pass, will draw from."""
        if serial in self._attention:
            return _redirected(seed)
        if serial != BACKWARD and serial not in self._user_code:
            return rng.reseeded_device(self._device, seed)
        if self._device.type != "cpu":
            return self._on_accelerator(serial, seed)
        if serial in self._direct or (serial == BACKWARD and self._direct):
            return _exclusive(seed, _RedirectMode())
        if serial not in self._watched:
            return self._watching(serial, seed)
        return _private(seed, _RedirectMode())

    @contextmanager
    def _on_accelerator(self, serial: int, seed: int) -> Iterator[None]:
        # A dispatch mode costs host time in every operation, so a backward pass goes without one
        # unless the forward pass has saved a state to draw from again.
        mode = _RedirectMode() if serial != BACKWARD or self._saves_state else nullcontext()
        with rng.reseeded_device(self._device, seed), _private(seed, mode) as generator:
            yield
            self._saves_state |= generator.was_saved

    @contextmanager
    def _watching(self, serial: int, seed: int) -> Iterator[None]:
        """Runs a first call on the default generator, and notes whether it used that directly."""
        watcher = _WatchMode()
        with _exclusive(seed, watcher), watcher.watching():
            yield
        self._watched.add(serial)
        if watcher.saw_direct_use:
            self._direct.add(serial)


class _PrivateGenerator(torch.Generator):
    """A generator that notices when its state is saved, as a checkpoint does."""

    was_saved = False

    def get_state(self) -> Tensor:
        self.was_saved = True
        return super().get_state()


class _ThreadsGenerator:
    """Takes the default generator's place in `torch.random` while any thread has its own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(rng.thread_generator(), name)


_private_generators: set[torch.Generator] = set()  # those in use
_changed = threading.Condition(rng.lock(CPU))


@contextmanager
def _redirected(seed: int) -> Iterator[None]:
    """Makes torch's operators draw from a new generator. It is for calls with no user code."""
    with rng.drawing_from(torch.Generator().manual_seed(seed % 2**63)), _pushed(_RedirectMode()):
        yield


@contextmanager
def _pushed(mode: compat.TorchDispatchMode) -> Iterator[None]:
    """Turns a mode on in this thread. Entering it would also set flags that all threads share."""
    pop_mode = compat.push_mode(mode)
    try:
        yield
    finally:
        pop_mode()


@contextmanager
def _private(seed: int, mode: AbstractContextManager[Any]) -> Iterator[_PrivateGenerator]:
    """Gives the user's code a new generator, which `torch.get_rng_state` sees too."""
    generator = _PrivateGenerator()
    generator.manual_seed(seed % 2**63)
    try:
        with _changed:
            _private_generators.add(generator)
            patches.set_default_generator(_ThreadsGenerator())
        with rng.drawing_from(generator), mode:
            yield generator
    finally:
        with _changed:
            _private_generators.discard(generator)
            if not _private_generators:
                patches.set_default_generator(torch.default_generator)
                _changed.notify_all()


@contextmanager
def _exclusive(seed: int, mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Gives the user's code the default generator to itself.

    It first waits for other threads to leave the user's code. One of them might otherwise wait for
    the generator while it holds a module that this call needs.
    """
    with _changed:
        _changed.wait_for(lambda: _private_generators <= {rng.thread_generator()})
        with rng.reseeded_device(CPU, seed), mode:
            yield


class _RedirectMode(compat.TorchDispatchMode):
    """Makes operations that may draw on the CPU draw from the thread's generator."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in _TORCHS_OWN:
            if torch.Tag.nondeterministic_seeded not in op.tags or not _is_on_cpu(args, kwargs):
                return op(*args, **kwargs)
            if _takes_generator(op) and kwargs.get("generator") is None:
                return self._draw_with_argument(partial(op, *args, **kwargs))
            if op is torch.ops.aten.scaled_dot_product_attention.default:
                with _pushed(self):  # In inference mode it comes here in one piece.
                    return op.decompose(*args, **kwargs)
        elif op.namespace == "fxpipe":  # ours seed themselves
            return op(*args, **kwargs)
        return self._draw(partial(op, *args, **kwargs))

    def _draw_with_argument(self, call: Callable[..., Any]) -> Any:
        return call(generator=rng.thread_generator())

    def _draw(self, call: Callable[[], Any]) -> Any:
        """Runs an operator that takes no generator, with ours copied into the default one."""
        own = rng.thread_generator()
        if own is torch.default_generator:
            return call()
        with rng.locked_generator(CPU) as default:
            default.set_state(torch.Generator.get_state(own))
            result = call()
            own.set_state(default.get_state())
        return result


class _WatchMode(_RedirectMode):
    """Notices uses of the default generator that a private one could not replace."""

    saw_direct_use = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._state = torch.default_generator.get_state()
        with patches.profile_hook(self._on_call):
            yield
        self._check_state()

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        """The profile hook, which sees calls to the methods of the default generator."""
        if getattr(function, "__self__", None) is not torch.default_generator:
            return
        caller = frame.f_globals.get("__name__")
        if caller not in (__name__, rng.__name__, torch.random.__name__):
            self.saw_direct_use = True
        elif caller != __name__ and event == "c_call":
            self._check_state()
        elif caller != __name__:
            self._state = torch.default_generator.get_state()

    def _draw(self, call: Callable[[], Any]) -> Any:
        self._check_state()
        result = call()
        self._state = torch.default_generator.get_state()
        return result

    _draw_with_argument = _draw

    def _check_state(self) -> None:
        """Catches a kernel that drew without going through the dispatcher."""
        self.saw_direct_use |= not torch.equal(self._state, torch.default_generator.get_state())


def _takes_generator(op: compat.OpOverload) -> bool:
    return any(a.name == "generator" and a.kwarg_only for a in compat.schema(op).arguments)


def _is_on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None:
        return device.type == "cpu"
    return all(arg.is_cpu for arg in args if isinstance(arg, Tensor))
