"""Models from `file.py:function`."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe.cli.models.hugging_face_batch import with_batch
from fxpipe.cli.models.workload import Workload, WorkloadSpec, any_loss, described, weightless
from fxpipe.cli.terminal import explain
from fxpipe.ir.pytree import flatten, unflatten

_SIZES = {"batch": "batch", "batch_size": "batch", "seq": "seq", "seq_len": "seq"}
_RETURNS = "It should return the model, (model, inputs) or (model, inputs, loss_fn)."


def load(file: str, function: str | None, order: WorkloadSpec) -> Workload:
    if not function:
        raise ValueError(f"Name the function that makes the model, as in {file}:build.")
    name, source = f"{file}:{function}", Path(file).name
    with nullcontext() if order.runs else weightless():
        maker = _find(Path(file), function)
        sizes, made = {}, maker
        if not isinstance(maker, nn.Module):
            sizes = _sizes(maker, order)
            made = _users(name, lambda: maker(**sizes, **order.settings))
    model, *rest = made if isinstance(made, (tuple, list)) and made else [made]
    if not isinstance(model, nn.Module) or len(rest) > 2:
        raise ValueError(f"{name} returned {made!r:.60}. {_RETURNS}")
    model.to(order.dtype)
    if order.inputs:
        return described(model, source, order)
    if not rest:
        return _guess(model, source, order)

    taken = {_SIZES[size] for size in sizes}
    if order.seq and "seq" not in taken:
        raise ValueError(f"{name} makes its own inputs. For --seq, give it a parameter named seq.")
    inputs = _resized(rest[0], None if "batch" in taken else order.batch, order.dtype)
    workload = Workload(model, source, loss_fn=rest[1] if rest[1:] else any_loss)
    if isinstance(inputs, Mapping):
        workload.kwargs = dict(inputs)
    else:
        workload.args = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    if "target" in workload.kwargs and not rest[1:]:
        workload.loss_fn = None  # so that the target goes to the model
    workload.rows = order.batch
    return workload


def _find(path: Path, function: str) -> Any:
    """Imports the file under its own name, so that an export can import its classes in turn."""
    path.stat()
    sys.path.insert(0, str(path.parent.resolve()))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]  # It may have options of its own.
    try:
        _users(str(path), lambda: spec.loader.exec_module(module))  # type: ignore[union-attr]
    finally:
        sys.argv = arguments
    if not callable(maker := getattr(module, function, None)):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == name]
        raise ValueError(f"{path} has no function {function!r}. It has {', '.join(own) or 'none'}.")
    return maker


def _users(name: str, code: Callable[[], Any]) -> Any:
    try:
        return code()
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name} failed with {explain(error)}") from error


def _sizes(maker: Callable[..., Any], order: WorkloadSpec) -> dict[str, int]:
    """The sizes that the function asks for. Its own defaults come before ours."""
    given = {"batch": order.batch, "seq": order.seq}
    defaults = {"batch": order.default_batch, "seq": order.default_seq}
    return {
        name: given[_SIZES[name]] or defaults[_SIZES[name]]
        for name, parameter in inspect.signature(maker).parameters.items()
        if name in _SIZES and (given[_SIZES[name]] or parameter.default is parameter.empty)
    }


def _resized(inputs: Any, rows: int | None, dtype: torch.dtype | None) -> Any:
    """Repeats the rows of the first tensor, and of those with as many."""
    tensors, spec = flatten(dict(inputs) if isinstance(inputs, Mapping) else inputs)

    def resize(tensor: Tensor) -> Tensor:
        if rows and tensor.dim() and tensor.shape[:1] == tensors[0].shape[:1]:
            tensor = tensor[torch.arange(rows) % len(tensor)]
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return unflatten(spec, [resize(tensor) for tensor in tensors])


def _guess(model: nn.Module, source: str, order: WorkloadSpec) -> Workload:
    """A batch that suits the model's first layer."""
    if hasattr(model, "main_input_name"):
        return with_batch(model, source, order)
    workload = Workload(model, source, loss_fn=any_loss, rows=order.rows)
    layers = (nn.Embedding, nn.Conv2d, nn.Linear)
    first = next((module for module in model.modules() if isinstance(module, layers)), None)
    if isinstance(first, nn.Embedding):
        example = order.integers(first.num_embeddings, order.seq or order.default_seq)
        workload.tokens = example.numel()
    elif isinstance(first, nn.Conv2d):
        example = order.floats(model, first.in_channels, *[order.image_size or 224] * 2)
    elif isinstance(first, nn.Linear):
        example = order.floats(model, *filter(None, [order.seq]), first.in_features)
    else:
        raise ValueError(
            f"Nothing says what {type(model).__name__} takes. Describe it, as in --input 3x32x32, "
            "or return (model, inputs) from the function."
        )
    workload.args = (example,)
    workload.notes.append(
        "The input is a guess from the first layer. For another, pass --input, or return "
        "(model, inputs)."
    )
    return workload
