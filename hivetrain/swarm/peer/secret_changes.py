"""The changes of a run's secret that a peer has seen, kept beside its key so that they outlast the process."""

import logging
from collections.abc import Iterable
from pathlib import Path

from hivetrain.durable import replace_bytes
from hivetrain.errors import ProtocolError
from hivetrain.protocol.keyring import SecretChange
from hivetrain.protocol.wire import Record

logger = logging.getLogger(__name__)


class _Stored(Record):
    version: int = 1
    changes: tuple[SecretChange, ...]


class SecretChanges:
    """The changes are safe to store, being useless without the old secret. With no `identity_path` they stay in
    memory.
    """

    def __init__(self, identity_path: Path | None) -> None:
        self.seen: tuple[SecretChange, ...] = ()
        self._path = identity_path and identity_path.with_name(f"{identity_path.name}.secret-changes")
        try:
            if self._path is not None and self._path.exists():
                self.seen = _Stored.from_bytes(self._path.read_bytes()).changes
        except (OSError, ProtocolError):
            logger.warning("Cannot read %s, so this peer forgets that the run's secret was changed", self._path)

    def add(self, changes: Iterable[SecretChange]) -> None:
        known = {change.nonce for change in self.seen}
        if not (new := [change for change in changes if change.nonce not in known]):
            return
        self.seen = (*self.seen, *new)
        try:
            if self._path is not None:
                replace_bytes(self._path, _Stored(changes=self.seen).to_bytes())
        except OSError as error:
            logger.warning("Cannot note the secret's change in %s: %s", self._path, error.strerror)
