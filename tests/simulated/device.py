"""Registers the simulated devices with torch."""

import os
import re
from contextlib import contextmanager

import torch

from tests.simulated import cuda_only, device_module, libraries, report, sparse, transport
from tests.simulated.build import TORCH, native

DEVICES = [f"sim:{index}" for index in range(device_module.device_count())]
_AUTOCAST_POLICIES = "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"


def installed():
    return hasattr(torch, "sim")


def install():
    """Makes them this process's accelerators, for good. Call it before any backward pass.

    A process of a job with several may use only `own_device()`.
    """
    if installed():
        return
    torch.utils.rename_privateuse1_backend("sim")
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    cuda_only.register()  # first, since the rest fills the gaps
    native().install(report.note)
    device_module.default_generators = tuple(map(native().default_generator, range(len(DEVICES))))
    torch._register_device_module("sim", device_module)
    _copy_autocast_policies()
    sparse.register()
    transport.register()
    libraries.register()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        native().set_own_device(own_device().index)


def own_device():
    """The device of this process's local rank."""
    return torch.device("sim", int(os.environ.get("LOCAL_RANK", 0)) % len(DEVICES))


@contextmanager
def limit_memory(total, taken=0, devices=DEVICES):
    """Gives each device `total` bytes, of which other processes hold `taken`."""
    indices = [torch.device(device).index for device in devices]
    before = {index: native().capacity(index) for index in indices}
    for index in indices:
        native().set_capacity(index, total, taken)
    try:
        yield
    finally:
        for index in indices:
            native().set_capacity(index, *before[index])


def _copy_autocast_policies():
    """CUDA's lists of operations are macros in a header, with lines such as `_(softmax, int)`."""
    header = (TORCH / "include/ATen/autocast_mode.h").read_text()
    for policy in _AUTOCAST_POLICIES:
        macro = re.search(rf"#define AT_FORALL_{policy}\(_\)((?:.*\\\n)+.*)", header)[1]
        for op in re.findall(r"_\((.+?)\)", macro):
            native().set_autocast_policy(op.replace(", ", "."), policy)
