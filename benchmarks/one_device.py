"""What pipelining costs when it cannot help: stages sharing one GPU, against plain accumulation."""

import argparse
import copy
import statistics
import time

import torch
from tabulate import tabulate
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.gpt2 import make_batch
from fxpipe import auto_pipeline

MICROBATCHES = 4
# Width, depth, rows, length, and whether a quarter of the tokens are padding.
SIZES = [
    (768, 6, 8, 128, False),
    (768, 6, 32, 1024, False),
    (1536, 12, 32, 1024, False),
    (1536, 12, 32, 1024, True),
]


def seconds(model, step):
    model.zero_grad()
    torch.accelerator.synchronize()
    start = time.perf_counter()
    with torch.autocast(model.device.type, torch.bfloat16):
        step()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def compare(device, compiled, width, depth, rows, length, padded):
    config = GPT2Config(n_embd=width, n_layer=depth, n_head=width // 64, use_cache=False)
    with device:
        model = GPT2LMHeadModel(config)
    batch = {name: tensor.to(device) for name, tensor in make_batch(rows, length).items()}
    if not padded:
        batch = dict.fromkeys(("input_ids", "labels"), batch["input_ids"])
    chunks = zip(*(tensor.chunk(MICROBATCHES) for tensor in batch.values()), strict=True)
    parts = [dict(zip(batch, chunk, strict=True)) for chunk in chunks]
    unsplit = torch.compile(model) if compiled else model

    def accumulate():
        for part in parts:
            (unsplit(**part).loss / MICROBATCHES).backward()

    runs = [(model, accumulate)]
    for ranks in (1, 4):
        options = dict(devices=[device] * ranks, microbatches=MICROBATCHES, compile=compiled)
        pipe = auto_pipeline(copy.deepcopy(model), **options)
        runs.append((pipe, lambda pipe=pipe: pipe.train_step(**batch)))
    rounds = [[seconds(*run) for run in runs] for _ in range(42 if length < 512 else 9)][2:]
    plain, *ours = map(statistics.median, zip(*rounds, strict=True))
    name = f"{depth} x {width}, {rows} x {length} tokens{', padded' * padded}"
    return name, plain * 1e3, *(t / plain for t in ours)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="both sides, at the second size")
    compiled = parser.parse_args().compile
    accelerator = torch.device(torch.accelerator.current_accelerator().type, 0)
    rows = [compare(accelerator, compiled, *size) for size in (SIZES[1:2] if compiled else SIZES)]
    headers = ("GPT-2, bfloat16 autocast", "accumulation, ms", "1 rank, x", "4 ranks, x")
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
