"""Times lazy execution, on batches that have other shapes at every step.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.lazy   # training steps
    python -m benchmarks.lazy                                                # the host's share

The sides of a job take turns on each batch, and their losses must agree. The first process runs the
unsplit model, on its one core, while the other waits.
"""

import copy
import os
import statistics
import time
import warnings
from random import Random

import torch
import transformers
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence

from fxpipe import auto_pipeline
from fxpipe.lazy.division.divide import divide
from fxpipe.lazy.recording.local import LocalEvaluator
from fxpipe.lazy.recording.recorder import LazyRecorder

WARM_UP, STEPS = 2, 6
IMAGE, START, END = 3, 4, 5  # tokens
PATCH = 14
SMALL = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SMALL_TOWER = {"depth": 8, "hidden_size": 256, "intermediate_size": 704, "num_heads": 4}
LARGE = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
LARGE |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
LARGE_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}


def decoder(text):
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text))


def vision_language(text, tower):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    full_attention = list(range(7, tower["depth"], 8))
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=tower
        | {"out_hidden_size": text["hidden_size"], "fullatt_block_indexes": full_attention},
        image_token_id=IMAGE,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def words(random, count):
    return [random.randrange(8, 4096) for _ in range(count)]


def with_images(random, side, text):
    """Eight rows with 0 to 2 images, of up to `side` patches a side. Only the text is scored."""
    rows, grids = [], []
    for count in random.sample([0, 0, 1, 1, 1, 1, 2, 2], 8):
        row = []
        for _ in range(count):
            height, width = (random.randrange(side // 2, side + 1, 2) for _ in range(2))
            grids.append((1, height, width))
            row += [START, *[IMAGE] * (height * width // 4), END]
        rows.append(torch.tensor(row + words(random, random.randint(text // 2, text))))
    ids, grid = pad_sequence(rows, batch_first=True), torch.tensor(grids)
    generator = torch.Generator().manual_seed(random.randrange(2**31))
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == IMAGE).long(),
        "pixel_values": torch.randn(int(grid.prod(1).sum()), 6 * PATCH**2, generator=generator),
        "image_grid_thw": grid,
        "labels": ids.masked_fill(ids <= END, -100),
        "use_cache": False,
    }


def packed(random, longest):
    documents = [{"input_ids": words(random, random.randint(8, longest))} for _ in range(12)]
    return transformers.DataCollatorWithFlattening()(documents) | {"use_cache": False}


def one_row(random, longest):
    ids = torch.tensor([words(random, random.randint(longest // 2, longest))])
    return {"input_ids": ids, "labels": ids, "use_cache": False}


JOBS = {
    "Qwen2.5-VL, 0 to 2 images a row": (
        lambda: vision_language(SMALL, SMALL_TOWER),
        lambda random: [with_images(random, side=16, text=96)],
    ),
    "One packed row of 12 documents": (
        lambda: decoder(SMALL),
        lambda random: [packed(random, 200)],
    ),
    "Four batches of one row": (
        lambda: decoder(SMALL),
        lambda random: [one_row(random, 400) for _ in range(4)],
    ),
}


def unsplit_step(model, batches):
    losses = [model(**batch).loss / len(batches) for batch in batches]
    sum(losses).backward()
    return sum(losses).detach()


def step_in_turn(pipe, batches):
    scale = 1 / len(batches)
    return sum(scale * pipe.train_step(**batch, loss_scale=scale) for batch in batches)


def pipelined_step(pipe, batches):
    return pipe.train_steps(batches) if len(batches) > 1 else pipe.train_step(**batches[0])


def time_job(name):
    build, draw = JOBS[name]
    torch.manual_seed(0)
    model, random = build().train(), Random(0)
    in_turn = auto_pipeline(copy.deepcopy(model), microbatches=1)
    pipe = auto_pipeline(copy.deepcopy(model))
    sides = [(step_in_turn, in_turn), (pipelined_step, pipe)]
    if torch.distributed.get_rank() == 0:
        sides.append((unsplit_step, model))
    seconds = []
    for _ in range(WARM_UP + STEPS):
        batches, losses = draw(random), []
        seconds.append([])
        torch.distributed.barrier()
        for step, runner in sides:
            start = time.perf_counter()
            losses.append(step(runner, batches))
            seconds[-1].append(time.perf_counter() - start)
            runner.zero_grad()
        torch.testing.assert_close(losses, losses[:1] * len(losses))
    turns, ours, *unsplit = map(statistics.mean, zip(*seconds[WARM_UP:], strict=True))
    times = [f"{each:.2f} s ({each / ours:.2f}x)" for each in (*unsplit, turns)]
    return name, pipe.plan.microbatches, f"{ours:.2f} s", *times, pipe.traces


def time_host(name, build, draw):
    """Median processor time to record a model of full size, and to divide its graph."""
    with torch.device("meta"):
        model = build().train()
    for path, buffer in model.named_buffers():
        owner, _, key = path.rpartition(".")
        setattr(model.get_submodule(owner), key, torch.ones_like(buffer, device="cpu"))
    device, random, seconds = torch.device("cpu"), Random(0), []
    for _ in range(WARM_UP + STEPS):
        batch, recorder = draw(random), LazyRecorder(model, device, LocalEvaluator(device))
        start = time.process_time()
        with recorder.recording():
            loss = model(**batch).loss
        recorded = time.process_time()
        division = divide([recorder.value_of(loss)], 8, [len(batch["input_ids"])])
        seconds.append((recorded - start, time.process_time() - recorded))
        recorder.abandon()
    medians = map(statistics.median, zip(*seconds[WARM_UP:], strict=True))
    return name, len(division.body), *(f"{1000 * each:.0f} ms" for each in medians)


def main():
    warnings.filterwarnings("ignore", "fxpipe")
    if "RANK" not in os.environ:
        rows = [
            time_host(
                "Qwen2.5-7B, one packed row", lambda: decoder(LARGE), lambda r: packed(r, 1400)
            ),
            time_host(
                "Qwen2.5-VL-7B, 8 rows",
                lambda: vision_language(LARGE, LARGE_TOWER),
                lambda random: with_images(random, side=32, text=512),
            ),
        ]
        print(tabulate(rows, ("CPU", "Calls", "Recording", "Dividing"), "github"))
        return
    rows = list(map(time_job, JOBS))
    if torch.distributed.get_rank() == 0:
        headers = "CPU", "Micro-batches", "Step", "Unsplit", "One micro-batch", "Traces"
        print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
