"""Every private name that fxpipe takes from torch, so that a new release breaks one file."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils import _python_dispatch
from torch.utils._device import _device_constructors as factories
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "ConstantSource",
    "DataDependentOutputException",
    "DimDynamic",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "ShapeEnv",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "factories",
    "tree_leaves",
]

# A module calls this instance attribute, when set, in place of its hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
# Attributes of a module that torch or we replace as it runs, and that hold nothing of the user's.
BOOKKEEPING = {CALL_OVERRIDE, "_parameters", "_flat_weights", "_flat_weight_refs"}
CALL_WITH_HOOKS = nn.Module._call_impl.__code__
GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)

# These take sequence lengths that must stay on the CPU.
TAKES_CPU_LENGTHS = {
    torch._pack_padded_sequence,
    torch.lstm,
    torch.gru,
    torch.rnn_tanh,
    torch.rnn_relu,
}

without_torch_function = torch._C.DisableTorchFunction
dispatch_depth = torch._C._len_torch_dispatch_stack
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
make_subclass: Callable[[type, Tensor], Any] = Tensor._make_subclass
without_dispatch_modes = torch._C._DisableTorchDispatch
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
swap_contents = torch._C._swap_tensor_impl
scale_all = torch._foreach_mul_
after_backward = torch.autograd.Variable._execution_engine.queue_callback
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def inside_custom_function() -> bool:
    """Autograd turns forward-mode gradients off while a custom function's `forward` runs."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def has_backward_hooks(module: nn.Module) -> bool:
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def weight_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def submodule_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def share_members(module: nn.Module, source: nn.Module) -> None:
    for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(module)[table] = vars(source)[table]


def tensor_id(tensor: Tensor) -> int:
    return tensor._cdata


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def schema(op: OpOverload) -> Any:
    return op._schema


def checkpoint_region() -> object | None:
    """Identifies the `torch.utils.checkpoint` call that is running, if one is."""
    hooks = saved_tensor_hooks()
    inside = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if inside else None


def interceptors() -> list[Any]:
    """The dispatch modes and saved-tensor hooks in force, other than torch's own."""
    hooks = saved_tensor_hooks() or ()
    found = (*_get_current_dispatch_mode_stack(), *hooks)
    return [each for each in found if not getattr(each, "__module__", "").startswith("torch.")]


def callers_modes() -> list[Any]:
    """This thread's function modes, and its dispatch modes other than torch's own tools."""
    dispatch = _get_current_dispatch_mode_stack()
    foreign = (mode for mode in dispatch if not type(mode).__module__.startswith("torch."))
    return [*torch.overrides._get_current_function_mode_stack(), *foreign]


def push_mode(mode: Any) -> Callable[[], Any]:
    """Turns on in this thread a mode that another has entered. Returns what turns it off."""
    stack: Any = _python_dispatch if isinstance(mode, TorchDispatchMode) else torch.overrides
    stack._push_mode(mode)
    return stack._pop_mode


def attention_backends() -> list[Any]:
    """Those that are enabled, as `sdpa_kernel` takes them."""
    return torch.nn.attention._cur_sdpa_kernel_backends()


def inside_functorch() -> bool:
    return torch._C._functorch.maybe_current_level() is not None


def assume(fact: Any) -> None:
    """Tells the shape environment that a symbolic condition holds, which adds a guard."""
    torch._check(fact)


def is_dtensor(tensor: Tensor) -> bool:
    """Importing DTensor takes a second, and none can exist before that."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def set_local(dtensor: Any, source: Any) -> None:
    dtensor._local_tensor = source._local_tensor.detach()


def scaler_device(scaler: torch.amp.GradScaler) -> str:
    return scaler._device


def allow_foreach(cls: type[Tensor]) -> None:
    """Optimizers use their fast kernels only on the classes in these lists."""
    optimizer_foreach_types.append(cls)
    foreach_types.append(cls)


def total_norm_implementation() -> Callable[..., Tensor]:
    """The function inside the decorator of `get_total_norm`."""
    return inspect.unwrap(nn.utils.get_total_norm)


def set_total_norm_implementation(function: Callable[..., Tensor]) -> None:
    """Also reaches code that has imported `get_total_norm` by name already."""
    (cell,) = nn.utils.get_total_norm.__closure__ or ()
    cell.cell_contents = function


def drop_storage(tensor: Tensor, message: str) -> None:
    """Frees a tensor's memory, after which any kernel that reads it raises `message`."""
    tensor.untyped_storage().resize_(0)
    torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)


def uncoalesced_entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values. The public methods want them coalesced first."""
    return sparse._indices(), sparse._values()


def set_generator_of_rng_functions(generator: Any) -> None:
    """Chooses what `torch.get_rng_state`, `set_rng_state` and `manual_seed` act on for the CPU."""
    torch.random.default_generator = generator


def user_counter(tensor: Tensor) -> Callable[[], int]:
    """Counts what refers to a tensor's storage. It is valid while the tensor lives."""
    return partial(torch._C._storage_Use_Count, storage_id(tensor))


def back_propagate(tensors: tuple[Tensor, ...], grads: tuple[Tensor, ...], retain: bool) -> None:
    """`torch.autograd.backward`, without checks in Python that the engine makes again."""
    torch.autograd.Variable._execution_engine.run_backward(
        tensors, grads, retain, False, (), allow_unreachable=True, accumulate_grad=True
    )


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def make_backend(transport: str, store: Any, name: str, rank: int, size: int, timeout: Any) -> Any:
    """A process group of a registered backend, made outside torch's registry of groups."""
    c10d = torch.distributed.distributed_c10d
    getattr(c10d.Backend, "_ensure_backend_registered", lambda name: None)(transport)
    if (plugin := c10d.Backend._plugins.get(transport.upper())) is None:  # built in, as XCCL was
        return getattr(c10d, f"ProcessGroup{transport.upper()}")(store, rank, size)
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options: Any = c10d._DistributedBackendOptions()
    options.store, options.group_id, options.timeout = store, name, timeout
    options.group_rank, options.group_size = rank, size
    return plugin.creator_fn(options, None)


def set_group_timeout(options: Any, timeout: Any) -> None:
    options._timeout = timeout


def group_has_failed(group: Any, device: torch.device) -> bool:
    """Whether a group has met an error that none of its calls has raised yet."""
    registered = type(group) is torch.distributed.ProcessGroup
    backend = group._get_backend(device) if registered else group
    success = torch._C._distributed_c10d.ErrorType.SUCCESS
    return hasattr(backend, "get_error") and backend.get_error() != success


def abort_registered_groups() -> None:
    torch.distributed.distributed_c10d._abort_process_group()
