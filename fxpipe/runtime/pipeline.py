"""The module that `auto_pipeline` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.rng import StepSeed
from fxpipe.comm import Log
from fxpipe.comm.mesh import DATA
from fxpipe.ir.inputs import Inputs
from fxpipe.partition.plan import Plan
from fxpipe.runtime.action_timing import record
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.export import export_stages
from fxpipe.runtime.generate import generate
from fxpipe.runtime.lazy_calls.batches import call_of_batches
from fxpipe.runtime.lowering.instructions import Executable
from fxpipe.runtime.params.scaler import current_scale
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.verify import VerifyReport, verify
from fxpipe.storage.checkpoint.save_load import TrainingState
from fxpipe.viz.recording import Recording

Folder = str | os.PathLike[str]


class Unplanned:
    """What `pipe.plan` is until the pipeline has seen a batch."""

    def __repr__(self) -> str:
        return (
            "No plan yet: it needs a batch or an example. Call the pipeline once, or pass "
            "example_args or example_kwargs to auto_pipeline."
        )

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The plan has no {name!r}. {self!r}")


def _check_grad_mode(method: str) -> None:
    if not torch.is_grad_enabled():
        raise RuntimeError(
            f"{method} computes gradients, which are disabled here. Call it outside "
            "torch.no_grad(), or call the pipeline itself to evaluate."
        )


def _factor(loss_scale: Any) -> float | Tensor:
    """The number that a `loss_scale` argument stands for."""
    if loss_scale is None:  # as in `scaler if amp else None`
        return 1.0
    return current_scale(loss_scale) if isinstance(loss_scale, torch.amp.GradScaler) else loss_scale


class Pipeline(nn.Module):
    """A model that runs as a pipeline. Use it in place of the model.

    It shares the model's submodules, weights and attributes, under the same names.
    """

    _engine: Engine
    _runner: Runner
    _model: nn.Module

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        model = engine.program_cache.model
        compat.share_members(self, model)
        del vars(self)["training"]  # the model's flag is the only one

        def forward(*args: Any, **kwargs: Any) -> Any:
            """What the model returns. It can be back-propagated like any other output."""
            return engine.call(PipelineCall(Inputs.of(model.forward, args, kwargs)))

        forward.__wrapped__ = model.forward  # type: ignore[attr-defined]  # for its signature
        vars(self).update(_engine=engine, _runner=engine.runner, _model=model, forward=forward)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The model's class, from which trainers learn the labels' names and how to save."""
        return type(self._model) if "_model" in vars(self) else type(self)

    @property
    def hf_device_map(self) -> dict[str, torch.device]:
        """Tells transformers and accelerate not to move or replicate the weights."""
        return {f"rank {rank}": device for rank, device in enumerate(self._runner.devices)}

    @property
    def generate(self) -> Callable[..., Any]:
        """The model's own `generate`, if it has one, run without moving the weights."""
        own_method: Any = self._model.generate
        return update_wrapper(partial(generate, self._engine), own_method)

    def train_step(
        self, /, *args: Any, target: Any = None, loss_scale: Any = 1.0, **kwargs: Any
    ) -> Tensor:
        """Adds the gradient of `loss * loss_scale` to each `.grad`, and returns the loss."""
        _check_grad_mode("train_step")
        inputs = self._engine.program_cache.training_inputs(args, kwargs, target)
        return self._engine.call(
            PipelineCall(inputs, for_loss=True, loss_scale=_factor(loss_scale))
        )

    def train_steps(
        self, batches: Iterable[Any], weights: Iterable[Any] | None = None, *, loss_scale: Any = 1.0
    ) -> Tensor:
        """One `train_step` on the weighted sum of several batches' losses, by default their mean.

        The batches may differ in shape, and all their micro-batches share one schedule. Each is a
        mapping of `train_step`'s keyword arguments, a tuple of its positional ones, or a pair of
        such a tuple and such a mapping.
        """
        _check_grad_mode("train_steps")
        call = call_of_batches(self._engine.program_cache, batches, weights, _factor(loss_scale))
        return self._engine.call_batches(call)

    @property
    def plan(self) -> Plan:
        """The plan of the latest call. Printed, it is the partition table."""
        return self._engine.plan or Unplanned()  # type: ignore[return-value]

    def instructions(self) -> Executable:
        """What each rank ran in the latest call. Printed, it is one list for each rank."""
        if self._engine.executable is None:
            raise RuntimeError(
                "There are no instructions: the pipeline has not been called yet, or its latest "
                "call ran the model without tracing it."
            )
        return self._engine.executable

    @property
    def traces(self) -> int:
        """How many times the model has been traced."""
        return self._engine.program_cache.traces.made

    def export(self, folder: Folder) -> Path:
        """Writes the stages as a Python package that runs without fxpipe."""
        if (inputs := self._engine.latest_inputs) is None:
            raise RuntimeError(f"There is nothing to export. {Unplanned()!r}")
        return export_stages(self._engine, inputs, Path(folder))

    def verify(self, /, *args: Any, target: Any = None, **kwargs: Any) -> VerifyReport:
        """Compares a step with the unsplit model's, and raises if they differ. Changes nothing."""
        engine = self._engine
        inputs = engine.program_cache.inputs(args, kwargs, target)
        with engine.lock, self._runner.operation("verifies"):
            for_loss = target is not None or not engine.program_cache.needs_target
            engine.ensure_placed(inputs, StepSeed(), for_loss)
            return verify(engine, inputs)

    def full_state_dict(self) -> dict[str, Any]:
        """Every weight, on the CPU. It loads into the unsplit model."""
        runner, host = self._runner, torch.device("cpu")
        self._engine.store.fill()
        with runner.operation("gathers the weights"), runner.placement.whole(host):
            state = self._model.state_dict()
        own = runner.placement.local_keys()
        for key, item in state.items():
            if isinstance(item, Tensor):
                # Other ranks' weights are copies, so this rank's must not alias the model's either.
                state[key] = item.to(host, copy=runner.spans_processes and key in own)
        return state

    def save(
        self, folder: Folder, optimizer: Any = None, scaler: Any = None, extra: Any = None
    ) -> None:
        """Writes a checkpoint that any layout can load. A kill leaves the previous one intact."""
        state = self._training_state(optimizer, scaler)
        with self._runner.operation("calls save"):
            held = self._runner.placement.state_dict(keep_vars=True)
            self._engine.store.save(Path(folder), state, held, extra)

    def load(self, folder: Folder, optimizer: Any = None, scaler: Any = None) -> Any:
        """Resumes from a checkpoint, and returns its `extra`. A refused one changes nothing."""
        with self._runner.operation("calls load"):
            state = self._training_state(optimizer, scaler)
            return self._engine.store.load(Path(folder), state, self._runner.placement.is_placed)

    def _training_state(self, optimizer: Any, scaler: Any) -> TrainingState:
        return TrainingState(self._model, optimizer, scaler, self.data_rank, self._runner.devices)

    def save_pretrained(self, save_directory: Folder, *args: Any, **options: Any) -> Any:
        """Writes a folder that `from_pretrained` reads. No rank holds all the weights for it."""
        own_method = self._model.save_pretrained
        runner, store = self._runner, self._engine.store
        if not runner.spans_processes:
            store.fill()
            return own_method(save_directory, *args, **options)  # type: ignore[operator]

        def collect(names: list[str]) -> dict[str, Tensor]:
            with runner.placement.whole(torch.device("cpu"), to_all=False, only=set(names)):
                state = self._model.state_dict(keep_vars=True)
            return {name: state[name].detach().cpu() for name in names if runner.mesh.rank == 0}

        with runner.operation("calls save_pretrained"):
            gather = collect if runner.placement.is_placed else None
            return store.save_pretrained(Path(save_directory), gather, **options)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the whole model's gradient norm, and returns that norm."""
        return self._runner.placement.clip_grad_norm_(max_norm, norm_type)

    @property
    def data_rank(self) -> int:
        """Which shard of the data this process is to pass."""
        return self._runner.mesh.index(DATA)

    @property
    def data_size(self) -> int:
        """How many shards there are."""
        return self._runner.mesh.size(DATA)

    def no_sync(self) -> AbstractContextManager[None]:
        """Leaves gradients unaveraged over the replicas until the first step outside it."""
        replicas = self._runner.replicas
        return replicas.no_sync() if replicas else nullcontext()

    def record(self) -> AbstractContextManager[Recording]:
        """Times each action of the calls inside it, to be drawn or saved as a trace afterwards."""
        return record(self._engine)

    def log_communication(self) -> AbstractContextManager[Log]:
        """Counts the messages of the calls inside it. Afterwards the log covers every rank."""
        return self._runner.logging()

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.register_forward_pre_hook(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The weights that this process holds. `full_state_dict` gathers all of them."""
        self._engine.store.fill()
        return self._runner.placement.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the whole model's state, or just this process's."""
        self._engine.store.fill()
        return self._runner.placement.load_state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> Pipeline:
        self._model.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        """The model's attributes, such as its `config`, are the pipeline's too."""
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, item: Any) -> None:
        if "_model" not in vars(self) or name in vars(self) or name == "forward":
            object.__setattr__(self, name, item)
        else:
            setattr(self._model, name, item)

    def __getstate__(self) -> Any:
        raise TypeError(
            "A pipeline owns running threads, and cannot be copied or pickled. Copy the model, or "
            "save pipe.full_state_dict()."
        )
