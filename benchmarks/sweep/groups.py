"""The groups of cases, and which of their cases are held out."""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.sweep.workload import Workload


@dataclass(frozen=True)
class Group:
    """Its module is imported only if it is selected, since each needs libraries of its own."""

    module: str
    function: str  # returns a builder of a workload for each architecture's name
    args: tuple[str, ...] = ()
    holds_out: bool = True

    def cases(self) -> dict[str, Callable[[], Workload]]:
        module = importlib.import_module(f"{__package__}.{self.module}")
        return getattr(module, self.function)(*self.args)


GROUPS = {
    "causal-lm": Group("language", "language_cases", ("causal-lm",), holds_out=False),
    "masked-lm": Group("language", "language_cases", ("masked-lm",), holds_out=False),
    "seq2seq": Group("language", "language_cases", ("seq2seq",), holds_out=False),
    "torchvision": Group("vision", "torchvision_cases", holds_out=False),
    "timm": Group("vision", "timm_cases", holds_out=False),
    "packed": Group("packed", "packed_cases"),
    "diffusion": Group("diffusion.cases", "diffusion_cases"),
    "speech": Group("speech", "speech_cases"),
    "detection": Group("detection", "detection_cases"),
    "vision-language": Group("vision_language.cases", "vision_language_cases"),
}


def select(patterns: Sequence[str]) -> dict[str, Callable[[], Workload]]:
    """The cases that match a pattern, which is `group` or `group/name` with wildcards."""
    parts = [pattern.partition("/") for pattern in patterns]
    cases = {}
    for title, group in GROUPS.items():
        if wanted := [name or "*" for prefix, _, name in parts if fnmatch(title, prefix)]:
            for name, build in group.cases().items():
                if any(fnmatch(name, pattern) for pattern in wanted):
                    cases[f"{title}/{name}"] = build
    return cases


def is_held_out(case: str) -> bool:
    """True for about a fifth of a group. Nobody tunes fxpipe to these, so they test it fairly."""
    digest = int.from_bytes(hashlib.sha256(case.encode()).digest())
    return GROUPS[case.partition("/")[0]].holds_out and digest % 5 == 0
