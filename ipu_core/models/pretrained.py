"""Fitting a checkpoint's weights to our ViT, for other classes, channels or another image size."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_core.config import InputError
from ipu_core.image_sizes import in_words, sides

from .checkpoint import Checkpoint
from .vit import ViT, patch_grid

_PROJECTION, _POSITIONS = "embedding.projection.weight", "embedding.positions"
_CLASSIFIER = ("head.classifier.weight", "head.classifier.bias")
# Hugging Face's classifiers use neither of the first two.
_OPTIONAL = ("pooler.", "embeddings.mask_token", "head.hidden.", "head.classifier.")
_B16 = {"layers": 12, "width": 768, "heads": 12, "mlp_width": 3072, "patch_size": 16}


def fitted_arguments(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """The model's arguments with the checkpoint's in the place of nulls, once all that they state agrees with it."""
    stated = {name: value for name, value in checkpoint.architecture.items() if None not in (value, arguments[name])}
    wrong = {name: value for name, value in stated.items() if arguments[name] != value}
    if wrong:
        option = " Use model=vit_b16." if _B16.items() <= checkpoint.architecture.items() else ""
        raise InputError(
            f"model.pretrained={checkpoint.name} does not fit {_keys({name: arguments[name] for name in wrong})}. "
            f"It needs {_keys(wrong)}.{option}"
        )
    return {**arguments, **{name: value for name, value in checkpoint.architecture.items() if arguments[name] is None}}


def load_pretrained(model: ViT, checkpoint: Checkpoint, classes: Sequence[str]) -> list[str]:
    """Returns what had to be adapted, for the plan."""
    ours, theirs = model.state_dict(), checkpoint.tensors()
    for problem, names in (("lacks", set(ours) - set(theirs)), ("has the unknown", set(theirs) - set(ours))):
        needed = sorted(name for name in names if not name.startswith(_OPTIONAL))
        if needed:
            others = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
            raise InputError(f"model.pretrained={checkpoint.name} {problem} tensor {needed[0]}{others}.")
    notes = [
        _fit_projection(theirs, ours, checkpoint.name),
        _fit_positions(theirs, model.embedding.grid, checkpoint),
        _fit_head(theirs, ours, checkpoint.classes, list(classes)),
    ]
    for name, value in ours.items():
        if theirs[name].shape != value.shape:
            raise InputError(
                f"model.pretrained={checkpoint.name} has a {name} of shape {tuple(theirs[name].shape)}, but the "
                f"model's is {tuple(value.shape)}."
            )
    model.load_state_dict({name: theirs[name] for name in ours})
    return [note for note in notes if note]


def _fit_projection(theirs: dict[str, Tensor], ours: Mapping[str, Tensor], name: str) -> str | None:
    (_, had, patch, _), (_, channels, our_patch, _) = theirs[_PROJECTION].shape, ours[_PROJECTION].shape
    if patch != our_patch:
        raise InputError(f"model.pretrained={name} needs model.patch_size={patch}, but the patches are {our_patch}.")
    if had == channels:
        return None
    if channels != 1:
        raise InputError(f"model.pretrained={name} takes images of {had} channels, but the data's have {channels}.")
    theirs[_PROJECTION] = theirs[_PROJECTION].float().sum(dim=1, keepdim=True)
    return f"grey images are read as {had} equal channels"


def _fit_positions(theirs: dict[str, Tensor], after: tuple[int, int], checkpoint: Checkpoint) -> str | None:
    positions = theirs[_POSITIONS].float()
    class_token, patches = positions[:, :1], positions[:, 1:]
    patch = theirs[_PROJECTION].shape[-1]
    before = _trained_grid(checkpoint, patch, patches.shape[1])
    if before == after:
        return None
    grid = patches.reshape(1, *before, -1).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=after, mode="bicubic", align_corners=False)
    theirs[_POSITIONS] = torch.cat([class_token, grid.flatten(2).transpose(1, 2)], dim=1)
    pixels = in_words([count * patch for count in before])
    return f"positions resized to {after[0]} x {after[1]} patches; it was trained on images of {pixels} pixels"


def _trained_grid(checkpoint: Checkpoint, patch: int, positions: int) -> tuple[int, int]:
    """The rows and columns of patches that the positions stand for."""
    height, width = sides(checkpoint.image_size or 1)
    if height == width:
        grids = [(math.isqrt(positions),) * 2]
    else:  # We pad a picture up to whole patches, and Hugging Face drops what is left over.
        grids = [patch_grid((height, width), patch)[0], (height // patch, width // patch)]
    for rows, columns in grids:
        if 0 < rows * columns == positions:
            return rows, columns
    raise InputError(
        f"model.pretrained={checkpoint.name} has positions for {positions:,} patches, which do not fit its image "
        f"size of {checkpoint.image_size} and patch size of {patch}."
    )


def _fit_head(theirs: dict[str, Tensor], ours: Mapping[str, Tensor], had: list[str], classes: list[str]) -> str:
    our_head, their_head = (
        {name: value.shape for name, value in each.items() if name.startswith(("head.hidden.", "head.classifier."))}
        for each in (ours, theirs)
    )
    # Names may be a translation of the checkpoint's, but not if one of them stands for another output there.
    moved = sorted(had) != sorted(classes) and any(name in had and name != old for name, old in zip(classes, had))
    if our_head != their_head or moved:
        # From zero, the first updates do not disturb the layers below.
        theirs.update({name: torch.zeros(our_head[name]) if name in _CLASSIFIER else ours[name] for name in our_head})
        return f"a new head for {len(classes):,} classes" if classes else "a new head"
    if had == classes:
        return "its own head"
    if sorted(had) != sorted(classes):
        return "its own head, as the classes are as many, though their names differ"
    order = [had.index(name) for name in classes]
    theirs.update({name: theirs[name][order] for name in _CLASSIFIER})
    return "its own head, reordered by class name"


def _keys(values: Mapping[str, Any]) -> str:
    return " ".join(f"model.{name}={value}" for name, value in values.items())
