"""A real S3 server on loopback, behind a gateway that records requests and can spoil them.

The server is SeaweedFS if `weed` is installed, and otherwise moto's, which checks no signatures.
"""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.ports import free_port
from tests.support.swarm import wait_until

WEED = shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin"))
# Each owner's key opens only the bucket of that name. Anyone may read `public`.
OWNERS = ("first", "second", "public")
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


def secret_of(owner):
    return f"secret-of-{owner}-which-nobody-may-see"


def _weed_command(folder, port, *others):
    def identity(name, actions):
        return {"name": name, "credentials": [{"accessKey": name, "secretKey": secret_of(name)}], "actions": actions}

    identities = [identity(owner, [f"{verb}:{owner}" for verb in ("Read", "Write", "List")]) for owner in OWNERS]
    identities += [identity("admin", ["Admin", "Read", "Write", "List"])]
    identities += [{"name": "anonymous", "actions": ["Read:public"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = (
        "s3.port.grpc",
        *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
    )
    return [
        *(WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", f"-s3.port={port}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=512", "-volume.max=100", "-volume.minFreeSpace=10MiB"),
        *("-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms"),
        *(f"-{name}={other}" for name, other in zip(names, others, strict=True)),
    ]


@contextlib.contextmanager
def s3_server(folder):
    """Gives a client that may do anything."""
    port, *others = (free_port() for _ in range(8))
    moto = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    command = _weed_command(folder, port, *others) if WEED else moto
    admin = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="admin",
        aws_secret_access_key=secret_of("admin"),
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"),
    )

    def is_ready(owner):
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        with contextlib.suppress(BotoCoreError, ClientError):
            admin.create_bucket(Bucket=owner)
        with contextlib.suppress(BotoCoreError, ClientError):
            return admin.put_object(Bucket=owner, Key="ready", Body=b"yes")

    # Under the memory limit that is meant for p2pd, it would spend a whole core on collecting garbage.
    options = {"cwd": folder, "env": {k: v for k, v in os.environ.items() if k not in ("GOGC", "GOMEMLIMIT")}}
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
        try:
            for owner in OWNERS:
                wait_until(lambda owner=owner: is_ready(owner), seconds=90)
            if not WEED:
                anyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
                policy = {"Statement": [{**anyone, "Resource": "arn:aws:s3:::public/*"}]}
                admin.put_bucket_policy(Bucket="public", Policy=json.dumps(policy))
            yield admin
        finally:
            process.kill()
            for number in (port, *others):
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    leftover.unlink()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self):
        store = self.server.store
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        store.requests.append((self.command, self.path))
        fault = store.fault(self.command, self.path)
        if fault == "hang":
            store.closing.wait()
        if fault in ("throttle", "hang"):
            return self._answer(503, [], SLOW_DOWN)
        if fault == "deny":
            return self._answer(403, [], b"<Error><Code>AccessDenied</Code><Message>No.</Message></Error>")
        # What a store that loses or cuts an object does: it says that all is well.
        if fault == "lose":
            return self._answer(200, [("ETag", '"0"')], b"<DeleteResult/>" * (self.command == "POST"))
        with contextlib.closing(http.client.HTTPConnection(store.upstream)) as upstream:
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = upstream.getresponse()
            content = response.read()
        if fault == "truncate":
            store.replace(self.path, body[: len(body) // 2])
        self._answer(response.status, response.getheaders(), content)

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        fields = {name.title(): value for name, value in headers if name.lower() != "transfer-encoding"}
        if self.command != "HEAD":
            fields["Content-Length"] = len(content)
        for name, value in fields.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _forward

    def log_message(self, *_):
        pass


class _Gateway(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Store:
    """One test's own prefix in each bucket, and its own gateway."""

    def __init__(self, admin, prefix, monkeypatch):
        self.admin, self.prefix, self._monkeypatch = admin, prefix, monkeypatch
        self.upstream = admin.meta.endpoint_url.removeprefix("http://")
        self.requests = []
        # Given a request's method and path: None, "throttle", "hang", "deny", "lose" or "truncate".
        self.fault = lambda method, path: None
        self.closing = threading.Event()
        self._gateway = _Gateway(("127.0.0.1", 0), _Handler)
        self._gateway.store = self
        self.endpoint = f"http://127.0.0.1:{self._gateway.server_port}"
        threading.Thread(target=self._gateway.serve_forever, args=(0.05,), daemon=True).start()

    def environment(self, owner):
        keys = {"AWS_ACCESS_KEY_ID": owner, "AWS_SECRET_ACCESS_KEY": secret_of(owner)}
        return {**keys, "AWS_ENDPOINT_URL": self.endpoint}

    def url(self, owner="first"):
        """Also makes that owner's key the one that a client finds from now on."""
        for name, value in self.environment(owner).items():
            self._monkeypatch.setenv(name, value)
        return f"s3://{owner}/{self.prefix}"

    def keys(self, word="", owner="first"):
        pages = self.admin.get_paginator("list_objects_v2").paginate(Bucket=owner, Prefix=f"{self.prefix}/")
        return [each["Key"] for page in pages for each in page.get("Contents", ()) if word in each["Key"]]

    def replace(self, path, content):
        _, bucket, key = path.partition("?")[0].split("/", 2)
        self.admin.put_object(Bucket=bucket, Key=key, Body=content)

    def seen(self, method, word):
        return [path for verb, path in list(self.requests) if verb == method and word in path.partition("?")[0]]

    def close(self):
        self.closing.set()
        self._gateway.shutdown()
        self._gateway.server_close()
