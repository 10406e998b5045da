"""What each tracker's process is started with, and what the summary keeps of it.

A run's files may be someone else's, so nothing here takes a host from them.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import logging
import os
import re
import secrets
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

from ipu_core.config import InputError
from ipu_core.config.logger_keys import Logger

from . import mlflow_relay, tensorboard_relay, wandb_relay

_log = logging.getLogger(__name__)


class Source(NamedTuple):
    logger: Logger
    resolved: Mapping[str, Any]
    folder: Path  # Absolute.
    has_new_code: bool = False  # Whether the user's code was edited before this resume.

    @property
    def name(self) -> str:
        folder = self.folder
        return self.logger.name or (f"{folder.parent.name}/{folder.name}" if folder.name.isdigit() else folder.name)

    @property
    def config_hash(self) -> str:
        return hashlib.sha256(json.dumps(dict(self.resolved), sort_keys=True, default=str).encode()).hexdigest()[:16]


class Opening(NamedTuple):
    record: dict[str, Any]  # For the summary. A resume gets it back as `earlier`.
    start: dict[str, Any]  # For the process.
    environment: Mapping[str, str] | None = None  # None is ours.


class Destination(NamedTuple):
    title: str
    main: Callable[[], None]
    opening: Callable[[Source, Mapping[str, Any]], Opening]


def check_installed(logger: Logger) -> None:
    problems = []
    for name in logger.trackers:
        found = importlib.util.find_spec(name)
        # A folder of logs with the same name is found as a package with no origin.
        if not (found and found.origin):
            problems += [
                f"logger={name} needs the {name} package: pip install 'ipu-core[{name}]'. Or use logger=local."
            ]
    if problems:
        raise InputError(*problems)


def _wandb(source: Source, earlier: Mapping[str, Any]) -> Opening:
    logger = source.logger
    # Who has told W&B to upload nothing from this shell means it for us too.
    mode = "offline" if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled") else logger.mode
    if mode != logger.mode:
        _log.info(f"W&B stays offline, since WANDB_MODE={os.environ['WANDB_MODE']}.")
    ids = [*earlier.get("earlier_ids", []), earlier["id"]] if "id" in earlier else []
    # A run is continued only if it can be, and if any steps that it has beyond the checkpoint will be repeated.
    is_same = source.config_hash == earlier.get("config_hash") and not source.has_new_code
    if not (ids and is_same and mode == earlier.get("mode") == "online"):
        ids.append(secrets.token_hex(6))
    arguments = {
        "mode": mode,
        "id": ids[-1],
        "resume": "allow" if mode == "online" else None,
        "project": logger.project,
        "entity": logger.entity,
        "name": source.name,
        "tags": logger.tags or None,
        "group": os.environ.get("WANDB_RUN_GROUP") or ids[0],
        "dir": str(source.folder),
        "config": {**source.resolved, **({"resumed_from": ids[:-1]} if ids[:-1] else {})},
    }
    # These would join the client to another process's service or run.
    shared = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_MODE")
    inherited = {name: value for name, value in os.environ.items() if name not in shared}
    record = {"mode": mode, "url": None, "id": ids[-1], "earlier_ids": ids[:-1], "config_hash": source.config_hash}
    return Opening(record, {"init": arguments}, {"WANDB_ERROR_REPORTING": "false", **inherited})


def _tensorboard(source: Source, earlier: Mapping[str, Any]) -> Opening:
    start = {"folder": str(source.folder / "tensorboard"), "name": source.name, "config": dict(source.resolved)}
    return Opening({}, start)


def _mlflow(source: Source, earlier: Mapping[str, Any]) -> Opening:
    is_known = re.fullmatch("[0-9a-f]{32}", str(earlier.get("key")))  # It goes into a query.
    key = earlier["key"] if is_known else secrets.token_hex(16)
    start = {
        "key": key,
        "experiment": source.logger.mlflow_experiment,
        "name": source.name,
        "config": dict(source.resolved),
        "config_hash": source.config_hash,
        "may_continue": not source.has_new_code,
    }
    environment = {**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"}
    return Opening({"run_id": None, "store": None, "key": key}, start, environment)


DESTINATIONS = {
    "wandb": Destination("W&B", wandb_relay.main, _wandb),
    "tensorboard": Destination("TensorBoard", tensorboard_relay.main, _tensorboard),
    "mlflow": Destination("MLflow", mlflow_relay.main, _mlflow),
}
