"""Predicted against measured step time and peak memory, on two CPU ranks.

    python -m benchmarks.prediction [--steps N] [model ...]

Each model is profiled afresh, into a temporary cache. A step is `zero_grad` and `train_step`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers as hf
from tabulate import tabulate
from torch import Tensor, nn
from torchvision import models as vision

from fxpipe import auto_pipeline
from fxpipe._torch import compat
from fxpipe.ir.graph import leaves_of
from fxpipe.runtime.runners.workers import WorkerThreads

QUANTITIES = ("step, ms", "peak, MiB", "peak when accumulating, MiB")


class Workload(NamedTuple):
    model: nn.Module
    batch: dict[str, Any]
    loss_fn: Callable[..., Tensor] | None = None


def language(model: nn.Module, rows: int, length: int) -> Workload:
    ids = torch.randint(model.config.vocab_size, (rows, length))
    return Workload(model, {"input_ids": ids, "labels": ids})


def images(model: nn.Module, rows: int, side: int) -> Workload:
    batch = {"x": torch.randn(rows, 3, side, side), "target": torch.randint(100, (rows,))}
    return Workload(model, batch, F.cross_entropy)


def sizes(layers: int, width: int, mlp: int, vocabulary: int, **others: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": width // 64,
        "vocab_size": vocabulary,
        **others,
    }


def gpt2() -> Workload:
    config = hf.GPT2Config(n_layer=4, n_embd=384, n_head=6, vocab_size=8192, use_cache=False)
    return language(hf.GPT2LMHeadModel(config), 8, 128)


def llama() -> Workload:
    config = hf.LlamaConfig(**sizes(6, 384, 1024, 4096, num_key_value_heads=2, use_cache=False))
    return language(hf.LlamaForCausalLM(config), 8, 128)


def qwen3_half_frozen() -> Workload:
    options = {"num_key_value_heads": 2, "head_dim": 64, "use_cache": False}
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes(8, 256, 768, 4096, **options)))
    for part in (model.model.embed_tokens, model.model.layers[:4]):
        part.requires_grad_(False)
    return language(model, 8, 256)


def bert() -> Workload:
    return language(hf.BertForMaskedLM(hf.BertConfig(**sizes(6, 256, 1024, 8192))), 16, 96)


def t5() -> Workload:
    shape = {"d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": 4, "vocab_size": 4096}
    config = hf.T5Config(**shape, decoder_start_token_id=0, use_cache=False)
    return language(hf.T5ForConditionalGeneration(config), 8, 128)


def vit() -> Workload:
    return images(vision.VisionTransformer(128, 16, 6, 6, 384, 1536, num_classes=100), 16, 128)


def resnet18() -> Workload:
    model = vision.resnet18(num_classes=100, norm_layer=lambda width: nn.GroupNorm(8, width))
    return images(model, 16, 128)


def convnext() -> Workload:
    stages = [(48, 96, 2), (96, 192, 2), (192, 384, 4), (384, None, 2)]
    blocks = [vision.convnext.CNBlockConfig(*stage) for stage in stages]
    return images(vision.ConvNeXt(blocks, num_classes=100), 16, 160)


def mlp() -> Workload:
    layers = (layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.GELU()))
    batch = {"input": torch.randn(1024, 1024), "target": torch.randn(1024, 1024)}
    return Workload(nn.Sequential(*layers), batch, F.mse_loss)


WORKLOADS = {
    build.__name__: build
    for build in (gpt2, llama, qwen3_half_frozen, bert, t5, vit, resnet18, convnext, mlp)
}


class Ledger:
    """The bytes of live tensors, by the rank that made them. A CPU has no counter of its own."""

    def __init__(self, ranks: int) -> None:
        self.live, self.peak = [0] * ranks, [0] * ranks
        self._known: set[int] = set()
        self._lock = threading.RLock()

    def enter(self, tensor: Tensor, rank: int) -> None:
        storage, key = tensor.untyped_storage(), compat.storage_id(tensor)
        with self._lock:
            if key not in self._known:
                self._known.add(key)
                self.live[rank] += storage.nbytes()
                self.peak[rank] = max(self.peak[rank], self.live[rank])
                weakref.finalize(storage, self._leave, key, rank, storage.nbytes())

    def _leave(self, key: int, rank: int, nbytes: int) -> None:
        with self._lock:
            self._known.discard(key)
            self.live[rank] -= nbytes


class Watch(compat.TorchDispatchMode):
    """Enters what one thread makes."""

    def __init__(self, ledger: Ledger, rank: int) -> None:
        super().__init__()
        self._ledger, self._rank = ledger, rank

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in leaves_of(result, Tensor):
            self._ledger.enter(tensor, self._rank)
        return result


@contextmanager
def watching(ledger: Ledger) -> Iterator[None]:
    """Watches every rank's thread. The caller's own counts as rank 0."""
    run = WorkerThreads.run

    def watched(rank: int, job: Callable[[], None]) -> None:
        with Watch(ledger, rank):
            job()

    def run_watched(workers: WorkerThreads, jobs: Any, *others: Any) -> None:
        run(workers, [partial(watched, *pair) for pair in enumerate(jobs)], *others)

    with patch.object(WorkerThreads, "run", run_watched), Watch(ledger, 0):
        yield


def peak_bytes(pipe: Any, batch: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Each rank's peak with AdamW's state in place: over one step from `zero_grad`, and over that
    and a second step that adds to its gradients. A plan has to allow for both."""
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0)
    optimizer.step()
    optimizer.zero_grad()
    ledger = Ledger(len(pipe.plan.peak_bytes))
    weights = dict(pipe.named_parameters()) | dict(pipe.named_buffers())
    for stage in pipe.plan.stages:
        for weight in (weights[name] for name in (*stage.parameters, *stage.buffers)):
            for tensor in (weight, *optimizer.state.get(weight, {}).values()):
                ledger.enter(tensor, stage.rank)
    for tensor in batch.values():
        ledger.enter(tensor, 0)
    with watching(ledger):
        pipe.train_step(**batch)
        fresh = list(ledger.peak)
        pipe.train_step(**batch)
    return fresh, ledger.peak


def step_seconds(pipe: Any, batch: dict[str, Any], steps: int) -> float:
    times = []
    for _ in range(1 + steps):
        began = time.perf_counter()
        pipe.zero_grad()
        pipe.train_step(**batch)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


class Figure(NamedTuple):
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def compare(name: str, steps: int) -> tuple[str, list[Figure]]:
    """The plan in a few words, and a figure for each of `QUANTITIES`."""
    torch.manual_seed(0)
    model, batch, loss_fn = WORKLOADS[name]()
    pipe = auto_pipeline(model.train(), None, batch, devices=["cpu"] * 2, loss_fn=loss_fn)
    seconds, plan = step_seconds(pipe, batch, steps), pipe.plan
    figures = [Figure(plan.step_seconds * 1000, seconds * 1000)]
    for peaks in peak_bytes(pipe, batch):
        figures.append(Figure(max(plan.peak_bytes) / 2**20, max(peaks) / 2**20))
    return f"{len(plan.stages)} x {plan.microbatches}, {plan.schedule}", figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--steps", type=int, default=7, help="timed, after one to warm up")
    options = parser.parse_args()
    if unknown := set(options.models) - WORKLOADS.keys():
        parser.error(f"unknown model {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as os.environ["FXPIPE_CACHE"]:
        results = {name: compare(name, options.steps) for name in options.models or WORKLOADS}
    rows = [
        [name, plan, *(f"{f.predicted:.0f} / {f.measured:.0f} ({f.error:+.1%})" for f in figures)]
        for name, (plan, figures) in results.items()
    ]
    errors = list(
        zip(*([f.error for f in figures] for _, figures in results.values()), strict=True)
    )
    rows.append(["median error", "", *(f"{statistics.median(map(abs, e)):.1%}" for e in errors)])
    rows.append(["worst", "", *(f"{max(e, key=abs):+.1%}" for e in errors)])
    print("Predicted / measured. Memory is that of the fuller rank.")
    print(tabulate(rows, ["model", "stages x micro-batches", *QUANTITIES]))


if __name__ == "__main__":
    main()
