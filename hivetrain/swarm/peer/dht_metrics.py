"""The trainers' signed metrics in the DHT, in the record that hivemind's training scripts use."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hivetrain.errors import NetworkError
from hivetrain.protocol.messages import Contact
from hivetrain.transport.libp2p.dht import RunRecords
from hivetrain.transport.runtime import Runtime

PUBLISH_SECONDS = 3.0
_LIFETIME_SECONDS = 30.0
_PUBLISHES_PER_MEETING = 5
_READ_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class PeerMetrics:
    step: int
    samples_per_second: float
    samples_accumulated: int
    # The loss, summed over `mini_steps` micro-batches.
    loss: float
    mini_steps: int


_FIELD_TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(PeerMetrics)}


class DhtMetrics:
    def __init__(self, runtime: Runtime, records: RunRecords, admits: Callable[[str], bool]) -> None:
        self._admits = admits
        self._runtime = runtime
        self._records = records
        self._newest: PeerMetrics | None = None

    def publish(self, metrics: PeerMetrics) -> None:
        """Never blocks. The newest metrics are stored in the background every few seconds."""
        self._newest = metrics

    def read(self) -> dict[str, PeerMetrics]:
        """Return the live records by their signers' peer ids. Their numbers are unchecked."""
        return self._runtime.run(self._read())

    async def _read(self) -> dict[str, PeerMetrics]:
        try:
            values = await asyncio.wait_for(self._records.read("metrics"), _READ_SECONDS)
        except TimeoutError:
            return {}
        return {
            peer: PeerMetrics(**value)
            for peer, value in values.items()
            if self._admits(peer) and isinstance(value, dict) and value.keys() == _FIELD_TYPES.keys()
        }

    async def keep_fresh(self, known: Callable[[], Sequence[Contact]], founder: Callable[[], Contact | None]) -> None:
        """Stay in the DHT across other peers' restarts, and keep this peer's records alive in it."""
        for turn in itertools.count():
            due = turn % _PUBLISHES_PER_MEETING == 0
            for contact in known() if due or self._records.alone else ():
                with contextlib.suppress(NetworkError, TimeoutError):
                    await asyncio.wait_for(self._records.meet(contact), _READ_SECONDS)
            if (own := founder()) is not None:
                await self._records.store("founders", list(own.addresses), _LIFETIME_SECONDS)
            if (metrics := self._newest) is not None:
                # The schema is strict, and rejects an int in place of a float.
                record = {name: kind(getattr(metrics, name)) for name, kind in _FIELD_TYPES.items()}
                await self._records.store("metrics", record, _LIFETIME_SECONDS)
            await asyncio.sleep(PUBLISH_SECONDS)
