"""What a run's folder keeps of a model beside its weights, so that it reopens offline."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

from ipu_core.hugging_face import imported, quiet

from ..structure import is_transformers
from . import architecture, heads


def model_files(model: Any) -> dict[str, bytes]:
    """By path in the run's folder: the architecture, and any remote code. Nothing for a model that we did not build."""
    if not is_transformers(model) or not hasattr(model.config, heads.HEAD):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        _copy_remote_code(model, config, Path(folder))
        config.to_json_file(Path(folder) / "config.json")
        return {f"{architecture.FOLDER}/{file.name}": file.read_bytes() for file in sorted(Path(folder).iterdir())}


def save_pretrained(model: Any, folder: Path) -> None:
    """In the library's own form, with no trace of ours. The model is of no further use to a run."""
    _copy_remote_code(model, model.config, folder)
    delattr(model.config, heads.HEAD)
    with quiet():
        model.save_pretrained(folder, max_shard_size=2**62)


def _copy_remote_code(model: Any, config: Any, folder: Path) -> None:
    """And make `config` name the copies, and nothing on the Hub."""
    utilities = imported("transformers.dynamic_module_utils")
    classes = {"AutoConfig": type(model.config), f"AutoModelFor{getattr(model.config, heads.HEAD)}": type(model)}
    remote = {name: kind for name, kind in classes.items() if kind.__module__.startswith("transformers_modules.")}
    vars(config).pop("auto_map", None)
    for kind in remote.values():
        utilities.custom_object_save(kind, str(folder))
    if remote:
        config.auto_map = {
            name: f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}" for name, kind in remote.items()
        }
