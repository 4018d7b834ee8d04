"""The coordinator's `output_dir`: its layout, its lock, and what lets a restart keep the same address."""

import fcntl
import json
import os
import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from hivetrain.config.peer import PeerSettings
from hivetrain.durable import cure_for, replace_text, writing_to
from hivetrain.errors import CheckpointError, ConfigError

FORMAT_VERSION = 1

_PORT = re.compile(r"/(tcp|udp)/([0-9]+)")


class _Record(BaseModel):
    format_version: int
    run_id: str
    monitor_only: bool
    listen_maddrs: list[str]


class FolderInUseError(ConfigError):
    """A coordinator is running from the folder."""


class RunFolder:
    """Held by one process at a time. The kernel drops the lock when that process ends, however it ends.

    An empty `run_id` takes whichever run is there.
    """

    def __init__(self, path: Path, run_id: str, monitor_only: bool = False) -> None:
        self.path = path
        self.metrics_path = path / "metrics.jsonl"
        self.generations_path = path / "generations.jsonl"
        self.checkpoints_dir = path / "checkpoints"
        self.state_dir = path / "state"
        self.dashboard_dir = path / "dashboard"
        self.files_dir = path / "files"
        self.initial_path = self.files_dir / "initial.safetensors"
        self.identity_path = path / "identity.key"
        self._secret_path = path / "secret.key"
        self.choice_path = path / "auto_strategy.json"
        self.download_dir = path / ".resume_from"
        self._record_path = path / "coordinator.json"
        self._record = _Record(
            format_version=FORMAT_VERSION, run_id=run_id, monitor_only=monitor_only, listen_maddrs=[]
        )

    def __enter__(self) -> Self:
        self._lock = self._take_lock()
        try:
            self._adopt_stored_record()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def at_same_address(self, settings: PeerSettings) -> PeerSettings:
        """Fill in the folder's identity and its last ports, wherever the user left the choice open."""
        return settings.model_copy(
            update={
                "identity_path": settings.identity_path or self.identity_path,
                "host_maddrs": [_with_last_port(each, self._record.listen_maddrs) for each in settings.host_maddrs],
            }
        )

    def is_in_use(self) -> bool:
        try:
            os.close(self._take_lock())
        except FolderInUseError:
            return True
        return False

    def local_maddrs(self) -> list[str]:
        """Where this machine can dial the coordinator that holds the folder."""
        self._adopt_stored_record()
        maddrs = self._record.listen_maddrs
        return [each.replace("/0.0.0.0/", "/127.0.0.1/").replace("/::/", "/::1/") for each in maddrs]

    def keep_secret(self, secret: bytes) -> None:
        """Store a standby's secret, for commands that are given only its folder. A founder derives its own from its
        key.
        """
        with writing_to(self.path):
            self._secret_path.touch(0o600)
            self._secret_path.write_bytes(secret)

    def read_secret(self) -> bytes | None:
        return self._secret_path.read_bytes() if os.access(self._secret_path, os.R_OK) else None

    def remember(self, listen_maddrs: list[str], run_id: str | None = None) -> None:
        """Claim the folder for this run. Call it before anyone is told the address."""
        run_id = run_id or self._record.run_id
        record = self._record.model_copy(update={"listen_maddrs": listen_maddrs, "run_id": run_id})
        if record != self._record or not self._record_path.exists():
            try:
                replace_text(self._record_path, record.model_dump_json(indent=2) + "\n")
            except OSError as error:
                raise self._unwritable(error) from None
            self._record = record

    def _take_lock(self) -> int:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / "coordinator.lock", os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if not isinstance(error, BlockingIOError):
                raise self._unwritable(error) from None
            raise FolderInUseError(
                f"another coordinator is using {self.path}: stop it, or pass a different --output_dir"
            ) from None
        return descriptor

    def _adopt_stored_record(self) -> None:
        if not self._record_path.exists():
            return
        try:
            fields = json.loads(self._record_path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{self.path} has folder format {fields['format_version']}, "
                    f"and this hivetrain reads up to {FORMAT_VERSION}: upgrade hivetrain"
                )
            stored = _Record.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{self._record_path} is unreadable: delete it, and give the run's port in --host_maddrs"
            ) from None
        if self._record.run_id not in ("", stored.run_id):
            raise ConfigError(
                f"{self.path} holds the run {stored.run_id!r}, not {self._record.run_id!r}: "
                "pass that --run_id to resume it, or a different --output_dir"
            )
        if stored.monitor_only != self._record.monitor_only:
            raise ConfigError(
                f"{self.path} was made {'with' if stored.monitor_only else 'without'} --monitor_only: "
                "pass a different --output_dir"
            )
        self._record = stored

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(f"cannot use --output_dir {self.path} ({error.strerror}): {cure_for(error)}")


def _with_last_port(maddr: str, last_maddrs: list[str]) -> str:
    wanted = _PORT.search(maddr)
    if wanted is None or int(wanted[2]) != 0:
        return maddr
    ports = [port for port in map(_PORT.search, last_maddrs) if port and port[1] == wanted[1]]
    # Prefer the port last used on this host. After a change of host, take any port of the same protocol.
    ports.sort(key=lambda port: not port.string.startswith(maddr[: wanted.start(2)]))
    return _PORT.sub(ports[0][0], maddr, count=1) if ports else maddr
