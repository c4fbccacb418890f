"""What processes compare before they run a division, since their messages have no headers."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpipe._torch.devices import Readback
from fxpipe.lazy.division.result import Division
from fxpipe.lazy.graph import Signature, Value, per_signature
from fxpipe.lazy.regions import size_of
from fxpipe.runtime.consistency import TensorDigests, text_digest

_ROUNDING = 1e-4  # of a constant's norm: two kinds of device may compute a sine differently


@dataclass(frozen=True, eq=False)
class DivisionDigest:
    """Equal on two processes if they would run the same calls on the same pieces and constants."""

    exact: int
    norms: tuple[float, ...]  # of the floating-point constants

    @classmethod
    def of(cls, division: Division) -> DivisionDigest:
        calls = *division.body, *division.tail
        positions = {call: position for position, call in enumerate(calls)}
        sources: dict[Value, int] = {}

        def name(value: Value) -> tuple[int, int]:
            if value.call is None:
                return -1, sources.setdefault(value, len(sources))
            return positions[value.call], value.index

        # Tuples of numbers hash alike in every process. Strings, ranges and None do not.
        graph = [(_signature_digest(c.signature), *map(name, c.inputs)) for c in calls]
        pieces = [
            (index, positions[call], *map(size_of, sliced.outputs))
            for index, microbatch in enumerate(division.microbatches)
            for call, sliced, _ in microbatch.steps
        ]
        joined = tuple(map(name, division.joined))
        constants = [t for value in sources if (t := value.constant) is not None and t.numel()]
        readback = Readback()
        marks = TensorDigests((t for t in constants if not t.is_floating_point()), readback)
        norms = [readback.start(n) for n in _norms([t for t in constants if t.is_floating_point()])]
        readback.wait()
        described = [(value.weight, value.rank) for value in sources]
        exact = text_digest((hash((*graph, *pieces, joined)), described, marks.values))
        return cls(exact, tuple(norm for some in norms for norm in some.tolist()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DivisionDigest) or self.exact != other.exact:
            return False
        pairs = zip(self.norms, other.norms, strict=True)
        return all(math.isclose(own, theirs, rel_tol=_ROUNDING) for own, theirs in pairs)


@per_signature
def _signature_digest(signature: Signature) -> int:
    target = signature.target
    name = target if signature.aten else getattr(target, "name", type(target).__name__)
    shapes = [(meta.shape, meta.dtype, meta.requires_grad) for meta in signature.outputs]
    arguments = (signature.args, signature.kwargs) if signature.aten else None
    return text_digest(re.sub(r" at 0x\w+", "", repr((name, arguments, shapes))))


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    """For each device, its tensors' norms. One that is not finite counts as zero."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.itemsize > 1 else None
        norm = torch.linalg.vector_norm(tensor if dtype else tensor.float(), dtype=dtype)
        by_device.setdefault(tensor.device, []).append(norm.float())
    return [torch.stack(norms).nan_to_num(0, 0, 0) for norms in by_device.values()]
