"""A probe leaves no mark on the model, however an opaque module changes its tensors."""

import ctypes
import zlib
from unittest.mock import patch

import pytest
import torch

from fxpipe._torch import compat
from fxpipe.opaque import probe_monitor
from tests.compare import check_step, square
from tests.models import WIDTH, Layer, Net, rows
from tests.opaque.pipelines import split


def assigns(tensor):
    tensor.data = tensor.data * 0.5


def grows(tensor):
    tensor.data = torch.cat([tensor, tensor[:1]])


def resizes(tensor):
    tensor.resize_(len(tensor) + 1)[-1] = 1


def writes_and_assigns(tensor):
    tensor.add_(1)
    assigns(tensor)
    tensor.add_(1)


def writes_through_numpy(tensor):
    tensor.add_(1).detach().numpy()[:] *= 0.5


def only_numpy_writes(tensor):
    tensor.detach().numpy()[:] *= 0.5


def writes(tensor):
    tensor.data.mul_(0.5)


def net(change, kind, reader=None):
    """Its second block is opaque, and changes a tensor of that kind."""

    def body(layer, x):
        x.data_ptr()
        change(layer.state)
        return x * layer.state.mean()

    model = Net() if reader is None else Net(reader)
    layer, state = Layer(body), torch.rand(WIDTH).double()
    if kind == "buffer":
        layer.register_buffer("state", state)
    else:
        layer.state = torch.nn.Parameter(state) if kind == "parameter" else state
    model.blocks[1] = layer
    return model


def check(model, device="cpu"):
    pipe, twin = split(model, device, loss_fn=square)
    for _ in range(2):
        check_step(pipe, twin, rows(device))


@pytest.mark.parametrize("change", [assigns, grows, resizes, writes_and_assigns])
def test_a_probe_undoes_giving_a_buffer_other_memory(change, device):
    check(net(change, "buffer"), device)


@pytest.mark.parametrize("kind", ["attribute", "parameter"])
@pytest.mark.parametrize("change", [assigns, only_numpy_writes])
def test_a_probe_undoes_changes_to_attributes_and_parameters(change, kind):
    check(net(change, kind))


@pytest.mark.parametrize("change", [writes_through_numpy, only_numpy_writes])
def test_a_buffer_that_numpy_writes(change):
    check(net(change, "buffer"))


def test_a_large_buffer_that_numpy_writes():
    model = net(only_numpy_writes, "buffer")
    model.blocks[1].state = torch.rand(2**20 + 1).double()
    check(model)


def test_a_pointer_that_was_taken_when_the_module_was_built():
    def doubles(tensor):
        ctypes.c_double.from_address(addresses[id(tensor)]).value *= 2

    model = net(doubles, "buffer")
    pipe, twin = split(model, loss_fn=square)
    addresses = {id(m.blocks[1].state): m.blocks[1].state.data_ptr() for m in (model, twin)}
    check_step(pipe, twin, rows())


def test_a_parameter_that_an_extension_writes():
    def doubles(tensor):
        with compat.without_torch_function():  # as in C++, no mode sees the pointer taken
            array = tensor.detach().numpy()
            zlib.crc32(b"")
            array *= 2

    with patch.object(
        probe_monitor, "_CHECKED_PACKAGES", probe_monitor._CHECKED_PACKAGES - {"zlib"}
    ):
        check(net(doubles, "parameter"))


def test_an_input_that_numpy_writes():
    class Halves(torch.nn.Module):
        def forward(self, x):
            only_numpy_writes(x)
            return x.sin()

    def body(model, x):
        x = model.blocks[0][0](x)
        return model.plain(model.halves(x)) + x[:, :3]

    model = Net(body)
    model.halves = Halves()
    pipe, twin = split(model, loss_fn=square, split_at=["halves", "blocks.2"], recompute=True)
    check_step(pipe, twin, rows())


@pytest.mark.parametrize("kind", ["buffer", "parameter"])
@pytest.mark.parametrize("change", [assigns, writes])
def test_code_that_reads_the_tensor_afterwards_sees_the_change(change, kind):
    check(net(change, kind, lambda model, x: model.plain(x) * model.blocks[1].state.sum()))
