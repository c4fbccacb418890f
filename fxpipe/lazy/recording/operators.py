"""What the recorder needs to know about an operator, all of it read from the schema."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.axis_rules.kinds import Pointwise
from fxpipe.ir.axis_rules.table import register
from fxpipe.ir.fake_tensors import bind_arguments, written_by
from fxpipe.ir.graph import leaves_of, map_leaves

RECURRENT = {"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"}
# Composite operators that are not decomposed, since their kernels or their slicing rules matter.
KEPT_WHOLE = RECURRENT | {
    "aten::linear", "aten::matmul", "aten::scaled_dot_product_attention", "aten::layer_norm",
    "aten::rms_norm", "aten::group_norm", "aten::dropout", "aten::cross_entropy_loss",
    "aten::ctc_loss", "aten::isfinite", "aten::reshape",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class OperatorTraits:
    """How an operator treats its arguments."""

    is_aten: bool
    is_composite: bool
    decomposes: bool
    is_view: bool  # its results may share the memory of its first argument
    writes: bool  # or may, as batch norm does in training
    reshapes_in_place: bool
    is_check: bool  # it returns nothing and writes nothing
    reads_values: bool  # it returns what it has read, as a Python value or as a shape


@cache
def traits_of(op: compat.OpOverload) -> OperatorTraits:
    schema = compat.schema(op)
    is_composite = compat.is_composite(op)
    has_statistics = any(each.name == "running_mean" for each in schema.arguments)
    writes = schema.is_mutable or (has_statistics and not schema.name.endswith("functional"))
    return OperatorTraits(
        is_aten=op.namespace == "aten",
        is_composite=is_composite,
        decomposes=is_composite and schema.name not in KEPT_WHOLE,
        is_view=op.is_view,
        writes=writes,
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        is_check=not schema.returns and not writes,
        reads_values=torch.Tag.data_dependent_output in op.tags,
    )


def tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors among an operator's arguments, which are never nested deeper than one list."""
    found = []
    for item in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) is list:
            found += [part for part in item if isinstance(part, Tensor)]
    return found


def written_in(op: compat.OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a call changes in place."""
    arguments = bind_arguments(op, args, kwargs)
    if arguments.get("use_input_stats"):  # instance norm's word for training
        arguments["training"] = True
    return list({id(tensor): tensor for tensor in written_by(op, arguments)}.values())


@cache
def functional_form(op: compat.OpOverload) -> compat.OpOverload | None:
    """The operator that returns what `op` writes: `add` for `add_`, and for `add` with `out=`."""
    schema = compat.schema(op)
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    is_in_place = [each.name for each in written] == ["self"]
    if op.namespace != "aten" or not (is_in_place or all(each.is_out for each in written)):
        return None
    name = op.overloadpacket.__name__
    if is_in_place:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for packet in (getattr(torch.ops.aten, each, None) for each in (name, f"{name}_functional")):
        for candidate in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
            other = compat.schema(candidate)
            fits = len(other.returns) == len(written) and _parameters(other) == _parameters(schema)
            if fits and not other.is_mutable and candidate is not op:
                return candidate
    return None


def _parameters(schema: Any) -> list[tuple[str, bool, Any]]:
    inputs = (each for each in schema.arguments if not each.is_out)
    return [(str(each.type), each.kwarg_only, each.default_value) for each in inputs]


@dataclass(frozen=True)
class WritingToCopies:
    """Stands in for an operator that has no functional form. Returns its result, and the copies."""

    op: compat.OpOverload

    @property
    def __name__(self) -> str:
        return self.op.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
        copies = {id(tensor): tensor.clone() for tensor in written_in(self.op, args, kwargs)}
        args, kwargs = map_leaves(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        result = self.op(*args, **kwargs)
        fresh = [
            tensor
            for tensor in leaves_of(result, Tensor)
            if id(tensor) not in map(id, copies.values())
        ]
        return fresh or None, list(copies.values())


@torch.library.custom_op("fxpipe::with_values", mutates_args=())
def _with_values(history: Tensor, values: Tensor) -> Tensor:
    """A tensor after a write that autograd has not seen: its gradient still goes to `history`."""
    return values.clone()


_with_values.register_fake(lambda history, values: values.clone())
_with_values.register_autograd(lambda context, grad: (grad, None))
register("fxpipe::with_values", Pointwise())
WITH_VALUES = torch.ops.fxpipe.with_values.default
