"""A prefix of an object store, or a folder, through fsspec. Every call blocks, and may be made from any thread."""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fsspec.core import url_to_fs
from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_before_delay, wait_exponential

from hivetrain.config.base import quote
from hivetrain.config.bucket import is_folder
from hivetrain.durable import replacing
from hivetrain.errors import ConfigError, NetworkError
from hivetrain.protocol.wire import printable

T = TypeVar("T")

SILENCE_SECONDS = 20.0
_PERSIST_SECONDS = 10.0
_LINK_SECONDS = 6 * 3600
# A larger object is sent in pieces, so that it is never copied whole.
PIECE_BYTES = 16 << 20
_S3_OPTIONS: dict[str, Any] = {
    # R2 wants the pieces of an upload to be equal, and only version 4 signatures.
    "fixed_upload_size": True,
    "config_kwargs": {
        "signature_version": "s3v4",
        "connect_timeout": SILENCE_SECONDS / 2,
        "read_timeout": SILENCE_SECONDS,
        "max_pool_connections": 64,
        # botocore's pauses are seconds long, which a round cannot spare.
        "retries": {"total_max_attempts": 1},
        # Not every store takes the newer checksums, and readers check a hash of their own.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    },
}


class BucketError(NetworkError):
    """An object cannot be written or read. The message holds no signed link."""


class RefusedByBucketError(BucketError):
    """Trying again would not help."""


class MissingObjectError(RefusedByBucketError):
    pass


def persist(request: Callable[[], T], seconds: float = _PERSIST_SECONDS) -> T:
    """Try again for a second or two, which outlasts a store's throttling. No try begins after `seconds`."""
    retrying = Retrying(
        retry=retry_if_exception(lambda e: isinstance(e, BucketError) and not isinstance(e, RefusedByBucketError)),
        wait=wait_exponential(multiplier=0.05),
        stop=stop_after_attempt(6) | stop_before_delay(seconds),
        reraise=True,
    )
    return retrying(request)


class Bucket:
    """Names are relative to `location`, which is as `read_location` gives it."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.is_folder = is_folder(location)
        is_s3 = location.startswith("s3://")
        options: dict[str, Any] = {
            "skip_instance_cache": True,
            "use_listings_cache": False,
            **(_S3_OPTIONS if is_s3 else {}),
        }
        try:
            self._fs, root = url_to_fs("file:///" if self.is_folder else location, **options)
            if is_s3 and self._fs.s3.meta.endpoint_url.endswith(".amazonaws.com") and "." not in root.split("/")[0]:
                # Otherwise links would name Amazon's global host, which answers with a redirect for some regions.
                options["config_kwargs"] = {**_S3_OPTIONS["config_kwargs"], "s3": {"addressing_style": "virtual"}}
                self._fs, root = url_to_fs(location, **options)
        except ImportError as error:
            advice = 'run pip install s3fs (or, in a clone, pip install ".[s3]")' if is_s3 else str(error)
            raise ConfigError(f"{quote(location)} needs a package that is missing; {advice}") from None
        except Exception as error:  # noqa: BLE001 - each of fsspec's stores raises kinds of its own
            raise ConfigError(
                f"cannot open {quote(location)} ({_one_line(error)}); check the URL and the credentials"
            ) from None
        self._root = (location if self.is_folder else root).rstrip("/")
        if is_s3:
            self._fs.retries = 2

    def write(self, name: str, chunks: Sequence[bytes | memoryview], moved: Callable[[], object] = tuple) -> None:
        """Readers see the whole object or none. A large one calls `moved` at least once for each `PIECE_BYTES`."""

        def copy_to(file: BinaryIO) -> None:
            for chunk in chunks:
                file.write(chunk)
                moved()

        def write_file(path: str) -> None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(path), flush=False) as partial, partial.open("wb") as file:
                copy_to(file)

        def write_object(path: str) -> None:
            if all(size <= PIECE_BYTES for size in itertools.accumulate(memoryview(each).nbytes for each in chunks)):
                return self._fs.pipe_file(path, b"".join(chunks))
            file = self._fs.open(path, "wb", block_size=PIECE_BYTES)
            try:
                copy_to(file)
                file.close()
            except Exception:
                # Discard the upload: closing would publish a partial object, and S3 charges for pieces that are left
                # behind.
                with contextlib.suppress(Exception):
                    file.discard()
                file.closed = True
                raise

        self._call(write_file if self.is_folder else write_object, name)

    def upload(self, name: str, source: Path) -> None:
        def put(path: str) -> None:
            if self.is_folder:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._fs.put_file(str(source), path)

        self._call(put, name)

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Read `size` bytes from `offset`, or fewer if the object ends sooner."""

        def get(path: str) -> bytes:
            # In a shared folder, another peer may have put a pipe there, or a link to somewhere else.
            if self.is_folder and not (os.path.isfile(path) and self._contains(path)):
                raise FileNotFoundError(path)
            try:
                return bytes(self._fs.cat_file(path, start=offset, end=offset + size))
            except OSError as error:
                if "InvalidRange" in str(error.__cause__):
                    return b""
                raise

        return self._call(get, name)

    def _contains(self, path: str) -> bool:
        return Path(path).resolve().is_relative_to(Path(self.location).resolve())

    def names(self, prefix: str) -> list[str]:
        """List all the objects below `prefix`, by their names relative to it."""

        def find(path: str) -> list[str]:
            found = (each for each in self._fs.find(path) if each.startswith(f"{path}/"))
            return [each.removeprefix(f"{path}/") for each in found]

        return self._call(find, prefix)

    def delete(self, prefix: str, names: Sequence[str]) -> None:
        def remove(path: str) -> None:
            if not self.is_folder:
                return self._remove_objects([f"{path}/{name}" for name in names])
            for name in names:
                Path(path, name).unlink(missing_ok=True)
                for emptied in Path(name).parents[:-1]:
                    with contextlib.suppress(OSError):
                        (path / emptied).rmdir()

        if names:
            self._call(remove, prefix)

    def _remove_objects(self, paths: list[str]) -> None:
        """Delete in a batch, then one by one if the last is still there. s3fs may hide that a store refused the
        batch.
        """
        with contextlib.suppress(OSError):
            self._fs.rm(paths)
            if not self._fs.exists(paths[-1]):
                return
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(path)

    def presign(self, name: str) -> str | None:
        """Return a link that reads this one object, or None if the store makes no such links."""

        def sign(path: str) -> str | None:
            with contextlib.suppress(NotImplementedError):
                return str(self._fs.sign(path, expiration=_LINK_SECONDS))
            return None

        return self._call(sign, name)

    def _call(self, function: Callable[[str], T], name: str) -> T:
        def attempt() -> T:
            try:
                return function(f"{self._root}/{name}")
            except Exception as error:  # noqa: BLE001 - as above
                raise _translated(error) from None

        return persist(attempt)


def _translated(error: Exception) -> BucketError:
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(
            "the bucket does not exist" if "NoSuchBucket" in str(error.__cause__) else "it is missing"
        )
    # botocore is optional, so its errors are known by name.
    is_setup = any(word in type(error).__name__ for word in ("Credential", "Profile", "ParamValidation", "ConfigParse"))
    is_lasting = is_setup or isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
    return (RefusedByBucketError if is_lasting else BucketError)(_one_line(error))


def _one_line(error: Exception) -> str:
    return printable(" ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split()))[:200]
