"""Saving and resuming in one process, and what a damaged or foreign checkpoint does."""

import copy
import json
import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from fxpipe import GradScaler, auto_pipeline
from fxpipe.storage.checkpoint import folder
from tests.compare import assert_close, square
from tests.models import Language, Net, rows
from tests.storage.support import assert_equal, batch, on_meta, start, train, unsplit


def saved_run(path):
    pipe, optimizer = start(devices=["cpu"] * 3)
    train(pipe, optimizer, range(2))
    pipe.save(path, optimizer, extra={"step": 2})
    return pipe, optimizer


@pytest.mark.parametrize("example", [None, batch(0)], ids=["lazy", "planned"])
@pytest.mark.parametrize("build", [Language, partial(on_meta, Language)], ids=["real", "meta"])
@pytest.mark.sweep
def test_a_run_resumes_on_another_layout(tmp_path, device, example, build):
    saved_run(tmp_path)
    pipe, optimizer = start(1, build, example_args=example, devices=[device] * 2)
    assert pipe.load(tmp_path, optimizer) == {"step": 2}
    with torch.inference_mode():
        pipe(*batch(0))
    train(pipe, optimizer, [2])
    assert_close(dict(pipe.full_state_dict()), unsplit(3))


def noisy():
    return Net(block=lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()))


def test_random_state_loss_scale_schedule_and_buffers_resume(tmp_path):
    def begin():
        pipe = auto_pipeline(noisy(), loss_fn=square, devices=["cpu"] * 2)
        groups = [{"params": pipe.blocks.parameters(), "lr": 0.2}]
        optimizers = [
            torch.optim.SGD(groups, momentum=0.9),
            torch.optim.Adam(pipe.head.parameters()),
        ]
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [1, 4])
        return pipe, optimizers, GradScaler("cpu", growth_interval=2), schedule

    def steps(pipe, optimizers, scaler, schedule):
        for _ in range(3):
            pipe.train_step(rows() * random.random() + np.random.rand(), loss_scale=scaler)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            schedule.step()
            pipe.zero_grad()
        return pipe.full_state_dict() | {"scale": torch.tensor(scaler.get_scale())}

    steps(*(first := begin()))
    first[0].save(tmp_path, first[1], first[2], extra=first[3].state_dict())
    expected = steps(*first)
    pipe, optimizers, scaler, schedule = begin()
    schedule.load_state_dict(pipe.load(tmp_path, optimizers, scaler))
    assert_equal(steps(pipe, optimizers, scaler, schedule), expected)


class Awkward(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 2)
        self.to(memory_format=torch.channels_last)
        self.same_memory, self.empty = nn.Parameter(self.bias.data), nn.Parameter(torch.ones(0, 2))
        self.register_buffer("turns", torch.randn(2, dtype=torch.complex64))
        self.note = random.random()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_awkward_state_comes_back(tmp_path):
    first, second = (auto_pipeline(nn.Sequential(Awkward(), Awkward())) for _ in range(2))
    first.save(tmp_path)
    assert second.load(tmp_path) is None
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_serves_as_weights_and_torch_reads_it(tmp_path):
    import torch.distributed.checkpoint as dcp

    expected = saved_run(tmp_path)[0].full_state_dict()
    pipe = auto_pipeline(on_meta(Language).float(), weights=tmp_path)
    assert_equal(pipe.full_state_dict(), {key: item.float() for key, item in expected.items()})
    found = {"embed.weight": torch.zeros_like(expected["embed.weight"])}
    reader = dcp.HuggingFaceStorageReader(str(next(tmp_path.glob("*/model"))))
    with pytest.warns(match="single process"):
        dcp.load(found, storage_reader=reader, no_dist=True)
    assert torch.equal(found["embed.weight"], expected["embed.weight"])


def assert_refused(pipe, path, message, optimizer=None, scaler=None):
    before = copy.deepcopy(pipe.state_dict()), torch.get_rng_state()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pipe.load(path, optimizer, scaler)
    assert_equal(pipe.state_dict(), before[0])
    assert torch.equal(torch.get_rng_state(), before[1]) and not (optimizer and optimizer.state)


def test_damage_to_any_file_is_refused(tmp_path):
    saved_run(tmp_path)
    pipe, optimizer = start(1)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for damaged in (whole[: len(whole) // 2], whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:]):
            path.write_bytes(damaged)
            assert_refused(pipe, tmp_path, f"damaged: .*{path.name}", optimizer)
        path.unlink()
        assert_refused(pipe, tmp_path, path.name, optimizer)
        path.write_bytes(whole)
    manifest = tmp_path / folder.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    assert_refused(pipe, tmp_path, "version 2.*Upgrade")


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    saved_run(tmp_path)
    for model, message in [
        (Language(vocab=25), r"embed.weight is float64\[24, 8\] there and float64\[25, 8\]"),
        (Language().float(), "float64.* there and float32"),
        (Language(tied=False), "it has no head.bias"),
        (Net(), "another model"),
    ]:
        assert_refused(auto_pipeline(model), tmp_path, message)
    pipe, optimizer = start(1)
    assert_refused(pipe, tmp_path, "AdamW there and SGD here", torch.optim.SGD(pipe.parameters()))
    assert_refused(pipe, tmp_path, "embed.weight", torch.optim.AdamW(pipe.blocks.parameters()))
    assert_refused(pipe, tmp_path, "no loss scale", optimizer, GradScaler("cpu"))
    start()[0].save(tmp_path)
    assert_refused(pipe, tmp_path, "0 optimizers", optimizer)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    pipe, optimizer = saved_run(tmp_path)
    for extra in (random.Random(), lambda: 0):
        with pytest.raises(TypeError, match="extra cannot be loaded safely"):
            pipe.save(tmp_path, optimizer, extra=extra)
    assert pipe.load(tmp_path) == {"step": 2}


def test_a_save_keeps_other_files_and_one_snapshot(tmp_path):
    pipe, optimizer = saved_run(tmp_path)
    mine = [tmp_path / "common.pt", next(tmp_path.glob("*/model")) / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    pipe.save(tmp_path, optimizer)
    pipe.save(tmp_path, optimizer)
    assert [path.read_text() for path in mine] == ["mine"] * 2
    assert len(list(tmp_path.glob("*/common.pt"))) == 1


def test_a_save_that_fails_leaves_the_last_one(tmp_path, monkeypatch):
    pipe, optimizer = saved_run(tmp_path)
    before = sorted(tmp_path.rglob("*"))

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        pipe.save(tmp_path, optimizer, extra="later")
    assert sorted(tmp_path.rglob("*")) == before and pipe.load(tmp_path) == {"step": 2}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_saves_killed_at_random_moments_lose_nothing(tmp_path):
    pipe, optimizer = saved_run(tmp_path)
    state = [*pipe.parameters(), *(s["exp_avg"] for s in optimizer.state.values())]

    def save(number):
        for tensor in state:
            tensor.detach().fill_(number)
        pipe.save(tmp_path, optimizer, extra=number)

    began = time.perf_counter()
    save(finished := 0)
    span, moments, interrupted = time.perf_counter() - began, random.Random(0), 0
    for _ in range(12):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                for number in range(finished + 1, finished + 50):
                    save(number)
                    os.write(writer, b".")
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb") as reports:
            assert reports.read(1)
            time.sleep(moments.uniform(0, 2 * span))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            finished += 1 + len(reports.read())
        interrupted += len(list(tmp_path.glob("*snapshot*"))) > 1
        found = pipe.load(tmp_path, optimizer)
        state = [*pipe.parameters(), *(s["exp_avg"] for s in optimizer.state.values())]
        assert found in (finished, finished + 1) and all((t == found).all() for t in state)
        finished = found
    save(0)
    assert interrupted and len(list(tmp_path.glob("*snapshot*"))) == 1
