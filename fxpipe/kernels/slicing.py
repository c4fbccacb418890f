"""Cuts a batch into micro-batches, and joins their results again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate, chain, compress

import torch
from torch import Tensor

from fxpipe.kernels.jobs import CopyJob, Grads, JobDispatcher, spans
from fxpipe.kernels.signature import CACHE_SIZE, CopyInput, CopySignature, Ints, signature_of
from fxpipe.kernels.table import MemoryRegion, StridedCopy

Dtypes = Sequence[torch.dtype | None]


def split(
    tensors: Sequence[Tensor],
    axes: Sequence[int],
    sizes: Sequence[Sequence[int]],
    dtypes: Dtypes | None = None,
) -> list[list[Tensor]]:
    """Cuts `tensors[t]` along `axes[t]` into pieces of `sizes[t]`, cast to `dtypes[t]` if given.

    Every piece is dense and has its source's dimension order. One that is so already, expanded
    dimensions aside, is a view; all the others are copied in one launch. Differentiable.
    """
    jobs, plan = _plan_split(
        signature_of(tensors), tuple(axes), tuple(map(tuple, sizes)), tuple(dtypes or ())
    )
    return list(map(_Split.pieces, jobs, tensors, plan(tensors)))


def concat(
    groups: Sequence[Sequence[Tensor]], axes: Sequence[int], dtypes: Dtypes | None = None
) -> list[Tensor]:
    """Joins `groups[t]` along `axes[t]`, cast to `dtypes[t]` if given, all in one launch.

    A result has the device of its group's first piece and the dimension order of the largest. A
    lone piece that needs no cast is returned as it is. Differentiable.
    """
    pieces = tuple(chain(*groups))
    plan = _plan_concat(
        signature_of(pieces), tuple(map(len, groups)), tuple(axes), tuple(dtypes or ())
    )
    if plan.lone_launch:
        return plan.lone_launch(pieces)
    return [(joined or group)[0] for joined, group in zip(plan(pieces), groups, strict=True)]


@dataclass(frozen=True)
class _Split(CopyJob):
    """One tensor's split. The outputs are the pieces that cannot be views."""

    axis: int
    sizes: Ints
    copied: tuple[bool, ...]

    @classmethod
    def of(cls, source: CopyInput, axis: int, sizes: Ints, dtype: torch.dtype | None) -> "_Split":
        whole = source.spec
        axis = _checked_axis(axis, whole.shape)
        if not sizes or min(sizes) < 0 or sum(sizes) != whole.shape[axis]:
            raise ValueError(
                f"sizes {list(sizes)} do not divide up axis {axis} of shape {list(whole.shape)}"
            )
        dtype, order = dtype or whole.dtype, whole.order()
        views = [whole.resized(axis, size) for size in sizes]
        copied = tuple(dtype != whole.dtype or not view.is_dense() for view in views)
        outputs = tuple(view.dense(order, dtype) for view in compress(views, copied))
        return cls((source,), outputs, axis, sizes, copied)

    def pieces(self, tensor: Tensor, copies: Sequence[Tensor]) -> list[Tensor]:
        """All the pieces in order: the `copies`, and views of `tensor` for the rest."""
        if len(copies) == len(self.sizes):
            return list(copies)
        pieces = list(tensor.split_with_sizes(self.sizes, self.axis))
        for number, copy in zip(compress(range(len(pieces)), self.copied), copies, strict=True):
            pieces[number] = copy
        return pieces

    def copies(self, first_input: int, first_output: int) -> Iterator[StridedCopy]:
        whole = self.sources[0].spec
        step = whole.strides[self.axis] * whole.dtype.itemsize
        starts = compress(accumulate(self.sizes, initial=0), self.copied)
        for slot, (start, piece) in enumerate(zip(starts, self.outputs, strict=True), first_output):
            view = whole.resized(self.axis, piece.shape[self.axis])
            yield StridedCopy(
                MemoryRegion(first_input, start * step, view), MemoryRegion(slot, 0, piece)
            )

    def with_torch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        views = compress(inputs[0].split_with_sizes(self.sizes, self.axis), self.copied)
        return [
            view.new_empty_strided(shape, strides, dtype=dtype).copy_(view)
            for view, (shape, strides, dtype) in zip(views, self.outputs, strict=True)
        ]

    def torch_cost(self) -> int:
        return 1 + len(self.outputs)

    def padded(self, grads: Grads) -> list[Tensor]:
        """A gradient for every piece: zero if unused, or a view, whose gradient goes by itself."""
        given = iter(grads)
        found = [next(given) if copied else None for copied in self.copied]
        like = next(grad for grad in found if grad is not None)
        shape = self.sources[0].spec.resized
        return [
            like.new_zeros(()).expand(shape(self.axis, size).shape) if grad is None else grad
            for grad, size in zip(found, self.sizes, strict=True)
        ]

    @staticmethod
    def backward(jobs: Sequence["_Split"], grads: Sequence[Grads]) -> Grads:
        """Joins the pieces' gradients, for every split that has any."""
        used = [any(grad is not None for grad in pieces) for pieces in grads]
        jobs, grads = list(compress(jobs, used)), list(compress(grads, used))
        groups = list(map(_Split.padded, jobs, grads))
        dtypes = [job.sources[0].spec.dtype for job in jobs]
        joined = iter(concat(groups, [job.axis for job in jobs], dtypes))
        return [next(joined) if is_used else None for is_used in used]


@dataclass(frozen=True)
class _Concat(CopyJob):
    """One group's concatenation. A lone piece that stays as it is has no output."""

    axis: int
    sizes: Ints
    order: Ints | None  # None where it is the usual one.
    uniform: bool  # The pieces already have the result's device and dtype.

    @classmethod
    def of(cls, sources: tuple[CopyInput, ...], axis: int, dtype: torch.dtype | None) -> "_Concat":
        if not sources:
            raise ValueError("cannot concatenate a group of no pieces")
        pieces = [source.spec for source in sources]
        axis = _checked_axis(axis, pieces[0].shape)
        if len({(len(piece.shape), piece.resized(axis, 0).shape) for piece in pieces}) > 1:
            shapes = [list(piece.shape) for piece in pieces]
            raise ValueError(f"shapes {shapes} differ in more than axis {axis}")
        dtype = dtype or reduce(torch.promote_types, {piece.dtype for piece in pieces})
        uniform = all(s.spec.dtype == dtype and s.device == sources[0].device for s in sources)

        sizes = tuple(piece.shape[axis] for piece in pieces)
        # Strides say little about a dimension of size 0 or 1, and nothing about an expanded one.
        guide = max(pieces, key=lambda piece: (0 not in piece.strides, piece.shape[axis]))
        order = guide.order()
        whole = guide.resized(axis, sum(sizes)).dense(order, dtype)
        outputs = () if uniform and len(pieces) == 1 else (whole,)
        usual = order == tuple(range(len(order)))
        return cls(sources, outputs, axis, sizes, None if usual else order, uniform)

    def copies(self, first_input: int, first_output: int) -> Iterator[StridedCopy]:
        for whole in self.outputs:
            step = whole.strides[self.axis] * whole.dtype.itemsize
            starts = accumulate(self.sizes[:-1], initial=0)
            for slot, (start, source) in enumerate(zip(starts, self.sources, strict=True)):
                view = whole.resized(self.axis, source.spec.shape[self.axis])
                piece = MemoryRegion(first_input + slot, 0, source.spec)
                yield StridedCopy(piece, MemoryRegion(first_output, start * step, view))

    def with_torch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self.uniform:
            inputs = [piece.to(self.device, self.outputs[0].dtype) for piece in inputs]
        if (order := self.order) is None:
            return [torch.cat(list(inputs), self.axis).contiguous()]
        joined = torch.cat([piece.permute(order) for piece in inputs], order.index(self.axis))
        return [joined.contiguous().movedim(tuple(range(len(order))), order)]

    def torch_cost(self) -> int:
        return 1 if self.uniform and self.order is None else 1 + len(self.sources)

    @staticmethod
    def backward(jobs: Sequence["_Concat"], grads: Sequence[Grads]) -> Grads:
        # Views, as torch gives. Autograd itself casts each to its input's dtype.
        pieces: list[Tensor | None] = []
        for job, (grad,) in zip(jobs, grads, strict=True):
            unused = [None] * len(job.sizes)
            pieces += unused if grad is None else grad.split_with_sizes(job.sizes, job.axis)
        return pieces


@lru_cache(CACHE_SIZE)
def _plan_split(
    signature: CopySignature, axes: Ints, sizes: tuple[Ints, ...], dtypes: Dtypes
) -> tuple[list[_Split], JobDispatcher]:
    dtypes = dtypes or [None] * len(axes)
    _check_lengths(tensors=signature.sources, axes=axes, sizes=sizes, dtypes=dtypes)
    jobs = list(map(_Split.of, signature.sources, axes, sizes, dtypes))
    return jobs, JobDispatcher(jobs, _Split.backward)


@lru_cache(CACHE_SIZE)
def _plan_concat(
    signature: CopySignature, lengths: Ints, axes: Ints, dtypes: Dtypes
) -> JobDispatcher:
    dtypes = dtypes or [None] * len(axes)
    _check_lengths(groups=lengths, axes=axes, dtypes=dtypes)
    groups = [signature.sources[span] for span in spans(lengths)]
    return JobDispatcher(list(map(_Concat.of, groups, axes, dtypes)), _Concat.backward)


def _check_lengths(**arguments: Sequence[object]) -> None:
    if len(set(map(len, arguments.values()))) > 1:
        counts = ", ".join(f"{len(value)} {name}" for name, value in arguments.items())
        raise ValueError(f"expected as many of each, got {counts}")


def _checked_axis(axis: int, shape: Ints) -> int:
    if not -len(shape) <= axis < len(shape):
        raise IndexError(f"axis {axis} is out of range for shape {list(shape)}")
    return axis % len(shape)
