"""The table that gives each operator its axis rule.

To add an operator, add a line at the end of this file. That gives it micro-batches:

    register("mylib::gelu", Pointwise())
    register("mylib::softmax", Along())                  # works along its `dim` argument
    register("mylib::inverse", Batched(x=2))             # works on the last two axes of `x`
    register("mylib::project", Einsum("x: ... k, weight: n k -> ... n"))

A name without a namespace is ATen's. Most composite operators need no rule, since the tracer sees
the operators that they call. A rule is trusted, for the backward pass too: a wrong one gives wrong
results. `tests/ir/operator_oracle.py` checks the ATen rules against numbers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fxpipe._torch import compat
from fxpipe.ir.axis_rules.axis_map import AxisRule, Reduction, named_axes
from fxpipe.ir.axis_rules.einsum import Einsum
from fxpipe.ir.axis_rules.kinds import (
    ALL_BUT_FIRST,
    AdvancedIndex,
    Along,
    Arange,
    AxisCount,
    Batched,
    BatchNorm,
    ByArguments,
    Concat,
    Copy,
    DiagonalEmbed,
    Expand,
    Fill,
    Gather,
    Permute,
    Pointwise,
    Scatter,
    Slice,
    Stack,
    Tile,
    Whole,
)
from fxpipe.ir.axis_rules.operator_table import OperatorTable
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.graph import AtenCall

Arguments = Mapping[str, Any]

AXIS_RULES: OperatorTable[AxisRule] = OperatorTable()
_TAGGED_POINTWISE = Pointwise(tensor_parallel=True)


def register(names: str, rule: AxisRule) -> None:
    """Gives a rule to one operator, or to several with spaces between their names."""
    AXIS_RULES.register(names)(rule)


def rule_for(op: compat.OpOverload) -> AxisRule | None:
    """An operator's rule. ATen's `pointwise` tag stands for one, as on `max` of two tensors."""
    rule = AXIS_RULES.find(op)
    if rule and op.namespace != "aten":  # ATen's operators share rules, which a test checks
        _check_argument_names(op, rule)
    return _TAGGED_POINTWISE if _is_tagged_pointwise(op) and not isinstance(rule, Copy) else rule


def is_pointwise(call: AtenCall) -> bool:
    """Whether each element of a result follows from the inputs' elements at its place."""
    return _is_tagged_pointwise(call.op) or isinstance(AXIS_RULES.find(call.op), Pointwise)


def names_its_axes(call: AtenCall) -> bool:
    """Whether the core axes of a call are those that its `dim` argument names."""
    return isinstance(AXIS_RULES.find(call.op), Along)


def core_axes(call: AtenCall) -> dict[str, set[int]] | None:
    """The axes that an `Along` or `Batched` operator works across, for each tensor argument.

    Unlike `axis_map`, this also takes a call that holds real tensors, and has no outputs yet.
    """
    rule, inputs = AXIS_RULES.find(call.op), set(map(id, call.inputs))
    ranks = {name: len(item.shape) for name, item in call.arguments.items() if id(item) in inputs}
    if isinstance(rule, Along):
        return dict.fromkeys(ranks, named_axes(call))
    if isinstance(rule, Batched):
        return {
            name: set(range(rule.leading_count(call, name, rank), rank))
            for name, rank in ranks.items()
        }
    return None


def _check_argument_names(op: compat.OpOverload, rule: AxisRule) -> None:
    names = [argument.name for argument in compat.schema(op).arguments]
    if unknown := rule.argument_names.difference(names):
        raise ValueError(
            f"The axis rule of {op} names the argument {min(unknown)!r}, which the operator does "
            f"not have. Its arguments are {', '.join(names)}."
        )


def _is_tagged_pointwise(op: compat.OpOverload) -> bool:
    """Only ATen's tags are trusted."""
    return op.namespace == "aten" and torch.Tag.pointwise in op.tags


# Pointwise operators that ATen does not tag as such in every overload and release

register(
    "copy fill zero masked_fill where rsub native_dropout bernoulli rand_like randn_like "
    "zeros_like ones_like full_like empty_like gelu hardswish hardsigmoid hardtanh leaky_relu "
    "softplus elu mish",
    Pointwise(tensor_parallel=True),
)
register(
    "floor_divide normal uniform poisson _standard_gamma rrelu_with_noise exponential binomial "
    "random cauchy geometric log_normal randint_like log_sigmoid_forward celu hardshrink "
    "softshrink threshold _prelu_kernel complex polar _conj _neg_view "
    "fake_quantize_per_tensor_affine_cachemask",
    Pointwise(),
)

# Making tensors, and moving their elements

register("empty zeros ones full rand randn randint empty_strided", Fill())
register("new_empty new_zeros new_ones new_full", Fill())
register("arange", Arange())
register("alias clone detach _to_copy lift_fresh", Copy(tensor_parallel=True))
register("expand", Expand(tensor_parallel=True))
register("repeat", Tile())
register("permute transpose t", Permute(tensor_parallel=True))
register(
    "view _unsafe_view reshape _reshape_alias squeeze unsqueeze view_as_real view_as_complex",
    Reshape(tensor_parallel=True),
)
register("slice", Slice(tensor_parallel=True))
register("cat", Concat(tensor_parallel=True))
register("stack", Stack(tensor_parallel=True))
register("diag_embed", DiagonalEmbed())

# Along named axes

register("sum", Along(Reduction.SUM, tensor_parallel=True))
register("mean", Along(Reduction.MEAN, tensor_parallel=True))
register(
    "_softmax_backward_data _log_softmax_backward_data "
    "_softmax _log_softmax _safe_softmax cumsum select unbind split split_with_sizes unsafe_split "
    "flip roll glu amax amin max min var std var_mean logsumexp linalg_vector_norm",
    Along(tensor_parallel=True),
)
register(
    "cumprod cummax cummin logcumsumexp sort topk kthvalue unsafe_split_with_sizes unfold diagonal "
    "argmax argmin aminmax any all prod nansum count_nonzero std_mean median nanmedian mode norm "
    "linalg_cross _fft_r2c _fft_c2c _fft_c2r select_scatter slice_scatter diagonal_scatter",
    Along(),
)

# Indexing


def _embedding(given: Arguments) -> AxisRule:
    if given["scale_grad_by_freq"]:  # the gradient counts each index among all the others
        return Einsum("weight: _ d -> ... d")
    return Einsum("weight: _ d, indices: ... -> ... d")


register("embedding", ByArguments(_embedding, tensor_parallel=True))
register("gather index_select", Gather())
register("scatter scatter_add scatter_reduce", Scatter())
register("index_add index_copy index_fill index_reduce", Along())
register("index _unsafe_index index_put _unsafe_index_put _index_put_impl", AdvancedIndex())
# These count through all of their input. A probe would find that too, at greater cost.
register("_grouped_mm masked_scatter histc bincount", Whole())

# Matrix products


def _product(formula: str, tensor_parallel: bool = True) -> AxisRule:
    return Einsum(formula, reduce={"k": Reduction.CONTRACTION}, tensor_parallel=tensor_parallel)


register("mm", _product("self: m k, mat2: k n -> m n"))
register("addmm", _product("self: m n, mat1: m k, mat2: k n -> m n"))
register("bmm", _product("self: b m k, mat2: b k n -> b m n"))
register("baddbmm", _product("self: b m n, batch1: b m k, batch2: b k n -> b m n"))
register("mv", _product("self: m k, vec: k -> m", tensor_parallel=False))
register("addmv", _product("self: m, mat: m k, vec: k -> m", tensor_parallel=False))
register("_int_mm _scaled_mm _weight_int8pack_mm", Batched(self=1, scale_a=1))

# Layers


def _bilinear(given: Arguments) -> int:
    """`F.bilinear` sums over the features. Its backward pass has other uses for the kernel."""
    return 1 if list(given["sumdim"]) == [2, 3] else _ALL_AXES


_ALL_AXES = 64  # more than any tensor has
BATCH_NORMS = (
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "cudnn_batch_norm miopen_batch_norm"
)
register(BATCH_NORMS, BatchNorm())
register(
    "native_layer_norm _fused_rms_norm",
    Batched(input=lambda given: len(given["normalized_shape"]), tensor_parallel=True),
)
register("convolution _convolution native_group_norm", Batched(input=ALL_BUT_FIRST))
register("_trilinear", Batched(i1=_bilinear, i3=_bilinear))
register(
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell", Batched(input_gates=1, hidden_gates=1, cx=1, hx=1)
)
register(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable",
    Batched(query=2, key=2, value=2, attn_mask=2, attn_bias=2, results=2),
)

# Padding, pooling and resampling


def _padded_axes(given: Arguments) -> int:
    return max((i // 2 + 1 for i, amount in enumerate(given["pad"]) if amount != 0), default=0)


register("constant_pad_nd", Batched(self=_padded_axes))
register("reflection_pad1d replication_pad1d", Batched(self=1))
register(
    "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d "
    "avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d max_unpool2d "
    "reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d "
    "upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa col2im",
    Batched(self=2, indices=2),
)
register(
    "avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices adaptive_max_pool3d max_unpool3d "
    "reflection_pad3d replication_pad3d upsample_nearest3d _upsample_nearest_exact3d "
    "upsample_trilinear3d im2col pixel_shuffle pixel_unshuffle",
    Batched(self=3, indices=3),
)
register("fractional_max_pool2d", Batched(self=3, random_samples=2))
register(
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler channel_shuffle",
    Batched(input=ALL_BUT_FIRST, self=ALL_BUT_FIRST, grid=ALL_BUT_FIRST),
)
register("affine_grid_generator cudnn_affine_grid_generator", Batched(theta=ALL_BUT_FIRST))

# Searching and sampling


def _sought_values(given: Arguments) -> int:
    """With several sequences, the last axis of the values belongs to one sequence."""
    return 1 if len(given["sorted_sequence"].shape) > 1 else 0


register("bucketize isin", Batched(self=0, elements=0))
register("searchsorted", Batched(sorted_sequence=1, sorter=1, self=_sought_values))
register("multinomial _sample_dirichlet", Batched(self=1))

# Linear algebra


def _right_hand_side(given: Arguments) -> int:
    """`solve` takes `B` for vectors if its shape allows that, and otherwise for matrices."""
    return 1 if tuple(given["B"].shape) == tuple(given["A"].shape[:-1]) else 2


def _points(given: Arguments) -> int:
    """Each point of `x1` is compared with all of `x2`, so against one list it stands alone."""
    return 1 if len(given["x2"].shape) == 2 else 2


register(
    "tril triu linalg_inv_ex linalg_cholesky_ex cholesky_inverse _linalg_det _linalg_slogdet "
    "_linalg_eigh linalg_eig _linalg_svd linalg_qr linalg_lu linalg_lu_factor_ex "
    "linalg_matrix_exp linalg_pinv",
    Batched(self=2, A=2),
)
register(
    "linalg_solve_triangular cholesky_solve triangular_solve", Batched(self=2, A=2, B=2, input2=2)
)
register("_linalg_solve_ex", Batched(A=2, B=_right_hand_side))
register("linalg_lu_solve", Batched(LU=2, pivots=1, B=2))
register("linalg_householder_product", Batched(input=2, tau=1))
register("_cdist_forward _euclidean_dist", Batched(x1=_points, x2=2))

# Losses

_NO_REDUCTION, _MEAN, _SUM = range(3)  # the values of ATen's `reduction` argument


def _pointwise_loss(given: Arguments) -> AxisRule:
    if given["reduction"] == _NO_REDUCTION:
        return Pointwise()
    reduction = Reduction.MEAN if given["reduction"] == _MEAN else Reduction.SUM
    formula = "self: ..., target: ..., weight: ..., pos_weight: ... ->"
    return Einsum(formula, reduce={"...": reduction})


def _nll_loss(given: Arguments) -> AxisRule:
    """Its second result is the targets' total weight, by which a mean is divided."""
    if given["reduction"] == _MEAN or len(given["self"].shape) < 2:
        return Whole()
    losses = "n ..." if given["reduction"] == _NO_REDUCTION else ""
    summed = dict.fromkeys(["n", "..."], Reduction.SUM)
    return Einsum(f"self: n _ ..., target: n ... -> {losses},", reduce=summed)


def _unless_reduced(count: int) -> AxisCount:
    return lambda given: count if given["reduction"] == _NO_REDUCTION else _ALL_AXES


POINTWISE_LOSSES = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
register(POINTWISE_LOSSES, ByArguments(_pointwise_loss))
register("nll_loss_forward nll_loss2d_forward", ByArguments(_nll_loss))
register("multi_margin_loss", Batched(self=_unless_reduced(1), target=_unless_reduced(0)))

# Composite operators, which lazy execution records whole


def _matmul(given: Arguments) -> AxisRule:
    left, right = (len(given[name].shape) > 1 for name in ("self", "other"))
    if left and right:
        return _product("self: ... m k, other: ... k n -> ... m n")
    if right:
        return _product("self: k, other: ... k n -> ... n")
    return _product("self: ... k, other: k -> ...")


def _linear(given: Arguments) -> AxisRule:
    is_plain = len(given["weight"].shape) == 2 and len(getattr(given["bias"], "shape", ())) < 2
    return Batched(input=1) if is_plain else Whole()


def _cross_entropy(given: Arguments) -> AxisRule:
    """The mean for class indices is divided by a count that depends on them."""
    has_probabilities = given["target"].dtype.is_floating_point
    if len(given["self"].shape) < 2 or (given["reduction"] == _MEAN and not has_probabilities):
        return Whole()
    target = "n _ ..." if has_probabilities else "n ..."
    if given["reduction"] == _NO_REDUCTION:
        return Einsum(f"self: n _ ..., target: {target} -> n ...")
    reduction = Reduction.MEAN if given["reduction"] == _MEAN else Reduction.SUM
    reduced = dict.fromkeys(["n", "..."], reduction)
    return Einsum(f"self: n _ ..., target: {target} ->", reduce=reduced)


def _recurrent(given: Arguments) -> AxisRule:
    if "batch_sizes" in given:  # a packed sequence
        return Whole()
    sequence = "n _ _" if given["batch_first"] else "_ n _"
    states = ", _ n _" * (len(given["hx"]) if isinstance(given["hx"], list | tuple) else 1)
    return Einsum(f"input: {sequence}, hx: _ n _ -> {sequence}{states}")


register("matmul", ByArguments(_matmul))
register("linear", ByArguments(_linear))
register("dropout", Pointwise())
register("layer_norm rms_norm", Batched(input=lambda given: len(given["normalized_shape"])))
register("group_norm", Batched(input=ALL_BUT_FIRST))
register("cross_entropy_loss", ByArguments(_cross_entropy))
register("lstm gru rnn_tanh rnn_relu", ByArguments(_recurrent))

# Operators of other libraries
