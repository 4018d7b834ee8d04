"""Opening a bucket, and what an announced object can and cannot make a peer do."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hivetrain.config.bucket import BucketSettings
from hivetrain.errors import ConfigError
from hivetrain.protocol.messages import ObjectRef
from hivetrain.protocol.wire import digest
from hivetrain.transport.object_store.access import ObjectAccess
from hivetrain.transport.object_store.bucket import Bucket, BucketError
from tests.support.s3 import WEED, secret_of

CONTENT = b"a part"


def access(**settings):
    return ObjectAccess(BucketSettings.parse(settings))


def ref(**fields):
    usual = {"bucket": "", "name": "parts/00", "link": None, "offset": 0, "size": len(CONTENT), "hash": digest(CONTENT)}
    return ObjectRef(**usual | fields)


@pytest.mark.parametrize(
    ("given", "location"),
    [
        ("s3://hive/run/", "s3://hive/run"),
        (" 'S3://hive' ", "s3://hive"),
        ("s3a://hive/a b", "s3://hive/a b"),
        ("file:///mnt/a%20b/", "/mnt/a b"),
        ("~/parts", os.path.expanduser("~/parts")),
        ("parts", os.path.abspath("parts")),
    ],
)
def test_a_bucket_may_be_written_in_several_ways(given, location):
    assert BucketSettings.parse({"bucket": given}).bucket == location


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("s3://KEY:hunter2@hive/run", "no password or query"),
        ("s3://KEY:hun/ter2@hive/run", "no password or query"),
        ("s3://hive/run?secret=hunter2", "no password or query"),
        ("https://account.r2.example/hive", "AWS_ENDPOINT_URL"),
        ("r2://hive", "AWS_ENDPOINT_URL"),
        ("s3://", "no bucket's name"),
        ("s3:/hive", "not a plain URL"),
        ("s3://hive/../other", "`..`"),
        ("", "empty"),
    ],
)
def test_a_bad_bucket_is_explained_and_not_quoted(given, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        BucketSettings.parse({"bucket": given})
    assert "ter2" not in str(caught.value)


def test_a_bucket_that_cannot_be_written_is_an_error_at_the_start(store, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot write to the bucket .*Not a directory"):
        access(bucket=tmp_path / "file")
    with pytest.raises(ConfigError, match=r"cannot open .*Protocol not known"):
        access(bucket="nosuch://hive")
    url = store.url()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(ConfigError, match="Unable to locate credentials"):
        access(bucket=url)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ConfigError, match="pip install s3fs"):
        access(bucket="s3://hive")


@pytest.mark.skipif(not WEED, reason="moto checks no signatures")
def test_another_owners_bucket_is_refused_and_a_private_one_is_not_called_public(store, caplog):
    other = store.url("second")
    own = store.url("first")
    with pytest.raises(ConfigError, match="your AWS credentials") as caught:
        access(bucket=other)
    assert secret_of("first") not in str(caught.value)
    access(bucket=own, bucket_links=f"{store.endpoint}/first/{store.prefix}")
    assert "cannot read this bucket through links (tried an object, and its link gave HTTP 403)" in caplog.text


def test_credentials_and_the_endpoint_may_come_from_a_profile(store, monkeypatch, tmp_path, caplog):
    (tmp_path / "credentials").write_text(
        f"[hive]\naws_access_key_id=first\naws_secret_access_key={secret_of('first')}"
    )
    (tmp_path / "config").write_text(f"[profile hive]\nendpoint_url={store.endpoint}\nregion=auto")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "hive")
    access(bucket=f"s3://first/{store.prefix}")
    assert store.seen("GET", "probe") and not store.keys() and not caplog.text


def test_an_outage_at_the_start_is_a_warning(store, caplog):
    store.fault = lambda method, path: "throttle"
    access(bucket=store.url())
    assert "parts go directly until it answers" in caplog.text


def test_a_large_object_is_written_in_pieces_and_read_in_ranges(store):
    bucket, chunks = Bucket(store.url()), [os.urandom(1 << 20) for _ in range(18)]
    bucket.write("state/1", chunks)
    assert any("partNumber=2" in path for _, path in store.requests)
    assert bucket.read("state/1", 17 << 20, 2 << 20) == chunks[17]
    assert bucket.read("state/1", 19 << 20, 1) == b""
    store.fault = lambda method, path: "deny" if "partNumber=2" in path else None
    with pytest.raises(BucketError):
        bucket.write("state/2", chunks)
    assert store.seen("DELETE", "state/2") and not store.keys("state/2")


def test_a_peer_reads_with_its_credentials_only_below_what_it_was_given(store):
    url = store.url()
    reader = access(read_buckets=f"{url}/open")
    for place in ("open/deeper", "open-not", "private"):
        Bucket(f"{url}/{place}").write("peer/parts/00", [CONTENT])
    assert reader.read("peer", ref(bucket=f"{url}/open/deeper"), 5) == CONTENT
    for place in ("open-not", "private", "open/../private", "open//deeper", "open/*"):
        with pytest.raises(BucketError, match="it has no link"):
            reader.read("peer", ref(bucket=f"{url}/{place}"), 5)
    assert len(store.seen("GET", "parts")) == 1


def test_a_key_that_cannot_delete_is_found_out(store):
    store.fault = lambda method, path: "lose" if method in ("POST", "DELETE") else None
    with pytest.raises(ConfigError, match="deleted is still there"):
        access(bucket=store.url())


def test_a_store_that_takes_no_batch_of_deletions_is_kept_tidy(store):
    store.fault = lambda method, path: "lose" if method == "POST" else None
    access(bucket=store.url()).close()
    assert store.keys() == []


def test_a_link_to_amazon_names_the_regions_own_host(store, monkeypatch):
    url = store.url()
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-south-1")
    # Signing sends nothing.
    assert Bucket(url).presign("parts/00").startswith("https://first.s3.eu-south-1.amazonaws.com/")


def test_a_symbolic_link_out_of_a_shared_folder_is_not_followed(tmp_path):
    Bucket(str(tmp_path / "private")).write("parts/00", [CONTENT])
    reader = access(bucket=tmp_path / "shared")
    (tmp_path / "shared" / "peer").symlink_to(tmp_path / "private")
    with pytest.raises(BucketError, match="it is missing"):
        reader.read("peer", ref(), 5)


def test_a_pipe_in_a_shared_folder_is_not_opened(tmp_path):
    (tmp_path / "peer" / "parts").mkdir(parents=True)
    os.mkfifo(tmp_path / "peer" / "parts" / "00")
    with pytest.raises(BucketError, match="it is missing"):
        access(bucket=tmp_path).read("peer", ref(), 5)


class _Hostile(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers.get("Authorization")))
        self.send_response(302 if self.path == "/redirect" else 200)
        self.send_header("Location", "/target")
        self.end_headers()
        try:
            self.wfile.write(CONTENT)
            while True:
                self.wfile.write(bytes(1 << 16))
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def endless():
    """A server whose every answer goes on for ever."""
    with HTTPServer(("127.0.0.1", 0), _Hostile) as server:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_link_to_a_private_host_is_not_followed_unless_it_is_allowed(endless, tmp_path):
    port = endless.server_port
    links = [f"{scheme}://{host}:{port}/" for scheme in ("http", "https") for host in ("127.0.0.1", "localhost")]
    for link in (*links, f"https://2130706433:{port}/", f"https://[::ffff:127.0.0.1]:{port}/", f"file://{tmp_path}"):
        with pytest.raises(BucketError, match=r"private host|not a plain web address"):
            access().read("peer", ref(link=link), 5)
    assert not endless.seen


def test_a_link_gets_no_password_no_redirect_and_no_more_bytes_than_were_announced(endless, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password hunter2")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    reader = access(read_buckets=f"http://{endless.host}")
    assert reader.read("peer", ref(link=f"http://{endless.host}/part"), 5) == CONTENT
    with pytest.raises(BucketError, match="HTTP 302"):
        reader.read("peer", ref(link=f"http://{endless.host}/redirect"), 5)
    assert endless.seen == [("/part", None), ("/redirect", None)]
