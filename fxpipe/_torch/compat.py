"""Every private name that fxpipe takes from torch, so that a new release breaks only this file.

`tests/_torch/test_compat.py` pins each behaviour that could change without an import failing.
"""

# ruff: noqa: F401  (the imports are for other modules)

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from types import CellType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules._functions import BackwardHookFunction
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils import _device, _foreach_utils, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_C: Any = torch._C

# Symbolic sizes

# Sympy and Dynamo take a second to load, so these are imported when the first of them is used.
_SLOW_IMPORTS = {
    "ConstantSource": "torch._dynamo.source",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes",
    "GuardOnDataDependentSymNode": "torch.fx.experimental.symbolic_shapes",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes",
    "FloorDiv": "torch.utils._sympy.functions",
    "PythonPrinter": "torch.utils._sympy.printers",
}

if TYPE_CHECKING:
    import sympy
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import (
        DimDynamic,
        GuardOnDataDependentSymNode,
        ShapeEnv,
    )
    from torch.utils._sympy.functions import FloorDiv
    from torch.utils._sympy.printers import PythonPrinter
else:

    def __getattr__(name: str) -> Any:
        if name not in _SLOW_IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        load_slow_imports()
        return globals()[name]


def load_slow_imports() -> None:
    """All at once, before a model's Python runs, so that no import happens in the middle of it."""
    for name, module in _SLOW_IMPORTS.items():
        globals()[name] = getattr(importlib.import_module(module), name)


def symbolic_expression(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    return size.node.expr


def is_unbacked(symbol: sympy.Symbol) -> bool:
    """Whether a size symbol stands for a number that was read from a tensor's data."""
    return symbol.name.startswith("u")


def assume(fact: torch.SymBool | bool) -> None:
    """Tells the shape environment that a symbolic condition holds, which adds a guard."""
    torch._check(fact)


# Modules

# A module calls this instance attribute, when set, in place of its hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
# The attributes in which a module keeps its children and its buffers.
SUBMODULES, BUFFERS = "_modules", "_buffers"
# Attributes of a module that torch or we replace as it runs, and that hold nothing of the user's.
BOOKKEEPING = {CALL_OVERRIDE, "_parameters", "_flat_weights", "_flat_weight_refs"}
# What `nn.MultiheadAttention` and `nn.Transformer` have in place of `reset_parameters`.
PRIVATE_INITIALISER = "_reset_parameters"
CALL_WITH_HOOKS = nn.Module._call_impl.__code__
GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module's hooks and `forward`, ignoring its `CALL_OVERRIDE`."""
    return module._call_impl(*args, **kwargs)


def has_backward_hooks(module: nn.Module) -> bool:
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def weight_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def submodule_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def share_members(module: nn.Module, source: nn.Module) -> None:
    """Makes `module` use the very dictionaries in which `source` keeps weights and children."""
    for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(module)[table] = vars(source)[table]


# Tensors and their storage

# What a tensor can be asked without reading its storage, beyond its public attributes.
METADATA_PROPERTIES = (
    "_version",
    "_cdata",
    "_base",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
)
METADATA_METHODS = ("_has_compatible_shallow_copy_type",)

make_subclass: Callable[[type, Tensor], Any] = Tensor._make_subclass
swap_contents = _C._swap_tensor_impl


def tensor_id(tensor: Tensor) -> int:
    """Identifies the C++ tensor behind a Python object."""
    return tensor._cdata


def storage_id(tensor: Tensor) -> int:
    """Identifies a tensor's storage, which its views share."""
    return tensor.untyped_storage()._cdata


def storage_of(tensor: Tensor) -> StorageWeakRef:
    """A hashable weak reference to a tensor's storage. Unlike an id, it is never reused."""
    return StorageWeakRef(tensor.untyped_storage())


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """The versions of those tensors that have one, which inference tensors do not."""
    return [version(tensor) for tensor in tensors if not tensor.is_inference()]


def user_counter(tensor: Tensor) -> Callable[[], int]:
    """Counts what refers to a tensor's storage. It is valid while the tensor lives."""
    return partial(_C._storage_Use_Count, storage_id(tensor))


def drop_storage(tensor: Tensor, message: str) -> None:
    """Frees a tensor's memory, after which any kernel that reads it raises `message`."""
    tensor.untyped_storage().resize_(0)
    _C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)


def uncoalesced_entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values. The public methods want them coalesced first."""
    return sparse._indices(), sparse._values()


def is_dtensor(tensor: Tensor) -> bool:
    """Checks without importing DTensor, which takes a second. None can exist before that."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def set_local(dtensor: Any, source: Any) -> None:
    """Gives a DTensor the local shard of another, without copying."""
    dtensor._local_tensor = source._local_tensor.detach()


def local_offsets(dtensor: Any) -> Sequence[int]:
    """Where a DTensor's local shard begins in the whole tensor."""
    (chunk,) = dtensor.__create_chunk_list__()
    return chunk.offsets


# Operators, function modes and dispatch modes

OPERATORS_MODULE = "torch._ops"  # whose `__call__` frames are calls to `torch.ops`
WARNING_DEPTH_ARGUMENT = "_stacklevel"  # which `F.softmax` and its relatives pass on
# These take sequence lengths that must stay on the CPU.
TAKES_CPU_LENGTHS = {
    torch._pack_padded_sequence,
    torch.lstm,
    torch.gru,
    torch.rnn_tanh,
    torch.rnn_relu,
}

factories = _device._device_constructors  # returns the functions that obey a default device
without_torch_function = _C.DisableTorchFunction
without_dispatch_modes = _C._DisableTorchDispatch
dispatch_depth: Callable[[], int] = _C._len_torch_dispatch_stack
is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor


def operator_of(item: Any) -> Any:
    """The operator that a custom operator's definition or packet stands for; or else the item."""
    if isinstance(item, torch.library.CustomOpDef):
        return item._opoverload
    return getattr(item, "default", item) if isinstance(item, OpOverloadPacket) else item


def schema(op: OpOverload) -> Any:
    return op._schema


def interceptors() -> list[Any]:
    """The dispatch modes and saved-tensor hooks in force, other than torch's own."""
    hooks = saved_tensor_hooks() or ()
    found = (*_python_dispatch._get_current_dispatch_mode_stack(), *hooks)
    return [each for each in found if not getattr(each, "__module__", "").startswith("torch.")]


def callers_modes() -> list[Any]:
    """This thread's function modes, and its dispatch modes other than torch's own tools."""
    dispatch = _python_dispatch._get_current_dispatch_mode_stack()
    foreign = (mode for mode in dispatch if not type(mode).__module__.startswith("torch."))
    return [*torch.overrides._get_current_function_mode_stack(), *foreign]


def push_mode(mode: Any) -> Callable[[], Any]:
    """Turns a mode on in this thread, without its `__enter__`. Returns what turns it off."""
    stack: Any = _python_dispatch if isinstance(mode, TorchDispatchMode) else torch.overrides
    stack._push_mode(mode)
    return stack._pop_mode


def inside_functorch() -> bool:
    return _C._functorch.maybe_current_level() is not None


def without_transforms(tensor: Tensor) -> Tensor:
    """The tensor that `torch.func` has wrapped in this one, or else the tensor itself."""
    while is_functorch_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def inside_forward_ad() -> bool:
    return forward_ad._current_level >= 0


grouped_mm = torch._grouped_mm  # what `F.grouped_mm` calls, and so what a function mode sees


def attention_backends() -> list[Any]:
    """The attention backends that are enabled, as `sdpa_kernel` takes them."""
    return torch.nn.attention._cur_sdpa_kernel_backends()


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` as `torch.compile` runs it. The public kernels copy to oneDNN's layout."""
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


# Recording calls below autograd, where composite operators are still whole

_Key = _C.DispatchKey
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}

below_autograd = _C._AutoDispatchBelowADInplaceOrView
# Inside it, views share their base's version counter, and writes advance it.
tracking_views = partial(_C._SetExcludeDispatchKeyGuard, _Key.ADInplaceOrView, False)
without_subclass_functions = _C.DisableTorchFunctionSubclass
disabled_torch_function = _C._disabled_torch_function_impl
push_dispatch_mode, pop_dispatch_mode = (
    _C._push_on_torch_dispatch_stack,
    _C._pop_torch_dispatch_stack,
)
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
refuse_data_pointer = _C._set_throw_on_mutable_data_ptr
# `nn.TransformerEncoder` asks this before it turns a padded batch into a nested tensor.
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
has_storage: Callable[[Tensor], bool] = _C._has_storage


def aten(name: str) -> OpOverload:
    """The operator named as in `add.Tensor` or `_to_copy`. Kernels' names are private too."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose autograd history a view shares, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_composite(op: OpOverload) -> bool:
    """Whether an operator is written in terms of others."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd)


def decompose(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs a composite operator's own kernel. `op.decompose` prefers the compiler's version."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def has_autocast_kernel(op: OpOverload, device_type: str) -> bool:
    key = _AUTOCAST_KEYS.get(device_type, "AutocastPrivateUse1")
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), getattr(_Key, key))


def set_geometry(wrapper: Tensor, shape: Any, stride: Any, offset: Any) -> None:
    """Changes the sizes and strides of a tensor that has no data."""
    with without_dispatch_modes(), _C._IncludeDispatchKeyGuard(_Key.Meta):
        wrapper.as_strided_(shape, stride, offset)


class UncompiledDispatchMode(TorchDispatchMode):
    """A mode for when compilation is off anyway, which saves turning it off at every call."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class DispatchState:
    """This thread's modes, dispatch keys and saved-tensor hooks, as they are now."""

    def __init__(self) -> None:
        self._keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        self._inference = torch.is_inference_mode_enabled()
        self._depths = dispatch_depth(), _C._len_torch_function_stack()
        self._hooks = saved_tensor_hooks()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Suspends whatever has been turned on since."""
        autograd = _C._autograd
        with ExitStack() as stack:
            while dispatch_depth() > self._depths[0]:
                stack.callback(push_dispatch_mode, pop_dispatch_mode(None))
            while _C._len_torch_function_stack() > self._depths[1]:
                stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
            while (hooks := saved_tensor_hooks()) not in (None, self._hooks):
                autograd._pop_saved_tensors_default_hooks()
                stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
            with torch.inference_mode(self._inference), _C._ForceDispatchKeyGuard(*self._keys):
                yield


# Autograd

saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)
after_backward = torch.autograd.Variable._execution_engine.queue_callback
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def back_propagate(tensors: tuple[Tensor, ...], grads: tuple[Tensor, ...], retain: bool) -> None:
    """`torch.autograd.backward`, without checks in Python that the engine makes again."""
    torch.autograd.Variable._execution_engine.run_backward(
        tensors, grads, retain, False, (), allow_unreachable=True, accumulate_grad=True
    )


next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """Each thread numbers the nodes that it adds to autograd's graph."""
    return node._sequence_nr()


def inside_custom_function() -> bool:
    """Whether a custom function's `forward` is running: autograd then turns forward mode off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


outside_custom_function = partial(forward_ad._set_fwd_grad_enabled, True)


def function_of(context: Any) -> type | None:
    """The custom function that an object is the `ctx` of, if it is one."""
    return getattr(type(context), "_forward_cls", None)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def checkpoint_region() -> object | None:
    """Identifies the `torch.utils.checkpoint` call that is running, if one is."""
    hooks = saved_tensor_hooks()
    inside = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if inside else None


# Optimizers, clipping and loss scaling

# Optimizers and clipping use their fast kernels only on the classes in these lists.
FOREACH_TYPE_LISTS = optimizer_foreach_types, _foreach_utils._foreach_supported_types

scale_all = torch._foreach_mul_


def total_norm_implementation() -> Callable[..., Tensor]:
    """The function inside the decorator of `get_total_norm`."""
    return inspect.unwrap(nn.utils.get_total_norm)


def total_norm_cell() -> CellType:
    """The closure cell through which `get_total_norm` calls its implementation."""
    (cell,) = nn.utils.get_total_norm.__closure__ or ()
    return cell


def is_clipping_by_norm(frame: FrameType) -> bool:
    """Whether a frame belongs to `torch.nn.utils.clip_grad_norm_`."""
    in_module = frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad"
    return in_module and frame.f_code.co_qualname.startswith("clip_grad_n")


def scaler_running_in(frame: FrameType) -> torch.amp.GradScaler | None:
    """The scaler, if a frame belongs to a method of `torch.amp.GradScaler`."""
    in_module = frame.f_globals.get("__name__") == "torch.amp.grad_scaler"
    return frame.f_locals.get("self") if in_module else None


def scaler_device(scaler: torch.amp.GradScaler) -> str:
    return scaler._device


class ExtensibleGradScaler(torch.amp.GradScaler):
    """Gives subclasses a public method to override in place of torch's `_unscale_grads_`."""

    def unscale_grads(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """Unscales the gradients, and returns a flag for each device that is set on overflow."""
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        return self.unscale_grads(*args, **kwargs)


# torch.compile

COMPILER_MODULES = ("torch._dynamo", "torch._inductor")
COMPILED_CALL_MODULE = "torch._dynamo.eval_frame"  # from which a compiled `forward` is called


def is_called_compiled() -> bool:
    """Whether the caller was reached through the result of `torch.compile`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def compiler_configs() -> tuple[Any, Any]:
    """The configuration modules of Dynamo and of AOTAutograd."""
    return torch._dynamo.config, torch._functorch.config


# Shortcuts for `fxpipe.kernels`. On small tensors a call's whole cost is the host's, and the code
# that `torch.compile` generates takes the same shortcuts.

# Allocates on the current GPU, from (shape, strides, dtype), without visiting the dispatcher.
# Builds of torch without GPU support may lack any of these three.
empty_on_gpu: Any = getattr(_C._dynamo.guards, "_empty_strided_cuda", None)
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def tensor_matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that as many other tensors differ from these in nothing but their memory."""
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check


def being_recorded() -> bool:
    """Whether a tracer, a transform or a CUDA graph needs to see the work as torch operations."""
    return (
        _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch.cuda._initialized and _C._cuda_isCurrentStreamCapturing())
    )


# Process groups


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def make_backend(
    transport: str, store: Any, name: str, rank: int, size: int, timeout: timedelta
) -> Any:
    """A process group of a registered backend, made outside torch's registry of groups."""
    c10d = torch.distributed.distributed_c10d
    if hasattr(c10d.Backend, "_ensure_backend_registered"):
        c10d.Backend._ensure_backend_registered(transport)
    if (plugin := c10d.Backend._plugins.get(transport.upper())) is None:  # built in, as XCCL was
        return getattr(c10d, f"ProcessGroup{transport.upper()}")(store, rank, size)
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options: Any = c10d._DistributedBackendOptions()
    options.store = store
    options.group_id = name
    options.timeout = timeout
    options.group_rank, options.group_size = rank, size
    return plugin.creator_fn(options, None)


def set_group_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def group_has_failed(group: Any, device: torch.device) -> bool:
    """Whether a group has met an error that none of its calls has raised yet."""
    registered = type(group) is torch.distributed.ProcessGroup
    backend = group._get_backend(device) if registered else group
    success = _C._distributed_c10d.ErrorType.SUCCESS
    return hasattr(backend, "get_error") and backend.get_error() != success


def abort_registered_groups() -> None:
    torch.distributed.distributed_c10d._abort_process_group()
