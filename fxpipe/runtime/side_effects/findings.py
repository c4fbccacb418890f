"""Side effects that an opaque module had during a step, though it had none when it was probed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fxpipe.ir.graph import where
from fxpipe.state.reachable import StatePath


class UnforeseenEffect(RuntimeError):
    """An opaque module had a side effect that the step's plan does not allow for."""

    def __init__(self, module: str, what: str) -> None:
        super().__init__(
            f"{where(module, None)} {what}, which it did not do when it was probed, so this step "
            "was not planned for that."
        )
        self.module = module


@dataclass
class EffectFinding:
    """One module's unforeseen effects. It holds only names and paths, so any rank can read it."""

    what: str  # completes a sentence that begins with the module's name
    entries: set[tuple[StatePath, Any]] = field(default_factory=set)  # a container, and its key
    tensors: set[StatePath] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)
    needs_parent: bool = False  # the module's parent must become the opaque module instead


class EffectFindings(dict[str, EffectFinding]):
    """A step's findings, by the module's path. A module's first effect gives the description."""

    def add(self, module: str, what: str) -> EffectFinding:
        return self.setdefault(module, EffectFinding(what))

    def add_tensor_write(self, module: str, tensor: StatePath) -> None:
        self.add(module, "changes one of its tensors").tensors.add(tensor)

    def add_weight_write(self, module: str, name: str) -> None:
        self.add(module, "changes one of its weights").weights.add(name)

    def add_outside_effect(self, module: str, what: str) -> None:
        """Records an effect on the code around the module, such as a write to one of its inputs."""
        finding = self.add(module, what)
        finding.what = what
        finding.needs_parent = True
