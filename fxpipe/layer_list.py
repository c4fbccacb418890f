"""Models given as a list of layers, as DeepSpeed's PipelineModule takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn

from fxpipe._torch import compat
from fxpipe._torch.meta_init import MetaParameters
from fxpipe._torch.rng import StepSeed, isolated


class LayerSpec:
    """The layer `typename(*args, **kwargs)`, whose parameters get memory only where they live."""

    def __init__(self, typename: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> None:
        if not callable(typename) or isinstance(typename, nn.Module):
            raise TypeError(
                f"LayerSpec got a {type(typename).__name__}. Pass the layer's class, and then its "
                "arguments: LayerSpec(nn.Linear, 8, 8)."
            )
        self.typename = typename
        self.module_args = args
        self.module_kwargs = kwargs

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
        self.key = key
        self.forward_fn = forward_fn
        attributes = [tied_weight_attr] if isinstance(tied_weight_attr, str) else tied_weight_attr
        self.tied_weight_attr = list(attributes)


class LayerList(nn.Sequential):
    """A list of modules, functions and `LayerSpec`s as one model.

    Each layer gets the previous one's result as its only argument, be it a tensor or a tuple. Specs
    are built with their parameters on the meta device, and again by the rank that gets them.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        super().__init__()
        layers = list(layers)
        if not layers:
            raise ValueError("The list of layers is empty. Pass modules, callables or LayerSpecs.")
        meta = MetaParameters(keep=partial(_must_keep, _given_objects(layers)))
        tied: dict[tuple[Any, str], nn.Parameter] = {}  # by the key and the attribute
        self._specs: dict[str, LayerSpec] = {}
        self.seed = StepSeed.draw()
        for index, layer in enumerate(layers):
            if isinstance(layer, LayerSpec):
                self._specs[str(index)] = spec = layer
                layer = _build_on_meta(partial(self.build, str(index), self.seed), meta)
                if isinstance(spec, TiedLayerSpec):
                    _tie(layer, spec, index, tied)
                    layer = FunctionLayer(spec.forward_fn, layer) if spec.forward_fn else layer
            elif isinstance(layer, type) or not callable(layer):
                raise TypeError(
                    f"Layer {index} is {layer!r:.60}. Pass a module, a function or a LayerSpec."
                )
            self.append(layer if isinstance(layer, nn.Module) else FunctionLayer(layer))

    def build(self, index: str, seed: int) -> nn.Module | None:
        """Builds a layer, if it is a spec. Its values depend only on `seed` and `index`."""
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
        self.function = function
        # In a tuple, so that it is not registered as a submodule.
        self.modules_passed = () if module is None else (module,)
        if module is not None:
            compat.share_members(self, module)

    def forward(self, x: Any) -> Any:
        return self.function(*self.modules_passed, x)

    def train(self, mode: bool = True) -> FunctionLayer:
        for module in self.modules_passed:
            module.train(mode)
        return super().train(mode)


def _tie(layer: nn.Module, spec: TiedLayerSpec, index: int, tied: dict[Any, nn.Parameter]) -> None:
    """Gives `layer` the weights of the first layer with the same key. `tied` collects those."""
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
        _replace_parameters(layer, lambda parameter: shared if parameter is own else parameter)  # noqa: B023


def _replace_parameters(
    layer: nn.Module, replacement: Callable[[nn.Parameter], nn.Parameter]
) -> None:
    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacement(parameter))


def _build_on_meta(build: Callable[[], Any], meta: MetaParameters) -> nn.Module:
    with suppress(Exception), meta.on_registration():
        return build()
    layer = build()  # Its constructor needs the parameters' values, so it has them for a moment.
    _replace_parameters(layer, meta.replacement)
    return layer


def _given_objects(layers: Sequence[Any]) -> set[int]:
    """The ids of what the user has built already: layers, specs' arguments and their parameters."""
    given = list(layers)
    for layer in layers:
        if isinstance(layer, LayerSpec):
            given += [*layer.module_args, *layer.module_kwargs.values()]
    given += [p for item in given if isinstance(item, nn.Module) for p in item.parameters()]
    return set(map(id, given))


def _must_keep(given: set[int], parameter: nn.Parameter) -> bool:
    """Building the layer again would not bring back the user's own parameters, or a subclass."""
    return id(parameter) in given or type(parameter) is not nn.Parameter
