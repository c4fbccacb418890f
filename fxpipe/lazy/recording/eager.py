"""Makes the calls that involve nothing lazy: the prologue, as the model's Python spells it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.graph import leaves_of, map_leaves
from fxpipe.lazy.recording.operators import traits_of, written_in
from fxpipe.lazy.recording.tensors.real import RealTensors

aten = torch.ops.aten
_TAKES_ANY_DEVICE = {
    "to", "copy_", "type_as", "expand_as", "view_as", "reshape_as", "_pack_padded_sequence",
    "_pad_packed_sequence",
}  # fmt: skip
_UNINITIALISED = {
    aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default,
    aten.empty_permuted.default, aten.new_empty.default, aten.new_empty_strided.default,
}  # fmt: skip


def run_eagerly(
    real: RealTensors, op: compat.OpOverload, args: Any, kwargs: Any, tensors: Sequence[Tensor]
) -> Any:
    """`tensors` are those among the arguments."""
    traits = traits_of(op)
    written = written_in(op, args, kwargs) if traits.writes else ()
    for tensor in written:
        (real.before_rebinding if traits.reshapes_in_place else real.before_write)(tensor)
    if len(tensors) > 1 and not all(tensor.is_cpu for tensor in tensors):
        args, kwargs = _colocated(op, args, kwargs, written or tensors, tensors)
    with compat.tracking_views():
        result = op(*args, **kwargs)
    if op in _UNINITIALISED and result.layout == torch.strided:
        result.zero_()  # so that all processes have the same constants
    if op is aten.lift_fresh.default:  # from `torch.tensor`; or from NumPy, whose memory is not new
        real.log.note_results([result], () if result.untyped_storage().resizable() else tensors)
    elif traits.is_composite or not (traits.is_view or written):
        real.log.note_results(leaves_of(result, Tensor), tensors)
    return result


def _colocated(
    op: compat.OpOverload,
    args: Any,
    kwargs: Any,
    anchors: Sequence[Tensor],
    tensors: Sequence[Tensor],
) -> tuple[Any, Any]:
    """A call's arguments on the device of an anchor, since the stages' buffers lie on several."""
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) < 2 or op.overloadpacket.__name__ in _TAKES_ANY_DEVICE:
        return args, kwargs
    device = next((tensor for tensor in anchors if not tensor.is_cpu), anchors[0]).device
    return map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, (args, kwargs))
