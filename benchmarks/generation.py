"""Tokens per second of `pipe.generate`, beside the unsplit model's on the same cores.

    python -m benchmarks.generation
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.generation

The two take turns, and every run's greedy tokens must be equal. Under torchrun the first process
runs the unsplit model on all the cores while the others wait.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
import transformers

from fxpipe import auto_pipeline

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had every evening for thirty years, "
    "and found that somebody had already lit the lamp and left a letter on the table beside it"
)


def load(name, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    for parameter in model.parameters():  # weights that are still mapped from the file are slower
        parameter.data = parameter.data.clone()
    return model


def timed(model, batch, tokens, threads):
    own = torch.get_num_threads()
    torch.set_num_threads(threads)
    start = time.perf_counter()
    result = model.generate(**batch, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    seconds = time.perf_counter() - start
    torch.set_num_threads(own)
    return seconds, result


def measure(name, options):
    processes, first = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    unsplit = load(name, tokenizer).to(options.devices[-1]) if first else None
    pipe = auto_pipeline(load(name, tokenizer), devices=options.devices)
    threads, words = torch.get_num_threads(), TEXT.split()
    for rows in options.batches:
        texts = [" ".join(words[: 20 - 2 * (row % 8)]) for row in range(rows)]
        batch = tokenizer(texts, return_tensors="pt", padding=True).to(options.devices[-1])
        ours, theirs = [], []
        for tokens in [2] + [options.tokens] * options.runs:  # the first is a warm-up
            seconds, found = timed(pipe, batch, tokens, threads)
            ours.append(seconds)
            if first:
                seconds, expected = timed(unsplit, batch, tokens, threads * processes)
                theirs.append(seconds)
                assert torch.equal(found, expected), f"{name} gives other tokens"
                time.sleep(0.05)  # until its idle threads have stopped spinning
            if processes > 1:
                dist.barrier()
        if first:
            mine, base = (rows * options.tokens / statistics.median(s[1:]) for s in (ours, theirs))
            rates = f"unsplit {base:.1f} tokens/s, pipeline {mine:.1f}, {mine / base:.2f}x"
            print(f"{name}, batch {rows}: {rates}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--devices", nargs="+", default=["cpu", "cpu"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
