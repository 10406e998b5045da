"""The plain PyTorch model of a run, before any placement or precision."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, Collection, Dict, List, Mapping, NamedTuple, Optional

from torch import Tensor, nn

from ipu_core.config import Config, InputError, groups
from ipu_core.config.data_keys import DEFAULT_DATA
from ipu_core.config.data_sizes import USUAL_SIZES
from ipu_core.config.schema import CNN, HF, TARGETS, TRANSFORMERS, VIT, Component
from ipu_core.interfaces import Data
from ipu_core.lightning_objects import defines, set_up, takes_image_sizes
from ipu_core.models import hf
from ipu_core.models.absent import give_up, leave_file
from ipu_core.models.checkpoint import open_checkpoint
from ipu_core.models.hf.architecture import published
from ipu_core.models.hf.images import preprocessor
from ipu_core.models.hub import local_folder
from ipu_core.models.pretrained import fitted_arguments, load_pretrained
from ipu_core.models.structure import is_transformers
from ipu_core.models.text import check_sizes

from .components import build, build_with_offer, factory_of, seed_generators

# Keys of the `model` group that the ViT itself knows nothing of.
_LOADING_KEYS = ("pretrained", "normalization")
_Normalization = Optional[Dict[str, List[float]]]
_FINE_TUNING_RATE = 1e-4
_USUAL_NORMALIZATION = {"mean": [0.5], "std": [0.5]}


class Network(NamedTuple):
    model: nn.Module
    notes: list[str]  # How pretrained weights were adapted, for the plan.


def build_network(
    component: Component,
    seed: int,
    data: Data,
    weights: Mapping[str, Tensor] | None = None,
    shapes_only: bool = False,
    config: Config | None = None,
    others: Collection[str] = (),
) -> Network:
    """Seeded, pretrained and frozen as the config says. Given a run's `weights`, or `shapes_only`, it fetches none.

    `config` tells a LightningModule's `setup` how long the run is. `others` names the weights that other processes
    hold, which are given up before any are read.
    """
    checkpoint, needs_weights = None, weights is None and not shapes_only
    if component.target in TRANSFORMERS:
        seed_generators(seed)
        request = hf.Request(data.target_kind, data.classes, data.model_arguments(()), needs_weights)
        network = Network(*build(component, request))
        give_up(network.model, others)
        if weights is not None:
            _load(network.model, weights)
        elif others:
            leave_file(network.model)
        return network
    if component.target == VIT:
        arguments = component.arguments
        if arguments["pretrained"] and needs_weights:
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
    # One that takes an image's sizes may serve as a plain model, whose hooks never run.
    if defines(model, "training_step") and not takes_image_sizes(type(model)):
        set_up(model, data, config)
    if is_transformers(model):
        check_sizes(model, data.model_arguments(()))
    lazy = [name for name, each in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(each)]
    if lazy:
        raise InputError(f"{component.target} has the lazy {lazy[0]}. Give that layer its sizes in the constructor.")
    give_up(model, others)
    if weights is not None:
        _load(model, weights)
    return Network(model, load_pretrained(model, checkpoint, data.classes) if checkpoint else [])  # type: ignore[arg-type]


def _load(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reasons = [line.strip()[:300] for line in str(error).splitlines()[1:4]]
        raise InputError(f"The saved weights do not fit this model. {' '.join(reasons)}") from error


def settle_data(config: Config, resolved: Mapping[str, Any], overridden: Collection[str] = ()) -> Mapping[str, Any]:
    """A LightningModule with a `train_dataloader` gets `data=own`, unless other data was chosen."""
    is_chosen = any(key.partition(".")[0] == "data" for key in overridden)
    if config.model.is_ours or is_chosen or resolved["data"] != groups.shipped_option("data", DEFAULT_DATA):
        return resolved
    kind: Any = factory_of(config.model).func
    kind = kind.__annotations__.get("return") if inspect.isfunction(kind) else kind
    if not defines(kind, "train_dataloader") or takes_image_sizes(kind):  # The data would have to give those.
        return resolved
    return {**resolved, "data": groups.shipped_option("data", "own")}


def settle_pretrained(
    config: Config, resolved: Mapping[str, Any], overridden: Collection[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Write what a checkpoint decides into the config, so that the run's config.yaml needs no checkpoint.

    Returns that config, and notes for the plan. `overridden` names the keys set on the command line.
    """
    arguments = config.model.arguments
    name = arguments["pretrained"] if config.model.target in (VIT, HF) else None
    if not name:
        return dict(resolved), []
    resolved, rate_notes = _settle_rate(config, resolved, overridden)
    model, data = dict(resolved["model"]), dict(resolved["data"])
    model["pretrained"] = str(local_folder(name) or name)
    has_pixels = "image_size" in TARGETS["data"].get(data["_target_"], ())
    if config.model.target == VIT:
        checkpoint = open_checkpoint(name)
        model = {**model, **fitted_arguments(arguments, checkpoint), "pretrained": model["pretrained"]}
        normalization, image_size, notes = checkpoint.normalization, checkpoint.image_size, [str(checkpoint.file)]
    elif has_pixels:
        normalization, image_size = preprocessor(name, arguments["trust_remote_code"])
        normalization, notes = _for_grey(normalization, data), []
    else:
        published(name, arguments["trust_remote_code"])  # Its errors say more than the tokenizer's would.
        return {**resolved, "model": model}, rate_notes
    if model["normalization"] == "auto":
        notes += [_settle_pixels(data, key, normalization, overridden) for key in ("mean", "std")]
    if has_pixels and data["image_size"] is None and image_size:
        data["image_size"] = image_size
        notes.append(f"data.image_size={image_size} is the checkpoint's")
    model["normalization"] = "data"
    return {**resolved, "model": model, "data": data}, notes + rate_notes


def _settle_rate(
    config: Config, resolved: Mapping[str, Any], overridden: Collection[str]
) -> tuple[Mapping[str, Any], list[str]]:
    """Adam's default rate suits new weights, and would wipe out pretrained ones."""
    model = config.model.arguments
    if config.model.target != HF or model["freeze"] or model["lora"]["rank"] or "optimizer.lr" in overridden:
        return resolved, []
    optimizer = resolved["optimizer"]
    defaults = [groups.shipped_option("optimizer", name) for name in ("adam", "adamw")]
    if not any(all(optimizer.get(key) == each[key] for key in ("_target_", "lr")) for each in defaults):
        return resolved, []
    note = f"optimizer.lr={_FINE_TUNING_RATE} for fine-tuning, as it was left at its default of {optimizer['lr']}"
    return {**resolved, "optimizer": {**optimizer, "lr": _FINE_TUNING_RATE}}, [note]


def _for_grey(normalization: _Normalization, data: Mapping[str, Any]) -> _Normalization:
    """Grey images take the mean of the colours' values."""
    usual = USUAL_SIZES.get(data["_target_"])
    if not normalization or data.get("channels", usual and usual.channels) != 1:
        return normalization
    return {key: [round(sum(values) / len(values), 6)] for key, values in normalization.items()}


def _settle_pixels(data: dict[str, Any], key: str, normalization: _Normalization, overridden: Collection[str]) -> str:
    values = (normalization or _USUAL_NORMALIZATION)[key]
    theirs = values[0] if len(set(values)) == 1 else values
    whose = "the checkpoint's" if normalization else "the usual one, as the checkpoint states none"
    target = data["_target_"]
    if key not in TARGETS["data"].get(target, ()):
        return f"pixels are left to {target}; a {key} of {theirs} is {whose}"
    if f"data.{key}" in overridden or data[key] not in groups.shipped_values("data", target, key):
        return f"data.{key}={data[key]} as you set it; {theirs} is {whose}"
    replaced = "" if data[key] in (theirs, None) else f" (model.normalization=data keeps {data[key]})"
    data[key] = theirs
    return f"data.{key}={theirs} is {whose}{replaced}"
