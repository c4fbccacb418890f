"""Builds calls by hand, and compares their slicers with the whole calls."""

import random

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.fake_tensors import is_random_op, meta_of
from fxpipe.ir.graph import InnerTensor, leaves_of, map_leaves
from fxpipe.lazy.graph import Call, Signature, Value
from fxpipe.lazy.regions import contains, embed, positions_of, shape_of, size_of, take, whole
from fxpipe.lazy.slicing.table import slicer_for

aten = torch.ops.aten


def activation(*shape, device="cpu", dtype=torch.float64):
    """A value that rules may not read."""
    return unknown(torch.randn(shape, dtype=dtype, device=device).requires_grad_())


def unknown(tensor):
    return Value(meta_of(tensor), tensor=tensor, rank=0)


def record(op, *args, **kwargs):
    """The outputs of a call on values and constants. Each also holds its tensor."""
    values = []

    def number(leaf):
        if not isinstance(leaf, Value | Tensor):
            return leaf
        values.append(leaf if isinstance(leaf, Value) else Value(meta_of(leaf), tensor=leaf))
        return InnerTensor(len(values) - 1, values[-1].meta.shape, values[-1].meta.dtype)

    args, kwargs = map_leaves(number, (args, kwargs))
    metas = tuple(value.meta for value in values)
    results = Signature(op, args, kwargs, metas, ()).run([v.tensor for v in values], None)
    outputs = tuple(map(meta_of, results))
    is_random = is_random_op(op, Signature(op, args, kwargs, metas, outputs).aten.arguments)
    call = Call(Signature(op, args, kwargs, metas, outputs, is_random), tuple(values), "", None)
    found = [Value(meta_of(tensor), call, index, tensor) for index, tensor in enumerate(results)]
    return found[0] if len(found) == 1 else found


def call_of(outputs):
    return leaves_of(outputs, Value)[0].call


def random_positions(length, rng):
    kind = rng.random()
    if kind < 0.35 or not length:
        return range(length)
    if kind < 0.7:
        start = rng.randrange(length)
        return range(start, rng.randint(start + 1, length))
    return positions_of(np.array(rng.sample(range(length), rng.randint(1, length))))


def random_region(shape, rng):
    return tuple(random_positions(length, rng) for length in shape)


def random_partition(shape, rng):
    """Three parts along one axis. One that is empty is so along every axis."""
    axis, everything = rng.randrange(len(shape)), whole(shape)
    owners = np.array([rng.randrange(3) for _ in everything[axis]])
    owners = np.sort(owners) if rng.random() < 0.5 else owners
    parts = [positions_of(np.flatnonzero(owners == owner)) for owner in range(3)]
    regions = [(*everything[:axis], part, *everything[axis + 1 :]) for part in parts]
    return [region if size_of(region) else whole(0 for _ in shape) for region in regions]


def fresh_inputs(call):
    return [value.tensor.detach().requires_grad_(value.meta.requires_grad) for value in call.inputs]


def with_other_strides(piece):
    """The last axis stays innermost, or attention would change its kernel."""
    order = [*reversed(range(piece.dim() - 1)), -1][: piece.dim()]
    return piece.permute(order).contiguous().permute(order)


def run_sliced(call, sliced, tensors):
    pieces = [
        None if region is None else with_other_strides(take(tensor, whole(tensor.shape), region))
        for tensor, region in zip(tensors, sliced.inputs, strict=True)
    ]
    results = sliced.run(pieces, tensors[0].device)
    for result, region, meta in zip(results, sliced.outputs, call.signature.outputs, strict=True):
        assert (result is None) == (region is None)
        assert region is None or (result.shape, result.dtype) == (shape_of(region), meta.dtype)
    return results


def assert_same(found, expected, inputs):
    """Compares values, and their gradients with respect to the inputs."""
    torch.testing.assert_close(found, expected, equal_nan=True)
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    weights = [torch.randn_like(tensor) if tensor.requires_grad else None for tensor in expected]

    def gradients(results):
        pairs = [(r, w) for r, w in zip(results, weights, strict=True) if w is not None]
        pairs = [(result, weight) for result, weight in pairs if result.requires_grad]
        if not pairs:
            return [torch.zeros_like(tensor) for tensor in inputs]
        outputs, given = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, inputs, given, retain_graph=True, materialize_grads=True
        )

    for got, wanted in zip(gradients(found), gradients(expected), strict=True):
        is_defined = wanted.isfinite()  # a NaN need not spread from what is left out
        torch.testing.assert_close(got[is_defined], wanted[is_defined])


def check_slice(call, wanted):
    tensors = fresh_inputs(call)
    sliced = slicer_for(call).slice(wanted)
    results = run_sliced(call, sliced, tensors)
    everything = call.signature.run(tensors, tensors[0].device)
    found, expected = [], []
    for region, held, piece, full in zip(wanted, sliced.outputs, results, everything, strict=True):
        if region is not None:
            assert contains(held, region)
            found.append(take(piece, held, region))
            expected.append(take(full, whole(full.shape), region))
    if not call.signature.random:
        assert_same(found, expected, tensors)
    return sliced


def check_partition(call, index, parts):
    """Returns whether the call has an image, and whether it has terms, for a divided input."""
    slicer, tensors = slicer_for(call), fresh_inputs(call)
    owned = [tuple(part if i == index else None for i in range(len(tensors))) for part in parts]
    images, terms = list(map(slicer.image, owned)), list(map(slicer.partial, owned))
    everything = call.signature.run(tensors, tensors[0].device)
    if None not in images:
        for regions, full in zip(zip(*images, strict=True), everything, strict=True):
            if None not in regions:
                ones = (embed(torch.ones(shape_of(r)), r, whole(full.shape)) for r in regions)
                assert (sum(ones) == 1).all(), regions
    if None not in terms:
        totals = [torch.zeros_like(full) for full in everything]
        for term in terms:
            for i, piece in enumerate(run_sliced(call, term, tensors)):
                totals[i] = totals[i] + embed(piece, term.outputs[i], whole(totals[i].shape))
        assert_same(totals, list(everything), tensors)
    return None not in images, None not in terms


def check(outputs, rounds=6, seed=0):
    """Tries random regions of a call's outputs, and random partitions of its inputs."""
    call, rng = call_of(outputs), random.Random(seed)
    shapes = [meta.shape for meta in call.signature.outputs]
    for _ in range(rounds):
        needed = rng.randrange(len(shapes))
        wanted = [i == needed or rng.random() < 0.5 for i in range(len(shapes))]
        check_slice(
            call,
            tuple(
                random_region(s, rng) if w else None for s, w in zip(shapes, wanted, strict=True)
            ),
        )
        index = rng.randrange(len(call.inputs))
        if (shape := call.inputs[index].meta.shape) and all(shape):
            check_partition(call, index, random_partition(shape, rng))
    check_slice(call, tuple(map(whole, shapes)))
