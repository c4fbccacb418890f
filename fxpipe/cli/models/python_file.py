"""Models from `file.py:function`."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import patches
from fxpipe._torch.meta_init import MetaParameters
from fxpipe.cli.models.hugging_face_batch import with_batch
from fxpipe.cli.models.workload import Workload, WorkloadSpec, any_loss, with_described_inputs
from fxpipe.cli.terminal import explain
from fxpipe.ir.pytree import flatten, unflatten

_SIZES = {"batch": "batch", "batch_size": "batch", "seq": "seq", "seq_len": "seq"}
_RETURNS = "It should return the model, (model, inputs) or (model, inputs, loss_fn)."


def load(file: str, function: str | None, spec: WorkloadSpec) -> Workload:
    """Calls the user's function, and completes what it returns with a batch and a loss."""
    if not function:
        raise ValueError(f"Name the function that makes the model, as in {file}:build.")
    name, source = f"{file}:{function}", Path(file).name
    with nullcontext() if spec.runs else MetaParameters().on_registration():
        factory = _import_function(Path(file), function)
        sizes = {}
        made = factory
        if not isinstance(factory, nn.Module):
            sizes = _sizes(factory, spec)
            made = _run_user_code(name, lambda: factory(**sizes, **spec.settings))
    model, *rest = made if isinstance(made, (tuple, list)) and made else [made]
    if not isinstance(model, nn.Module) or len(rest) > 2:
        raise ValueError(f"{name} returned {made!r:.60}. {_RETURNS}")
    model.to(spec.dtype)
    if spec.inputs:
        return with_described_inputs(model, source, spec)
    if not rest:
        return _with_guessed_batch(model, source, spec)

    taken = {_SIZES[size] for size in sizes}
    if spec.seq and "seq" not in taken:
        raise ValueError(f"{name} makes its own inputs. For --seq, give it a parameter named seq.")
    inputs = _resized(rest[0], None if "batch" in taken else spec.batch, spec.dtype)
    workload = Workload(model, source, loss_fn=rest[1] if rest[1:] else any_loss)
    if isinstance(inputs, Mapping):
        workload.kwargs = dict(inputs)
    else:
        workload.args = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    if "target" in workload.kwargs and not rest[1:]:
        workload.loss_fn = None  # so that the target goes to the model
    workload.rows = spec.batch
    return workload


def _import_function(path: Path, function: str) -> Any:
    """Imports the file under its own name, so that an export can import its classes in turn."""
    path.stat()  # raises the usual error for a missing file
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_"
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec and module_spec.loader
    module = importlib.util.module_from_spec(module_spec)
    with patches.importing_script(module, path):
        _run_user_code(str(path), partial(module_spec.loader.exec_module, module))
    if not callable(factory := getattr(module, function, None)):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == name]
        raise ValueError(f"{path} has no function {function!r}. It has {', '.join(own) or 'none'}.")
    return factory


def _run_user_code(name: str, code: Callable[[], Any]) -> Any:
    """Turns any failure of `code` into one line that says where it happened."""
    try:
        return code()
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name} failed with {explain(error)}") from error


def _sizes(factory: Callable[..., Any], spec: WorkloadSpec) -> dict[str, int]:
    """The sizes that the function asks for. Its own defaults come before ours."""
    given = {"batch": spec.batch, "seq": spec.seq}
    defaults = {"batch": spec.default_batch, "seq": spec.default_seq}
    return {
        name: given[_SIZES[name]] or defaults[_SIZES[name]]
        for name, parameter in inspect.signature(factory).parameters.items()
        if name in _SIZES and (given[_SIZES[name]] or parameter.default is parameter.empty)
    }


def _resized(inputs: Any, rows: int | None, dtype: torch.dtype | None) -> Any:
    """`inputs` in `dtype`, with `rows` rows in the first tensor and in those that match it."""
    tensors, tree = flatten(dict(inputs) if isinstance(inputs, Mapping) else inputs)

    def resize(tensor: Tensor) -> Tensor:
        if rows and tensor.dim() and tensor.shape[:1] == tensors[0].shape[:1]:
            tensor = tensor[torch.arange(rows) % len(tensor)]
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return unflatten(tree, [resize(tensor) for tensor in tensors])


def _with_guessed_batch(model: nn.Module, source: str, spec: WorkloadSpec) -> Workload:
    """A batch that suits the model's first layer."""
    if hasattr(model, "main_input_name"):
        return with_batch(model, source, spec)
    workload = Workload(model, source, loss_fn=any_loss, rows=spec.rows)
    layers = (nn.Embedding, nn.Conv2d, nn.Linear)
    first = next((module for module in model.modules() if isinstance(module, layers)), None)
    if isinstance(first, nn.Embedding):
        example = spec.integers(first.num_embeddings, spec.seq or spec.default_seq)
        workload.tokens = example.numel()
    elif isinstance(first, nn.Conv2d):
        example = spec.floats(model, first.in_channels, *(spec.image_size or (224, 224)))
    elif isinstance(first, nn.Linear):
        example = spec.floats(model, *filter(None, [spec.seq]), first.in_features)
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
