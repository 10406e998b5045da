"""Reading a run folder. It is plain data: nothing here imports or builds what the config names."""

from __future__ import annotations

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, Collection

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ipu_core.config import Config, InputError
from ipu_core.config.limits import check_yaml
from ipu_core.config.schema import HF

from . import checkpoints
from .folder import CONFIG, FORMAT, SUMMARY, WEIGHTS

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    path: Path
    values: dict[str, Any]  # The contents of config.yaml.
    summary: dict[str, Any]  # Only `format`, if the run was killed before it wrote one.

    def weights(self, checkpoint: str | None = None) -> tuple[Path, Path]:
        """Return the weights' file and their source. `checkpoint` is "last", "best", a name, or None for the final."""
        stored, status = checkpoints.Checkpoints(self.path), self.summary.get("status", "running")
        if checkpoint is None:
            if status == "finished" and (self.path / WEIGHTS).is_file():
                return self.path / WEIGHTS, self.path / WEIGHTS
            lack = f"has lost its {WEIGHTS}" if status == "finished" else f"has no final weights: it is {status}"
            advice = " Choose a checkpoint with --checkpoint last or best." if stored.paths() else ""
            raise InputError(f"The run {self.path} {lack}.{advice}")
        if checkpoint == "last":
            found, damaged = stored.latest()
            for error in damaged.values():
                _log.warning(f"Warning: {error}")
        else:
            path = stored.best() if checkpoint == "best" else stored.folder / Path(checkpoint).name
            found = checkpoints.read_checkpoint(path) if path and path in stored.paths() else None
        if found is None:
            names = ", ".join(path.name for path in stored.paths()) or "none"
            raise InputError(f"The run {self.path} has no usable checkpoint {checkpoint!r}. It has: {names}.")
        return found.weights, found.path


def open_run(path: Path) -> SavedRun:
    path = path.expanduser().absolute()
    if not (path / CONFIG).is_file():
        raise InputError(f"{path} is not a run: {f'it has no {CONFIG}' if path.is_dir() else 'it is no folder'}.")
    try:
        summary = json.loads(_read(path / SUMMARY)) if (path / SUMMARY).exists() else {"format": FORMAT}
        checkpoints.check_format(summary["format"], FORMAT, f"The run {path}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path / SUMMARY} is damaged ({error}). Delete it, and `resume` writes it anew.") from error
    try:
        content = _read(path / CONFIG)
        check_yaml(content, path / CONFIG, saved=True)
        yaml.safe_load(content)  # Refuses tags, from which OmegaConf's loader would build Python objects.
        values: Any = OmegaConf.to_container(OmegaConf.load(path / CONFIG), resolve=False)
        return SavedRun(path, {**values}, summary)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, TypeError) as error:
        raise InputError(f"{path / CONFIG} is damaged: {error}") from error


def recorded_fingerprint(summary: dict[str, Any]) -> Any:
    """The fingerprint of the run's data, or None if its summary has none."""
    record = summary.get("data")
    return record.get("fingerprint") if isinstance(record, dict) else None


def weights_at(path: Path) -> tuple[Path, Path]:
    """Find the weights of a run, a checkpoint or a safetensors file. An unfinished run gives its last checkpoint."""
    path = path.expanduser().absolute()
    if (path / checkpoints.PROGRESS).exists():
        return checkpoints.read_checkpoint(path).weights, path
    if not path.is_dir():
        return path, path
    run = open_run(path)
    return run.weights(None if run.summary.get("status") == "finished" else "last")


def foreign_targets(config: Config) -> list[str]:
    """List the code that is not ours. Our `_target_`s take only plain values, so none can hide in their arguments."""
    is_remote = config.model.target == HF and config.model.arguments["trust_remote_code"]
    return [str(each) for each in config.components if not each.is_ours] + ["model.trust_remote_code=true"] * is_remote


def check_trust(config: Config, trust_code: bool, typed: Collection[str] = ()) -> None:
    """`typed` are the groups that the user has just chosen whole, and which so are not the run's."""
    foreign = [each for each in foreign_targets(config) if each.partition(".")[0] not in typed]
    if foreign and not trust_code:
        raise InputError(
            f"This run would import and run code that is not ipu-core's: {', '.join(foreign)}. "
            "If you trust the run's config.yaml, add --trust-code (in Python, trust_code=True)."
        )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
