"""Reads what W&B wrote in offline mode: protobuf records in LevelDB's log format, after a 7-byte header."""

import json
import struct
from types import SimpleNamespace

_BLOCK, _HEADER = 32768, 7
_WHOLE, _LAST_PIECE = 1, 4


def offline_runs(folder):
    return [_read_run(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def _read_run(path):
    from wandb.proto.wandb_internal_pb2 import Record

    records = [Record.FromString(payload) for payload in _payloads(path.read_bytes())]
    run = next(record.run for record in records if record.HasField("run"))
    rows = [_row(record.history) for record in records if record.HasField("history")]
    return SimpleNamespace(project=run.project, name=run.display_name, id=run.run_id, host=run.host, rows=rows)


def _row(history):
    values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _payloads(content):
    position, payload = _HEADER, b""
    while position + _HEADER <= len(content):
        if (left := -position % _BLOCK) < _HEADER and left:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += _HEADER + length
        payload += content[position - length : position]
        if kind in (_WHOLE, _LAST_PIECE):
            yield payload
            payload = b""
