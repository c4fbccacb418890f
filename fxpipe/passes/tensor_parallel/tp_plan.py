"""Reads a `tp_plan`, to learn along which axis each weight is sharded.

That is all a plan has to say. Where activations are gathered and reduced follows from the graph, so
a style's input and output layouts cannot make a result wrong.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fxpipe._text import did_you_mean

TensorPlan = Mapping[str, Any] | str | None


class _Style(enum.Enum):
    """What a plan's style means, with the names that transformers and torch have for it."""

    COLWISE = (
        *("colwise", "colwise_rep", "colwise_gather_output", "unit_colwise", "packed_colwise"),
        *("embedding_colwise", "ColwiseParallel"),
    )
    ROWWISE = (
        *("rowwise", "rowwise_rep", "rowwise_split_input", "unit_rowwise", "packed_rowwise"),
        *("embedding_rowwise", "RowwiseParallel"),
    )
    SEQUENCE = ("sequence_parallel", "SequenceParallel")
    REPLICATE = (
        *("replicate", "replicated_with_grad_allreduce", "keep_full_weight", "all_reduce"),
        *("local_params", "mla_kv_a_proj", "moe_tp_experts"),
        *("PrepareModuleInput", "PrepareModuleOutput", "PrepareModuleInputOutput"),
    )


class NothingToSplit(ValueError):
    """The plan is sound, but every weight that it names has to stay whole."""


@dataclass
class WeightSharding:
    """Which parameters are sharded over `size` tensor ranks, and why others stay whole."""

    size: int
    axes: dict[str, int] = field(default_factory=dict)  # of each sharded parameter, by its name
    sequence: bool = False  # whether the plan itself asks for sequence parallelism
    _whole: dict[str, str] = field(default_factory=dict)  # the cause for each layer that stays so

    def keep_whole(self, name: str, cause: str) -> None:
        self.axes.pop(name, None)
        self._whole.setdefault(name.removesuffix(".weight").removesuffix(".bias"), cause)

    def keep_whole_all(self, causes: Mapping[str, str]) -> None:
        """Keeps whole the weights that a trace has shown to need it. Raises if none is left."""
        for name in [name for name in self.axes if name in causes]:
            self.keep_whole(name, causes[name])
        self.check_useful()

    def notes(self) -> Iterator[str]:
        """A note for the plan about each cause. The modules of repeated blocks share one."""
        alike: dict[str, list[str]] = {}
        for path, cause in self._whole.items():
            alike.setdefault(re.sub(r"\.\d+", "", cause), []).append(path)
        for first, *others in alike.values():
            likewise = f" Likewise {len(others)} more." if others else ""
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
    """Reads the user's plan, or else the model's own.

    Every entry of the user's has to apply. A model's own may cover other variants of it too.
    """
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
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    members: dict[str, nn.Module | Tensor] = dict(model.named_modules(remove_duplicate=False))
    members.update(model.named_parameters(remove_duplicate=False))
    sharding = WeightSharding(size)
    for pattern, given in styles.items():
        style, paths = _style(given), _matches(str(pattern), members)
        if not own:
            _check_entry(str(pattern), given, paths, members)
        if style is _Style.SEQUENCE and paths:
            sharding.sequence = True
        elif style is _Style.COLWISE or style is _Style.ROWWISE:
            for path in paths:
                _shard_layer(sharding, path, members[path], style, names)
    sharding.check_useful()
    return sharding


def _shard_layer(
    sharding: WeightSharding, path: str, layer: Any, style: _Style, names: Mapping[int, str]
) -> None:
    """Records the axis of a layer's weight, and of its bias. `names` has each parameter's by id."""
    weight = _weight_of(layer)
    if id(weight) not in names or weight.dim() != 2:
        sharding.keep_whole(path, "only linear layers and embeddings are split")
        return
    name = names[id(weight)]
    if name in sharding.axes:  # a tied weight follows the first entry that names it
        return
    # These keep their weights as [in, out]. `nf` marks the linear layers that are called Conv1D.
    is_transposed = isinstance(layer, nn.Embedding) or hasattr(layer, "nf")
    output_axis, input_axis = (1, 0) if is_transposed else (0, 1)
    axis = output_axis if style is _Style.COLWISE else input_axis
    if weight.shape[axis] % sharding.size:
        sharding.keep_whole(name, f"{sharding.size} does not divide {weight.shape[axis]}")
        return
    sharding.axes[name] = axis
    bias: Any = getattr(layer, "bias", None)
    if style is _Style.COLWISE and id(bias) in names and bias.shape == (weight.shape[axis],):
        sharding.axes[names[id(bias)]] = 0


def _weight_of(layer: Any) -> Any:
    """None for a parametrised weight: reading it would compute it, perhaps with side effects."""
    if isinstance(layer, nn.Parameter):
        return layer
    return None if parametrize.is_parametrized(layer) else getattr(layer, "weight", None)


def _own_plan(model: nn.Module) -> dict[str, Any]:
    """The outermost plans, so that a wrapper or an adapter around a model changes nothing."""
    base = getattr(getattr(model, "config", None), "base_model_tp_plan", None)
    for plan in (getattr(model, "tp_plan", None), getattr(model, "_tp_plan", None), base):
        if plan and isinstance(plan, Mapping):
            return dict(plan)
    return {key: style for child in model.children() for key, style in _own_plan(child).items()}


def _style(given: Any) -> _Style | None:
    """Recognises a style by its name, or an object by the name of its class or a base class."""
    names = [given] if isinstance(given, str) else [kind.__name__ for kind in type(given).__mro__]
    return next((style for name in names for style in _Style if name in style.value), None)


def _matches(pattern: str, paths: Collection[str]) -> list[str]:
    """The paths that match from the root if any do, and otherwise from any module inside it."""
    parts = pattern.split(".")
    ends = ((path, path.split(".")[-len(parts) :]) for path in paths)
    found = [
        path
        for path, end in ends
        if len(end) == len(parts) and all(map(fnmatchcase, end[::-1], parts[::-1]))
    ]
    return [path for path in found if path.count(".") < len(parts)] or found


def _check_entry(pattern: str, given: Any, paths: list[str], members: Collection[str]) -> None:
    if _style(given) is None:
        raise ValueError(
            f"tp_plan gives {pattern!r} the unknown style {given!r}. Use 'colwise', 'rowwise', "
            "'sequence_parallel' or 'replicate', or an object such as ColwiseParallel()."
        )
    if not paths:
        raise ValueError(
            f"tp_plan names {pattern!r}, which matches no module of this model."
            + did_you_mean(pattern, members, cutoff=0)
        )
