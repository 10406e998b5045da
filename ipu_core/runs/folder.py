"""The files of one run."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, Iterable, Mapping

from omegaconf import OmegaConf

from ipu_core.config import InputError

FORMAT = 1
CONFIG = "config.yaml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
CURVES = "curves.png"
LOG = "train.log"


def check_unused(path: Path) -> None:
    """Refuse a folder in which a run would overwrite something."""
    # Not the log: Hydra opens that first when it is given a config that leaves its logging on.
    for name in (SUMMARY, CONFIG, METRICS, WEIGHTS, CURVES):
        if (path / name).exists():
            raise _in_use(path, name)
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write the run to {path}: {nearest} is not a writable folder.")


def _in_use(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} already holds a run (it has {name}), and a run is never overwritten. "
        "Give another hydra.run.dir or hydra.sweep.dir, or none for a new folder."
    )


class RunFolder:
    """Creating one claims the folder: of two runs that try at once, one is refused."""

    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        self.path = path
        check_unused(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            with (path / CONFIG).open("x", encoding="utf-8") as file:
                file.write(OmegaConf.to_yaml(dict(config)))
        except FileExistsError:
            raise _in_use(path, CONFIG) from None
        except OSError as error:
            raise InputError(f"Cannot write the run to {path}: {error.strerror}.") from error
        self._metrics = (path / METRICS).open("w", encoding="utf-8")

    def append_metrics(self, lines: Iterable[Mapping[str, Any]]) -> None:
        self._metrics.write("".join(_to_json(line) + "\n" for line in lines))
        self._metrics.flush()

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.path / METRICS).read_text(encoding="utf-8").splitlines()]

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write(SUMMARY, (_to_json({"format": FORMAT, **summary}, indent=2) + "\n").encode())

    def write(self, name: str, content: bytes) -> None:
        """A reader sees the old file or the new one, never a part."""
        partial = self.path / f".{name}.part"
        partial.write_bytes(content)
        os.replace(partial, self.path / name)

    def close(self) -> None:
        self._metrics.close()


def _to_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    # JSON has no NaN, and strict readers refuse Python's spelling of it.
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    return json.dumps(finite, indent=indent)
