"""One peer's access to objects: writing its own, and reading those that other peers announce. Every call blocks."""

import functools
import logging
import secrets
from collections.abc import Callable, Iterator

from hivetrain.config.base import quote
from hivetrain.config.bucket import BucketSettings, is_plain_path, is_web
from hivetrain.errors import ConfigError
from hivetrain.protocol.messages import ObjectRef
from hivetrain.protocol.wire import Payload, digest
from hivetrain.transport.object_store.bucket import SILENCE_SECONDS, Bucket, BucketError, RefusedByBucketError
from hivetrain.transport.object_store.links import LinkReader

logger = logging.getLogger(__name__)

# The first segment of every name.
LAYOUT = "v1"


def prefix_of(genesis: str, peer: str) -> str:
    return f"{LAYOUT}/{genesis[:32]}/{peer}"


class ObjectAccess:
    def __init__(self, settings: BucketSettings) -> None:
        trusted = settings.read_buckets or []
        self.own = None if settings.bucket is None else Bucket(settings.bucket)
        self._readable = [*filter(None, [self.own]), *(Bucket(each) for each in trusted if not is_web(each))]
        self._link_kind = settings.bucket_links
        try:
            self._links = LinkReader(filter(is_web, [*trusted, settings.bucket_links]))
        except BucketError:
            raise ConfigError("a web address in read_buckets or bucket_links is malformed; check it") from None
        if self.own is not None:
            self._try_out(self.own)

    @property
    def announced(self) -> str:
        """The bucket's location as other peers are told it. A folder's path is useless elsewhere, so it stays
        private.
        """
        assert self.own is not None
        return "" if self.own.is_folder else self.own.location

    def _try_out(self, bucket: Bucket) -> None:
        """Test the bucket with a write and a deletion. A refusal is an error, and an outage only a warning."""
        name, where = f"probe-{secrets.token_hex(8)}", quote(bucket.location)
        try:
            bucket.write(f"{LAYOUT}/{name}/probe", [name.encode()])
            self._try_link(f"{LAYOUT}/{name}/probe", name.encode())
            bucket.delete(LAYOUT, [f"{name}/probe"])
            # S3 can refuse a deletion without returning an error.
            if bucket.names(f"{LAYOUT}/{name}"):
                raise RefusedByBucketError("an object that was deleted is still there")
        except RefusedByBucketError as error:
            advice = "its permissions" if bucket.is_folder else "its name, AWS_ENDPOINT_URL and your AWS credentials"
            raise ConfigError(f"cannot write to the bucket {where} ({error}); check {advice}") from None
        except BucketError as error:
            logger.warning("Cannot reach the bucket %s (%s); parts go directly until it answers", where, error)

    def _try_link(self, name: str, content: bytes) -> None:
        if (link := self.link_to(name)) is None:
            return
        # Peers that share a private store can then read each other's buckets in it.
        self._links.trust(link)
        try:
            if self._links.read(link, 0, len(content), SILENCE_SECONDS) != content:
                raise BucketError("its link gave other bytes")
        except BucketError as error:
            logger.warning(
                "Other peers cannot read this bucket through links (tried an object, and %s); "
                "check bucket_links and AWS_DEFAULT_REGION",
                error,
            )

    def link_to(self, name: str) -> str | None:
        assert self.own is not None
        if is_web(self._link_kind):
            return f"{self._link_kind}/{name}"
        return self.own.presign(name) if self._link_kind == "presigned" else None

    def read(self, prefix: str, ref: ObjectRef, seconds: float) -> Payload:
        """Read an object and check its hash. Derive `prefix` from the sender of `ref`, so a peer can name only its
        own.
        """
        failure: BucketError = RefusedByBucketError(
            f"it has no link; to read it with this peer's credentials, put {quote(ref.bucket)} in read_buckets"
            if ref.bucket
            else "it is in a folder; if this machine has that folder too, put it in read_buckets"
        )
        for way in self._ways_to(f"{prefix}/{ref.name}", ref, seconds):
            try:
                data = way()
                if digest(data) == ref.hash and len(data) == ref.size:
                    return memoryview(bytearray(data))
                failure = RefusedByBucketError("it is cut short" if len(data) < ref.size else "it has other bytes")
            except BucketError as error:
                failure = error
        raise failure

    def _ways_to(self, name: str, ref: ObjectRef, seconds: float) -> Iterator[Callable[[], bytes]]:
        for bucket in self._readable:
            if ref.bucket == bucket.location or (bucket.is_folder and not ref.bucket):
                yield functools.partial(bucket.read, name, ref.offset, ref.size)
            elif (below := ref.bucket.removeprefix(f"{bucket.location}/")) != ref.bucket and is_plain_path(below):
                yield functools.partial(bucket.read, f"{below}/{name}", ref.offset, ref.size)
        if ref.link is not None:
            yield functools.partial(self._links.read, ref.link, ref.offset, ref.size, seconds)

    def close(self) -> None:
        self._links.close()
