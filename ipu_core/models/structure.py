"""Finding a model's stack of layers and its head. All that runs before the first layer is its stem."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable, Iterator, NamedTuple

from torch import Tensor, nn

_LISTS = (nn.Sequential, nn.ModuleList)
_MARKER = "start_of_head"


class Structure(NamedTuple):
    layers: list[nn.Module]  # In the order they run. `ipu.layers_per_ipu` counts these.
    head: nn.Module | None  # The head begins when this is called.


FOUND: weakref.WeakKeyDictionary[nn.Module, Structure] = weakref.WeakKeyDictionary()  # By tracing a module's steps.


def is_transformers(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def structure(model: Any) -> Structure | None:
    """None if the model has no stack. A `transformers` model is given a module that marks where its head begins."""
    if isinstance(getattr(model, "layers", None), _LISTS):
        return Structure(list(model.layers), getattr(model, "head", None))
    layers = layers_of(model) if is_transformers(model) else []
    if not layers:
        return FOUND.get(model)
    if not hasattr(model, _MARKER):
        model.add_module(_MARKER, _HeadMarker())
        layers[-1].register_forward_hook(getattr(model, _MARKER).after_layer)
    return Structure(layers, getattr(model, _MARKER))


def layers_of(model: Any) -> list[nn.Module]:
    """Of a `transformers` model: the entries of the list of modules that holds most weights."""
    body = model.base_model
    if model.config.is_encoder_decoder and hasattr(body, "encoder") and hasattr(body, "decoder"):
        return [*_stack(body.encoder, model.config), *_stack(body.decoder, model.config)]
    return _stack(body, model.config)


def _stack(body: nn.Module, config: Any) -> list[nn.Module]:
    lists: list[Any] = [(owner, each) for owner in body.modules() for each in owner.children() if _is_list(each)]
    if not lists:
        return []
    owner, stack = max(lists, key=lambda pair: size(pair[1]))
    depths = getattr(config, "depths", None)
    if depths and len(depths) == len(stack):
        return [block for stage, depth in zip(stack, depths) for block in _blocks(stage, depth)]
    layers = list(_flattened(stack))
    # A layer that runs several times, as ALBERT's does, cannot be split from itself.
    is_reused = hasattr(config, "num_hidden_groups") and config.num_hidden_layers > len(layers)
    return [owner] if is_reused else layers


def with_hidden_states(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A `transformers` module gives its hidden states alone, or first in a tuple or a `ModelOutput`."""
    if isinstance(output, Tensor):
        return change(output)
    if isinstance(output, dict):
        first = next(iter(output))
        output[first] = change(output[first])
        return output
    return (change(output[0]), *output[1:])


class _HeadMarker(nn.Module):
    """Called as the last layer ends. Which of the model's own modules runs next, only running it would tell."""

    def forward(self) -> None:
        pass

    def after_layer(self, *hook_arguments: Any) -> None:
        self()


def _is_list(module: Any) -> bool:
    return isinstance(module, _LISTS) and len(module) > 0


def size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _flattened(stack: Any) -> Iterator[nn.Module]:
    """An nn.ModuleList is never called, so it cannot be a layer."""
    for each in stack:
        yield from _flattened(each) if isinstance(each, nn.ModuleList) else [each]


def _blocks(stage: Any, depth: int) -> list[nn.Module]:
    """Of one stage of a hierarchical model, such as a ResNet."""
    lists: list[Any] = [each for each in (stage, *stage.children()) if _is_list(each) and len(each) == depth]
    alike = [each for each in lists if len(set(map(type, each))) == 1]
    return list(_flattened(max(alike, key=size) if alike else [stage]))
