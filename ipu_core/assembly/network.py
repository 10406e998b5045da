"""The plain PyTorch model of a run, before any placement or precision."""

from __future__ import annotations

import dataclasses
from typing import Any, Collection, Mapping, NamedTuple

from torch import Tensor, nn

from ipu_core.config import Config, InputError, groups
from ipu_core.config.schema import CNN, TARGETS, VIT, Component
from ipu_core.interfaces import Data
from ipu_core.models.checkpoint import Checkpoint, open_checkpoint
from ipu_core.models.hub import local_folder
from ipu_core.models.pretrained import fitted_arguments, load_pretrained

from .components import build_with_offer, seed_generators

# Keys of the `model` group that the ViT itself knows nothing of.
_LOADING_KEYS = ("pretrained", "normalization")
_USUAL_NORMALIZATION = {"mean": [0.5], "std": [0.5]}


class Network(NamedTuple):
    model: nn.Module
    notes: list[str]  # How pretrained weights were adapted, for the plan.


def build_network(component: Component, seed: int, data: Data, weights: Mapping[str, Tensor] | None = None) -> Network:
    """Seeded, pretrained and frozen as the config says. Given a run's `weights`, it fetches nothing."""
    checkpoint = None
    if component.target == VIT:
        arguments = component.arguments
        if arguments["pretrained"] and weights is None:
            checkpoint = open_checkpoint(arguments["pretrained"])
            arguments = fitted_arguments(arguments, checkpoint)
        own = {name: value for name, value in arguments.items() if name not in _LOADING_KEYS}
        component = dataclasses.replace(component, arguments=own)
    if component.target == CNN and data.target_kind not in (None, "class"):  # Its outputs must not sum to 1.
        component = dataclasses.replace(component, arguments={"log_softmax": False})
    seed_generators(seed)
    model: Any = build_with_offer(component, data.model_arguments(component.arguments))
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_={component.target} must give an nn.Module, not a {type(model).__name__}.")
    lazy = [name for name, each in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(each)]
    if lazy:
        raise InputError(f"{component.target} has the lazy {lazy[0]}. Give that layer its sizes in the constructor.")
    if weights is not None:
        _load(model, weights)
    return Network(model, load_pretrained(model, checkpoint, data.classes) if checkpoint else [])  # type: ignore[arg-type]


def _load(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reasons = [line.strip()[:300] for line in str(error).splitlines()[1:4]]
        raise InputError(f"The saved weights do not fit this model. {' '.join(reasons)}") from error


def settle_pretrained(
    config: Config, resolved: Mapping[str, Any], overridden: Collection[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Write what a checkpoint decides into the config, so that the run's config.yaml needs no checkpoint.

    Returns that config, and notes for the plan. `overridden` names the keys set on the command line.
    """
    name = config.model.arguments["pretrained"] if config.model.target == VIT else None
    if not name:
        return dict(resolved), []
    checkpoint = open_checkpoint(name)
    model = {**resolved["model"], **fitted_arguments(config.model.arguments, checkpoint)}
    data, notes = dict(resolved["data"]), [str(checkpoint.file)]
    if model["normalization"] == "auto":
        notes += [_settle_pixels(data, key, checkpoint, overridden) for key in ("mean", "std")]
    if data["_target_"] in TARGETS["data"] and data["image_size"] is None and checkpoint.image_size:
        data["image_size"] = checkpoint.image_size
        notes.append(f"data.image_size={checkpoint.image_size} is the checkpoint's")
    model.update(pretrained=str(local_folder(name) or name), normalization="data")
    return {**resolved, "model": model, "data": data}, notes


def _settle_pixels(data: dict[str, Any], key: str, checkpoint: Checkpoint, overridden: Collection[str]) -> str:
    values = (checkpoint.normalization or _USUAL_NORMALIZATION)[key]
    theirs = values[0] if len(set(values)) == 1 else values
    whose = "the checkpoint's" if checkpoint.normalization else "the usual one, as the checkpoint states none"
    target = data["_target_"]
    if key not in TARGETS["data"].get(target, ()):
        return f"pixels are left to {target}; a {key} of {theirs} is {whose}"
    if f"data.{key}" in overridden or data[key] not in groups.shipped_values("data", target, key):
        return f"data.{key}={data[key]} as you set it; {theirs} is {whose}"
    replaced = "" if data[key] in (theirs, None) else f" (model.normalization=data keeps {data[key]})"
    data[key] = theirs
    return f"data.{key}={theirs} is {whose}{replaced}"
