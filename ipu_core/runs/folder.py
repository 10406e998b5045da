"""The files of one run."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
from pathlib import Path
from typing import IO, Any, Iterable, Mapping

from omegaconf import OmegaConf

from ipu_core.config import InputError

from . import checkpoints
from .storage import Content, replace_file, storing, to_json, to_json_lines

FORMAT = 1
CONFIG = "config.yaml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
DROPPED_METRICS = "metrics.dropped.jsonl"
WEIGHTS = "model.safetensors"
CURVES = "curves.png"
LOG = "train.log"
_LOCK = ".lock"

_log = logging.getLogger(__name__)


def check_unused(path: Path) -> None:
    """Refuse a folder in which a run would overwrite something."""
    # Not the log: Hydra opens that first when it is given a config that leaves its logging on.
    for name in (SUMMARY, CONFIG, METRICS, WEIGHTS, CURVES):
        if (path / name).exists():
            raise _in_use(path, name)
    if checkpoints.Checkpoints(path).paths():
        raise _in_use(path, checkpoints.FOLDER)
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write the run to {path}: {nearest} is not a writable folder.")


def _in_use(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} already holds a run (it has {name}), and a run is never overwritten. "
        "Give another hydra.run.dir or hydra.sweep.dir, or none for a new folder. `ipu-core resume` continues it."
    )


class RunFolder:
    """Only one process has a folder at a time. With a `config` it is a new run, and without, one to go on with."""

    def __init__(self, path: Path, config: Mapping[str, Any] | None) -> None:
        self.path = path
        self.checkpoints = checkpoints.Checkpoints(path)
        self._metrics_path = path / METRICS
        self._metrics: IO[bytes] | None = None
        if config is not None:
            check_unused(path)
        for name in (_LOCK, LOG, METRICS, DROPPED_METRICS):
            if (path / name).is_symlink():
                raise InputError(f"{path / name} is a link, and the run would write through it. Make it a file.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = _locked(path)
        except OSError as error:
            raise InputError(f"Cannot write the run to {path}: {error.strerror}.") from error
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if config is not None:
                if (path / CONFIG).exists():
                    raise _in_use(path, CONFIG)
                self.write_config(config)
                self.append_metrics([])
            on_error.pop_all()

    def write_config(self, config: Mapping[str, Any]) -> None:
        self.write(CONFIG, OmegaConf.to_yaml(dict(config)).encode())

    def append_metrics(self, lines: Iterable[Mapping[str, Any]]) -> None:
        with storing(self._metrics_path):
            self._metrics = self._metrics or self._metrics_path.open("ab")
            self._metrics.write(to_json_lines(lines))
            self._metrics.flush()

    def flush_metrics(self) -> None:
        """To the disk, so that no checkpoint is ever ahead of them."""
        if self._metrics:
            with storing(self._metrics_path):
                os.fsync(self._metrics.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def rewind_metrics(self, step: int) -> list[dict[str, Any]]:
        """Keep, and return, the lines up to `step`. Later ones go to another file, as their steps will be run again."""
        lines = self.read_metrics()
        kept, dropped = ([line for line in lines if (line["step"] <= step) == wanted] for wanted in (True, False))
        if dropped:
            with storing(self.path / DROPPED_METRICS), (self.path / DROPPED_METRICS).open("ab") as file:
                file.write(to_json_lines(dropped))
        self._replace_metrics(kept)
        return kept

    def replace_last_metrics(self, line: Mapping[str, Any]) -> None:
        self._replace_metrics([*self.read_metrics()[:-1], line])

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write(SUMMARY, to_json({"format": FORMAT, **summary}, indent=2))

    def write(self, name: str, content: Content) -> None:
        if "/" in name:
            with storing(self.path / name):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(self.path / name, content)

    def close(self) -> None:
        self._close_metrics()
        self._lock.close()

    def _replace_metrics(self, lines: Iterable[Mapping[str, Any]]) -> None:
        self._close_metrics()
        self.write(METRICS, to_json_lines(lines))

    def _close_metrics(self) -> None:
        metrics, self._metrics = self._metrics, None
        with contextlib.suppress(OSError):  # Any write that failed has been reported.
            if metrics:
                metrics.close()


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of a run's metrics, without any that a crash cut short."""
    lines = []
    for text in (path / METRICS).read_bytes().splitlines() if (path / METRICS).exists() else ():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            line = json.loads(text)
            lines += [line] if line["step"] > 0 else []
    return lines


def wait_until_free(path: Path) -> None:
    """Until no other process is writing to the run."""
    with contextlib.suppress(OSError), (path / _LOCK).open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            _log.warning(f"Waiting for another process to leave {path}.")
            fcntl.lockf(file, fcntl.LOCK_SH)


def _locked(path: Path) -> IO[bytes]:
    """A POSIX lock ends with its process however that ends, is not passed on to workers, and holds over NFS."""
    file = (path / _LOCK).open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise InputError(f"Another process is writing to the run {path}. Wait for it, or stop it first.") from None
        _log.warning(f"Warning: {path} cannot be locked ({error.strerror}). Let only one process write to it.")
    return file
