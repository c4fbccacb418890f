"""Memory while 4 ranks load a 1.6-billion-parameter Llama from sharded safetensors, and a step.

    python -m benchmarks.loading

It writes the shards to a temporary folder, and needs Linux, 3.3 GB of disk and 10 GB of memory.
Growth is the peak resident memory during `auto_pipeline`, mapped files included, over that just
before it. So it also counts tracing, planning and whatever they import.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from tabulate import tabulate
from transformers import AutoModelForCausalLM, LlamaConfig

from fxpipe import auto_pipeline

LIMIT = 1.3


def empty_model(layers):
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_attention_heads=16, num_hidden_layers=layers
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def values(index, tensor):
    """Differs for each tensor, and is quick to make again for comparison."""
    noise = torch.randn(65521, generator=torch.Generator().manual_seed(index)) * 0.02
    noise = (noise + (tensor.dim() == 1)).bfloat16()
    return noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape)


def write_shards(model, folder, count=7):
    """Seven, so that their boundaries are not those of the ranks."""
    weights = list(enumerate(model.state_dict().items()))
    weight_map = {}
    for shard in range(count):
        part = weights[shard * len(weights) // count : (shard + 1) * len(weights) // count]
        file = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        save_file({name: values(i, tensor) for i, (name, tensor) in part}, folder / file)
        weight_map |= {name: file for _, (name, _) in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_rank(options):
    model = empty_model(options.layers)
    ids = torch.randint(32000, (2, 2), generator=torch.Generator().manual_seed(0))
    batch = dict(input_ids=ids, labels=ids)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = resident("VmRSS"), time.perf_counter()
    pipe = auto_pipeline(
        model, example_kwargs=batch, weights=options.folder, microbatches=1, optimizer_slots=0
    )
    growth, seconds = resident("VmHWM") - before, time.perf_counter() - began

    own = pipe.state_dict()
    indices = {name: i for i, (name, _) in enumerate(pipe.named_parameters())}
    share = sum(tensor.nbytes for tensor in own.values())
    assert all(torch.equal(t.cpu(), values(indices[name], t)) for name, t in own.items())
    loss = pipe.train_step(**batch)
    torch.optim.SGD(pipe.parameters(), lr=1e-3).step()
    assert loss.isfinite()

    rows = [None] * dist.get_world_size()
    dist.all_gather_object(
        rows, (dist.get_rank(), share / 1e6, growth / 1e6, growth / share, seconds)
    )
    if dist.get_rank() == 0:
        count = sum(parameter.numel() for parameter in model.parameters())
        print(f"{count / 1e9:.2f} billion parameters in bfloat16; the step's loss is {loss:.3f}.")
        headers = "rank", "own share, MB", "growth, MB", "ratio", "seconds"
        print(tabulate(rows, headers, floatfmt=("", ".0f", ".0f", ".2f", ".0f")))
        if max(row[3] for row in rows) > LIMIT:
            sys.exit(f"A rank grew by more than {LIMIT} times its share.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return run_rank(options)
    with tempfile.TemporaryDirectory() as folder:
        write_shards(empty_model(options.layers), Path(folder))
        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
        launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        script = ["-m", "benchmarks.loading", *sys.argv[1:], f"--folder={folder}"]
        sys.exit(subprocess.run([sys.executable, *launch, *script]).returncode)


if __name__ == "__main__":
    main()
