"""Whatever `forward` reads is current, and whatever it writes is written once for each step."""

import contextvars
import copy
import functools
import itertools
import sys
import sysconfig
import threading
import types
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import assert_close, assert_same_state, check_call, check_step, square
from tests.models import WIDTH, Layer, Net, rows
from tests.opaque.pipelines import split

SCALE = contextvars.ContextVar("scale")


def library(source):
    """A Python module that looks installed."""
    module = types.ModuleType("somelib")
    module.__file__ = f"{sysconfig.get_path('purelib')}/somelib.py"
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def nested(depth, leaf):
    return nested(depth - 1, SimpleNamespace(inner=leaf)) if depth else leaf


def innermost(item):
    while hasattr(item, "inner"):
        item = item.inner
    return item


def setting(where, tmp_path):
    """A function that reads a number from somewhere, and one that changes it."""
    if where == "context variable":
        return SCALE.get, SCALE.set
    if where == "file":
        file = tmp_path / "scale"
        reader = library("def read(file): return float(file.read_text())")
        return lambda: reader.read(file), lambda number: file.write_text(str(number))
    if where == "optimizer":
        (group,) = torch.optim.SGD([torch.zeros(1)]).param_groups
        return lambda: group["lr"], lambda number: group.update(lr=number)
    holder = {
        "class": type("Config", (), {}),
        "library": library(""),
        "thread": threading.local(),
        "trainer": nested(12, SimpleNamespace()),
    }[where]
    return lambda: innermost(holder).scale, lambda n: setattr(innermost(holder), "scale", n)


@pytest.mark.parametrize(
    "where", ["context variable", "file", "optimizer", "class", "library", "thread", "trainer"]
)
def test_a_setting_is_current_wherever_it_lives(where, device, tmp_path):
    read, write = setting(where, tmp_path)
    model = Net(block=lambda: Layer(lambda _, x: x * (1 - read() / 2)))
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for number in (1.0, 0.5, 0.25, -1.0):
        write(number)
        check_step(pipe, twin, rows(device))
    assert pipe.traces == 2 and pipe.plan.microbatches == 2


ARRAYS = {
    "shared": lambda array, x: torch.from_numpy(array).to(x.device),
    "copied": lambda array, x: torch.tensor(array * 2, device=x.device),
    "converted": lambda array, x: torch.as_tensor(array).to(x.device),
    "written": lambda array, x: torch.from_numpy(array.copy()).add_(1).to(x.device),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_that_changes_needs_no_new_trace(name, device):
    array = np.zeros(WIDTH)
    model = Net(lambda net, x: net.plain(x * ARRAYS[name](array, x)))
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for _ in range(3):
        array += np.arange(WIDTH)
        check_step(pipe, twin, rows(device))
    assert pipe.traces == 1


def test_a_branch_on_a_tensor_that_is_replaced(device):
    model = Net(lambda net, x: net.plain(x if net.gate > 0 else -x))
    pipe, twin = split(model, device, loss_fn=square)
    for gate in (1, 2, -1, 3, -2):
        model.gate = twin.gate = torch.tensor(gate, device=device)
        check_step(pipe, twin, rows(device))
    assert pipe.traces == 2


def test_writes_happen_once_also_in_the_steps_that_trace_again(device):
    counters = library("steps = 0")
    log = []

    def body(net, x):
        if net is model:
            counters.steps += 1
            log.append(x.shape[0])
        net.trainer.inner.inner.inner.inner.inner.inner.inner.steps += 1
        net.sizes.append(len(x))
        steps = net.trainer.inner.inner.inner.inner.inner.inner.inner.steps
        return net.plain(x.sin() if steps % 3 == 0 else x * steps)

    model = Net(body)
    model.trainer, model.sizes = nested(7, SimpleNamespace(steps=0)), []
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for batch in (6, 6, 4, 6, 1, 6, 6):
        if batch == 1:
            model.sizes, twin.sizes = [], []
        check_step(pipe, twin, rows(device, batch))
        assert model.sizes == twin.sizes
    assert counters.steps == innermost(model.trainer).steps == 7 and log == [6, 6, 4, 6, 1, 6, 6]
    assert pipe.plan.microbatches == 2


def test_a_tensor_that_the_model_keeps_is_the_whole_batchs(device):
    def keeps(layer, x):
        if layer.debug:
            layer.seen = {"x": x.detach()}
        layer.mean = 0.5 * layer.mean + x.detach().mean(0)
        return x

    model = Net()
    model.blocks[1] = Layer(keeps)
    model.blocks[1].mean = torch.zeros(WIDTH, dtype=torch.float64, device=device)
    pipe, twin = split(model, device, loss_fn=square, microbatches=3)
    for check, debug in itertools.product((check_step, check_call), (False, True, True, False)):
        model.blocks[1].debug = twin.blocks[1].debug = debug
        check(pipe, twin, rows(device))
        for name in ("mean", "seen"):
            assert_close(*(getattr(net.blocks[1], name, None) for net in (model, twin)))
    assert type(model.blocks[1].seen["x"]) is torch.Tensor
    assert pipe.traces == 4 and pipe.plan.microbatches == 3


def test_switching_between_modes_reuses_traces_and_repeats_nothing(device):
    counter = library("calls = 0\ndef count():\n global calls\n calls += 1")

    def body(net, x):
        counter.count() if net is model else None
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False) if net.saves_memory else block(x)
            x = x + net.adapter(x) if net.adapts else x
        return net.head(x)

    model = Net(body)
    model.adapter = nn.Linear(WIDTH, WIDTH).double()
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for _ in range(3):
        before = counter.calls
        for flags in itertools.product((True, False), repeat=2):
            for net in (model, twin):
                net.saves_memory, net.adapts = flags
            check_step(pipe, twin, rows(device))
    assert pipe.traces == 4 and counter.calls - before == 4 and pipe.plan.microbatches == 2


def test_adapters_and_checkpointing_of_a_real_model_are_switched_freely():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    adapters = peft.LoraConfig(r=2, init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters).train()
    pipe, twin = split(model, ranks=2, microbatches=2)
    for _ in range(3):
        ids = torch.randint(50, (4, 6))
        for net in (model, twin):
            net.gradient_checkpointing_enable()
        check_step(pipe, twin, input_ids=ids, labels=ids, loss_fn=lambda out: out.loss)
        for net in (model, twin):
            net.gradient_checkpointing_disable()
        with torch.no_grad(), model.disable_adapter(), twin.disable_adapter():
            assert_close(*(net(input_ids=ids, use_cache=False).logits for net in (pipe, twin)))
    assert pipe.traces == 2


def test_a_failed_call_leaves_no_write(device):
    def body(net, x, labels):
        net.steps += 1
        net.last = net.plain(x)
        return F.cross_entropy(net.last, labels)

    model = Net(body)
    model.steps, labels = 0, torch.zeros(6, dtype=torch.long, device=device)
    pipe, _ = split(model, "cpu")
    pipe.train_step(rows(), labels.cpu())
    last = model.last
    with pytest.raises((IndexError, RuntimeError)):
        pipe.train_step(rows(), labels.cpu() + 7)
    assert model.steps == 1 and model.last is last


def test_each_call_returns_objects_of_its_own():
    def body(net, x):
        net.seen = getattr(net, "seen", 0) + len(x)
        return net.plain(x), SimpleNamespace(notes=[]), net.seen

    pipe, _ = split(Net(body))
    pipe(rows())[1].notes.append("first")
    assert pipe(rows(batch=4))[1:] == (SimpleNamespace(notes=[]), 10)


@pytest.mark.parametrize("late", [False, True])
def test_an_iterator_is_advanced_once_for_each_step(late, device):
    def body(net, x):
        for weight, _ in zip(net.weights if net.weighs else [1.0], range(1), strict=False):
            x = x * weight
        return net.plain(x)

    model = Net(body)
    pipe, twin = split(model, device, loss_fn=square)
    for net in (model, twin):
        net.weights = (1 / n for n in itertools.count(1))
    for step in range(3):
        model.weighs = twin.weighs = step > 0 or not late
        check_step(pipe, twin, rows(device))
    assert next(model.weights) == next(twin.weights)


def test_state_that_cannot_be_wound_back_is_refused():
    hidden = library("steps = iter(range(2, 99))\ndef advance(): return next(steps)").advance
    pipe, _ = split(Net(block=lambda: Layer(lambda _, x: x * hidden())), loss_fn=square)
    with pytest.raises(
        RuntimeError, match=r"blocks\.0 \(.*test_python_effects\.py:\d+\) computes some"
    ):
        pipe.train_step(rows())


def test_a_library_sees_the_type_of_a_real_tensor(device):
    source = "import torch\ndef act(x): return x.tanh() if type(x) is torch.Tensor else x"
    act = library(source).act
    pipe, twin = split(Net(block=lambda: Layer(lambda _, x: act(x))), device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    assert "type" not in act.__globals__ and not pipe.plan.notes


@pytest.mark.parametrize("when", ["before", "around", "after"])
def test_an_opaque_module_sees_a_write_only_if_it_came_first(when, device):
    def body(net, x):
        config = net.blocks[1].config
        config.scale += when != "after"
        x = net.plain(x)
        config.scale += {"before": 0, "around": -1, "after": 1}[when]
        return x

    model = Net(body)
    model.blocks[1] = Layer(lambda layer, x: x * layer.config.scale * (x.max().item() < 1e9))
    model.blocks[1].config = SimpleNamespace(scale=1)
    pipe, twin = split(model, device, loss_fn=square)
    for _ in range(3):
        check_step(pipe, twin, rows(device))


def test_text_made_from_a_tensor_is_its_true_text(device):
    def describes(layer, x):
        layer.text = f"{x.detach().sum():.3f}"
        return x

    model = Net()
    model.blocks[1] = Layer(describes)
    pipe, twin = split(model, device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    assert model.blocks[1].text == twin.blocks[1].text


def test_an_error_that_the_model_catches(device):
    def tries(layer, x):
        try:
            return x.view(-1, WIDTH + 1)
        except RuntimeError:
            return x.sin()

    check_step(*split(Net(block=lambda: Layer(tries)), device, loss_fn=square), rows(device))


def test_a_default_dtype_that_forward_sets(device):
    def body(layer, x):
        torch.set_default_dtype(torch.float64)
        try:
            return x * torch.full((), 0.1, device=x.device)
        finally:
            torch.set_default_dtype(torch.float32)

    model = Net()
    model.blocks[1] = Layer(body)
    check_step(*split(model, device, loss_fn=square), rows(device))


def test_an_import_inside_forward_stays(tmp_path, monkeypatch):
    (tmp_path / "lazy").mkdir()
    (tmp_path / "lazy" / "part.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "lazy", __import__("lazy"))

    def body(net, x):
        __import__("lazy.part")
        return net.plain(x) * lazy.part.SCALE  # noqa: F821

    pipe, twin = split(Net(body), loss_fn=square)
    x = rows()
    assert_close(pipe(x), twin(x))
    del sys.modules["lazy"], sys.modules["lazy.part"]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, config):
        ctx.scale = config.scale
        config.scale += config.grows
        return x * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


@dataclass
class Add:
    amount: float

    def __call__(self, x):
        return x + self.amount


class Multiply(Add):
    def __call__(self, x):
        return x * self.amount


class Untraceable(nn.Module):
    scale = 1.0

    def forward(self, x, function=torch.sin):
        return function(x) * self.scale * (x.max().item() < 1e9)


def queue(net, x):
    net.queue[net.step] = x.detach().mean(0)
    return x + net.queue.popitem(last=False)[1]


def array_written_after_use(net, x):
    x = x + torch.from_numpy(net.array).to(x.device)
    net.array += 1
    return x


def argument_written_after_use(net, x):
    x = Scale.apply(x, net.config)
    net.config.scale += 1
    return x


def written_by_a_function(net, x):
    net.config.grows = 1
    return Scale.apply(x, net.config) + net.config.scale


def set_for_one_call(net, x):
    net.opaque.scale = float(net.step > 1) + 1
    x = net.opaque(x)
    net.opaque.scale = 1.0
    return x


def cached_view_of_a_weight(net, x):
    if not hasattr(net, "view"):
        net.view = net.blocks[0][0].bias[None]
    return x + net.view


def aliases(net, x):
    net.tensors[0].add_(1)
    return x * net.tensors[1]


def seeded_later(net, x):
    if net.step < 2:
        return x + 0 * torch.randn(WIDTH).to(x.device)
    torch.manual_seed(0)
    return x + torch.randn(WIDTH).to(x.device)


def text_kept_later(net, x):
    text = f"{x.sum():.3f}"
    net.texts += [text] if net.step > 1 else []
    return x


PROGRAMS = {
    function.__name__: function
    for function in (
        *(queue, array_written_after_use, argument_written_after_use, written_by_a_function),
        *(set_for_one_call, cached_view_of_a_weight, aliases, seeded_later, text_kept_later),
    )
} | {
    "other class": lambda net, x: net.opaque(x, (Add if net.step < 2 else Multiply)(2.0)),
    "deep copy": lambda net, x: sum(copy.deepcopy([x, x.sin(), net.tensors[0]])),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_whose_order_of_events_matters(name, device):
    model = Net(lambda net, x: net.plain(PROGRAMS[name](net, x)))
    model.opaque, model.config = Untraceable(), SimpleNamespace(scale=1.0, grows=0)
    model.queue, model.array, model.texts = OrderedDict(a=1.0, b=2.0), np.zeros(WIDTH), []
    pipe, twin = split(model, device, 2, loss_fn=square)
    for net in (model, twin):
        net.tensors = [ones := torch.ones(WIDTH, device=device), ones[:]]
    for step in range(4):
        model.step = twin.step = step
        check_step(pipe, twin, rows(device))
    assert model.texts == twin.texts


def test_the_gradient_of_a_captured_activation(device):
    pipe, twin = split(Net(), device)
    x, kept = rows(device), []
    for net in (pipe, twin):
        net.blocks[1].register_forward_hook(lambda module, args, out: kept.append(out))
        loss = square(net(x))
        kept[-1].retain_grad()
        loss.backward()
    assert_close(kept[0].grad, kept[1].grad)
    assert_same_state(pipe, twin)


def test_numbers_and_functions_that_each_call_makes_cost_no_overlap(device):
    def body(net, x):
        x = net.opaque(x, functools.partial(torch.softmax, dim=-1))
        return net.plain(x * (net.beta / len(x)) + torch.tensor(net.beta, device=x.device))

    model = Net(body)
    model.opaque = Layer(lambda layer, x: x)
    model.opaque.forward = lambda x, function: function(x[..., torch.arange(WIDTH).numpy()])
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for step in range(4):
        model.beta = twin.beta = 0.5 + step
        check_step(pipe, twin, rows(device, 4 + step))
    assert pipe.traces == 2 and pipe.plan.microbatches == 2


@lazy_execution("never")
def test_one_call_that_cannot_be_traced_ends_no_overlap_for_the_rest(capsys):
    def body(net, x):
        if net.debug:
            print("debugging")
            net.meters[-1]["calls"] += 1
            x = -x
        return net.plain(x)

    model = Net(body)
    model.meters, counts = [], []
    pipe, _ = split(model, loss_fn=square, microbatches=2)
    for model.debug in (False, True, False):
        model.meters.append({"calls": 0})
        pipe.train_step(rows())
        counts.append(pipe.plan.microbatches)
    assert counts == [2, 1, 2] and [meter["calls"] for meter in model.meters] == [0, 1, 0]
    assert capsys.readouterr().out == "debugging\n"
