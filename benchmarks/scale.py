"""Plans for real models on described H100s, from the meta device. Step times are simulated.

python -m benchmarks.scale [speed] [idle] [memory]
"""

from __future__ import annotations

import argparse
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import torch
import transformers as hf
from tabulate import tabulate
from torch import Tensor, nn

from fxpipe import Plan, make_plan
from fxpipe._torch.rng import StepSeed
from fxpipe.partition.blocks import Blocks
from fxpipe.partition.constraints import Constraints
from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import Timeline, simulate
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.runtime.program_cache import ProgramCache

BASELINES = ("1f1b", "interleaved", "zb-v")


def decoder(
    kind: type, layers: int, width: int, mlp: int, heads: tuple[int, int, int], **others: Any
) -> Any:
    """`heads` gives the query heads, the key heads and their size."""
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    others |= dict(zip(names, heads, strict=True))
    return kind(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        use_cache=False,
        **others,
    )


llama = partial(decoder, hf.LlamaConfig, vocab_size=128_256)
llama_70b = partial(llama, width=8192, mlp=28_672, heads=(64, 8, 128))


def t5_3b() -> nn.Module:
    sizes = {"d_model": 1024, "d_ff": 16_384, "d_kv": 128, "num_heads": 32, "num_layers": 24}
    config = hf.T5Config(**sizes, vocab_size=32_128, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config)


class PaliGemma(nn.Module):
    """A SigLIP encoder, whose 1,024 patches Gemma reads ahead of the text."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
        patches = {"image_size": 448, "patch_size": 14, "vision_use_head": False}
        self.vision = hf.SiglipVisionModel(
            hf.SiglipVisionConfig(num_hidden_layers=27, **sizes, **patches)
        )
        self.projector = nn.Linear(1152, 2048)
        self.text = hf.GemmaForCausalLM(
            decoder(hf.GemmaConfig, 18, 2048, 16_384, (8, 1, 256), vocab_size=257_216)
        )

    def forward(self, input_ids: Tensor, pixel_values: Tensor, labels: Tensor) -> Any:
        words = self.text.get_input_embeddings()(input_ids)
        patches = self.projector(self.vision(pixel_values).last_hidden_state)
        sequence = torch.cat([patches, words], dim=1)
        return self.text(inputs_embeds=sequence, labels=labels, logits_to_keep=words.shape[1])


MODELS: dict[str, Callable[[], nn.Module]] = {
    "Llama-3.2-1B": lambda: hf.LlamaForCausalLM(
        llama(16, 2048, 8192, (32, 8, 64), tie_word_embeddings=True)
    ),
    "Llama-3-8B": lambda: hf.LlamaForCausalLM(llama(32, 4096, 14_336, (32, 8, 128))),
    "Gemma-2-2B": lambda: hf.Gemma2ForCausalLM(
        decoder(hf.Gemma2Config, 26, 2304, 9216, (8, 4, 256), vocab_size=256_000)
    ),
    "Qwen3-4B": lambda: hf.Qwen3ForCausalLM(
        decoder(
            hf.Qwen3Config,
            36,
            2560,
            9728,
            (32, 8, 128),
            vocab_size=151_936,
            tie_word_embeddings=True,
        )
    ),
    "T5-3B": t5_3b,
    "PaliGemma-3B": PaliGemma,
}


def on_meta(build: Callable[[], nn.Module]) -> nn.Module:
    with torch.device("meta"):
        return build().to(torch.bfloat16)


def tokens(rows: int, length: int) -> dict[str, Tensor]:
    return {name: torch.ones(rows, length, dtype=torch.long) for name in ("input_ids", "labels")}


def batch_for(model: nn.Module, microbatches: int) -> dict[str, Tensor]:
    """Each micro-batch has 2,048 tokens, counting an image's patches."""
    if isinstance(model, PaliGemma):
        pixels = torch.zeros(microbatches, 3, 448, 448, dtype=torch.bfloat16)
        return tokens(microbatches, 1024) | {"pixel_values": pixels}
    length = 512 if model.config.is_encoder_decoder else 2048
    return tokens(microbatches * 2048 // length, length)


def as_written(model: nn.Module, batch: dict[str, Any], cluster: Cluster, count: int) -> Chain:
    """The chain that a split by hand has to work with: the model's own loss, on whole logits."""
    program_cache = ProgramCache(model, cluster, Constraints(), None, {})
    with patch("fxpipe.passes.sliced_head.MIN_SLICE_ROWS", 2**62):
        trace, point = program_cache.trace(
            program_cache.inputs((), batch, None), StepSeed(), for_loss=True
        )
    return program_cache.program_for(trace, for_loss=True).costs.chain(point, count)


def even_split(chain: Chain, cluster: Cluster, microbatches: int, name: str) -> Timeline:
    """Simulates a named schedule on equally many blocks per stage, as people split by hand."""
    schedule = SCHEDULES[name]
    stages = len(cluster) * schedule.stages_per_rank[0]
    ranks = schedule.placements[0](stages, len(cluster))
    costs = PrefixCosts(chain, cluster).stages(Blocks(chain.modules).even_cuts(stages), ranks)
    return simulate(costs, schedule(ranks, microbatches))


def idle(names: list[str]) -> None:
    rows, gains = [], []
    for name in names:
        model = on_meta(MODELS[name])
        for ranks in (8, 16):
            cluster, count = resolve_cluster(f"{ranks}xH100"), 4 * ranks
            batch = batch_for(model, count)
            plan = make_plan(model, None, batch, devices=cluster, microbatches=count)
            chain = as_written(model, batch, cluster, count)
            others = (even_split(chain, cluster, count, schedule) for schedule in BASELINES)
            gains.append([other.step_seconds / plan.step_seconds for other in others])
            figures = [f"{plan.step_seconds:.3f}", f"{plan.bubble:.1%}", *_times(gains[-1])]
            rows.append([name, ranks, len(plan.stages), *figures])
    means = map(statistics.geometric_mean, zip(*gains, strict=True))
    rows.append(["geometric mean", "", "", "", "", *_times(means)])
    print(tabulate(rows, ["model", "H100s", "stages", "step, s", "idle", *BASELINES]))


def memory(names: list[str]) -> None:
    """The default plan against the plans that a sweep of `memory_limit` gives."""
    rows = []
    for name in names:
        model = on_meta(MODELS[name])
        for ranks in (4, 8):
            cluster = resolve_cluster(f"{ranks}xH100")
            program_cache = ProgramCache(model, cluster, Constraints(), None, {})
            inputs = program_cache.inputs((), batch_for(model, 8 * ranks), None)
            trace, point = program_cache.trace(inputs, StepSeed(), for_loss=True)
            costs = program_cache.program_for(trace, for_loss=True).costs
            request = program_cache.planner.request(costs, point, backward=True, barrier=False)
            default, swept = search(request), list(_sweep_limits(request))
            fastest = min(swept, key=lambda plan: plan.step_seconds)
            close = (plan for plan in swept if plan.step_seconds <= 1.01 * fastest.step_seconds)
            leanest = min(close, key=lambda plan: max(plan.peak_bytes))
            peaks = (f"{max(plan.peak_bytes) / 2**30:.1f}" for plan in (fastest, leanest, default))
            loss = default.step_seconds / fastest.step_seconds - 1
            rows.append([name, ranks, *peaks, f"{loss:.2%}"])
    headers = ["model", "H100s", "fastest, GiB", "least within 1%", "default", "slower by"]
    print(tabulate(rows, headers, floatfmt=".1f"))


def _sweep_limits(request: SearchRequest) -> Iterator[Plan]:
    """From the default limit down, each 4% below the last peak, until plans are 3% slower."""
    limit, least = request.limits[0], inf
    with suppress(DoesNotFit):
        while True:
            yield (plan := search(replace(request, memory_limit=limit, suggests_limit=False)))
            limit, least = int(0.96 * max(plan.peak_bytes)), min(least, plan.step_seconds)
            if plan.step_seconds > 1.03 * least:
                return


def speed() -> None:
    rows = []
    for layers in (8, 80, 800):
        # A new process for each, so that none finds another's caches or memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            rows.append([layers, *process.submit(_plan_70b, layers).result()])
    print(tabulate(rows, ["layers", "stages", "trace and plan, s", "process peak, GB"]))


def _plan_70b(layers: int) -> list[Any]:
    model = on_meta(lambda: hf.LlamaForCausalLM(llama_70b(layers)))
    # A deeper model gets more memory, or it would not fit.
    limit = None if layers <= 80 else layers * 2**30
    batch, began = tokens(64, 1024), time.perf_counter()
    plan = make_plan(model, None, batch, devices="16xH100", memory_limit=limit)
    seconds, kib = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [len(plan.stages), round(seconds, 1), round(kib * 1024 / 1e9, 2)]


def _times(gains: Iterable[float]) -> list[str]:
    return [f"{gain:.2f}x" for gain in gains]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="speed, idle or memory; all by default")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    parts = {
        "speed": speed,
        "idle": partial(idle, options.models),
        "memory": partial(memory, options.models),
    }
    for name in options.parts or parts:
        if name not in parts:
            parser.error(f"unknown part {name!r}: choose from {', '.join(parts)}")
        print(f"\n{name}")
        parts[name]()


if __name__ == "__main__":
    main()
