"""Tensor parallelism on 2 CPU ranks beside torch's own, and the time to recommend a layout.

python -m benchmarks.tensor step | recommend
"""

import argparse
import copy
import os
import socket
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tabulate import tabulate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, parallel
from transformers import LlamaForCausalLM

from benchmarks.scale import llama, llama_70b
from fxpipe import auto_pipeline, recommend

ROUNDS = 7


def with_dtensor(model, ids):
    """The same weights are split, and the loss is computed on split logits too."""
    kinds = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
    plan = {name: kinds[style]() for name, style in model.tp_plan.items() if style in kinds}
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = parallel.ColwiseParallel(use_local_output=False)
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    labels = F.pad(ids[:, 1:], (0, 1), value=-100).flatten()

    def step():
        with parallel.loss_parallel():
            (loss := F.cross_entropy(model(ids).logits.flatten(0, 1), labels)).backward()
        return loss.to_local()

    return model, step


def with_fxpipe(model, ids, **options):
    batch = {"input_ids": ids, "labels": ids}
    pipe = auto_pipeline(model, None, batch, devices=["cpu"] * 2, tensor_parallel=2, **options)
    return pipe, partial(pipe.train_step, **batch)


def unsplit(model, ids):
    def step():
        (loss := model(ids, labels=ids).loss).backward()
        return loss

    return model, step


def run_rank(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", rank=rank, world_size=2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = LlamaForCausalLM(llama(4, 512, 1536, (8, 4, 64), vocab_size=8192))
    ids = torch.randint(8192, (4, 128))
    ways = {
        "unsplit, on each core": unsplit,
        "torch's parallelize_module": with_dtensor,
        "fxpipe": with_fxpipe,
        "fxpipe, sequence_parallel": partial(with_fxpipe, sequence_parallel=True),
    }
    runs = {name: make(copy.deepcopy(model), ids) for name, make in ways.items()}
    seconds, losses = {name: [] for name in runs}, {}
    for _ in range(ROUNDS + 1):
        for name, (module, step) in runs.items():
            module.zero_grad()
            dist.barrier()
            start = time.perf_counter()
            losses[name] = step().item()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    if rank == 0:
        rows = [(name, statistics.median(seconds[name][1:]) * 1e3, losses[name]) for name in runs]
        print(tabulate(rows, ("", "step, ms", "loss"), floatfmt=("", ".0f", ".5f")))
    dist.destroy_process_group()


def time_steps():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(run_rank, (port,), nprocs=2)


def time_recommendation():
    with torch.device("meta"):
        model = LlamaForCausalLM(llama_70b(80)).to(torch.bfloat16)
    ids, start = torch.ones(128, 4096, dtype=torch.long), time.perf_counter()
    plans = recommend(model, None, {"input_ids": ids, "labels": ids}, devices="64xH100")
    rows = [(f"{p.parallelism} x {p.pipeline_parallel} pipeline", p.step_seconds) for p in plans]
    print(tabulate(rows, ("layout", "simulated step, s"), floatfmt=".2f"))
    print(f"Recommended in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    parts = {"step": time_steps, "recommend": time_recommendation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
