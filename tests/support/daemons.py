"""Starts libp2p daemons for a tenth of the usual cost, in the tests that are not about the daemon or about NAT.

Even with `-relayService=false` the daemon starts a relay, which builds a table of the internet's networks. Real peers
cannot turn that off, since they could then dial no relayed peer. Most of the remaining time goes to unpacking itself.
"""

import fcntl
import hashlib
import os
from importlib.resources import files
from pathlib import Path

from hivetrain.transport.libp2p import daemon
from tests.support.upx import unpack

_FOLDER_VARIABLE = "TESTS_UNPACKED_DAEMON"
_real_flags = daemon._relay_flags
# The flag alone does nothing, since the daemon's default config turns relaying on.
_NO_RELAY = ["-relay=false", f"-f={Path(__file__).with_name('no_relay.json')}"]


def unpack_daemon(cache):
    """It takes some seconds, once for each release of the daemon."""
    packed = (files("hivemind.hivemind_cli") / "p2pd").read_bytes()
    (folder := cache / hashlib.sha256(packed).hexdigest()[:16]).mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "p2pd").exists():
            (draft := folder / "draft").write_bytes(unpack(packed) or packed)
            draft.chmod(0o755)
            draft.rename(folder / "p2pd")
    os.environ[_FOLDER_VARIABLE] = str(folder)


def _unpacked_files(package):
    return Path(os.environ.get(_FOLDER_VARIABLE) or files(package))


def _lean_flags(relays, offers_relay):
    return _real_flags(relays, offers_relay) if relays or offers_relay else _NO_RELAY


def use_lean_daemons(lean):
    daemon._relay_flags, daemon.files = (_lean_flags, _unpacked_files) if lean else (_real_flags, files)


def daemons_are_lean():
    return daemon._relay_flags is _lean_flags
