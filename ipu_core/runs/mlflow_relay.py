"""The process in which the MLflow client runs. Only the user's environment says where the store is."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any, Mapping

from .relay import Line, Link, flat_config, serve

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "killed": "KILLED"}  # Any other is FAILED.
_ENDING_TAGS = ("status", "exit_code", "error", "best_checkpoint", "stopped_early")
# MLflow's own limits would take minutes to tell of a wrong address. They are right once the server has answered.
_FIRST_REQUEST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_SQLITE = "sqlite:///"


def main() -> None:
    serve(_relay)


def _relay(link: Link) -> None:
    import mlflow

    uri = mlflow.get_tracking_uri()
    if uri.startswith(_SQLITE):
        _create_database(Path(uri[len(_SQLITE) :]).absolute())
    client = mlflow.MlflowClient(uri)
    run = _Run(client, _experiment(client, link.start["experiment"]), link.start)
    link.reply(record={"run_id": run.id, "store": uri}, where=f"run {run.id} in {uri}")
    has_ended = False
    for lines in link.batches():
        if not has_ended and _STATUSES.get(link.summary.get("status", "")) == "KILLED":
            has_ended = True  # There may be no time for all the lines, and a resume sends the rest.
            run.end(link.summary)
        run.log(lines)
    run.log([*link.unscored, *link.test_scores()])
    run.end(link.summary)


def _create_database(path: Path) -> None:
    """MLflow makes its tables in many steps, which a kill or a sweep's other job would leave broken for good."""
    import mlflow

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            mlflow.MlflowClient(f"{_SQLITE}{folder}/new.db").search_experiments()
            with contextlib.suppress(OSError):  # Another job was first. Or the disk has no links, and MLflow makes it.
                os.link(f"{folder}/new.db", path)


def _experiment(client: Any, name: str) -> str:
    from mlflow.exceptions import MlflowException

    limits = {key: value for key, value in _FIRST_REQUEST.items() if key not in os.environ}
    os.environ.update(limits)
    found = client.get_experiment_by_name(name)
    for key in limits:
        del os.environ[key]
    try:
        return found.experiment_id if found else client.create_experiment(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return client.get_experiment_by_name(name).experiment_id


class _Run:
    """It is found by our own key, since a run can be killed before its summary has MLflow's id."""

    def __init__(self, client: Any, experiment: str, start: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        self._client = client
        self._last_steps: dict[str, int] = {}  # MLflow cannot forget a value, and would keep a repeated step twice.
        self._millisecond = 0
        query = f"tags.ipu_core_key = '{start['key']}'"
        (last,) = client.search_runs([experiment], query, max_results=1, order_by=["start_time DESC"]) or [None]
        if last and start["may_continue"] and last.data.tags.get("config_hash") == start["config_hash"]:
            self.id = last.info.run_id
            client.update_run(self.id, "RUNNING")
            for name in last.data.metrics:
                for metric in client.get_metric_history(self.id, name):
                    self._last_steps[name] = max(metric.step, self._last_steps.get(name, 0))
                    self._millisecond = max(metric.timestamp, self._millisecond)
            for name in set(_ENDING_TAGS) & set(last.data.tags):
                client.delete_tag(self.id, name)
        else:
            tags = {"ipu_core_key": start["key"], "config_hash": start["config_hash"]}
            if last:
                tags["resumed_from"] = last.info.run_id
                if last.info.status == "RUNNING":
                    client.set_terminated(last.info.run_id, "KILLED")
            self.id = client.create_run(experiment, tags=tags, run_name=start["name"]).info.run_id
        params = [Param(_allowed(name), str(value)) for name, value in flat_config(start["config"]).items()]
        client.log_batch(self.id, params=params, synchronous=True)
        client.set_tag(self.id, "status", "running", synchronous=True)

    def log(self, lines: list[Line]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for line in lines:
            self._millisecond = max(int(line.time * 1000), self._millisecond)  # MLflow sorts a history by time.
            for name, value in line.numbers().items():
                if line.step > self._last_steps.get(_allowed(name), 0):
                    metrics.append(Metric(_allowed(name), value, self._millisecond, line.step))
        self._client.log_batch(self.id, metrics, synchronous=True)

    def end(self, summary: Mapping[str, Any]) -> None:
        from mlflow.entities import RunTag

        tags = [RunTag(name, str(summary[name])[:5000]) for name in _ENDING_TAGS if summary.get(name) is not None]
        self._client.log_batch(self.id, tags=tags, synchronous=True)
        self._client.set_terminated(self.id, _STATUSES.get(summary["status"], "FAILED"))


@functools.lru_cache(maxsize=None)
def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one odd name. The checksum keeps two such names apart."""
    if len(name) <= 250 and all(re.fullmatch(r"\w[\w.\-: ]*", part) for part in name.split("/")):
        return name
    plain = re.sub(r"[^\w\- ]", "_", name)[:240]
    return f"{plain}-{zlib.crc32(name.encode(errors='replace')) & 0xFFFF:04x}"
