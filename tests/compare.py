"""Comparisons with the unsplit model, from which every expected value comes."""

import copy
import importlib.util
import sys
import uuid

import torch

from fxpipe import auto_pipeline
from fxpipe._torch.remote_parameters import is_remote
from fxpipe.comm.world import process_count
from fxpipe.ir.pytree import flatten, paths, unflatten
from fxpipe.runtime.params.dtensors import full_tensor

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}


def on(device, value, dtype=None):
    """`value` with its tensors on `device`, and its floating-point ones as `dtype`."""
    tensors, spec = flatten(value)
    return unflatten(
        spec, [t.to(device, dtype if t.is_floating_point() else None) for t in tensors]
    )


def devices_like(device, ranks):
    """A device of the same kind for each rank. Ranks share one only if there are too few."""
    device = torch.device(device)
    if device.type == "cpu":
        return ["cpu"] * ranks
    first, count = device.index or 0, torch.accelerator.device_count()
    return [f"{device.type}:{(first + rank) % count}" for rank in range(ranks)]


def split(model, device="cpu", ranks=3, **options):
    """A pipeline that copies at its cuts, and the unsplit twin of its model, on `device`."""
    twin, devices = copy.deepcopy(model.to(device)), devices_like(device, ranks)
    return auto_pipeline(model, devices=devices, copy_at_cuts=True, **options), twin


def spread(model, device="cpu", **options):
    """The same on one rank of a job of several processes, where `device` is this rank's own."""
    twin = copy.deepcopy(model.to(device))
    return auto_pipeline(model, devices=[device] * process_count(), **options), twin


def assert_close(found, expected, tolerance=None, floor=0.0, what="result"):
    (mine, my_spec), (theirs, their_spec) = flatten(found), flatten(expected)
    assert [path for path, _ in paths(my_spec)] == [path for path, _ in paths(their_spec)], what
    for a, b in zip(mine, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), what
        a, b = a.detach().cpu(), b.detach().cpu()
        if not b.is_floating_point():
            assert torch.equal(a, b), what
            continue
        limit = (tolerance or TOLERANCE[b.dtype]) * max(float(b.double().norm()), floor)
        error = float((a.double() - b.double()).norm())
        assert error <= limit, f"{what} is off by {error:.3g}, over {limit:.3g}"


def assert_same_state(model, twin, tolerance=None):
    """Every gradient and buffer. A near-zero gradient is judged against the whole one's norm."""
    expected = {name: p.grad for name, p in twin.named_parameters()}
    norms = [
        grad.to_dense().double().norm().cpu() for grad in expected.values() if grad is not None
    ]
    floor = 0.01 * float(torch.stack(norms).norm()) if norms else 0
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == (expected[name] is None or is_remote(parameter)), name
        if parameter.grad is not None:
            pair = full_tensor(parameter.grad).to_dense(), expected[name].to_dense()
            assert_close(*pair, tolerance, floor, f"the gradient of {name}")
    for (name, mine), theirs in zip(model.named_buffers(), twin.buffers(), strict=True):
        assert_close(mine, theirs, tolerance, 1e-3, name)


def assert_same_weights(pipe, twin, tolerance=None):
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()), tolerance, floor=1e-3)


def square(output):
    return (output - 0.5).square().mean()


def check_step(pipe, twin, *args, loss_fn=square, tolerance=None, **kwargs):
    """One `train_step` beside one unsplit step. Gradients are left to accumulate."""
    expected = loss_fn(twin(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
    expected.backward()
    assert_close(pipe.train_step(*args, **kwargs), expected, tolerance, what="the loss")
    assert_same_state(pipe, twin, tolerance)


def check_call(pipe, twin, *args, loss_fn=square, tolerance=None, **kwargs):
    """The same through `pipe(...)` and an ordinary backward pass."""
    expected = twin(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    found = pipe(*args, **kwargs)
    assert type(found) is type(expected)
    assert_close(found, expected, tolerance, what="the output")
    if torch.is_grad_enabled():
        loss_fn(expected).backward()
        loss_fn(found).backward()
    assert_same_state(pipe, twin, tolerance)


def import_package(folder):
    name = f"exported_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
