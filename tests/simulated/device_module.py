"""`torch.sim`, which is to the simulated devices what `torch.cuda` is to GPUs."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import accelerator

from tests.simulated.build import native

Stream, Event = torch.Stream, torch.Event
current_device, set_device = accelerator.current_device_index, accelerator.set_device_index
current_stream, set_stream = accelerator.current_stream, accelerator.set_stream
synchronize, empty_cache = accelerator.synchronize, accelerator.empty_cache
mem_get_info, memory_stats = accelerator.get_memory_info, accelerator.memory_stats
memory_allocated, memory_reserved = accelerator.memory_allocated, accelerator.memory_reserved
max_memory_allocated = accelerator.max_memory_allocated
max_memory_reserved = accelerator.max_memory_reserved
reset_peak_memory_stats = accelerator.reset_peak_memory_stats
default_generators = ()  # set by `install`
_initialized = True  # or `torch.utils.checkpoint` would not save the generators


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Some of `torch.accelerator` does nothing until torch has called this."""


def _is_in_bad_fork():
    return False


def device_count():
    return 4


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported():
    return True


def get_device_name(device=None):
    return "Simulated accelerator"


def get_device_properties(device=None):
    index = _index(device)
    total, _ = native().capacity(index)
    return SimpleNamespace(name=get_device_name(), total_memory=total, uuid=f"sim-{index}")


def device(device):
    return accelerator.device_index(_index(device))


def default_stream(device=None):
    kind = int(torch._C._autograd.DeviceType.PrivateUse1)
    return Stream(stream_id=0, device_index=_index(device), device_type=kind)


@contextmanager
def stream(stream):
    """Makes `stream` and its device the current ones."""
    if stream is None:
        yield
        return
    with device(stream.device):
        previous = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(previous)


def manual_seed(seed):
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(device=None):
    return default_generators[_index(device)].get_state()


def set_rng_state(state, device=None):
    default_generators[_index(device)].set_state(state)


def _index(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return current_device() if device is None or device < 0 else device
