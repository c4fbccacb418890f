"""Models given as a list of layers, as DeepSpeed's PipelineModule takes them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fxpipe._torch import compat
from fxpipe._torch.rng import StepSeed, isolated


class LayerSpec:
    """The layer `typename(*args, **kwargs)`, whose parameters get memory only where they live."""

    def __init__(self, typename: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> None:
        if not callable(typename) or isinstance(typename, nn.Module):
            raise TypeError(
                f"LayerSpec got a {type(typename).__name__}. Pass the layer's class, and then its "
                "arguments: LayerSpec(nn.Linear, 8, 8)."
            )
        self.typename, self.module_args, self.module_kwargs = typename, args, kwargs

    def build(self) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """Layers with the same `key` share the weights named by `tied_weight_attr`.

    With a `forward_fn`, the layer's result is `forward_fn(module, x)`.
    """

    def __init__(
        self,
        key: Any,
        typename: Callable[..., nn.Module],
        /,
        *args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **kwargs: Any,
    ) -> None:
        super().__init__(typename, *args, **kwargs)
        self.key, self.forward_fn = key, forward_fn
        attributes = [tied_weight_attr] if isinstance(tied_weight_attr, str) else tied_weight_attr
        self.tied_weight_attr = list(attributes)


class LayerList(nn.Sequential):
    """Each layer gets the last one's result as its only argument, be it a tensor or a tuple."""

    def __init__(self, layers: Iterable[Any]) -> None:
        super().__init__()
        layers = list(layers)
        if not layers:
            raise ValueError("The list of layers is empty. Pass modules, callables or LayerSpecs.")
        hollow = _Hollow(layers)
        tied: dict[tuple[Any, str], Any] = {}
        self._specs, self.seed = dict[str, LayerSpec](), StepSeed.draw()
        for index, layer in enumerate(layers):
            if isinstance(layer, LayerSpec):
                self._specs[str(index)] = spec = layer
                layer = hollow.build(partial(self.build, str(index), self.seed))
                if isinstance(spec, TiedLayerSpec):
                    _tie(layer, spec, index, tied)
                    layer = FunctionLayer(spec.forward_fn, layer) if spec.forward_fn else layer
            elif isinstance(layer, type) or not callable(layer):
                raise TypeError(
                    f"Layer {index} is {layer!r:.60}. Pass a module, a function or a LayerSpec."
                )
            self.append(layer if isinstance(layer, nn.Module) else FunctionLayer(layer))

    def build(self, index: str, seed: int) -> nn.Module | None:
        """A layer that was given as a spec, with the same values whenever and wherever."""
        if index not in self._specs:
            return None
        with isolated(seed, index):
            layer = self._specs[index].build()
        if not isinstance(layer, nn.Module):
            raise TypeError(
                f"The LayerSpec at {index} built {layer!r:.60}. It must build a module."
            )
        return layer

    def forward(self, *inputs: Any) -> Any:
        return super().forward(inputs[0] if len(inputs) == 1 else inputs)


class FunctionLayer(nn.Module):
    """`function(x)`, or `function(module, x)` with the module's weights under their own names."""

    def __init__(self, function: Callable[..., Any], module: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.modules_passed = function, () if module is None else (module,)
        if module is not None:
            compat.share_members(self, module)

    def forward(self, x: Any) -> Any:
        return self.function(*self.modules_passed, x)

    def train(self, mode: bool = True) -> FunctionLayer:
        for module in self.modules_passed:
            module.train(mode)
        return super().train(mode)


def _tie(layer: nn.Module, spec: TiedLayerSpec, index: int, tied: dict[Any, Any]) -> None:
    for attribute in spec.tied_weight_attr:
        try:
            own = attrgetter(attribute)(layer)
        except AttributeError:
            own = None
        if not isinstance(own, nn.Parameter):
            raise ValueError(
                f"Layer {index}, a {type(layer).__name__} tied as {spec.key!r}, has no parameter "
                f"{attribute!r}. Name the weights to share in tied_weight_attr."
            )
        shared = tied.setdefault((spec.key, attribute), own)
        if shared.shape != own.shape:
            raise ValueError(
                f"The layers tied as {spec.key!r} disagree: {attribute} is {list(shared.shape)} in "
                f"the first, and {list(own.shape)} in layer {index}. Give them the same sizes."
            )
        _replace(layer, lambda parameter: shared if parameter is own else parameter)  # noqa: B023


def _replace(layer: nn.Module, replacement: Callable[[nn.Parameter], nn.Parameter]) -> None:
    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacement(parameter))


class _Hollow:
    """Builds layers with their parameters on the meta device, and all else as it would be."""

    def __init__(self, layers: Sequence[Any]) -> None:
        specs = [layer for layer in layers if isinstance(layer, LayerSpec)]
        given = [*layers, *(a for s in specs for a in (*s.module_args, *s.module_kwargs.values()))]
        given += [p for item in given if isinstance(item, nn.Module) for p in item.parameters()]
        self._given = set(map(id, given))  # What the user has built stays as it is.
        self._twins = WeakIdKeyDictionary()

    def build(self, build: Callable[[], Any]) -> nn.Module:
        thread = threading.current_thread()

        def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return self._twin(parameter) if threading.current_thread() is thread else None

        with (
            suppress(Exception),
            nn.modules.module.register_module_parameter_registration_hook(hook),
        ):
            return build()
        layer = build()  # It needs values, so it has them for a moment.
        _replace(layer, self._twin)
        return layer

    def _twin(self, parameter: nn.Parameter) -> nn.Parameter:
        if type(parameter) is not nn.Parameter or parameter.is_meta or id(parameter) in self._given:
            return parameter
        if parameter not in self._twins:
            twin = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(twin).update(vars(parameter))
            self._twins[parameter] = twin
        return self._twins[parameter]
