"""A loopback server that speaks the Hugging Face Hub's routes for one repository, and misbehaves on request."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_onlyTheFakeHubKnowsThisToken"
REPO = "owner/model"
SIGNATURE = "letsAnyoneReadAPrivateFile"


@dataclass
class HubCommit:
    title: str
    files: dict[str, bytes]
    sha: str


@dataclass
class Reply:
    status: int = 200
    body: dict | bytes = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    cut: "Cut | None" = None


@dataclass
class Stall:
    """Holds a request until `release` is set, and then handles it."""

    reached: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)


@dataclass
class Cut:
    """Sends the first `after` bytes of the answer's body, and hangs up: at once, or when `stall` is released."""

    after: int
    stall: Stall | None = None


class LostReply:
    """Handles a request, and hangs up without answering."""


def client_constants(url):
    """What huggingface_hub would have made of HF_ENDPOINT, which it reads only when it is imported."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    return {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}


class FakeHub:
    """`faults[route]` is a queue of Reply, Stall, Cut or LostReply, each used for one request to that route."""

    def __init__(self):
        self.exists = False
        self.may_write = True
        self.public = False
        self.serves_ranges = True
        self.history = [HubCommit("initial commit", {".gitattributes": b""}, "0" * 40)]
        self.tags = {}
        self.lfs_objects = {}
        self.faults = defaultdict(deque)
        self.requests = []  # (route, status, monotonic time), once handled
        self.downloads = []  # (revision, file name)
        self.lfs_reads = []  # (first byte, Authorization header)
        self._stalls = []
        self._changed = threading.Condition()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        # As on the real Hub, large files come from another origin.
        self._cdn_url = f"http://localhost:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for stall in self._stalls:
            stall.release.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def titles(self):
        return [commit.title for commit in self.history[1:]]

    def at(self, revision):
        sha = self.history[-1].sha if revision == "main" else self.tags.get(revision, revision)
        return next((commit for commit in self.history if commit.sha == sha), None)

    def download(self, revision, folder):
        folder.mkdir()
        for name, content in self.at(revision).files.items():
            (folder / name).write_bytes(content)
        return folder

    def upload(self, folder, tag=None):
        """Make a commit of exactly the folder's files."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.exists = True
        self.history.append(HubCommit(folder.name, files, f"{len(self.history):040x}"))
        if tag is not None:
            self.tags[tag] = self.history[-1].sha
        return self.history[-1]

    def stall(self, route, after=None):
        """Hold the next request, or its answer once `after` bytes of it are sent."""
        stall = Stall()
        self._stalls.append(stall)
        self.faults[route].append(stall if after is None else Cut(after, stall))
        return stall

    def wait_until(self, condition, timeout=30):
        with self._changed:
            assert self._changed.wait_for(condition, timeout), self.requests

    def answer(self, method, path, headers, body):
        authorization = headers["Authorization"]
        matches = {route: re.fullmatch(pattern, f"{method} {path}") for route, pattern in _ROUTES.items()}
        route = next(filter(matches.get, matches), None)
        if route is None:
            return Reply(404)
        fault = self.faults[route].popleft() if self.faults[route] else None
        if isinstance(fault, Stall):
            fault.reached.set()
            fault.release.wait()
        with self._changed:
            if isinstance(fault, Reply):
                reply = fault
            elif route == "lfs_get":
                reply = self._lfs_get(headers, *matches[route].groups())
            elif self._needs_token(route) and authorization != f"Bearer {TOKEN}":
                reply = Reply(401, {"error": f"Invalid credentials: {authorization}"})
            elif not self.may_write and route not in _READS:
                reply = Reply(403, {"error": "Forbidden"})
            elif not self.exists and route != "create":
                reply = Reply(404, headers={"X-Error-Code": "RepoNotFound"})
            else:
                reply = getattr(self, f"_{route}")(body, *matches[route].groups())
            if route == "resolve" and reply.status == 200:
                reply = self._range_of(reply.body, headers)
            if isinstance(fault, Cut):
                reply.cut = fault
            self.requests.append((route, reply.status, time.monotonic()))
            self._changed.notify_all()
        return None if isinstance(fault, LostReply) else reply

    def _needs_token(self, route):
        return route not in ("lfs_put", "cas") and not (self.public and route in _READS)

    def _resolve(self, body, revision, name):
        self.downloads.append((revision, name))
        content = self.at(revision).files.get(name)
        if content is None:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if not name.endswith(".safetensors"):
            return Reply(body=content)
        oid = hashlib.sha256(content).hexdigest()
        self.lfs_objects[oid] = content
        return Reply(302, headers={"Location": f"{self._cdn_url}/lfs/{oid}?Signature={SIGNATURE}"})

    def _lfs_get(self, headers, oid):
        self.lfs_reads.append((_first_byte(headers), headers["Authorization"]))
        return self._range_of(self.lfs_objects[oid], headers)

    def _range_of(self, content, headers):
        first = _first_byte(headers)
        if not (first and self.serves_ranges):
            return Reply(body=content)
        if first >= len(content):
            return Reply(416)
        return Reply(206, content[first:], {"Content-Range": f"bytes {first}-{len(content) - 1}/{len(content)}"})

    def _create(self, body):
        if not self.exists:
            asked = json.loads(body)
            self.public = not (asked.get("private") or asked.get("visibility") == "private")
        status, self.exists = 409 if self.exists else 200, True
        return Reply(status, {"url": f"{self.url}/{REPO}"})

    def _auth_check(self, body):
        return Reply()

    _may_read = _auth_check

    def _xet_token(self, body):
        url, expiry = f"{self.url}/cas", int(time.time()) + 900
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "x", "X-Xet-Token-Expiration": expiry}
        return Reply(body={"casUrl": url, "accessToken": "x", "exp": expiry}, headers=headers)

    def _cas(self, body):
        """Xet's storage is not imitated, and is always busy."""
        return Reply(429)

    def _validate_yaml(self, body):
        _card_data(json.loads(body)["content"])
        return Reply()

    def _info(self, body, revision):
        commit = self.at(revision or "main")
        if commit is None:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        card = commit.files.get("README.md")
        about = {"id": REPO, "sha": commit.sha, "private": not self.public}
        siblings = [{"rfilename": name} for name in commit.files]
        return Reply(body=about | {"siblings": siblings, "cardData": card and _card_data(card.decode())})

    def _refs(self, body):
        def listed(kind, refs):
            return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": sha} for name, sha in refs.items()]

        branches = listed("heads", {"main": self.history[-1].sha})
        return Reply(body={"branches": branches, "tags": listed("tags", self.tags), "converts": []})

    def _tree(self, body, revision):
        entries = []
        for name, content in self.at(revision).files.items():
            lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
            entry = {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
            entries.append(entry | ({"lfs": lfs} if name.endswith(".safetensors") else {}))
        return Reply(body=entries)

    def _lfs_files(self, body):
        about = {"filename": "", "oid": "0" * 40, "pushedAt": "2026-01-01T00:00:00.000Z"}
        return Reply(body=[about | {"fileOid": oid, "size": len(each)} for oid, each in self.lfs_objects.items()])

    def _lfs_delete(self, body):
        for oid in json.loads(body)["deletions"]["sha"]:
            del self.lfs_objects[oid]
        return Reply()

    def _preupload(self, body):
        modes = {file["path"]: file["path"].endswith(".safetensors") for file in json.loads(body)["files"]}
        files = [
            {"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": False}
            for path, large in modes.items()
        ]
        return Reply(body={"files": files})

    def _lfs_batch(self, body):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in self.lfs_objects:
                each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
        return Reply(body={"transfer": "basic", "objects": objects})

    def _lfs_put(self, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            return Reply(400)
        self.lfs_objects[oid] = body
        return Reply()

    def _commit(self, body):
        header, *entries = map(json.loads, body.splitlines())
        head = self.history[-1]
        if header["value"].get("parentCommit", head.sha) != head.sha:
            return Reply(412, {"error": "A commit has happened since"})
        files = dict(head.files)
        for entry in entries:
            value = entry["value"]
            if entry["key"] == "deletedFile":
                del files[value["path"]]
                continue
            large = entry["key"] == "lfsFile"
            files[value["path"]] = self.lfs_objects[value["oid"]] if large else base64.b64decode(value["content"])
        sha = hashlib.sha1(head.sha.encode() + body).hexdigest()
        self.history.append(HubCommit(header["value"]["summary"], files, sha))
        return Reply(body={"commitOid": sha, "commitUrl": f"{self.url}/{REPO}/commit/{sha}"})

    def _tag(self, body, revision):
        tag = json.loads(body)["tag"]
        if tag in self.tags:
            return Reply(409, {"error": "Tag reference exists already"})
        self.tags[tag] = self.at(revision).sha
        return Reply()

    def _delete_tag(self, body, tag):
        del self.tags[tag]
        return Reply()


_ROUTES = {
    "create": "POST /api/repos/create",
    "validate_yaml": "POST /api/validate-yaml",
    "auth_check": f"GET /api/models/{REPO}/auth-check/write",
    "may_read": f"GET /api/models/{REPO}/auth-check",
    "cas": "[A-Z]+ /cas/.*",
    "info": f"GET /api/models/{REPO}(?:/revision/(.+))?",
    "preupload": f"POST /api/models/{REPO}/preupload/main",
    "lfs_batch": f"POST /{REPO}.git/info/lfs/objects/batch",
    "lfs_put": "PUT /lfs/(.+)",
    "commit": f"POST /api/models/{REPO}/commit/main",
    "tag": f"POST /api/models/{REPO}/tag/(.+)",
    "delete_tag": f"DELETE /api/models/{REPO}/tag/(.+)",
    "refs": f"GET /api/models/{REPO}/refs",
    "tree": f"GET /api/models/{REPO}/tree/([^/]+)",
    "lfs_files": f"GET /api/models/{REPO}/lfs-files",
    "lfs_delete": f"POST /api/models/{REPO}/lfs-files/batch",
    "xet_token": f"GET /api/models/{REPO}/xet-write-token/main",
    "resolve": f"GET /{REPO}/resolve/([^/]+)/(.+)",
    "lfs_get": "GET /lfs/(.+)",
}
_READS = ("info", "resolve", "may_read")


def _first_byte(headers):
    return int(re.fullmatch(r"bytes=(\d+)-", headers.get("Range", "bytes=0-"))[1])


def _card_data(card):
    return yaml.safe_load(card.split("---\n")[1])


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.hub.answer(self.command, self.path.split("?")[0], self.headers, body)
        if reply is None:
            return
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        with contextlib.suppress(ConnectionError):  # the client may have given up on a stalled request
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(content), **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content[: reply.cut.after] if reply.cut else content)
            if reply.cut and reply.cut.stall:
                reply.cut.stall.reached.set()
                reply.cut.stall.release.wait()

    do_GET = do_POST = do_PUT = do_DELETE = _handle

    def log_message(self, *_):
        pass
