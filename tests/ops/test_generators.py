"""Stages whose opaque modules draw random numbers overlap, repeat, and redraw the same masks."""

import copy
import ctypes
import queue
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxpipe import auto_pipeline
from fxpipe._torch import rng
from tests.compare import assert_close, square
from tests.models import Layer, Net, rows

OPTIONS = {"split_at": "blocks.2", "microbatches": 3, "schedule": "1f1b", "loss_fn": square}


def opaque(noise):
    def body(layer, x):
        x.sum(-1).tolist()
        return noise(x)

    return Layer(body)


def in_a_stage():
    return threading.current_thread().name.startswith("fxpipe")


def two_devices(device):
    """Ranks that share an accelerator share its generator, and do take turns."""
    kind = torch.device(device).type
    if kind == "cpu":
        return ["cpu", "cpu"]
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two accelerators")
    return [f"{kind}:0", f"{kind}:1"]


def dropout(x):
    return F.dropout(x.tanh(), 0.5)


def drawn_on_the_cpu(x):
    return x.tanh() * torch.rand(x.shape, device="cpu").to(x)


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return torch.rand(x.shape, device="cpu").to(x)


def in_a_custom_operator(x):
    return dropout(x) * jitter(x.detach())


def in_an_extension(x):
    """Moves the device's generator on out of sight of the dispatcher and of Python's profiler."""
    module = None if x.is_cpu else torch.get_device_module(x.device)
    generator = module.default_generators[x.device.index] if module else torch.default_generator
    call = ctypes.pythonapi["PyObject_CallObject"]
    call.argtypes, call.restype = [ctypes.py_object] * 2, ctypes.py_object
    seed = (call(generator.initial_seed, ()) * 31 + 7) % 2**31
    call(generator.manual_seed, (seed,))
    return dropout(x) * (1 + seed / 2**31)


class Replayed(torch.autograd.Function):
    """A checkpoint written by hand, on the default generator itself."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.state = x.detach(), torch.default_generator.get_state()
        return drawn_on_the_cpu(x)

    @staticmethod
    def backward(ctx, grad):
        x, now = ctx.x.requires_grad_(), torch.default_generator.get_state()
        torch.default_generator.set_state(ctx.state)
        with torch.enable_grad():
            result = drawn_on_the_cpu(x)
        torch.default_generator.set_state(now)
        return torch.autograd.grad(result, x, grad)


def outcome(noise, devices, **options):
    """The losses and gradients of two seeded steps."""
    torch.manual_seed(0)
    model, x = Net(), rows()
    for index in (0, 1, 3):  # two in the first stage, and one in the second
        model.blocks[index] = opaque(noise)
    pipe = auto_pipeline(model, devices=devices, **OPTIONS, **options)
    losses = [pipe.train_step(x) for _ in range(2)]
    assert losses[0] != losses[1]
    assert torch.random.default_generator is torch.default_generator
    return [*losses, *(p.grad for p in model.parameters()), torch.get_rng_state()]


@pytest.mark.parametrize(
    "noise", [dropout, drawn_on_the_cpu, in_a_custom_operator, in_an_extension]
)
@pytest.mark.sweep
def test_every_kind_of_recomputation_redraws_the_same_noise(noise, device):
    devices = two_devices(device)
    expected = outcome(noise, devices, recompute=False)
    assert all(map(torch.equal, outcome(noise, devices, recompute=True), expected))
    for reentrant in (False, True):

        def checkpointed(x, reentrant=reentrant):
            return checkpoint(noise, x, use_reentrant=reentrant)

        assert_close(outcome(checkpointed, devices, recompute=False), expected)


def test_a_checkpoint_redraws_its_masks_in_a_stage_that_has_attention_without_dropout():
    """Such attention has no serial number of its own, and must not claim the module's."""

    def gradients(noise):
        torch.manual_seed(0)
        model = Net()
        model.blocks[0] = opaque(noise)
        model.blocks[1] = Layer(lambda _, x: attend(x.unsqueeze(-1)).squeeze(-1))
        auto_pipeline(model, devices=["cpu"] * 2, recompute=False, **OPTIONS).train_step(rows())
        return [p.grad for p in model.parameters() if p.grad is not None]

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    found = gradients(lambda x: checkpoint(dropout, x, use_reentrant=False))
    assert_close(found, gradients(dropout))


@pytest.mark.slow
def test_a_checkpoint_on_the_default_generator_itself():
    assert_close(outcome(Replayed.apply, ["cpu"] * 2), outcome(drawn_on_the_cpu, ["cpu"] * 2))


def test_a_quiet_modules_checkpoint_leaves_alone_the_generator_that_others_draw_from():
    model, seen = Net(), queue.SimpleQueue()  # unlike a list, not taken for the module's state

    def recomputed(x):
        if in_a_stage() and torch.is_grad_enabled():
            seen.put(rng.thread_generator())
        return x.tanh()

    model.blocks[0] = opaque(lambda x: checkpoint(recomputed, x, use_reentrant=True))
    model.blocks[3] = Layer(lambda _, x: dropout(x))
    pipe = auto_pipeline(model, devices=["cpu"] * 2, **OPTIONS)
    pipe.train_step(rows())
    generators = [seen.get() for _ in range(seen.qsize())]
    assert len(generators) == 3 and torch.default_generator not in generators[1:]


@pytest.mark.slow
def test_threads_draw_what_one_thread_would(device):
    devices, model, x = two_devices(device), Net(block=lambda: opaque(dropout)), rows()
    outputs = []
    for ranks, options in ((devices, {"split_at": "blocks.2"}), (devices[:1], {})):
        pipe = auto_pipeline(copy.deepcopy(model), devices=ranks, microbatches=3, **options)
        torch.manual_seed(1)
        outputs.append(pipe(x))
    assert_close(*outputs)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.sweep
def test_noisy_stages_overlap(phase, device):
    """Both stages wait inside their modules, for different micro-batches, until the other comes."""
    barrier, met = threading.Barrier(2, timeout=20), queue.SimpleQueue()

    def meeting_at(call):
        calls = queue.SimpleQueue()

        def meet(*_):
            if in_a_stage():
                calls.put(None)
                if calls.qsize() == call:
                    met.put(barrier.wait())

        def noise(x):
            x = checkpoint(dropout, x, use_reentrant=False)
            if phase == "forward":
                meet()
            elif in_a_stage():
                x.register_hook(meet)
            return x

        return opaque(noise)

    model, (first, last) = Net(), (5, 4) if phase == "forward" else (4, 5)
    model.blocks[0], model.blocks[2] = meeting_at(first), meeting_at(last)
    options = OPTIONS | {"schedule": "gpipe", "recompute": False}
    pipe = auto_pipeline(model, devices=two_devices(device), **options)
    for _ in range(2):  # on the CPU, a module's first call has the generator to itself
        pipe.train_step(rows())
    assert met.qsize() == 2


def test_a_noisy_module_that_two_stages_share():
    model, x = Net(), rows()
    model.blocks[0] = model.blocks[3] = opaque(dropout)
    options = OPTIONS | {"split_at": "blocks.2", "microbatches": 6, "timeout": 20}
    pipe, losses = auto_pipeline(model, devices=["cpu"] * 2, **options), []
    for _ in range(2):
        torch.manual_seed(1)
        losses.append(pipe.train_step(x))
    assert losses[0] == losses[1]


def test_verify_silences_noisy_modules(device):
    model = Net(block=lambda: opaque(dropout))
    auto_pipeline(model, devices=two_devices(device), **OPTIONS).verify(rows())


def test_one_devices_lock_holds_up_no_other_device(device):
    if device == "cpu":
        pytest.skip("there is one CPU generator")
    first, second = map(torch.device, two_devices(device))
    before = torch.get_device_module(first).get_rng_state(first)

    def draw():
        with rng.reseeded(second, 1):
            torch.rand(2, device=second)

    with rng.lock(first):
        thread = threading.Thread(target=draw, daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive()
    assert torch.equal(torch.get_device_module(first).get_rng_state(first), before)
