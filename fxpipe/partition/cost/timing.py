"""How long each unit of a program takes: on its device, and in Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from torch.fx import Node

from fxpipe.ir.graph import info, value
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.partition.cost.memory import ByteTally
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.roofline import has_backward, python_seconds, total_bytes
from fxpipe.partition.hardware.devices import Device
from fxpipe.partition.parallelism import Parallelism
from fxpipe.passes.tensor_parallel.collectives import Redistribute, TensorCollective


class TimeModel:
    """The seconds of a program's units, at any size. `unit_of` gives each body node's unit.

    Calls that look alike are costed once, through the first of them, so repeated blocks are cheap.
    """

    def __init__(
        self, program: Program, unit_of: Mapping[Node, int], parallelism: Parallelism
    ) -> None:
        self._program = program
        self._units = len(program.units)
        self._parallelism = parallelism
        first: dict[object, Node] = {}
        nodes = (*program.prologue, *program.body, *program.tail)
        first_alike = {n: first.setdefault(_cost_key(n), n) for n in nodes if info(n).op}
        self._calls = Counter(first_alike.values())
        self._calls_outside_body = Counter(f for n, f in first_alike.items() if n not in unit_of)
        # For each call of the body: its unit, and its place among the distinct calls.
        body = [node for node in unit_of if node in first_alike]
        distinct: dict[Node, int] = {}
        rows = [(unit_of[n], distinct.setdefault(first_alike[n], len(distinct))) for n in body]
        self._unit_of_call, self._index_of_call = np.array(rows, int).reshape(-1, 2).T
        self._distinct = list(distinct)
        # The share of its work that token skipping leaves. A layer still reads all of its weight.
        self._shares = np.array([0.1 + 0.9 * program.share(node) for node in body])
        # Autograd adds up a value's gradients: one addition at each reader but the last.
        sums = (
            (unit, meta)
            for node in unit_of
            if (meta := info(node).value) and meta.requires_grad
            for unit in sorted(unit_of[user] for user in node.users if user in unit_of)[:-1]
        )
        self._summed_gradients = ByteTally(sums, self._units)
        self.python = self._by_unit(python_seconds)

    def measure(
        self, profile: DeviceProfile, batch: SizePoint, samples: Sequence[SizePoint]
    ) -> None:
        """Has `profile` time the calls, at the sizes in `samples`. Collectives cannot be timed."""
        local = {
            n: count
            for n, count in self._calls.items()
            if not isinstance(n.target, TensorCollective)
        }
        profile.learn(local, batch, samples)

    def seconds(self, profile: DeviceProfile, point: SizePoint) -> np.ndarray:
        """One micro-batch's seconds, as [unit, pass]."""
        busy = self._by_unit(partial(profile.seconds, point=point), self._shares[:, None])
        if self._parallelism.tensor > 1:
            ring = self._parallelism.tensor_ring(profile.device)
            busy += self._by_unit(partial(_collective_cost, point=point, cost=ring.seconds))
        busy[:, 1] += 3 * self._summed_gradients.nbytes(point) / profile.device.bandwidth
        return with_python(busy, self.python, profile.device)

    def exchanged_bytes(self, device: Device, point: SizePoint) -> np.ndarray:
        """The bytes sent to tensor peers for one micro-batch, as [unit, (forward, backward)]."""
        ring = self._parallelism.tensor_ring(device)
        return self._by_unit(partial(_collective_cost, point=point, cost=ring.sent))[:, :2]

    def serial_seconds(self, profile: DeviceProfile, batch: SizePoint) -> float:
        """The prologue, the joining of results and the tail, during which no stage runs."""
        calls = (
            count * (profile.seconds(node, batch) + python_seconds(node)).sum()
            for node, count in self._calls_outside_body.items()
        )
        joined = total_bytes(map(value, self._program.joined), batch)
        return float(sum(calls) + 2 * joined / profile.device.bandwidth)

    def _by_unit(
        self, passes: Callable[[Node], np.ndarray], shares: np.ndarray | int = 1
    ) -> np.ndarray:
        """Sums `passes(node)`, times its share, over each unit's calls, as [unit, pass]."""
        table = np.reshape([passes(node) for node in self._distinct], (-1, 3))
        table[:, 1] += table[:, 0] * [_is_checkpointed(node) for node in self._distinct]
        total = np.zeros((self._units, 3))
        np.add.at(total, self._unit_of_call, table[self._index_of_call] * shares)
        return total


def with_python(busy: np.ndarray, python: np.ndarray, device: Device) -> np.ndarray:
    """The seconds that pass, from the device's and the interpreter's. All are [unit, pass]."""
    if not device.asynchronous:
        return busy + python
    # Python runs ahead of an accelerator, and shows only by as much as it is the slower.
    total = np.maximum(python.sum(axis=0), 1e-12)
    return busy + python * np.maximum(1 - busy.sum(axis=0) / total, 0)


def _collective_cost(node: Node, point: SizePoint, cost: Callable[[float], float]) -> np.ndarray:
    """What a call's collectives cost in each pass. Nothing overlaps them."""
    if not isinstance(node.target, Redistribute):
        return np.zeros(3)
    forward, backward = node.target.rounds()
    whole = max(meta.nbytes(point) for meta in (value(node), value(info(node).operands[0])))
    return cost(whole) * np.array([forward, backward if has_backward(node) else 0, 0.0])


def _cost_key(node: Node) -> object:
    """Equal for calls that cost the same."""
    context = info(node).context
    is_layer = info(node).defers_weight_grad
    return info(node).op, context.grad, context.autocast, _is_checkpointed(node), is_layer


def _is_checkpointed(node: Node) -> bool:
    """Whether the model's own checkpointing repeats this call in the backward pass."""
    return info(node).context.checkpoint is not None and has_backward(node)
