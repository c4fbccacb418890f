"""Lists the user's code in a program, and the Python state to watch while that code runs."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

from fxpipe.ir.graph import AutogradFunctionCall, has_effects, info
from fxpipe.ir.program import Program
from fxpipe.opaque.module import OpaqueModule
from fxpipe.state.containers import StateAddress, WatchedContainer, WatchedRng
from fxpipe.state.reachable import ReachableState, StateSnapshot


class EffectWatchlist:
    """A program's opaque modules and custom autograd functions, and the state that they reach.

    A module is *pure* if it lies in the body and its probes showed no side effect. Micro-batches
    and recomputation may then run it several times in a step. All other code is *effectful*.

    Searching for the reachable state is slow, so one watchlist serves all of a program's steps.
    `stores` names the weights that the graph is known to write.
    """

    def __init__(self, program: Program, stores: Collection[str]) -> None:
        self.weights = program.trace.weights
        self.stores = stores
        self.pure: set[str] = set()  # module paths
        self.writes_inputs: set[str] = set()  # paths of the modules known to write an input
        self.stages_have_effects = False
        # What the probes saw written, even if it was only a cache.
        self.probed_writes: dict[StateAddress, WatchedContainer] = {}
        self.mutated_tensors: set[Hashable] = set()  # tensors by storage, weights by name

        body = set(program.body)
        code_by_module: dict[str, dict[str, Any]] = {}
        effectful: dict[str, Any] = {}
        for node in (*program.body, *program.tail):
            about = info(node)
            if isinstance(node.target, OpaqueModule):
                code = {about.module: node.target.callee}
                self.probed_writes |= node.target.probed_writes
                self.mutated_tensors |= node.target.mutated_tensors
            elif isinstance(node.target, AutogradFunctionCall):
                code = {node.target.function.__qualname__: node.target.function}
            else:
                continue
            code_by_module.setdefault(about.module, {}).update(code)
            if node in body and not has_effects(node):
                self.pure.add(about.module)
            else:
                effectful |= code
                self.stages_have_effects |= node in body
            if about.op and about.op.writes:
                self.writes_inputs.add(about.module)

        self.generators = [c for c in self.probed_writes.values() if isinstance(c, WatchedRng)]
        for index, generator in enumerate(self.generators):
            effectful[f"generator {index}"] = generator.holder
        self.modules = {
            path: StateSnapshot(ReachableState(code)) for path, code in code_by_module.items()
        }
        self.effectful = StateSnapshot(ReachableState(effectful))
        # By id. Holding them keeps the ids from being reused.
        self.initial_containers = {
            id(c.holder): c for c in self.effectful.reachable.containers.values()
        }

    def refresh(self) -> tuple[dict[str, StateSnapshot], StateSnapshot]:
        """Returns up-to-date snapshots: each module's, and one for all the effectful code."""
        self.modules = {path: snapshot.refreshed() for path, snapshot in self.modules.items()}
        self.effectful = self.effectful.refreshed()
        return self.modules, self.effectful
