"""A loopback server that speaks the Hub's routes for reading one data set, and counts the bytes that it sends."""

import hashlib
import io
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

from tests.support.fake_hub import client_constants

DATASET = "owner/corpus"


def point_clients_at(url, cache, set_attribute):
    import datasets.config
    import huggingface_hub.constants

    for name, value in (client_constants(url) | {"HF_HUB_CACHE": str(cache)}).items():
        set_attribute(huggingface_hub.constants, name, value)
    # With the export on, `datasets` would ask a second host.
    for name, value in {"HF_ENDPOINT": url, "USE_PARQUET_EXPORT": False, "HF_DATASETS_CACHE": cache}.items():
        set_attribute(datasets.config, name, value)


def parquet(columns, **options):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


class DatasetHub:
    def __init__(self):
        self.commits, self.branches = {}, {}
        self.sent = Counter()
        self.authorizations = set()
        # That many requests for a file fail, once this many bytes have been sent.
        self.failures_left = self.fails_after = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def commit(self, files):
        self.main = hashlib.sha1(repr((self.url, len(self.commits))).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer(self, method, target, headers, body):
        self.authorizations.add(headers["Authorization"])
        path, _, query = target.partition("?")
        found = re.fullmatch(rf"(?:/api)?/datasets/{DATASET}(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not found:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, name = found[1], unquote(found[2] or "main"), unquote(found[3] or "")
        if (
            files := self.commits.get(sha := self.main if revision == "main" else self.branches.get(revision, revision))
        ) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        entries = _entries(files)
        if route in (None, "revision"):
            result = {"id": DATASET, "sha": sha, "siblings": [{"rfilename": each} for each in files]}
        elif route == "paths-info":
            result = [entries[each] for each in parse_qs(body.decode()).get("paths", ()) if each in entries]
        elif route == "tree" and (not name or entries.get(name, {}).get("type") == "directory"):
            is_deep, start = "recursive=true" in query.lower(), f"{name}/" if name else ""
            below = {path[len(start) :]: entry for path, entry in entries.items() if path.startswith(start)}
            result = [entry for rest, entry in below.items() if is_deep or "/" not in rest]
        elif route == "resolve" and name in files:
            return self._file(method, name, files[name], sha, headers)
        else:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}, b""
        return 200, {}, json.dumps(result).encode()

    def _file(self, method, name, content, sha, headers):
        if self.failures_left and self.sent.total() >= self.fails_after:
            self.failures_left -= 1
            return 418, {}, b""
        fields = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", headers["Range"] or ""):
            content = content[int(wanted[1]) : int(wanted[2] or len(content)) + 1]
        self.sent[name] += len(content) * (method == "GET")
        return 206 if wanted else 200, fields, content


def _entries(files):
    entries = {}
    for path, content in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        while path := path.rpartition("/")[0]:
            entries[path] = {"type": "directory", "path": path, "oid": "0" * 40}
    return entries


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, fields, content = self.server.hub.answer(self.command, self.path, self.headers, body)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **fields}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = _handle

    def log_message(self, *_):
        pass
