"""Metrics and sample generations as TensorBoard events."""

import html
import time
from typing import Any

from hivetrain.loggers.generations import Generations
from hivetrain.loggers.sink import Row, Source


class TensorBoardSink:
    """It writes the records itself, since TensorBoard's own writer has a thread whose failure can block its caller."""

    def __init__(self, source: Source) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = source.folder / "tensorboard" / source.role
        folder.mkdir(parents=True, exist_ok=True)
        self._event = Event
        # TensorBoard reads a folder's files in the order of their names.
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.hivetrain").open("xb"))
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(**{"wall_time": time.time()} | fields).SerializeToString())

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            scalars = [{"tag": name, "simple_value": row[name]} for name in row if name not in ("step", "time")]
            self._add(step=int(row["step"]), summary={"value": scalars})
        self._records.flush()

    def write_generations(self, generations: Generations) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        rows = "".join(f"<tr><td>{prompt}</td><td>{text}</td></tr>" for prompt, text in generations.map(_as_html).pairs)
        # Markdown leaves one line of HTML as it is, so the texts stay text whether or not the viewer renders Markdown.
        table = f"<table><thead><tr><th>Prompt</th><th>Completion</th></tr></thead><tbody>{rows}</tbody></table>"
        self._add(step=generations.step, summary=text_pb("generations", table))
        self._records.flush()

    def rewind(self, step: int) -> None:
        self._add(step=step + 1, session_log={"status": "START"})

    def close(self) -> None:
        self._records.close()


def _as_html(text: str) -> str:
    return html.escape(text).expandtabs(4).replace("\n", "<br>").replace("  ", "&nbsp; ")
