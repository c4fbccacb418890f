"""Under torchrun, a model that runs as it is keeps its weights on their ranks."""

import contextvars
import ctypes
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import assert_close, assert_same_state, spread, square
from tests.ranks import on_ranks

WIDTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def inner(self, h):
        return h.tanh()

    def forward(self, x):
        return x + self.down(self.inner(self.up(x)))


class Net(nn.Module):
    def __init__(self, forward, block):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.code, self.log = forward, []

    def trunk(self, h, call=lambda block, h: block(h)):
        for block in self.blocks:
            h = call(block, h)
        return h

    def forward(self, x):
        h = self.first(x)
        self.log.append(h.sum().item())  # which no trace can hold
        return self.code(self, h)


def plain(net, h):
    return net.head(net.trunk(h))


def input_gradient(net, h):
    energy = net.trunk(h).square().sum()
    (force,) = torch.autograd.grad(energy, h, create_graph=True)
    (curvature,) = torch.autograd.grad(force.sin().sum(), h, create_graph=True)
    return net.head(force + curvature)


def inner_step(net, h):
    weights = dict(net.blocks[3].named_parameters())
    grads = torch.autograd.grad(
        plain(net, h).square().mean(), [*weights.values()], create_graph=True
    )
    adapted = {name: w - 0.1 * grad for (name, w), grad in zip(weights.items(), grads, strict=True)}
    return net.head(torch.func.functional_call(net.blocks[3], adapted, h))


def backward_inside(net, h):
    net.trunk(h.detach()).square().mean().backward()
    weight = net.blocks[2].up.weight
    weight.data -= 0.1 * weight.grad
    scale = net.blocks[0].up.bias.grad.norm()
    net.blocks[0].up.bias.grad = None
    return plain(net, h) * scale


def transform_of_weights(net, h):
    h = net.trunk(h)

    def loss(weights, row):
        return torch.func.functional_call(net.head, weights, row).square().sum()

    grads = torch.vmap(torch.func.grad(loss), (None, 0))(dict(net.head.named_parameters()), h)
    return net.head(h) * grads["bias"]


def raw_kernel(net, h):
    h = net.trunk(h)
    copy, bias = torch.empty_like(h, device="cpu"), h.new_empty(WIDTH, device="cpu")
    source, weight = h.detach().cpu(), net.head.bias.cpu()
    ctypes.memmove(copy.data_ptr(), source.data_ptr(), h.nbytes)
    ctypes.memmove(bias.data_ptr(), weight.data_ptr(), bias.nbytes)
    return net.head(h) * (copy + bias).to(h.device)


def loose_weights(net, h):
    with torch.no_grad():
        net.head.weight.clamp_(-0.3, 0.3)
    h = net.trunk(h).clone()
    h += net.first.bias
    both = net.first.weight @ net.head.weight.T
    return F.linear(h, net.first.weight) @ both + sum(p.norm() for p in net.parameters())


def checkpointed(reentrant):
    def forward(net, h):
        def call(block, h):
            return checkpoint(lambda h: block(h.sin()) * net.head.bias, h, use_reentrant=reentrant)

        return net.head(net.trunk(h, call))

    return forward


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def inner(self, h):
        return F.dropout(self.norm(h), 0.3)


class Stateful(Block):
    calls, aux = 0, None

    def inner(self, h):
        self.calls += 1
        self.aux = h.square().mean() * random.random()
        return F.dropout(h, 0.3) * self.calls


class InPlace(Block):
    def forward(self, x):
        return self.down(x.add_(1)).mT.contiguous().mT


class Conditioned(Block):
    def inner(self, h):
        return h * self.condition


def conditioned(net, h):
    for block in net.blocks:
        block.condition = h.sigmoid()
    return plain(net, h)


collector = contextvars.ContextVar("collector")


class Reporting(Block):
    def inner(self, h):
        collector.get().append(h)
        return h


def collecting(net, h):
    collector.set([])
    return plain(net, h) + sum(collector.get())


class Tagged(torch.Tensor):
    def __deepcopy__(self, memo):
        return nn.Parameter(self.detach().clone())


class Quantized(torch.Tensor):
    """A wrapper subclass, as torchao's weights are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        made = cls._make_wrapper_subclass(
            cls, codes.shape, dtype=torch.float64, device=codes.device
        )
        made.codes = codes
        return made

    def __tensor_flatten__(self):
        return ["codes"], None

    @staticmethod
    def __tensor_unflatten__(inner, *unused):
        return Quantized(inner["codes"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        if op in (aten.detach.default, aten.clone.default, aten.t.default):
            return cls(op(args[0].codes))
        if op is aten._to_copy.default:
            return cls(args[0].codes.to(kwargs.get("device")))
        return op(*(a.codes.double() / 16 if isinstance(a, cls) else a for a in args), **kwargs)


class Frozen(Block):
    def __init__(self):
        super().__init__()
        codes = torch.randint(-8, 8, (WIDTH, WIDTH), dtype=torch.int8)
        self.up.weight = nn.Parameter(Quantized(codes), requires_grad=False)


class Subclassed(Block):
    def __init__(self):
        super().__init__()
        self.up.weight = nn.Parameter(self.up.weight.detach().as_subclass(Tagged))


def with_aux(net, h):
    return plain(net, h) + sum(block.aux for block in net.blocks) + torch.rand(())


# The forward, the block, and how many modules all ranks run, and weights all hold.
CASES = {
    "plain": (plain, Block, 0, 0),
    "gradients of an input": (input_gradient, Block, 0, 0),
    "gradients of weights": (inner_step, Block, 0, 0),
    "backward inside": (backward_inside, Block, 0, 0),
    "torch.func": (transform_of_weights, Block, 0, 2),
    "raw kernel": (raw_kernel, Block, 0, 0),
    "weights outside their modules": (loose_weights, Block, 0, 0),
    "dropout and batch norm": (plain, Noisy, 0, 0),
    "checkpoint": (checkpointed(False), Noisy, 0, 0),
    "reentrant checkpoint": (checkpointed(True), Noisy, 0, 0),
    "Python state": (with_aux, Stateful, 4, 0),
    "written input": (lambda net, h: plain(net, h * 1) + h, InPlace, 4, 0),
    "stored activation": (conditioned, Conditioned, 4, 0),
    "context variable": (collecting, Reporting, 4, 0),
    "subclass": (plain, Subclassed, 0, 0),
    "wrapper subclass": (plain, Frozen, 0, 0),
}


def seeded(seed, function, *args):
    torch.manual_seed(seed)
    random.seed(seed)
    return function(*args)


def check_case(name, device):
    forward, block, opened, gathered = CASES[name]
    net = Net(forward, block).double()
    pipe, twin = spread(net, device, loss_fn=square, split_at=["blocks.2"])
    for step, rows in enumerate([6, 5, 6]):
        x = torch.randn(rows, WIDTH, dtype=torch.float64).to(device)
        expected = square(seeded(step, twin, x))
        expected.backward()
        if step == 1:
            loss = square(seeded(step, pipe, x))
            loss.backward()
        else:
            loss = seeded(step, pipe.train_step, x)
        assert_close(loss.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor), what=name)
        assert_same_state(pipe, twin)
    with torch.no_grad():
        if forward in (plain, with_aux):
            assert_close(seeded(0, pipe, x), seeded(0, twin, x))
    assert net.log == pytest.approx(twin.log) and "runs as it is" in pipe.plan.notes[0]
    assert "only the weights" not in pipe.plan.notes[0]
    untraced = pipe._engine._untraced
    assert (len(untraced._opened), len(untraced._gathered)) == (opened, gathered)


def check_cases(names, device):
    with lazy_execution("never"):
        for name in names:
            check_case(name, device)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_the_answer_is_the_unsplit_models(name, device):
    on_ranks(2, check_cases, [name], device)


def count_work():
    x = torch.randn(6, WIDTH)
    with lazy_execution("never"):
        pipe, twin = spread(Net(plain, Block), loss_fn=square)
        pipe.train_step(x)
        with FlopCounterMode(display=False) as split:
            pipe.train_step(x)
    with FlopCounterMode(display=False) as whole:
        square(twin(x)).backward()
    return split.get_total_flops(), whole.get_total_flops()


def test_each_product_is_computed_once():
    (first, whole), (second, _) = on_ranks(2, count_work)
    assert first and second and first + second == whole


class Failing(Block):
    def inner(self, h):
        if len(h) == 3:
            raise ArithmeticError("three rows")
        return h


def fail_and_go_on():
    with lazy_execution("never"):
        pipe, twin = spread(Net(plain, Failing), loss_fn=square)
        x = torch.randn(6, WIDTH)
        pipe(x)
        with pytest.raises(Exception, match="three rows"):
            pipe.train_step(x[:3])
        expected = square(twin(x))
        expected.backward()
        assert_close(pipe.train_step(x), expected)
        assert_same_state(pipe, twin)


def test_an_error_in_a_block_reaches_every_rank():
    on_ranks(2, fail_and_go_on)
