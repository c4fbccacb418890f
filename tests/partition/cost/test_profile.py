import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import auto_pipeline, make_plan
from fxpipe.partition.cost import measurements, profile, stopwatch


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FXPIPE_CACHE", str(tmp_path / "cache"))
    return measurements.location()


@pytest.fixture
def timed(monkeypatch):
    """Has even small models profiled, and lists each call that is timed with its result."""
    calls, time = [], stopwatch._Bench.time

    def spy(bench, node, point):
        calls.append([node, None])
        calls[-1][1] = time(bench, node, point)
        return calls[-1][1]

    monkeypatch.setattr(stopwatch._Bench, "time", spy)
    monkeypatch.setattr(profile, "_SMALL_STEP", 0)
    monkeypatch.setattr(profile, "_SMALL_CALL", 0)
    monkeypatch.setattr(stopwatch, "_MOST_RUNS", 1)
    return calls


def mlp():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.GELU())))


def loss_fn(output):
    return output.mean()


def plan(model, x, device):
    """With one schedule, since the search would take most of the time."""
    return make_plan(model, x, devices=[device] * 2, loss_fn=loss_fn, schedule="1f1b")


def start_a_new_process():
    measurements._measured.clear()


class UsersOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert "profile" not in threading.current_thread().name
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.zeros(8))
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        x = F.dropout(self.norm(self.conv(x)).relu_(), 0.1).mean((2, 3))
        return self.out(UsersOwn.apply(torch.addmm(self.bias, x, self.weight)))


def test_tiny_models_and_described_hardware_are_not_profiled(device, cache):
    plan(mlp(), torch.randn(8, 16, 32), device)
    plan(mlp(), torch.empty(64, 2**16, 32, device="meta"), "H100")
    assert not cache.parent.exists()


@pytest.mark.parametrize("autocast", [False, True])
def test_the_passes_are_timed_apart_and_nothing_changes(device, timed, autocast):
    model, x = Assorted().to(device), torch.randn(4, 3, 8, 8, device=device)
    state, threads = copy.deepcopy(model.state_dict()), torch.get_num_threads()
    generators = [torch, torch.get_device_module(device)][: 1 + (device != "cpu")]
    rng_states = [g.get_rng_state() for g in generators]
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        plan(model, x, device)

    assert all(seconds is not None for _, seconds in timed)
    passes = {node.target: tuple(seconds > 0) for node, seconds in timed}
    assert passes[F.linear] == passes[torch.addmm] == passes[torch.conv2d] == (True, True, True)
    assert passes[F.dropout] == passes[F.batch_norm] == (True, True, False)
    assert passes[torch.Tensor.relu_] == (True, True, False)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(g.get_rng_state().equal(old) for g, old in zip(generators, rng_states, strict=True))
    assert torch.get_num_threads() == threads


def test_repeated_layers_are_timed_once_at_two_sizes_without_their_weights(device, timed):
    with torch.device("meta"):
        plan(mlp(), torch.empty(64, 16, 32), device)
    assert sum(node.target is F.gelu for node, _ in timed) == 2


@pytest.mark.slow
def test_the_cold_plan_is_the_warm_one_whatever_is_measured_in_between(device, timed):
    model, x = mlp(), torch.randn(8, 16, 32)
    cold = plan(model, x, device)
    plan(model, torch.randn(32, 24, 32), device)
    assert timed
    timed.clear()
    start_a_new_process()
    assert plan(model, x, device) == cold
    assert not timed


@pytest.mark.slow
def test_the_plan_follows_the_stored_values(device, timed, cache):
    model, x = mlp(), torch.randn(8, 16, 32)
    before = plan(model, x, device)
    lines = [json.loads(line) for line in cache.read_text().strip().splitlines()]
    cache.write_text(
        "\n".join(json.dumps([key, [size, 1e6, 1e6, 1e6]]) for key, (size, *_) in lines)
    )
    assert plan(model, x, device).step_seconds > 10 * before.step_seconds


def test_a_new_length_scales_what_is_known(device, timed):
    pipe = auto_pipeline(mlp(), devices=[device] * 2, loss_fn=loss_fn, schedule="1f1b")
    pipe.train_step(torch.randn(8, 16, 32, device=device))
    short = pipe.plan
    timed.clear()
    pipe.train_step(torch.randn(6, 500, 32, device=device))
    assert not timed
    assert max(pipe.plan.peak_bytes) > max(short.peak_bytes)


def test_a_call_that_fails_keeps_its_estimate(device, timed, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(stopwatch._Call, "passes", fail)
    plan(mlp(), torch.randn(8, 16, 32), device)
    assert {record[1:] for record in measurements.load().values()} == {(1, 1, 1)}


def test_a_cache_that_cannot_be_written_still_serves_this_process(device, timed, cache):
    cache.parent.write_text("a file where the folder should be")
    model, x = mlp(), torch.randn(8, 16, 32)
    assert plan(model, x, device) == plan(model, x, device)


def test_damage_loses_only_its_own_line(cache):
    measurements.add({"before": (1, 2, 3, 4)})
    wrong = [b"\xff\x00", b"7", b'["a", [1]]', b'["b", [1, NaN, 1, 1]]', b"[[], [1, 1, 1, 1]]"]
    cache.write_bytes(b"\n".join([cache.read_bytes(), *wrong, b'["cut short", [1, ']))
    measurements.add({"after": (5, 6, 7, 8)})
    start_a_new_process()
    assert measurements.load() == {"before": (1, 2, 3, 4), "after": (5, 6, 7, 8)}


def test_writers_that_race_all_follow_one_winner():
    def write(writer):
        measurements.add({"shared": (writer, 1, 1, 1), f"own {writer}": (1, 1, 1, 1)})
        return measurements.load()["shared"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(32)))) == 1
    start_a_new_process()
    assert len(measurements.load()) == 33
