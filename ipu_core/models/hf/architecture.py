"""A model's `transformers` config: read from a checkpoint or a run, and changed by `model.config` and the data."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from ipu_core.config import InputError
from ipu_core.config.errors import nearest
from ipu_core.config.schema import HF, TRANSFORMERS, Component
from ipu_core.hugging_face import imported, refusing

from ..hub import local_folder

FOLDER = "model"  # In a run's folder.
_DEPTH = "num_hidden_layers"
# Keys that are not the user's to set, and why.
_RESERVED = {
    **dict.fromkeys(("id2label", "label2id", "problem_type"), "the task and the data decide the head"),
    **dict.fromkeys(("dtype", "torch_dtype"), "the `precision` group decides that"),
    **dict.fromkeys(("auto_map", "architectures", "model_type"), "model.pretrained decides that"),
    **dict.fromkeys(("use_cache", "return_dict", "output_attentions", "output_hidden_states"), "only logits are used"),
}


def location(name: str) -> str:
    return str(local_folder(name) or name)


def model_type(component: Component) -> str | None:
    """The library's name for the architecture, without building it. None for a model of any other kind."""
    if component.target != HF:
        return component.target.rpartition(".")[2] if component.target in TRANSFORMERS else None
    name, trust = component.arguments["pretrained"], component.arguments["trust_remote_code"]
    return (saved(component.run_folder, trust) or published(name, trust)).model_type


def published(name: str, trust_remote_code: bool) -> Any:
    folder = local_folder(name)
    if folder and not (folder / "config.json").is_file():
        advice = " For a run, use weights_from, or `ipu-core export --format hf`." * (folder / "config.yaml").is_file()
        raise InputError(f"model.pretrained={name} has no config.json.{advice}")
    lacking = "cannot be read" if folder else "is neither a folder nor a model that the Hugging Face Hub gives us"
    return _read(location(name), trust_remote_code, f"model.pretrained={name}", lacking)


def saved(run_folder: Path | None, trust_remote_code: bool) -> Any:
    """The architecture of a run that is being reopened. None if it was stopped before it had written one."""
    if run_folder is None or not (run_folder / FOLDER / "config.json").is_file():
        return None
    return _read(str(run_folder / FOLDER), trust_remote_code, str(run_folder / FOLDER / "config.json"), "is damaged")


def _read(where: str, trust_remote_code: bool, source: str, lacking: str) -> Any:
    transformers = imported()
    with refusing(f"{source} {lacking}"):
        values, _ = transformers.PretrainedConfig.get_config_dict(where)
    if values.get("quantization_config"):
        raise InputError(f"{source} is quantised, and cannot be trained. Name the model that it was made from.")
    if "auto_map" in values and values.get("model_type") not in transformers.CONFIG_MAPPING and not trust_remote_code:
        raise InputError(f"{source} brings its own code. If you trust it, add model.trust_remote_code=true.")
    with refusing(f"{source} is not a model that transformers {transformers.__version__} can load"):
        return transformers.AutoConfig.from_pretrained(where, trust_remote_code=trust_remote_code)


def overridden(config: Any, keys: Mapping[str, Any], layers: int | None) -> Any:
    """With `model.config` and `model.layers`. It is constructed anew, so that the library checks the values."""
    changes, aliases = {}, config.attribute_map
    for key, value in keys.items():
        if key in _RESERVED:
            raise InputError(f"model.config.{key} cannot be set: {_RESERVED[key]}.")
        known = [*config.to_dict(), *aliases, "num_labels"]
        if key not in known or key.startswith("_"):
            guess = nearest(key, known)
            hint = f" Did you mean model.config.{guess}?" if guess else ""
            raise InputError(f"model.config.{key} is not a key of {type(config).__name__}.{hint}")
        changes[aliases.get(key, key)] = value
    if layers is not None:
        changes.update(_depth(config, changes, layers))
    if not changes:
        return config
    values = config.to_dict()
    if "num_labels" in changes:
        del values["id2label"], values["label2id"]
    with refusing(f"model.config does not suit {type(config).__name__}"):
        return type(config).from_dict({**values, **changes})


def _depth(config: Any, changes: Mapping[str, Any], layers: int) -> dict[str, Any]:
    key, values = config.attribute_map.get(_DEPTH, _DEPTH), config.to_dict()
    if key not in values or "depths" in values:
        advice = " Set model.config.depths." if "depths" in values else " Set its own keys, as model.config.KEY."
        raise InputError(
            f"model.layers does not apply to {type(config).__name__}, which has no single number of layers.{advice}"
        )
    if changes.get(key, layers) != layers:
        raise InputError(f"model.config.{key} and model.layers={layers} both set the depth. Set only model.layers.")
    # Lists with an entry for each layer, and names of layers, follow the depth.
    kinds = {name: each for name, each in values.items() if name.endswith("layer_types") and each}
    following: dict[str, Any] = {name: (list(each) * layers)[:layers] for name, each in kinds.items()}
    following.update({name: layers for name in ("decoder_layers", "num_decoder_layers") if name in values})
    following.update({name: None for name in ("out_features", "out_indices") if hasattr(config, name)})
    return {**{name: each for name, each in following.items() if name not in changes}, key: layers}


def has_key(config: Any, keys: Mapping[str, Any], name: str) -> bool:
    """Whether `keys` sets `name`, under either of its spellings."""
    return name in keys or config.attribute_map.get(name) in keys
