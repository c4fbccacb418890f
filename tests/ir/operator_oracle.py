"""Checks the axis rules and the taint rules against numbers, on torch's own operator samples.

    python -m tests.ir.operator_oracle [--samples N] [--seed N] [NAME ...]

Each ATen call of a sample becomes a batch of three rows, along axes chosen at random. Where the
batch analysis gives its results a layout, the batch must equal its rows computed alone and joined
in that layout. The same goes for the tensor-parallel analysis, with a rank for each row. When one
row is replaced, each element that changes must carry that row's taint.
"""

import argparse
import contextlib
import gc
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.fake_tensors import bind_arguments, is_random_op
from fxpipe.ir.graph import AtenCall, InnerTensor, leaves_of, map_leaves, op_name
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    PARTIAL_SUM,
    REPLICATE,
    BatchShard,
    BatchSize,
    MixesRows,
    TensorShard,
)
from fxpipe.ir.sizes import SymbolicSize, TraceSizes
from fxpipe.opaque.taint import bits as taint
from fxpipe.opaque.taint.observations import ForcedPath
from fxpipe.opaque.taint.propagation import TAINT_RULES
from fxpipe.opaque.taint.tracker import TaintTracker
from fxpipe.passes.batch_dim.propagation import NoAxisRule, output_layouts
from fxpipe.passes.tensor_parallel.propagation import NotShardable, ShardPropagator

ROWS, LAYOUTS_PER_CALL, MOST_ELEMENTS = 3, 6, 20_000
B = sympy.Symbol("s0", integer=True, positive=True)
BATCH = BatchSize(TraceSizes({B: (0, 0)}, [], {B: B}, (), {"s0": ROWS}), B)
BAD_ARGUMENTS = RuntimeError, IndexError, ValueError


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        arguments = bind_arguments(op, args, kwargs or {})
        tensors = leaves_of(arguments, Tensor)
        if all(t.layout == torch.strided and t.numel() < MOST_ELEMENTS for t in tensors):
            self.calls.append((op, map_leaves(copied, arguments)))
        return op(*args, **(kwargs or {}))


def copied(leaf):
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


class Case:
    """One call, with some of its tensors made into batches."""

    def __init__(self, op, arguments, rng):
        self.op, self.arguments, self.rng = op, dict(arguments), rng
        tensors = [t for t in leaves_of(arguments, Tensor) if t.dim() and t.numel()]
        first = rng.choice([tensors[0], rng.choice(tensors)])
        axis = rng.randrange(first.dim())
        size = first.shape[axis]
        outer = 2 if size % 2 == 0 and rng.random() < 0.25 else 1
        self.layouts = {id(first): BatchShard(axis, outer)}
        for tensor in tensors:
            alike = [a for a, n in enumerate(tensor.shape) if n == size]
            if alike and rng.random() < 0.8:
                choice = axis if axis in alike and rng.random() < 0.7 else rng.choice(alike)
                self.layouts.setdefault(id(tensor), BatchShard(choice, outer))
        sizes = self.arguments.get("size")
        if sizes and not isinstance(sizes, int):  # as for a view, where one entry has to grow too
            grown = rng.randrange(len(sizes))
            self.arguments["size"] = [
                SymbolicSize(n * B) if i == grown and n > 0 else n for i, n in enumerate(sizes)
            ]
        divided = [t for t in tensors if id(t) in self.layouts]
        self.rows = [{id(t): self._variant(t) for t in divided} for _ in range(ROWS + 1)]

    def _variant(self, tensor):
        """Other values from the same domain. Scaling also keeps a matrix positive definite."""
        if tensor.is_floating_point() and self.op.__name__.lstrip("_").startswith("linalg"):
            return tensor * self.rng.uniform(0.5, 1)
        order = self.rng.sample(range(tensor.numel()), tensor.numel())
        shuffled = tensor.flatten()[order].view(tensor.shape)
        return shuffled * self.rng.uniform(0.5, 1) if tensor.is_floating_point() else shuffled

    def given(self, rows):
        def fill(leaf):
            if isinstance(leaf, SymbolicSize):
                return int(leaf.expr.subs(B, len(rows)))
            if id(leaf) not in self.layouts:
                return copied(leaf)
            return join([self.rows[row][id(leaf)] for row in rows], self.layouts[id(leaf)])

        return map_leaves(fill, self.arguments)

    def run(self, rows):
        given = self.given(rows)
        if not is_valid(self.op.__name__, given):
            raise ValueError
        return leaves_of(self.op(**given), Tensor)

    def symbolic(self, leaf):
        if not isinstance(leaf, Tensor):
            return leaf
        axis = getattr(self.layouts.get(id(leaf)), "axis", None)
        shape = tuple(n * B if a == axis else n for a, n in enumerate(leaf.shape))
        return InnerTensor(id(leaf), shape, leaf.dtype)

    def symbolic_call(self, whole):
        """The call as the tracer would record it. None if that would fix the batch size."""
        try:
            shapes = map(fit, self.run([0, 1]), whole)
        except BAD_ARGUMENTS:
            return None
        outputs = tuple(InnerTensor(i, shape, whole[i].dtype) for i, shape in enumerate(shapes))
        arguments = map_leaves(self.symbolic, self.arguments)
        return AtenCall(self.op, arguments, tuple(leaves_of(arguments, InnerTensor)), outputs)

    def check_batch_layouts(self, call, whole):
        """Returns whether the batch analysis vouched for the call."""
        try:
            layouts = output_layouts(call, self.layouts, BATCH)
        except (MixesRows, NoAxisRule):
            return False
        return self.compare_with_parts(call, whole, layouts)

    def check_tensor_layouts(self, call, whole):
        """Returns whether the tensor-parallel analysis vouched for the call."""
        shards = {key: TensorShard(rows.axis, rows.outer, B) for key, rows in self.layouts.items()}
        given = [shards.get(tensor.id, REPLICATE) for tensor in call.inputs]
        try:
            layouts = ShardPropagator(BATCH, ranks=B).output_layouts(call, given)
        except NotShardable:
            return False
        return self.compare_with_parts(call, whole, layouts)

    def compare_with_parts(self, call, whole, layouts):
        """Asserts that each result has its layout. Returns False if that cannot be checked."""
        if is_random_op(self.op, self.arguments) or "empty" in call.name:
            return False  # it has no values to compare
        if call.name == "squeeze" and B in call.inputs[0].shape:
            return False  # the tracer records a squeeze only of axes of size 1
        parts = zip(*(self.run([row]) for row in range(ROWS)), strict=True)
        for expected, layout, pieces in zip(whole, layouts, parts, strict=True):
            if layout is REPLICATE:
                found = pieces
            elif layout is PARTIAL_SUM:
                found = [sum(pieces)]
            elif layout is PARTIAL_MEAN:
                found = [sum(pieces) / ROWS]
            else:
                found = [join(pieces, layout)]
            for each in found:
                is_same = each.shape == expected.shape and not differs(expected, each).any()
                assert is_same, f"is not {layout}"
        return True

    def check_taints(self):
        """Returns whether any result was found free of statistics."""
        tracker, given = TaintTracker(ForcedPath()), self.given(range(ROWS))
        pairs = zip(leaves_of(self.arguments, Tensor), leaves_of(given, Tensor), strict=True)
        for sample, tensor in pairs:
            if layout := self.layouts.get(id(sample)):
                bits = [torch.full(sample.shape, 1 << row) for row in range(ROWS)]
                tracker.label(tensor, join(bits, layout).int().numpy())
        with tracker.watching():
            results = leaves_of(self.op(**given), Tensor)
        if tracker.mixes or tracker.untracked or is_random_op(self.op, self.arguments):
            return False
        try:
            others = self.run([0, ROWS, 2])
        except BAD_ARGUMENTS:
            return False
        admits = 1 << 1 | taint.STATISTIC | taint.PACKED | taint.UNKNOWN
        for result, other in zip(results, others, strict=True):
            free = tracker.memory[result] & admits == 0
            if result.shape == other.shape:
                assert not np.any(differs(result, other).numpy() & free), "lacks a taint"
            else:
                assert not free.any(), "has a shape that follows from the data"
        found = (taint.bits_of(tracker.memory[result]) for result in results)
        return any(not bits & taint.MIXED for bits in found)

    def __str__(self):
        shown = map_leaves(lambda leaf: getattr(self.symbolic(leaf), "shape", leaf), self.arguments)
        return f"{self.op} {shown} {list(self.layouts.values())}"


def is_valid(name, given):
    """Checks sizes for the kernels that leave that to their callers."""
    first, *others = leaves_of(given, Tensor)
    if "fft_c2r" in name:
        return first.shape[given["dim"][-1]] == given["last_dim_size"] // 2 + 1
    if "batch_norm" in name:
        return all(vector.shape == first.shape[1:2] for vector in others)
    if "scaled_dot_product" in name:
        key, value = others[:2]
        is_grouped = len(first) == len(key) and first.shape[1] % key.shape[1] == 0
        return is_grouped and key.shape == value.shape
    return True


def join(rows, layout):
    blocks = [
        row.unflatten(layout.axis, (layout.outer, row.shape[layout.axis] // layout.outer))
        for row in rows
    ]
    return torch.stack(blocks, layout.axis + 1).flatten(layout.axis, layout.axis + 2)


def fit(two, three):
    """The shape of a result, from what it is for two rows and for three."""
    return tuple(
        m if m == n else (n - m) * B + 3 * m - 2 * n
        for m, n in zip(two.shape, three.shape, strict=True)
    )


def differs(a, b):
    if not (a.is_floating_point() or a.is_complex()):
        return a != b
    tolerance = torch.finfo(a.dtype).eps ** 0.5
    return ~torch.isclose(a, b.to(a.dtype), tolerance, tolerance, equal_nan=True)


def calls_of(operator, count, rng):
    """The ATen calls that some of an operator's samples make."""
    supported = operator.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if d in supported), None)
    samples = list(islice(operator.sample_inputs("cpu", dtype), 200)) if dtype else []
    log = Log()
    for sample in rng.sample(samples, min(count, len(samples))):
        with contextlib.suppress(Exception), log:  # some need a GPU, for one
            operator(sample.input, *sample.args, **sample.kwargs)
    return log.calls


def check(operator, count, rng):
    """Returns a line for each fault, and how many calls each rule has vouched for."""
    faults, vouched = [], Counter()
    torch.manual_seed(rng.randrange(2**31))
    for op, arguments in calls_of(operator, count, rng):
        has_rule = rule_for(op) or TAINT_RULES.find(op)
        has_axes = any(t.dim() and t.numel() for t in leaves_of(arguments, Tensor))
        if not has_rule or not has_axes:
            continue
        for _ in range(LAYOUTS_PER_CALL):
            case = Case(op, arguments, rng)
            try:
                whole = case.run(range(ROWS))
            except BAD_ARGUMENTS:
                continue  # these axes cannot grow together
            try:
                if call := case.symbolic_call(whole):
                    vouched["rows", op_name(op)] += case.check_batch_layouts(call, whole)
                    vouched["shards", op_name(op)] += case.check_tensor_layouts(call, whole)
                vouched["taints", op_name(op)] += case.check_taints()
            except Exception as error:
                faults.append(f"{operator.name}: {case}: {error!r}")
    return faults, vouched


def in_a_child(function, *args):
    """None if it crashes, as some kernels do on sizes that their callers would have refused."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function(*args)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="of OpInfo entries (default: all)")
    parser.add_argument("--samples", type=int, default=8, help="at most, for each operator")
    parser.add_argument("--share", type=float, default=1, help="of the operators, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # This import changes torch's global settings, which is why the check has a process of its own.
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a process that has started threads is unsafe to fork
    gc.freeze()  # or a collection in a child would copy every page of torch's objects
    vouched, faults, crashed = Counter(), [], []
    for operator in op_db:
        rng = random.Random(f"{options.seed} {operator.name} {operator.variant_test_name}")
        if operator.name not in (options.names or [operator.name]) or rng.random() > options.share:
            continue
        if found := in_a_child(check, operator, options.samples, rng):
            faults += found[0]
            vouched.update(found[1])
        else:
            crashed.append(operator.name)
    for kind in ("rows", "shards", "taints"):
        counts = [count for (its, _), count in vouched.items() if its == kind and count]
        print(f"Rules for {kind} vouched for {sum(counts)} calls of {len(counts)} operators.")
    print(*faults, f"{len(faults)} faults", sep="\n")
    if crashed:
        print(f"Not checked, since a kernel crashed: {crashed}")
    if not any(vouched.values()):
        print("Nothing was checked: no operator of these names has both a rule and samples.")
        return True
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
