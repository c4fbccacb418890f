"""How fxpipe sets up NCCL, under both of torch's backends for it.

                      torch 2.11                         torch 2.16
    a communicator    for each pair that sends           one for the group, with one stream
    is made           at first use                       with the group, unless `lazy_init`
    on the device     of the first tensor                that it is told, or else a guess

A group of two ranks, for one direction, that is made lazily behaves alike under both.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fxpipe._torch import compat, patches
from fxpipe.partition.hardware.nccl_memory import PAIR_CHANNELS

# Torch reads these as it makes a group. Left to itself, it would abort a failed communicator, which
# lets later kernels run on garbage, and then end the process. Our `Watchdog` does that job instead.
_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}


def options(timeout: timedelta, point_to_point: bool = False) -> Any:
    """The options of a group that connects lazily. One for two ranks gets few channels."""
    made = dist.ProcessGroupNCCL.Options()  # type: ignore[attr-defined]
    compat.set_group_timeout(made, timeout)
    if point_to_point:
        made.config.max_ctas = PAIR_CHANNELS
    if hasattr(made, "lazy_init"):
        made.lazy_init = True
    return made


def group(device: torch.device, store: dist.Store, rank: int, size: int, options: Any) -> Any:
    """A NCCL group on `device`."""
    # A lazy group binds itself to a device at once. Unless told which, it goes by its rank.
    bound = [device] if hasattr(options, "lazy_init") else []
    with patches.environment(_SETTINGS):  # The user's own groups keep the user's settings.
        return dist.ProcessGroupNCCL(store, rank, size, options, *bound)  # type: ignore[attr-defined]


def default_group_options(device: torch.device) -> dict[str, Any]:
    """Arguments with which `init_process_group` makes no communicator until the user needs one."""
    made = dist.ProcessGroupNCCL.Options()  # type: ignore[attr-defined]
    if not hasattr(made, "lazy_init"):  # then it is naming the device that would make one
        return {}
    made.lazy_init = True
    return {"pg_options": made, "device_id": device}
