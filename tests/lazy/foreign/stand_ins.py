"""CPU stand-ins for the packages of flash attention, with their signatures.

A real kernel checks nothing, and reads out of bounds. These note each inconsistent call in
`FAULTS`, where the undoing of a probe does not reach, and fail.
"""

import ctypes
import itertools
import types

import torch
import torch.nn.functional as F

FAULTS = ctypes.c_long()


def _require(condition):
    FAULTS.value += not condition
    assert condition, "a kernel was given inconsistent arguments"


def _attend(q, k, v, causal, slopes):
    """For one sequence. The causal mask is aligned to the end."""
    distance = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    bias = torch.zeros(distance.shape).masked_fill((distance < 0) & causal, -torch.inf).to(q)
    if slopes is not None:
        bias = bias - slopes[:, None, None] * distance.abs().to(q)
    heads = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads, bias, enable_gqa=True).transpose(0, 1)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, alibi_slopes=None):
    q.data_ptr()  # as a kernel does, so this cannot be traced
    slopes = [None] * len(q) if alibi_slopes is None else alibi_slopes
    _require(len(q) == len(k) == len(v) == len(slopes) > 0)
    return torch.stack(list(map(_attend, q, k, v, [causal] * len(q), slopes)))


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
):
    q.data_ptr()
    _require(len(cu_seqlens_q) == len(cu_seqlens_k) and len(k) == len(v))
    for x, offsets, longest in (q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k):
        _require(offsets.dtype == torch.int32 and offsets.device == x.device)
        _require(offsets[0] == 0 and offsets[-1] == len(x) and offsets.diff().max() == longest)
    spans = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    pairs = zip(*spans, strict=True)
    return torch.cat([_attend(q[a:b], k[c:d], v[c:d], causal, None) for (a, b), (c, d) in pairs])


def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, causal=False):
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(*qkv.unbind(1), *lengths, causal=causal)


def flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(q, *kv.unbind(1), *lengths)


class IndexPutFirstAxis(torch.autograd.Function):
    __module__ = "flash_attn.bert_padding"

    @staticmethod
    def forward(ctx, values, indices, length):
        ctx.save_for_backward(indices)
        return values.new_zeros(length, *values.shape[1:]).index_put_((indices,), values)

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.saved_tensors[0]], None, None


index_put_first_axis = IndexPutFirstAxis.apply


def pad_input(hidden_states, indices, batch, seqlen):
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, -1))


def flash_attn_package():
    package = types.ModuleType("flash_attn")
    vars(package).update({name: f for name, f in globals().items() if name.endswith("_func")})
    return package
