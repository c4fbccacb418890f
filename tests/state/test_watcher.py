"""Changes to every kind of container are found, undone, guarded and rolled back."""

import random
from collections import OrderedDict, deque
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from fxpipe.ir.graph import Untraceable
from fxpipe.state.guard import StateGuard
from fxpipe.state.reachable import ReachableState, StateSnapshot
from fxpipe.state.rollback import StateRollback
from fxpipe.state.watcher import StateWatcher


@dataclass(slots=True)
class Slotted:
    count: int = 0


def counter():
    count = 0

    def step(by=0):
        nonlocal count
        count += by
        return count

    return step


class Holder(nn.Module):
    def __init__(self, item):
        super().__init__()
        self.item = item

    def forward(self):
        return self.item.count


# How to make an object, and how to change it.
KINDS = {
    "dict": (lambda: {"a": 1}, lambda item: item.update(a=2)),
    "empty dict": (dict, lambda item: item.update(a=2)),
    "list": (lambda: [1], lambda item: item.append(2)),
    "empty list": (list, lambda item: item.append(2)),
    "set": (set, lambda item: item.add(2)),
    "deque": (lambda: deque([1, 2]), deque.rotate),
    "object": (lambda: SimpleNamespace(count=0), lambda item: setattr(item, "count", 1)),
    "slots": (Slotted, lambda item: setattr(item, "count", 1)),
    "closure": (counter, lambda item: item(1)),
    "array": (lambda: np.zeros(3), lambda item: item.fill(1)),
    "context variable": (lambda: ContextVar("v", default=0), lambda item: item.set(1)),
    "inside a tuple": (lambda: ([],), lambda item: item[0].append(1)),
    "inside a partial": (lambda: partial(list.append, []), lambda item: item(1)),
    "behind a method": (lambda: [].append, lambda item: item(1)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_both_walks_and_the_guard_see_a_change_and_restoring_undoes_it(kind):
    make, change = KINDS[kind]
    model = Holder(make())
    watcher = StateWatcher(model)
    guard = StateGuard(watcher, watcher.containers, ignored=set())
    snapshot = StateSnapshot(ReachableState({"model": model}))
    for restore in (lambda: watcher.restore(watcher.initial), snapshot.restore):
        change(model.item)
        assert watcher.changes(watcher.initial) and snapshot.changes() and not guard.holds()
        restore()
        assert not watcher.changes(watcher.initial) and not snapshot.changes() and guard.holds()


def test_a_generator_is_rewound_but_not_guarded():
    model = Holder(random.Random(0))
    watcher = StateWatcher(model)
    guard = StateGuard(watcher, watcher.containers, ignored=set())
    with watcher.sandbox():
        first = model.item.random()
        assert guard.holds()
    assert model.item.random() == first


def test_the_order_of_a_dictionary_is_restored():
    model = Holder(OrderedDict(a=1, b=2))
    with StateWatcher(model).sandbox():
        model.item.move_to_end("a")
    assert list(model.item) == ["a", "b"]


def test_only_the_watcher_opens_what_the_code_never_mentions():
    model = Holder(SimpleNamespace(count=0, unmentioned_queue=[]))
    watcher = StateWatcher(model)
    snapshot = StateSnapshot(ReachableState({"model": model}))
    model.item.unmentioned_queue.append(1)
    assert watcher.changes(watcher.initial) and not snapshot.changes()


def test_a_rollback_covers_objects_attached_after_the_trace():
    model = Holder([])
    rollback = StateRollback(StateWatcher(model), written=(), volatile=())
    model.item.append({"calls": 0})
    with rollback.saved(()) as undo:
        model.item[0]["calls"] += 1
    undo()
    assert model.item == [{"calls": 0}]


def test_a_replay_may_use_neither_an_iterator_nor_a_volatile_value():
    model = Holder(iter(range(3)))
    model.mean = 1.0
    rollback = StateRollback(StateWatcher(model), written=(), volatile={(id(vars(model)), "mean")})
    for use in (lambda: next(model.item), lambda: model.mean + 1):
        with pytest.raises(Untraceable), rollback.saved(()):
            use()
    assert next(model.item) == 0 and model.mean == 1.0
