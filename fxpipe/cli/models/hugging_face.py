"""Models of transformers, from their configs. No code from the hub is ever run."""

from __future__ import annotations

import inspect
import json
import os
import tempfile
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxpipe._text import did_you_mean
from fxpipe._torch import patches
from fxpipe.cli.models import vision
from fxpipe.cli.models.hugging_face_batch import TEXT_TASKS, classes_for, with_batch
from fxpipe.cli.models.workload import Workload, WorkloadSpec, require
from fxpipe.partition.json_files import parse_json


class ModelNotFound(ValueError):
    """No model was found under a name."""


def load(name: str, spec: WorkloadSpec) -> Workload:
    """The model that a hub name, a folder or a config file describes, with a batch for it."""
    # Some layers fetch kernels from the hub, and loading may ask the hub to convert a checkpoint.
    patches.set_environment({"USE_HUB_KERNELS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"})
    name = os.path.expanduser(name).removeprefix("https://huggingface.co/")
    file = _config_file(name)
    try:
        settings = parse_json(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not a model's config: {error}.") from None
    location = str(file.parent) if os.path.exists(name) else name
    if isinstance(settings, dict) and "pretrained_cfg" in settings and "architecture" in settings:
        return vision.from_timm(
            f"{'local-dir' if os.path.isdir(location) else 'hf-hub'}:{location}", spec
        )

    transformers = require("transformers", name)
    transformers.logging.disable_progress_bar()
    config = _config(transformers, name, settings, spec.settings)
    model_class = _model_class(transformers, config)
    notes = []
    if (named := (config.architectures or [model_class.__name__])[0]) != model_class.__name__:
        notes.append(
            f"Its config names {named}, which transformers lacks; this is {model_class.__name__}."
        )
    if getattr(config, "quantization_config", None) and not spec.pretrained:
        notes.append("Its quantization is left out: the weights count at their full size.")
    dtype = spec.dtype or (torch.float32 if spec.precise else config.dtype)
    if spec.pretrained:
        model, missing = _load_pretrained(model_class, location, config, dtype)
        if missing:
            notes.append(f"Weights that its files lack are random: {', '.join(missing):.200}.")
    else:
        model = spec.build(lambda: model_class._from_config(config, dtype=dtype or torch.float32))
    workload = with_batch(model, "transformers", spec, location)
    workload.notes += notes
    return workload


def _config_file(name: str) -> Path:
    """The path of the model's config, which is downloaded if the name is not a local one."""
    path = Path(name)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(f"The folder {name} has no config.json, so it is not a saved model.")
        return path / "config.json"
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise ValueError(f"{name} is not a config. Name a model's folder, or file.py:function.")
        return path
    if name.count("/") > 1 or name.startswith((".", "/")) or name.endswith(".json") or not name:
        raise ValueError(f"There is no file or folder {name!r}.")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise ModelNotFound(
            f"{name} is no folder, and a Hugging Face name needs transformers: "
            "pip install transformers."
        ) from None
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except hub.errors.GatedRepoError:
        raise ValueError(
            f"{name} is gated. Accept its terms on huggingface.co and run `hf auth login`, or "
            "name a folder that holds its config.json."
        ) from None
    except Exception as error:
        cause = (
            str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        )
        raise ModelNotFound(
            f"{name} is no folder, and Hugging Face gave no config.json for it ({cause}). Check "
            "the name and the connection."
        ) from error


def _config(transformers: Any, name: str, settings: Any, changes: Mapping[str, Any]) -> Any:
    """The config object for the JSON in `settings`, with the `--set` options in `changes`."""
    model_type = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(model_type, str):
        raise ValueError(
            f"{name} is not a transformers model: its config has no model_type. Write a function "
            "that returns the model, and pass file.py:function. For a saved plan, use fxpipe show."
        )
    if model_type not in transformers.CONFIG_MAPPING:
        remedy = "A later version may have it"
        if "auto_map" in settings:
            remedy = "It needs its own code, which fxpipe does not run"
        raise ValueError(
            f"{name} is of type {model_type!r}, which transformers {transformers.__version__} "
            f"lacks. {remedy}. To use your own code, pass file.py:function."
        )
    settings = _without_kernels(settings)
    config = _read_config(transformers, settings)
    for key, given in changes.items():
        *parents, last = key.split(".")
        holder = reduce(lambda parent, child: getattr(parent, child, None), parents, config)
        if not hasattr(holder, last):
            hint = did_you_mean(last, vars(holder or config), show=str)
            raise ValueError(f"--set names {key!r}, which the config of {name} lacks.{hint}")
        level = reduce(lambda parent, child: parent.setdefault(child, {}), parents, settings)
        level[holder.attribute_map.get(last, last)] = given
    return _read_config(transformers, settings) if changes else config


def _read_config(transformers: Any, settings: Any) -> Any:
    """Reads through a file and AutoConfig, which knows that some types are read as others."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_kernels(settings: Any) -> Any:
    """Removes implementations, as of attention, that would come from the hub or need a GPU."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: _without_kernels(item)
        for key, item in settings.items()
        if "_implementation" not in key or item in ("eager", "sdpa")
    }


def _model_class(transformers: Any, config: Any) -> Any:
    """The class that the config names, or else the default for its type and likeliest task."""
    for name in config.architectures or ():
        model_class = getattr(transformers, name, None)
        if inspect.isclass(model_class) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    for task in (*TEXT_TASKS, "IMAGE_CLASSIFICATION", "CTC"):
        if names := classes_for(task).get(config.model_type):
            return getattr(transformers, names if isinstance(names, str) else names[0])
    if not (base := transformers.MODEL_MAPPING.get(type(config), None)):
        raise ValueError(f'Add "architectures" to this config: {config.model_type} has no default.')
    return base[0] if isinstance(base, tuple) else base


def _load_pretrained(
    model_class: Any, location: str, config: Any, dtype: Any
) -> tuple[nn.Module, list[str]]:
    """The model, and the names of the weights that its files lack."""
    try:
        model, found = model_class.from_pretrained(
            location, config=config, dtype=dtype or "auto", output_loading_info=True
        )
    except OSError as error:
        raise ValueError(
            f"The weights of {location} did not load; --random-weights does without them. {error}"
        ) from error
    return model, sorted(found["missing_keys"])
