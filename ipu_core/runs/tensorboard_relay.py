"""The process that writes a run's event file for TensorBoard."""

from __future__ import annotations

import json
import textwrap
import time
from pathlib import Path
from typing import Any, BinaryIO, Mapping

from .relay import Line, Link, flat_config, serve

_EVENTS = "events.out.tfevents.{}.ipu-core"


def main() -> None:
    serve(_relay)


def _relay(link: Link) -> None:
    folder = Path(link.start["folder"])
    if folder.is_symlink():
        raise OSError(f"{folder} is a link, and the run would write through it")
    folder.mkdir(exist_ok=True)
    # A resume writes every step anew. Not all readers heed a mark that steps are repeated, and none can fill a gap.
    earlier = list(folder.glob(_EVENTS.format("*")))
    with (folder / _EVENTS.format(f"{time.time():.6f}")).open("xb") as file:
        events = _Events(file)
        for path in earlier:
            path.unlink()
        events.begin(link.start["config"], link.start["name"])
        link.reply(record={}, where=str(folder))
        for lines in link.batches():
            events.log(lines)
        events.log([*link.unscored, *link.test_scores()])
        events.end(link.summary)


class _Events:
    """TensorBoard's `EventFileWriter` would import TensorFlow, and write in a thread that keeps its errors."""

    def __init__(self, file: BinaryIO) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._records = RecordWriter(file)
        self._step = 0

    def begin(self, config: Mapping[str, Any], name: str) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._write(file_version="brain.Event:2")
        self._write(session_log={"status": "START"})  # A TensorBoard that is running forgets the earlier file.
        self._write(summary=hparams_pb(flat_config(config), trial_id=name))
        self._text("config", config)

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            self._step = line.step
            values = [{"tag": name, "simple_value": value} for name, value in line.numbers().items()]
            self._write(line.time, summary={"value": values})
        self._records.flush()

    def end(self, summary: Mapping[str, Any]) -> None:
        from tensorboard.plugins.hparams import metadata, plugin_data_pb2
        from tensorboard.plugins.text.summary_v2 import text_pb

        status = "STATUS_SUCCESS" if summary["status"] == "finished" else "STATUS_FAILURE"
        ending = plugin_data_pb2.HParamsPluginData(session_end_info={"status": status, "end_time_secs": time.time()})
        value = {"tag": metadata.SESSION_END_INFO_TAG, "metadata": metadata.create_summary_metadata(ending)}
        self._write(summary={"value": [{**value, "tensor": metadata.NULL_TENSOR}]})
        self._write(summary=text_pb("status", summary["status"]))
        self._text("summary", summary)

    def _text(self, tag: str, values: Mapping[str, Any]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._write(summary=text_pb(tag, textwrap.indent(json.dumps(values, indent=2), "    ")))  # Markdown's code.
        self._records.flush()

    def _write(self, when: float | None = None, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=when or time.time(), step=self._step, **content).SerializeToString())
