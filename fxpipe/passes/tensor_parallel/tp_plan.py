"""Reads a `tp_plan`: along which axis each weight is split.

That is all a plan has to say. Where activations are gathered and reduced follows from the graph, so
a style's input and output layouts cannot make a result wrong.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

TensorPlan = Mapping[str, Any] | str | None

COLUMNS, ROWS, SEQUENCE, WHOLE = "columns", "rows", "sequence", "whole"
_KINDS = {
    **dict.fromkeys(("colwise", "colwise_rep", "colwise_gather_output", "unit_colwise"), COLUMNS),
    **dict.fromkeys(("packed_colwise", "embedding_colwise", "ColwiseParallel"), COLUMNS),
    **dict.fromkeys(("rowwise", "rowwise_rep", "rowwise_split_input", "unit_rowwise"), ROWS),
    **dict.fromkeys(("packed_rowwise", "embedding_rowwise", "RowwiseParallel"), ROWS),
    **dict.fromkeys(("sequence_parallel", "SequenceParallel"), SEQUENCE),
    **dict.fromkeys(("replicate", "replicated_with_grad_allreduce", "keep_full_weight"), WHOLE),
    **dict.fromkeys(("all_reduce", "local_params", "mla_kv_a_proj", "moe_tp_experts"), WHOLE),
    **dict.fromkeys(("PrepareModuleInput", "PrepareModuleOutput"), WHOLE),
    "PrepareModuleInputOutput": WHOLE,
}


class NothingToSplit(ValueError):
    """The plan is sound, and every weight that it names has to stay whole."""


@dataclass
class WeightSharding:
    size: int
    axes: dict[str, int] = field(default_factory=dict)  # of each split parameter, by its name
    sequence: bool = False  # whether the plan itself asks for sequence parallelism
    _whole: dict[str, str] = field(default_factory=dict)  # what could not be split, and why

    def keep_whole(self, name: str, cause: str) -> None:
        self.axes.pop(name, None)
        self._whole.setdefault(name.removesuffix(".weight").removesuffix(".bias"), cause)

    def spare(self, causes: Mapping[str, str]) -> None:
        """Keeps whole the weights that a trace has shown to need it."""
        for name in [name for name in self.axes if name in causes]:
            self.keep_whole(name, causes[name])
        self.check_useful()

    def notes(self) -> Iterator[str]:
        """One for each cause, which the modules of repeated blocks share."""
        alike: dict[str, list[str]] = {}
        for path, cause in self._whole.items():
            alike.setdefault(re.sub(r"\.\d+", "", cause), []).append(path)
        for first, *others in alike.values():
            likewise = f" Likewise {len(others)} more." * bool(others)
            yield f"{first} is whole on every tensor rank, because {self._whole[first]}.{likewise}"

    def check_useful(self) -> None:
        if not self.axes:
            raise NothingToSplit(
                f"tensor_parallel={self.size} would split no weight. {' '.join(self.notes())} "
                "Choose another size, or pass a tp_plan that names other linear layers."
            )


def has_own_tp_plan(model: nn.Module) -> bool:
    return bool(_own_plan(model))


def read_tp_plan(model: nn.Module, plan: TensorPlan, size: int) -> WeightSharding:
    """The user's plan must make sense throughout. A model's own may cover other variants too."""
    own = plan is None or plan == "auto"
    styles = _own_plan(model) if own else plan
    if not isinstance(styles, Mapping):
        raise TypeError(f"tp_plan={plan!r}: give a dictionary from module names to styles.")
    if not styles:
        cause = f"{type(model).__name__} has none of its own" if own else "tp_plan is empty"
        raise ValueError(
            f"tensor_parallel={size} needs a plan, and {cause}. "
            "Pass tp_plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}, or the like."
        )
    parameters = {id(parameter): name for name, parameter in model.named_parameters()}
    members: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    members.update(model.named_parameters(remove_duplicate=False))
    sharding = WeightSharding(size)
    for pattern, style in styles.items():
        kind, paths = _kind(style), _matches(str(pattern), members)
        if not own:
            _check(str(pattern), style, kind, paths, members)
        sharding.sequence |= kind == SEQUENCE and bool(paths)
        for path in paths if kind in (COLUMNS, ROWS) else ():
            layer = members[path]
            weight = _weight_of(layer)
            if id(weight) not in parameters or weight.dim() != 2:
                sharding.keep_whole(path, "only linear layers and embeddings are split")
            elif (name := parameters[id(weight)]) not in sharding.axes:  # a tied one: the first
                _split(sharding, layer, kind, name, weight, parameters)
    sharding.check_useful()
    return sharding


def _weight_of(layer: Any) -> Any:
    """A parametrised weight is computed when it is read, perhaps with side effects."""
    if isinstance(layer, nn.Parameter):
        return layer
    return None if parametrize.is_parametrized(layer) else getattr(layer, "weight", None)


def _split(
    sharding: WeightSharding,
    layer: Any,
    kind: Any,
    name: str,
    weight: Any,
    names: Mapping[int, str],
) -> None:
    # These keep their weights as [in, out]. `nf` marks the linear layers that are called Conv1D.
    transposed = isinstance(layer, nn.Embedding) or hasattr(layer, "nf")
    axis = int(transposed == (kind == COLUMNS))
    if weight.shape[axis] % sharding.size:
        sharding.keep_whole(name, f"{sharding.size} does not divide {weight.shape[axis]}")
        return
    sharding.axes[name] = axis
    bias = getattr(layer, "bias", None)
    if kind == COLUMNS and id(bias) in names and bias.shape == (weight.shape[axis],):  # type: ignore[union-attr]
        sharding.axes[names[id(bias)]] = 0


def _own_plan(model: nn.Module) -> dict[str, Any]:
    """The outermost plans, so that a wrapper or an adapter around a model changes nothing."""
    base = getattr(getattr(model, "config", None), "base_model_tp_plan", None)
    for plan in (getattr(model, "tp_plan", None), getattr(model, "_tp_plan", None), base):
        if plan and isinstance(plan, Mapping):
            return dict(plan)
    return {key: style for child in model.children() for key, style in _own_plan(child).items()}


def _kind(style: Any) -> str | None:
    names = [style] if isinstance(style, str) else [kind.__name__ for kind in type(style).__mro__]
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def _matches(pattern: str, paths: Collection[str]) -> list[str]:
    """From the root if anything matches there, and otherwise from any module inside it."""
    parts = pattern.split(".")
    ends = ((path, path.split(".")[-len(parts) :]) for path in paths)
    found = [
        path
        for path, end in ends
        if len(end) == len(parts) and all(map(fnmatchcase, end[::-1], parts[::-1]))
    ]
    return [path for path in found if path.count(".") < len(parts)] or found


def _check(pattern: str, style: Any, kind: str | None, paths: list[str], members: Any) -> None:
    if kind is None:
        raise ValueError(
            f"tp_plan gives {pattern!r} the unknown style {style!r}. Use 'colwise', 'rowwise', "
            "'sequence_parallel' or 'replicate', or an object such as ColwiseParallel()."
        )
    if not paths:
        near = difflib.get_close_matches(pattern, members, n=1, cutoff=0)
        raise ValueError(
            f"tp_plan names {pattern!r}, which matches no module of this model."
            + "".join(f" Did you mean {match!r}?" for match in near)
        )
