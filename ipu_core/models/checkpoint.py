"""Reading a trained ViT: Hugging Face's layout, from the Hub or a folder, or a run of ours."""

from __future__ import annotations

import contextlib
import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

import safetensors.torch
import torch
import yaml
from torch import Tensor

from ipu_core.config import InputError
from ipu_core.config.data_keys import PREPROCESSING
from ipu_core.config.schema import VIT

from .hub import finder, local_folder

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
# Our key, and Hugging Face's with the value that its absence means.
_ARCHITECTURE = {
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
    "patch_size": ("patch_size", 16),
    "norm_eps": ("layer_norm_eps", 1e-12),
}
_ONLY_KIND = {"model_type": "vit", "hidden_act": "gelu", "qkv_bias": True}
_RENAMES = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "embedding.class_token",
    r"^embeddings\.position_embeddings": "embedding.positions",
    r"^embeddings\.patch_embeddings": "embedding",
    r"^encoder\.layer\.": "layers.",
    r"attention\.attention": "attention",
    r"attention\.output\.dense": "attention.output",
    r"intermediate\.dense": "mlp.0",
    r"output\.dense": "mlp.2",
    r"layernorm_before": "attention_norm",
    r"layernorm_after": "mlp_norm",
    r"^layernorm": "head.norm",
    r"^classifier": "head.classifier",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    architecture: dict[str, Any]  # Arguments of our ViT.
    classes: list[str]
    normalization: dict[str, list[float]] | None  # `mean` and `std`, of pixels from 0 to 1.
    file: Path
    image_size: int | list[int] | None

    def tensors(self) -> dict[str, Tensor]:
        """The weights, under our names. From a safetensors file, each is read only once it is used."""
        with _reading(self.name, self.file):
            stored = safetensors.torch.load_file(self.file) if self.file.name == _SAFETENSORS else _unpacked(self.file)
            return {_our_name(name): value.detach() for name, value in stored.items()}


def open_checkpoint(name: str) -> Checkpoint:
    find = finder(name)
    settings = find("config.json")
    run_config = None if settings or not local_folder(name) else find("config.yaml")
    if not settings and not run_config:
        raise InputError(f"model.pretrained={name} has neither a config.json nor a run's config.yaml.")
    with _reading(name, settings or run_config):
        architecture, classes = _hugging_face_model(name, _json(settings)) if settings else _run_model(name, run_config)
    weights = find(_SAFETENSORS) or find(_PICKLE)
    if not weights:
        raise InputError(f"model.pretrained={name} has no {_SAFETENSORS} or {_PICKLE}.")
    pixels = find("preprocessor_config.json") if settings else run_config
    with _reading(name, pixels):
        normalization = None if not pixels else hugging_face_pixels(_json(pixels)) if settings else _run_pixels(pixels)
        size = _json(settings).get("image_size", 224) if settings else _run_preprocessing(run_config).get("image_size")
    size = size if PREPROCESSING["image_size"].accepts(size) else None
    return Checkpoint(name, architecture, classes, normalization, weights, size)


def _hugging_face_model(name: str, settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    for key, value in _ONLY_KIND.items():
        if settings.get(key, value) != value:
            raise InputError(f"model.pretrained={name} has {key}={settings[key]}, but our ViT needs {key}={value}.")
    labels = settings.get("id2label") or {}
    architecture = {ours: settings.get(*theirs) for ours, theirs in _ARCHITECTURE.items()}
    return architecture, [str(labels[number]) for number in sorted(labels, key=int)]


def hugging_face_pixels(settings: dict[str, Any]) -> dict[str, list[float]]:
    """From a preprocessor_config.json."""
    top = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    mean, std = (settings.get(f"image_{name}", 0.5) for name in ("mean", "std"))
    if not settings.get("do_normalize", True):
        mean, std = 0, 1
    return {"mean": [each / top for each in _numbers(mean)], "std": [each / top for each in _numbers(std)]}


def _run_model(name: str, path: Any) -> tuple[dict[str, Any], list[str]]:
    model = yaml.safe_load(path.read_bytes())["model"]
    if model["_target_"] != VIT:
        raise InputError(f"model.pretrained={name} is a run of {model['_target_']}, and not of a ViT.")
    return {key: model.get(key) for key in _ARCHITECTURE}, list(_json(path.with_name("summary.json"))["classes"])


def _run_preprocessing(path: Any) -> dict[str, Any]:
    return _json(path.with_name("summary.json")).get("preprocessing") or yaml.safe_load(path.read_bytes())["data"]


def _run_pixels(path: Path) -> dict[str, list[float]] | None:
    used = _run_preprocessing(path)
    return {name: _numbers(used[name]) for name in ("mean", "std")} if "mean" in used else None


def _unpacked(path: Path) -> Any:
    if torch.__version__ < "2.6":  # A TorchVersion, which compares by number.
        raise ValueError(f"before torch 2.6, such a file can run code even with weights_only. Use a {_SAFETENSORS}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds more than tensors") from None


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _numbers(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, list) else [value])]


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextlib.contextmanager
def _reading(name: str, path: Path | None) -> Iterator[None]:
    """A stranger's file can fail in any way."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.pretrained={name}: cannot read {path}: {error}.") from error
