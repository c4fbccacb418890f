"""Whether one ATen operation treats the rows of a batch one by one, and where it leaves them.

A tensor has rows exactly when its shape mentions the batch size, so shapes already say where the
rows are. A rule only has to rule out the ways in which rows can meet without the shape showing it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import sympy
import torch

from fxpipe._torch import compat
from fxpipe.ir.graph import AtenCall, InnerTensor
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    PARTIAL_SUM,
    REPLICATE,
    BatchLayout,
    BatchShard,
    BatchSize,
    MixesRows,
)
from fxpipe.ir.sizes import Dim


class NoRule(Exception):
    """No rule covers an operation."""


T = TypeVar("T")


class OperatorTable(Generic[T]):
    """Something for each of a set of operators, by their full names. An in-place form shares it."""

    def __init__(self) -> None:
        self.entries: dict[str, T] = {}

    def register(self, names: str) -> Callable[[T], T]:
        """`names` are in the `aten` namespace, with spaces between them."""

        def add(entry: T) -> T:
            self.entries.update((f"aten::{name}", entry) for name in names.split())
            return entry

        return add

    def find(self, op: Any) -> T | None:
        name = compat.schema(op).name
        return self.entries.get(name) or self.entries.get(name.removesuffix("_"))


Rule = Callable[["Site"], "list[BatchLayout]"]
Core = Mapping[str, "int | Callable[[Mapping[str, Any]], int]"]
_RULES: OperatorTable[Rule] = OperatorTable()
_CORES: OperatorTable[Core] = OperatorTable()
rule = _RULES.register
_SIZE_ARGUMENTS = {"size", "shape", "output_size", "repeats", "end", "stride", "N"}
_ALL_AXES = 64

BATCH_NORMS = (
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "cudnn_batch_norm miopen_batch_norm"
)
LOSSES = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)


@dataclass
class Site:
    """One step, with the layouts of its inputs."""

    step: AtenCall
    layouts: Mapping[int, BatchLayout]
    batch: BatchSize

    def __getitem__(self, name: str) -> Any:
        return self.step.arguments.get(name)

    def rows(self, slot: InnerTensor | None) -> BatchShard | None:
        layout = self.layouts.get(slot.id) if slot else None
        return layout if isinstance(layout, BatchShard) else None

    @property
    def split(self) -> list[tuple[InnerTensor, BatchShard]]:
        return [(slot, rows) for slot in self.step.inputs if (rows := self.rows(slot))]

    def named_axes(self) -> set[int]:
        return named_axes(self.step)

    def carry(self, keep_numbers: bool = False) -> list[BatchLayout]:
        """The rows pass through as they are. Every input with rows must hold them alike."""
        if not self.split:
            raise MixesRows  # a batch axis out of nowhere, as in `table[:batch]`
        (slot, rows), same = self.split[0], self.batch.equal
        size = slot.shape[rows.axis]
        if not all(
            same(s.shape[r.axis], size) and same(r.outer, rows.outer) for s, r in self.split
        ):
            raise MixesRows
        layouts: list[BatchLayout] = []
        for output in self.step.outputs:
            axis = self.batch.axis(output.shape)
            if axis is None and (0 in output.shape or (layouts and not output.shape)):
                layouts.append(REPLICATE)  # an empty result, or a kernel's seed
            elif axis is None or not same(output.shape[axis], size):
                raise MixesRows
            else:
                layouts.append(BatchShard(axis, rows.outer, keep_numbers and rows.numbered))
        return layouts

    def place(self, outer: Dim) -> list[BatchLayout]:
        shape = self.step.outputs[0].shape
        axis = self.batch.axis(shape)
        if axis is None or not self.batch.fits(shape[axis], outer):
            raise MixesRows
        return [BatchShard(axis, outer)]


def apply(site: Site) -> list[BatchLayout]:
    """The layouts of a step's outputs. Raises `MixesRows` or `NoRule`."""
    step = site.step
    if any(site.layouts.get(slot.id) in (PARTIAL_SUM, PARTIAL_MEAN) for slot in step.inputs):
        return _combine_totals(site)
    axes = [site.batch.axis(slot.shape) for slot in (*step.inputs, *step.outputs)]
    if not site.split and all(axis is None for axis in axes):
        return [REPLICATE] * len(step.outputs)
    if found := _RULES.find(step.op):
        return found(site)
    if is_elementwise(step):
        return site.carry()
    raise NoRule


def covers(step: AtenCall) -> bool:
    return bool(_RULES.find(step.op)) or is_elementwise(step)


def is_elementwise(step: AtenCall) -> bool:
    """Whether each element of a result follows from the inputs' elements at its place."""
    is_tagged = step.op.namespace == "aten" and torch.Tag.pointwise in step.op.tags
    return is_tagged or _RULES.find(step.op) is _elementwise


def named_axes(step: AtenCall) -> set[int]:
    """The axes of the first input that a step works along; naming none means all."""
    rank = max(len(step.inputs[0].shape), 1)
    return {axis % rank for axis in step.named_axes} or set(range(rank))


def names_its_axes(step: AtenCall) -> bool:
    return _RULES.find(step.op) is _along_axes


def core_axes(step: AtenCall) -> dict[str, set[int]] | None:
    """For each input, the axes that a step works across. It loops over the others."""
    inputs = set(map(id, step.inputs))
    tensors = {name: item for name, item in step.arguments.items() if id(item) in inputs}
    if names_its_axes(step):
        return dict.fromkeys(tensors, named_axes(step))
    if (core := _CORES.find(step.op)) is None:
        return None
    axes = {}
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        count = core.get(name, rank)
        count = count(step.arguments) if callable(count) else count
        axes[name] = set(range(1 if count < 0 else max(rank - count, 0), rank))
    return axes


def _combine_totals(site: Site) -> list[BatchLayout]:
    """A total stays one when it is scaled or added to its like, as in label smoothing."""
    step = site.step
    first, *others = layouts = [site.layouts.get(slot.id, REPLICATE) for slot in step.inputs]
    copies = step.name in ("to_copy", "view", "squeeze", "unsqueeze", "detach", "clone", "neg")
    scales = (
        step.name in ("mul", "div") and set(others) <= {REPLICATE} and not site["rounding_mode"]
    )
    adds = step.name in ("add", "sub") and layouts == [first, first]
    if first not in (PARTIAL_SUM, PARTIAL_MEAN) or not (copies or scales or adds):
        raise MixesRows
    return [first]


def uses_batch_as_number(step: AtenCall, batch: BatchSize) -> bool:
    return batch.varies([v for key, v in step.arguments.items() if key not in _SIZE_ARGUMENTS])


def uses_batch_as_size(step: AtenCall, batch: BatchSize) -> bool:
    return batch.varies([v for key, v in step.arguments.items() if key in _SIZE_ARGUMENTS])


@rule("alias clone detach permute squeeze t _to_copy transpose unsqueeze lift_fresh")
def _moves_axes(site: Site) -> list[BatchLayout]:
    return site.carry(keep_numbers=site.step.outputs[0].dtype != torch.bool)


@rule(
    "copy fill zero masked_fill where floor_divide rsub native_dropout bernoulli normal uniform "
    "poisson _standard_gamma rrelu_with_noise exponential binomial random cauchy geometric "
    "log_normal rand_like randn_like randint_like zeros_like ones_like full_like empty_like "
    "gelu hardswish hardsigmoid hardtanh leaky_relu log_sigmoid_forward softplus elu celu mish "
    "hardshrink softshrink threshold _prelu_kernel complex polar _conj _neg_view "
    "fake_quantize_per_tensor_affine_cachemask"
)
def _elementwise(site: Site) -> list[BatchLayout]:
    return site.carry()


@rule("view_as_real view_as_complex")
def _pairs_numbers(site: Site) -> list[BatchLayout]:
    return site.carry()


@rule(
    "empty zeros ones full rand randn randint empty_strided new_empty new_zeros new_ones new_full"
)
def _fills(site: Site) -> list[BatchLayout]:
    shape = site.step.outputs[0].shape
    if (axis := site.batch.axis(shape)) is None:
        return [REPLICATE]
    alike = [r.outer for s, r in site.split if site.batch.equal(s.shape[r.axis], shape[axis])]
    return site.place(alike[0] if alike else 1)


@rule("arange")
def _arange(site: Site) -> list[BatchLayout]:
    counts = site["start"] in (None, 0) and site["step"] in (None, 1)
    if not counts or not site.batch.equal(site.step.outputs[0].shape[0], site.batch.symbol):
        raise MixesRows
    return [BatchShard(0, numbered=True)]


@rule("_grouped_mm masked_scatter histc bincount")
def _counts_through_rows(site: Site) -> list[BatchLayout]:
    """These count through all rows, which watching them would find too, at greater cost."""
    raise MixesRows


@rule("expand")
def _expand(site: Site) -> list[BatchLayout]:
    return site.carry(keep_numbers=True) if site.split else site.place(1)


@rule("repeat")
def _repeat(site: Site) -> list[BatchLayout]:
    if not site.split:
        return site.place(1)
    ((slot, rows),) = site.split
    times = site["repeats"][rows.axis - len(slot.shape)]
    if site.batch.varies(times):
        raise MixesRows
    return site.place(rows.outer * getattr(times, "expr", times))


@rule("view _unsafe_view reshape _reshape_alias")
def _view(site: Site) -> list[BatchLayout]:
    """The count of elements that lie before the batch in row-major order cannot change."""
    shape = site.step.outputs[0].shape
    if not site.split or (axis := site.batch.axis(shape)) is None:
        raise MixesRows
    ((slot, rows),) = site.split
    before = sympy.Mul(*slot.shape[: rows.axis], rows.outer) / sympy.Mul(*shape[:axis])
    outer = 1 if site.batch.equal(before, 1) else before
    return [replace(site.place(outer)[0], numbered=rows.numbered)]  # type: ignore[type-var]


@rule(
    "_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk "
    "kthvalue select unbind split split_with_sizes unsafe_split unsafe_split_with_sizes flip roll "
    "unfold diagonal glu argmax argmin max min amax amin aminmax any all prod nansum count_nonzero "
    "var std var_mean std_mean median nanmedian mode logsumexp norm linalg_vector_norm "
    "linalg_cross _fft_r2c _fft_c2c _fft_c2r select_scatter slice_scatter diagonal_scatter"
)
def _along_axes(site: Site) -> list[BatchLayout]:
    if is_elementwise(site.step):  # as `max` of two tensors is
        return site.carry()
    rows = site.rows(site.step.inputs[0])
    if not rows or rows.axis in site.named_axes():
        raise MixesRows
    return site.carry()


@rule("slice")
def _slice(site: Site) -> list[BatchLayout]:
    rows = site.rows(site["self"])
    if rows and rows.axis in site.named_axes():
        whole = site["start"] in (None, 0) and site["step"] == 1
        if not whole:
            raise MixesRows
    return site.carry(keep_numbers=True)


@rule("sum mean")
def _total(site: Site) -> list[BatchLayout]:
    ((_, rows),) = site.split
    if rows.axis not in site.named_axes():
        return site.carry()
    return [PARTIAL_SUM if site.step.name == "sum" else PARTIAL_MEAN]


@rule(LOSSES)
def _loss(site: Site) -> list[BatchLayout]:
    if site["reduction"] == 0:
        return site.carry()
    Site(site.step._replace(outputs=site.step.inputs[:1]), site.layouts, site.batch).carry()
    return [PARTIAL_MEAN if site["reduction"] == 1 else PARTIAL_SUM]


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(site: Site) -> list[BatchLayout]:
    scores = site.rows(site["self"])
    if not scores or scores.axis == 1 or site.rows(site["weight"]) or site["reduction"] == 1:
        raise MixesRows
    per_target = Site(site.step._replace(outputs=(site["target"],)), site.layouts, site.batch)
    (rows,) = per_target.carry()
    return [rows if site["reduction"] == 0 else PARTIAL_SUM, PARTIAL_SUM]


@rule("cat stack")
def _cat(site: Site) -> list[BatchLayout]:
    if len(site.split) < len(site.step.inputs):
        raise MixesRows
    if site.step.name == "stack" or site.split[0][1].axis not in site.named_axes():
        return site.carry()
    blocks = [slot.shape[rows.axis] / rows.outer for slot, rows in site.split]
    if not all(site.batch.equal(block, blocks[0]) for block in blocks):
        raise MixesRows
    return site.place(sum(rows.outer for _, rows in site.split))


@rule("gather scatter scatter_add scatter_reduce")
def _gather(site: Site) -> list[BatchLayout]:
    index, source = site.rows(site["index"]), site.rows(site["self"])
    looks_up = site.step.name == "gather" and index and not source
    if looks_up and index and index.axis in site.named_axes():
        return site.carry()
    if (
        not index
        or {r.axis for _, r in site.split} != {index.axis}
        or index.axis in site.named_axes()
    ):
        raise MixesRows
    if len(site.split) < len(site.step.inputs):
        raise MixesRows
    return site.carry()


@rule("index_select index_add index_copy index_fill index_reduce")
def _index_select(site: Site) -> list[BatchLayout]:
    if site.step.name == "index_select" and not site.rows(site["self"]):
        return site.carry()
    if site.rows(site["index"]):
        raise MixesRows
    return _along_axes(site)


@rule("index _unsafe_index index_put _unsafe_index_put _index_put_impl")
def _index(site: Site) -> list[BatchLayout]:
    """The batch axis is left alone, or masked row by row, or indexed by its own row numbers."""
    rows, axis, puts = site.rows(site["self"]), 0, site["values"] is not None
    if puts and not rows:
        raise MixesRows
    for index in site["indices"]:
        is_mask = index is not None and index.dtype == torch.bool
        span = len(index.shape) if is_mask else 1
        if rows and index is not None and axis <= rows.axis < axis + span:
            own = site.rows(index)
            masks = is_mask and own and own.axis == rows.axis - axis
            broadcasts = puts and len(site["values"].shape) <= len(site["self"].shape) - span
            one_each = site.batch.equal(site["self"].shape[rows.axis], site.batch.symbol)
            if not (masks and broadcasts) and not (own and own.numbered and one_each):
                raise MixesRows
            if site["indices"].count(index) > 1:  # row numbers that also index another axis
                raise MixesRows
            if not is_mask and not puts:  # the result has the index's rows, however many each
                others = {key: x for key, x in site.layouts.items() if key != site["self"].id}
                return Site(site.step, others, site.batch).carry()
            break
        axis += span
    else:
        if rows and any(map(site.rows, site["indices"])):
            raise MixesRows
    return site.carry()


def _loops_over_leading_axes(site: Site) -> list[BatchLayout]:
    core = core_axes(site.step) or {}
    loops = {name: site[name].shape[: min(axes, default=None)] for name, axes in core.items()}
    for name, shape in loops.items():
        if rows := site.rows(site[name]):
            back = rows.axis - len(shape)
            shared = (s for other, s in loops.items() if not site.rows(site[other]))
            # An input without rows has to broadcast. Heads in groups would go by position.
            if back >= 0 or any(len(s) >= -back and s[back] != 1 for s in shared):
                raise MixesRows
    return site.carry()


def _leading(names: str, **core: int | Callable[[Mapping[str, Any]], int]) -> None:
    """Operations on the last `core` axes of each input; -1 leaves only the first axis free."""
    _CORES.register(names)(core)
    rule(names)(_loops_over_leading_axes)


def _bilinear_features(given: Mapping[str, Any]) -> int:
    """`F.bilinear` sums over the features; its backward pass has other uses for the kernel."""
    return 1 if list(given["sumdim"]) == [2, 3] else _ALL_AXES


def _unreduced(core: int, given: Mapping[str, Any]) -> int:
    return core if given["reduction"] == 0 else _ALL_AXES


_leading("convolution _convolution native_group_norm channel_shuffle", input=-1, self=-1)
_leading("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", input=-1, self=-1, grid=-1)
_leading("affine_grid_generator cudnn_affine_grid_generator", theta=-1)
_leading("native_layer_norm _fused_rms_norm", input=lambda given: len(given["normalized_shape"]))
_leading("constant_pad_nd", self=lambda given: _padded_axes(given["pad"]))
_leading("bucketize isin", self=0, elements=0)
_leading(
    "searchsorted",
    sorted_sequence=1,
    sorter=1,
    self=lambda given: int(len(given["sorted_sequence"].shape) > 1),
)
_leading("multinomial diag_embed _sample_dirichlet", self=1)
_leading("reflection_pad1d replication_pad1d", self=1)
_leading(
    "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d tril triu "
    "avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d max_unpool2d "
    "reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d "
    "upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa col2im",
    self=2,
    indices=2,
)
_leading(
    "avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices adaptive_max_pool3d max_unpool3d "
    "reflection_pad3d replication_pad3d upsample_nearest3d _upsample_nearest_exact3d "
    "upsample_trilinear3d im2col pixel_shuffle pixel_unshuffle",
    self=3,
    indices=3,
)
_leading(
    "linalg_inv_ex linalg_cholesky_ex cholesky_inverse _linalg_det _linalg_slogdet _linalg_eigh "
    "linalg_eig _linalg_svd linalg_qr linalg_lu linalg_lu_factor_ex linalg_matrix_exp linalg_pinv",
    self=2,
    A=2,
)
_leading("linalg_solve_triangular cholesky_solve triangular_solve", self=2, A=2, B=2, input2=2)
_leading("_linalg_solve_ex", A=2, B=lambda given: min(len(given["B"].shape) - 1, 2) or 1)
_leading("_cdist_forward _euclidean_dist", x1=lambda given: _points(given["x2"]), x2=2)
_leading("_trilinear", i1=_bilinear_features, i3=_bilinear_features)
_leading("multi_margin_loss", self=partial(_unreduced, 1), target=partial(_unreduced, 0))
_leading("fractional_max_pool2d", self=3, random_samples=2)
_leading("linalg_lu_solve linalg_householder_product", LU=2, pivots=1, B=2, input=2, tau=1)
_leading("_int_mm _scaled_mm _weight_int8pack_mm", self=1, scale_a=1)
_leading("_thnn_fused_lstm_cell _thnn_fused_gru_cell", input_gates=1, hidden_gates=1, cx=1, hx=1)
_leading(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable",
    query=2,
    key=2,
    value=2,
    attn_mask=2,
    attn_bias=2,
)


def _points(others: InnerTensor) -> int:
    """Each point is compared with all the others, so against one list it stands alone."""
    return 1 if len(others.shape) == 2 else 2


@rule("embedding")
def _embedding(site: Site) -> list[BatchLayout]:
    if site.rows(site["weight"]) or site["scale_grad_by_freq"]:
        raise MixesRows
    return site.carry()


def _padded_axes(pad: Sequence[Any]) -> int:
    return max((i // 2 + 1 for i, amount in enumerate(pad) if amount != 0), default=0)


@rule("mm addmm bmm baddbmm mv addmv")
def _matmul(site: Site) -> list[BatchLayout]:
    left = site.step.inputs[-2]
    if (rows := site.rows(left)) and rows.axis == len(left.shape) - 1:
        raise MixesRows  # the product sums over the batch
    return site.carry()


@rule(BATCH_NORMS)
def _batch_norm(site: Site) -> list[BatchLayout]:
    rows = site.rows(site["input"])
    if rows and rows.axis == 1:  # instance norm, which folds the batch into the channels
        return site.carry()
    if site["training"] or not rows:
        raise MixesRows
    return [rows] + [REPLICATE] * (len(site.step.outputs) - 1)
