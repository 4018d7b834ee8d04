"""Key files, in libp2p's format, which hivemind's `identity_path` uses too.

A new key is not written with `durable.replacing`, because it must never replace one that another process has just made.
"""

import contextlib
import errno
import fcntl
import os
import tempfile
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.protobuf.message import DecodeError
from hivemind.proto import crypto_pb2

from hivetrain.errors import ConfigError, ProtocolError
from hivetrain.protocol.signing import Identity

_LARGEST_KEY_FILE = 65536
_NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV)


class KeyFile:
    """An identity, locked until `close` so that no second peer on this machine runs with it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            created = None if path.exists() else _create(path)
            self._file = path.open("rb")
        except OSError as error:
            raise ConfigError(f"cannot use {path} as an identity ({error.strerror}); change identity_path") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"a running peer has the identity {path}; give this one its own file") from None
            data = self._file.read(_LARGEST_KEY_FILE)
            # Testing a key's primes takes as long as making them, so a key that was made just now is spared it.
            self.identity = _parse(path, data, validate=data != created)
            on_failure.pop_all()

    def close(self) -> None:
        self._file.close()


def read_identity(path: Path) -> Identity:
    """Read a key without locking it, as for signing an order while its peer is running."""
    try:
        with path.open("rb") as file:
            return _parse(path, file.read(_LARGEST_KEY_FILE))
    except OSError as error:
        raise ConfigError(
            f"cannot read the founder's key {path} ({error.strerror}); check --output_dir, or give --identity_path"
        ) from None


def _create(path: Path) -> bytes:
    identity = Identity(rsa.generate_private_key(public_exponent=65537, key_size=2048))
    data: bytes = crypto_pb2.PrivateKey(key_type=crypto_pb2.RSA, data=identity.private_der()).SerializeToString()
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        # A link never replaces a key that another process has just made. Not every file system has links.
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return data


def _parse(path: Path, data: bytes, validate: bool = True) -> Identity:
    with contextlib.suppress(DecodeError, ValueError, TypeError, UnsupportedAlgorithm, ProtocolError):
        der = crypto_pb2.PrivateKey.FromString(data).data
        key = serialization.load_der_private_key(der, password=None, unsafe_skip_rsa_key_validation=not validate)
        if isinstance(key, rsa.RSAPrivateKey):
            return Identity(key)
    cause = "is not a whole libp2p RSA key" if data else "is empty"
    raise ConfigError(f"the identity file {path} {cause}; restore it, or move it away to get a new identity")
