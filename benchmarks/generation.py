"""Tokens per second of `pipe.generate`, beside the unsplit model's on the same cores.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.generation

The sides take turns, and every run's greedy tokens must be equal. The first process runs the
unsplit model and the one-process pipeline on all the cores, while the others wait. Under `python`
there are only those two sides.
"""

import argparse
import os
import statistics
import time

import torch
import transformers
from tabulate import tabulate

from fxpipe import auto_pipeline

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
FIRST = os.environ.get("RANK", "0") == "0"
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
    time.sleep(0.05)  # until its idle threads have stopped spinning
    return seconds, result


def measure(name, options):
    """Yields a row of the table for each batch size."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    threads = torch.get_num_threads()
    words = TEXT.split()
    devices = options.devices
    sides = []
    if FIRST:
        alone = auto_pipeline(load(name, tokenizer), devices=devices, backend="in-process")
        unsplit = load(name, tokenizer).to(devices[-1])
        sides += [(unsplit, threads * PROCESSES), (alone, threads * PROCESSES)]
    if PROCESSES > 1:
        sides.append((auto_pipeline(load(name, tokenizer), devices=devices), threads))
    for rows in options.batches:
        texts = [" ".join(words[: 20 - 2 * (row % 8)]) for row in range(rows)]
        batch = tokenizer(texts, return_tensors="pt", padding=True).to(devices[-1])
        rounds = []
        for tokens in [2] + [options.tokens] * options.runs:  # the first is a warm-up
            seconds, results = zip(*(timed(m, batch, tokens, n) for m, n in sides), strict=True)
            assert all(torch.equal(r, results[0]) for r in results), f"{name} gives other tokens"
            rounds.append(seconds)
        base, *others = (
            rows * options.tokens / statistics.median(times)
            for times in zip(*rounds[1:], strict=True)
        )
        rates = (f"{rate:.1f} ({rate / base:.2f}x)" for rate in others)
        yield name.partition("/")[2] or name, rows, f"{base:.1f}", *rates


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--devices", nargs="+", default=["cpu", "cpu"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    headers = ["Model", "Rows", "Unsplit", "One process"]
    if PROCESSES > 1:
        headers.append(f"{PROCESSES} processes")
    table = [row for name in options.models for row in measure(name, options)]
    if FIRST:
        print(tabulate(table, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
