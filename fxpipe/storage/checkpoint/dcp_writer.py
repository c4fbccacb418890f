"""Writes each rank's pieces of tensors as safetensors, through torch.distributed.checkpoint.

Its planner removes duplicates and checks that the pieces make up each tensor. This runs the steps
of its `save` over our own group, where a failure on one ends the wait on all.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fxpipe._torch import compat
from fxpipe.comm.group import Group
from fxpipe.storage.local_shard import LocalShard
from fxpipe.storage.named_tensors import group_by_size
from fxpipe.storage.weight_files import FILE_TIMEOUT

_FILE_BYTES = 2**27  # a file is put together in memory


def write_pieces(folder: Path, tensors: Mapping[str, Tensor], group: Group) -> list[Path]:
    """Writes this rank's part of `tensors`, and returns its files. Every rank calls it."""
    import torch.distributed.checkpoint as dcp  # Importing it takes a second.

    seen: set[int] = set()

    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, write_item: Any, object: Any) -> Any:
            """safetensors takes only contiguous tensors that share no memory."""
            memory = compat.storage_id(object)
            shared = memory in seen
            seen.add(memory)
            return object.to("cpu", copy=shared).contiguous()

    sizes = {key: LocalShard.of(tensor).values.nbytes for key, tensor in tensors.items()}
    files = {key: n for n, keys in enumerate(group_by_size(sizes, _FILE_BYTES), 1) for key in keys}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    planner = Planner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    planner.set_up_planner({key: tensor.detach() for key, tensor in tensors.items()})
    plans = group.run_on_each("plans a checkpoint", planner.create_local_plan, FILE_TIMEOUT)
    plan = writer.prepare_global_plan(planner.create_global_plan(plans)[0])[group.rank]

    def write() -> list[Path]:
        folder.mkdir(exist_ok=True)
        results = writer.write_data(planner.finish_plan(plan), planner).wait()
        return sorted({folder / result.storage_data.relative_path for result in results})

    return group.run_on_each("writes a checkpoint", write, FILE_TIMEOUT)[group.rank]
