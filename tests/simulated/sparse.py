"""Sparse COO tensors. Their arithmetic goes through the host, so it counts as a host wait."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_library = torch.library.Library("aten", "IMPL")
# The CPU's kernels for these only handle a tensor's indices and values, so they suit any device.
_STRUCTURAL = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty"),
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "_dimI"),
    *("_dimV", "is_coalesced", "_coalesced_", "clone", "copy_", "copy_sparse_to_sparse_", "zero_"),
    *("empty_like", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"),
}


def register():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        namespace, _, qualified = name.partition("::")
        packet, _, overload = qualified.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernel = _as_on_cpu if packet in _STRUCTURAL else _through_host
            _library.impl(op, partial(kernel, op), "SparsePrivateUse1")


def _as_on_cpu(op, *args, **kwargs):
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
    device = kwargs.get("device") or args[0].device
    with torch.sim.device(device if device.type == "sim" else None):
        return op.redispatch(keys, *args, **kwargs)


def _through_host(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
    host_args, host_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    result = op(*host_args, **host_kwargs)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]).copy_(result)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(*devices), result)
