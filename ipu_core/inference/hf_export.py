"""A run's model as a folder that plain `from_pretrained` loads, with its tokenizer or its image processor."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

import torch
from PIL import Image
from torch import Tensor

from ipu_core.assembly.network import build_network
from ipu_core.config import Config, InputError
from ipu_core.config.schema import TRANSFORMERS
from ipu_core.data import ImageData
from ipu_core.models.hf import heads, images, saving, tuning
from ipu_core.runs.saved import SavedRun

from .inputs import with_fitted
from .kinds import inputs_of


def check_exportable(config: Config) -> None:
    if config.model.target not in TRANSFORMERS:
        raise InputError(
            f"--format hf is for a run of model=hf, bert or gpt2, but this one has {config.model}. Use --format onnx."
        )


def write_pretrained(run: SavedRun, config: Config, weights: Mapping[str, Tensor], folder: Path) -> list[str]:
    """Fill the empty `folder`, in float32. Returns lines that say what it holds."""
    if not all(each.isfinite().all() for each in weights.values()):
        raise InputError("These weights are not all finite, as in a diverged run. Try --checkpoint best.")
    data = with_fitted(inputs_of(run, config).data, run)
    model: Any = build_network(config.model, config.seed, data, weights, config=config).model
    lines = [f"Load it with transformers.{heads.auto_class(getattr(model.config, heads.HEAD)).__name__}"]
    if tuning.merge_adapters(model):
        lines.append("LoRA is merged into the weights")
    if "target_scale" in data.fitted and data.target_kind == "number":
        _give_target_units(model, *data.target_scale())
    texts, pictures = data.texts(), data.images()
    if texts:
        tokenizer = texts.encoding.tokenizer
        for name, content in _tokenizer_files(tokenizer.files, model.config).items():
            (folder / name).write_bytes(content)
        lines.append(f"Its tokenizer is beside it. It was trained on up to {texts.encoding.length:,} tokens")
    elif pictures:
        (folder / images.PREPROCESSOR).write_text(json.dumps(_image_processor(pictures), indent=2))
        lines.append("Its image processor is beside it, with the run's size, mean and std")
    saving.save_pretrained(model, folder)
    return lines


def _give_target_units(model: Any, mean: float, deviation: float) -> None:
    """A regression learns the standardised target, which the library knows nothing of."""
    layers = heads.output_layers(model)
    if not layers or any(each.bias is None for each in layers):
        raise InputError(
            f"This {model.config.model_type} model's head has no bias that could hold the target's mean, so its "
            "outputs would not be in the target's units. Use --format onnx."
        )
    with torch.no_grad():
        for layer in layers:
            layer.weight.mul_(deviation)
            layer.bias.mul_(deviation).add_(mean)


def _image_processor(data: ImageData) -> dict[str, Any]:
    """The run's own preprocessing, which need not be its checkpoint's. BiT's processor can state any of ours."""
    (channels, height, width), shorter = data.preprocessing.shape, data.preprocessing.eval_resize
    mean, std = (torch.tensor(each, dtype=torch.float64).expand(channels).tolist() for each in (data.mean, data.std))
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": shorter} if shorter else {"height": height, "width": width},
        "resample": int(Image.Resampling.BILINEAR),
        "do_center_crop": bool(shorter),
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": mean,
        "image_std": std,
    }


def _tokenizer_files(files: Mapping[str, bytes], config: Any) -> dict[str, bytes]:
    """A model that was not trained on token types must not be given them: GPT-2 would look them up as words."""
    settings = json.loads(files["tokenizer_config.json"])
    if getattr(config, "type_vocab_size", 0) <= 1:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    return {**files, "tokenizer_config.json": json.dumps(settings, indent=2).encode()}
