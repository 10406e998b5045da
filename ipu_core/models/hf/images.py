"""What an image model's preprocessor says, and fitting its weights to grey images or another size."""

from __future__ import annotations

import copy
import inspect
import json
from typing import Any, Mapping, NamedTuple

import torch

from ipu_core.config import InputError
from ipu_core.hugging_face import imported, refusing
from ipu_core.image_sizes import sides

from ..checkpoint import hugging_face_pixels
from ..hub import local_folder
from . import architecture

PREPROCESSOR = "preprocessor_config.json"


class Preprocessor(NamedTuple):
    normalization: dict[str, list[float]] | None  # `mean` and `std`, of pixels from 0 to 1.
    image_size: int | None


def preprocessor(name: str, trust_remote_code: bool) -> Preprocessor:
    config = architecture.published(name, trust_remote_code)
    with refusing(f"model.pretrained={name}: cannot read its {PREPROCESSOR}"):
        folder = local_folder(name)
        is_absent = folder is not None and not (folder / PREPROCESSOR).is_file()
        find = imported().utils.cached_file
        file = (
            None if is_absent else find(str(folder or name), PREPROCESSOR, _raise_exceptions_for_missing_entries=False)
        )
        if file is None:
            return Preprocessor(None, _side(getattr(config, "image_size", None)))
        with open(file, "rb") as content:
            settings = json.load(content)
        crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
        side = _side(crop) or _side(settings.get("size")) or _side(getattr(config, "image_size", None))
        return Preprocessor(hugging_face_pixels(settings), side)


def _side(size: Any) -> int | None:
    if isinstance(size, Mapping):
        size = size.get("height") or size.get("shortest_edge")
    return size[0] if isinstance(size, (list, tuple)) else size


def fitted_config(config: Any, model: Any, sizes: Mapping[str, Any]) -> Any:
    """For the data's images. It is `config` itself if nothing changes."""
    changes = {}
    channels = getattr(config, "num_channels", sizes.get("channels"))
    if sizes.get("channels", channels) != channels:
        if sizes["channels"] != 1:
            raise InputError(f"The model takes images of {channels} channels, but the data's have {sizes['channels']}.")
        changes["num_channels"] = 1
    side = getattr(config, "image_size", None)
    # A model that takes this flag refuses another size without it. The others adapt by themselves.
    is_fixed = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    if is_fixed and side and sides(sizes.get("image_size", side)) != sides(side):
        changes["image_size"] = sizes["image_size"]
    if not changes:
        return config
    fitted = copy.deepcopy(config)
    fitted.update(changes)
    return fitted


def copy_fitted(original: Any, model: Any) -> list[str]:
    """Give `model` the weights of `original`, which was made for other images. Returns notes for the plan."""
    weights, notes = original.state_dict(), []
    is_resized = getattr(original.config, "image_size", None) != getattr(model.config, "image_size", None)
    for name, ours in model.state_dict().items():
        theirs = weights[name]
        owner = original.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, torch.nn.Conv2d) and theirs.shape != ours.shape:
            weights[name] = theirs.sum(dim=1, keepdim=True)
            notes.append(f"grey images are read as {theirs.shape[1]} equal channels")
        elif name.endswith("position_embeddings") and is_resized and hasattr(owner, "interpolate_pos_encoding"):
            height, width = sides(model.config.image_size)
            with torch.no_grad():
                weights[name] = owner.interpolate_pos_encoding(ours, height, width)
            notes.append(f"positions resized for {height} x {width} pixels, from {_side(original.config.image_size)}")
        if weights[name].shape != ours.shape:
            raise InputError(
                f"The checkpoint's {name} cannot be fitted to these images. It was made for "
                f"data.image_size={_side(getattr(original.config, 'image_size', None))}, in colour."
            )
    model.load_state_dict(weights)
    return notes
