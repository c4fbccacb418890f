"""A trace is reused only while it holds, and Python's side effects happen at every step."""

import copy
import functools
import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline
from fxpipe.tracer.cache import CAPACITY
from fxpipe.tracer.replay.replayer import Replayer
from tests.compare import assert_close, assert_same_state, check_call, check_step, square
from tests.models import WIDTH, Layer, Net, rows
from tests.opaque.pipelines import split

SCALE = 1.0


def test_new_sizes_need_no_new_trace(device):
    def body(net, x):
        return net.plain(x + torch.arange(x.shape[1], device=x.device)[:, None]).view(len(x), -1)

    pipe, twin = split(Net(body), device, loss_fn=square, microbatches=4)
    for shape in ((8, 8), (8, 12), (3, 5), (21, 2)):
        check_step(pipe, twin, rows(device, *shape))
    assert pipe.traces == 1
    check_step(pipe, twin, rows(device, 1, 5))


def test_a_branch_on_a_size_a_flag_or_an_input(device):
    def body(net, x, mask, negate=False):
        x = x.sin() if x.shape[1] > 4 else x
        x = x if mask.all() else x * mask
        return net.plain(-x if negate else x)

    pipe, twin = split(Net(body), device, loss_fn=square, microbatches=2)
    for _ in range(2):
        for length, fill, negate in ((3, 1, False), (6, 1, False), (6, 0, False), (6, 0, True)):
            mask = torch.ones(6, 1, 1, device=device)
            mask[0] = fill
            check_step(pipe, twin, rows(device, 6, length), mask, negate=negate)
    assert pipe.traces == 4 and pipe.plan.microbatches == 2


def test_a_step_that_traces_again_replays_the_old_trace_only_once(monkeypatch):
    model = Net(lambda net, x: net.plain(net.activation(x)))
    model.activation = torch.sin
    pipe, twin = split(model, loss_fn=square)
    check_step(pipe, twin, rows())
    replays, run = [], Replayer.run
    monkeypatch.setattr(Replayer, "run", lambda *args: replays.append(1) or run(*args))
    model.activation = twin.activation = torch.cos
    check_step(pipe, twin, rows())
    assert pipe.traces == 2 and len(replays) == 2  # of the old trace, and of the new one


def test_a_key_that_is_renamed(device):
    model = Net(lambda net, x: net.plain(x) * net.scales.get("old", 1))
    model.scales = {"old": 2}
    pipe, twin = split(model, device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    for scales in (model.scales, twin.scales):
        scales["new"] = scales.pop("old")
    check_step(pipe, twin, rows(device))


def test_a_branch_in_the_root_takes_either_path(device):
    def body(net, x):
        x = net.blocks[0](x)
        return net.head(net.blocks[1 if x.sum().item() > 0 else 2](x))

    model = Net(body)
    nn.init.eye_(model.blocks[0][0].weight)
    pipe, twin = split(model, device, loss_fn=square)
    for sign in (1, -1):
        check_step(pipe, twin, rows(device) + 3 * sign)
    assert all(stage.parameters for stage in pipe.plan.stages)
    assert "test_trace_reuse.py" in "".join(pipe.plan.notes)


@pytest.mark.parametrize("where", ["attribute", "nested", "closure", "global", "tensor", "root"])
def test_a_value_that_the_user_changes_between_steps(where, device, monkeypatch):
    captured = 1.0

    def body(layer, x):
        return x * layer.scale * layer.config["scales"][0] * captured * SCALE * layer.tensor

    def build():
        layer = Layer(body)
        layer.scale, layer.config, layer.tensor = 1.0, {"scales": [1.0]}, torch.ones(())
        return layer

    model = Net(lambda net, x: net.plain(x) * net.scale)
    model.blocks[1], model.scale = build(), 1.0
    pipe, twin = split(model, device, loss_fn=square)
    for number in np.linspace(0.5, 1.5, 9).tolist():
        for net in (model, twin):
            layer = net.blocks[1]
            if where == "attribute":
                layer.scale = number
            elif where == "nested":
                layer.config["scales"][0] = number
            elif where == "tensor":
                layer.tensor = torch.tensor(number)
            elif where == "root":
                net.scale = number
        captured = number if where == "closure" else 1.0
        monkeypatch.setitem(globals(), "SCALE", number if where == "global" else 1.0)
        check_step(pipe, twin, rows(device))
    assert pipe.traces <= 4
    assert not pipe.plan.notes or where in ("nested", "tensor")


def test_a_python_argument_that_changes_at_every_step(device):
    pipe, twin = split(
        Net(lambda net, x, step, scale: net.plain(x * scale) + step),
        device,
        loss_fn=square,
        microbatches=2,
    )
    for step in range(12):
        check_step(pipe, twin, rows(device), step, scale=1 + step / 10)
    assert pipe.traces <= 4 and pipe.plan.microbatches == 2


def test_hooks_and_modules_added_later(device):
    pipe, twin = split(Net(), device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    handles = [
        net.blocks[1].register_forward_hook(lambda m, a, out: out * 2) for net in (pipe, twin)
    ]
    check_step(pipe, twin, rows(device))
    extra = nn.Linear(WIDTH, WIDTH).double().to(device)
    for handle, net in zip(handles, (pipe, twin), strict=True):
        handle.remove()
        net.blocks[2] = copy.deepcopy(extra)
    check_step(pipe, twin, rows(device))


def counts(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    return x * layer.calls


def remembers(layer, x):
    previous, layer.last = getattr(layer, "last", 0), x.detach().mean()
    return x + previous


def caches(layer, x):
    if not hasattr(layer, "table"):
        layer.table = torch.arange(WIDTH, device=x.device)
    return x + layer.table


def rebinds_a_buffer(layer, x):
    layer.register_buffer("total", getattr(layer, "total", 0) + x.detach().sum(0))
    return x


EFFECTS = {
    "counter": counts,
    "memory": remembers,
    "cache": caches,
    "buffer": rebinds_a_buffer,
    "random": lambda layer, x: x * random.random(),
    "numpy": lambda layer, x: x * np.random.rand(),
    "own generator": lambda layer, x: x * layer.generator.random(),
}


@pytest.mark.parametrize("in_root", [False, True])
@pytest.mark.parametrize("name", EFFECTS)
def test_effects_happen_once_at_every_step(name, in_root, device):
    model = Net(lambda net, x: net.plain(EFFECTS[name](net, x))) if in_root else Net()
    if not in_root:
        model.blocks[1] = Layer(EFFECTS[name])
    model.generator = model.blocks[1].generator = np.random.default_rng(0)
    pipe, twin = split(model, device, loss_fn=square)
    for step in range(3):
        x, losses = rows(device), []
        for run in (pipe.train_step, lambda x: square(twin(x))):
            random.seed(step)
            np.random.seed(step)
            losses.append(run(x))
        losses[1].backward()
        assert_close(*losses)
        assert_same_state(pipe, twin)
    held = [item for module in model.modules() for item in vars(module).values()]
    assert all(type(item) is torch.Tensor for item in held if torch.is_tensor(item))


@pytest.mark.parametrize("path", ["", "blocks.1"])
def test_a_logging_hook_sees_each_whole_batch_once(path, device, capsys):
    pipe, twin = split(Net(), device, loss_fn=square)
    log, module = [], pipe._model.get_submodule(path)
    module.register_forward_hook(lambda module, args, out: log.append(out.detach()))
    module.register_forward_pre_hook(lambda module, args: print("called"))
    for step in range(3):
        check_step(pipe, twin, rows(device))
        assert [len(out) for out in log] == [6] * (step + 1)
    assert capsys.readouterr().out == "called\n" * 3


def test_a_side_loss_passed_through_an_attribute(device):
    def keeps(layer, x):
        layer.penalty = x.square().mean()
        return x

    model = Net(lambda net, x: square(net.plain(x)) + net.blocks[0].penalty)
    model.blocks[0] = Layer(keeps)
    pipe, twin = split(model, device)
    for _ in range(3):
        check_step(pipe, twin, rows(device), loss_fn=lambda loss: loss)


def test_features_that_a_hook_hands_to_the_loss(device):
    def rigged(model):
        features = []
        model.blocks[1].register_forward_hook(lambda module, args, out: features.append(out))
        return lambda out: square(out) + square(features.pop())

    model, twin = Net().to(device), Net().to(device)
    twin.load_state_dict(model.state_dict())
    pipe, loss_fn = (
        auto_pipeline(model, devices=[device] * 2, loss_fn=rigged(model), microbatches=2),
        rigged(twin),
    )
    for _ in range(2):
        check_step(pipe, twin, rows(device), loss_fn=loss_fn)


def test_layers_dropped_at_random_are_dropped_afresh(device):
    def body(net, x):
        for block in net.blocks:
            x = x if torch.rand(()) < 0.5 else block(x)
        return net.head(x)

    pipe, _ = split(Net(body), device, 2)
    x = rows(device)
    assert len({round(pipe(x).sum().item(), 9) for _ in range(24)}) > 6
    assert pipe.traces <= 8


def test_the_cache_of_traces_is_bounded(monkeypatch):
    monkeypatch.setattr("fxpipe.tracer.cache.CAPACITY", 3)
    pipe, twin = split(Net(lambda net, x, **flags: net.plain(x) * len(flags)), ranks=2)
    for count in range(5):
        with torch.no_grad():
            check_call(pipe, twin, rows(), **dict.fromkeys(map(str, range(count)), True))
    assert len(pipe._engine.program_cache.traces._entries) == 3


def test_a_cached_function_is_left_holding_a_real_tensor(device):
    @functools.lru_cache
    def ramp(width, device):
        return torch.arange(width, device=device).sqrt()

    pipe, twin = split(Net(block=lambda: Layer(lambda _, x: x + ramp(WIDTH, x.device))), device)
    x = rows(device)
    assert_close(pipe(x), twin(x))
    assert type(ramp(WIDTH, x.device)) is torch.Tensor


def test_a_layer_that_initialises_itself_from_its_first_batch(device):
    def body(layer, x):
        if not getattr(layer, "ready", False):
            layer.shift.data, layer.ready = -x.detach().mean(0), True
        return x + layer.shift

    model = Net()
    model.blocks[1] = Layer(body)
    model.blocks[1].shift = nn.Parameter(torch.zeros(WIDTH).double())
    pipe, twin = split(model, device, loss_fn=square)
    for _ in range(2):
        check_step(pipe, twin, rows(device))
    assert "One micro-batch" in str(pipe.plan)


def test_changes_to_slots_classes_and_iterators_take_effect(device, monkeypatch):
    @dataclass(slots=True)
    class Config:
        scale: float

    class Scaled(Layer):
        pass

    model = Net()
    model.blocks[1] = Scaled(lambda layer, x: x * layer.config.scale)
    model.blocks[1].config = Config(1.0)
    pipe, twin = split(model, device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    for net in (model, twin):
        net.blocks[1].config.scale = 2.0
    check_step(pipe, twin, rows(device))
    monkeypatch.setattr(Scaled, "forward", nn.Linear.forward)
    check_step(pipe, twin, rows(device))
    for net in (model, twin):
        net.body, net.schedule = lambda net, x: net.plain(x) * next(net.schedule), iter(range(1, 9))
    for _ in range(2):
        check_step(pipe, twin, rows(device))


def test_text_that_forward_never_reads_stops_causing_traces(device):
    pipe, twin = split(Net(lambda net, batch: net.plain(batch["x"])), device, loss_fn=square)
    for step in range(9):
        check_step(pipe, twin, {"x": rows(device, 2), "files": [f"{step}a.png", f"{step}b.png"]})
    assert pipe.traces <= 5 and not pipe.plan.notes


def test_a_number_that_a_trace_cannot_generalise_over(device):
    model = Net(lambda net, x: net.plain(sum(x.sin() for _ in range(net.times))))
    pipe, twin = split(model, device, loss_fn=square)
    for times in range(1, 18):
        model.times = twin.times = times
        check_step(pipe, twin, rows(device))
    assert pipe.traces < CAPACITY


def test_a_side_loss_that_the_caller_adds(device):
    def keeps(layer, x):
        layer.penalty = x.square().mean()
        return x

    model = Net()
    model.blocks[1] = Layer(keeps)
    pipe, twin = split(model, device)
    x = rows(device)
    for net in (pipe, twin):
        (square(net(x)) + net.blocks[1].penalty).backward()
    assert_same_state(pipe, twin)


def test_a_write_to_what_an_opaque_module_passed_through(device):
    def body(net, x):
        hidden = net.blocks[0][0](x)
        net.skip(hidden).relu_()
        return net.plain(hidden)

    model = Net(body)
    model.skip = nn.Identity()
    model.skip.register_forward_hook(lambda *args: print(end=""))
    check_step(*split(model, device, loss_fn=square), rows(device))


def test_the_environment_and_a_size_as_text_are_current(device, monkeypatch):
    def body(net, x):
        return net.plain(x) * {"4": 2}.get(f"{x.shape[1]}", 1) * float(os.getenv("GAIN", "1"))

    pipe, twin = split(Net(body), device, loss_fn=square)
    for length, gain in ((4, "1"), (5, "1"), (5, "3")):
        monkeypatch.setenv("GAIN", gain)
        check_step(pipe, twin, rows(device, 6, length))
    assert not pipe.plan.notes
