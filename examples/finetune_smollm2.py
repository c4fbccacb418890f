"""Fine-tunes SmolLM2 from sharded weights: stops half-way, resumes, and writes a model folder.

Start it with python or torchrun. Kill it whenever you like: it carries on from its last checkpoint.
"""

import argparse
import os
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fxpipe import auto_pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--out", type=Path, default=Path("smollm2"))
options = parser.parse_args()
shards, checkpoint, tuned = (options.out / name for name in ("shards", "checkpoint", "tuned"))
first_rank = os.environ.get("RANK", "0") == "0"

tokenizer = AutoTokenizer.from_pretrained(options.model)
text = " ".join(" ".join(topics.values()).split()[:4000])  # Python's language reference
ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
batches = [dict(input_ids=x, labels=x) for x in ids[: len(ids) // 128 * 128].view(-1, 4, 32)]


def empty_model():
    config = AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def train(until):
    """Starts from nothing but files, as a restarted job does."""
    pipe = auto_pipeline(empty_model(), example_kwargs=batches[0], weights=shards)
    optimizer, done = torch.optim.AdamW(pipe.parameters(), lr=5e-5), 0
    with suppress(FileNotFoundError):
        done = pipe.load(checkpoint, optimizer)["steps"]
    if first_rank:
        print(f"Resuming after step {done}." if done else pipe.plan)
    for step in range(done + 1, until + 1):
        loss = pipe.train_step(**batches[step % len(batches)])
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 6 == 0 or step == until:
            pipe.save(checkpoint, optimizer, extra={"steps": step})
        if first_rank:
            print(f"step {step}: loss {loss:.3f}")
    return pipe


# This model is published as one file. Larger ones come in shards, so make some.
auto_pipeline(empty_model(), weights=options.model).save_pretrained(shards, max_shard_size="150MB")
train(until=options.steps // 2)  # interrupted
train(until=options.steps).save_pretrained(tuned)
if first_rank:
    tokenizer.save_pretrained(tuned)
    print(f"AutoModelForCausalLM.from_pretrained({str(tuned)!r}) reads the result.")
