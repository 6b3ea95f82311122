"""TensorBoard event files, in a local folder or a bucket."""

import html
import io
import json
import shlex
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from forge_ray import runs
from forge_ray.metrics.reports import Event
from forge_ray.metrics.trackers.base import Opened, Tracker
from forge_ray.storage import Folder

Value = summary_pb2.Summary.Value
# A bucket cannot append, so its newest file is written again as it grows, up to this size.
REMOTE_FILE_BYTES = 2**19


class TensorBoard(Tracker):
    def destination(self) -> str:
        parent = self.run.settings.tensorboard_dir
        return (Folder(parent) / self.run.name if parent else self.run.folder / "tensorboard").uri

    def open(self) -> Opened:
        self._folder = Folder(self.destination())
        files = [name for name in self._folder.names() if name.endswith(self.run.id)]
        self._start_file()
        config = json.dumps(self.run.config | {"parent": self.run.parent}, indent=2)
        self._write([_text("config", config, 0, time.time())])
        hint = f"to open it, run: tensorboard --logdir {shlex.quote(self._folder.uri)}"
        # Named by its first file, a folder that was deleted is filled again.
        return Opened(f"{self._folder}/{files[0] if files else self._file}", self._folder.uri, hint)

    def log(self, rows: list[dict[str, Any]]) -> None:
        events = []
        for row in rows:
            values = [Value(tag=name, simple_value=row[name]) for name in row if name not in ("step", "time")]
            summary = summary_pb2.Summary(value=values)
            events.append(event_pb2.Event(wall_time=row["time"], step=row["step"], summary=summary))
        self._write(events)

    def note(self, events: dict[int, Event]) -> None:
        self._write(
            [
                _text("events", f"{each['kind']}: {each['message']}", n, each["time"])
                for n, each in events.items()
            ]
        )

    def close(self, state: runs.State) -> None:
        self._write([_text("state", state, 0, time.time())])

    def _start_file(self) -> None:
        self._file = f"events.out.tfevents.{time.time():.6f}.{self.run.id}"
        self._held = io.BytesIO()
        first = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
        RecordWriter(self._held).write(first.SerializeToString())

    def _write(self, events: list[Any]) -> None:
        for event in events:
            RecordWriter(self._held).write(event.SerializeToString())
        if self._folder.is_local:
            Path(self._folder.uri).mkdir(parents=True, exist_ok=True)
            with Path(self._folder.uri, self._file).open("ab") as file:
                file.write(self._held.getvalue())
            self._held = io.BytesIO()
        else:
            self._folder.write(self._file, self._held.getvalue())
            if self._held.tell() > REMOTE_FILE_BYTES:
                self._start_file()


def _text(tag: str, text: str, step: int, wall_time: float) -> Any:
    plugin = summary_pb2.SummaryMetadata.PluginData(plugin_name="text")
    shown = f"<pre>{html.escape(text)}</pre>"  # TensorBoard renders Markdown
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[shown.encode()])
    value = Value(tag=tag, tensor=tensor, metadata=summary_pb2.SummaryMetadata(plugin_data=plugin))
    return event_pb2.Event(wall_time=wall_time, step=step, summary=summary_pb2.Summary(value=[value]))
