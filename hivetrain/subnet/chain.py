"""The calls that hivetrain makes on the chain. Each has a deadline, and fails only with a ChainError."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from hivetrain.config.subnet import NetworkSettings
from hivetrain.errors import NetworkError
from hivetrain.extras import require
from hivetrain.protocol.wire import printable
from hivetrain.subnet.commitment import FIELD_BYTES, Commitment

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair

_READ_SECONDS, _WRITE_SECONDS, _SILENCE_SECONDS, _CLOSE_SECONDS = 30.0, 120.0, 120.0, 2.0
# A first connection downloads the chain's metadata.
_CONNECT_SECONDS = 60.0
_RAO = 1e9


class ChainError(NetworkError):
    """The chain did not answer, or what it answered cannot be used."""


class RejectedError(ChainError):
    """The chain has answered, and refuses a transaction."""


class Neuron(NamedTuple):
    uid: int
    stake: float
    # The block at which it last set weights, or else registered.
    last_update: int


class Subnet(NamedTuple):
    """A subnet at one block."""

    block: int
    # The block at which the current epoch began.
    epoch_began: int
    # The fewest blocks between two settings of weights.
    rate_limit: int
    owner: str
    neurons: dict[str, Neuron]
    # The owner's commitment, if it tells where a hivetrain run is.
    run: Commitment | None


class Chain:
    """One connection, as an async context manager."""

    def __init__(self, settings: NetworkSettings) -> None:
        require("bittensor", "--netuid")
        import bittensor

        assert settings.netuid is not None
        self._sdk, self._settings, self._netuid = bittensor, settings, settings.netuid
        # The node decides who is admitted and paid, so the SDK may not fall back to others that the user did not name.
        self._client = bittensor.Client(settings.network, fallback_endpoints=[], archive_endpoints=[])

    async def __aenter__(self) -> "Chain":
        async with contextlib.AsyncExitStack() as on_failure, self._calling(_CONNECT_SECONDS):
            on_failure.push_async_exit(self.__aexit__)
            await self._client.connect()
            on_failure.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(ChainError):
            async with self._calling(_CLOSE_SECONDS):
                await self._client.close()

    @contextlib.asynccontextmanager
    async def _calling(self, seconds: float) -> AsyncIterator[None]:
        name = self._settings.network_name
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise ChainError(f"the chain ({name}) did not answer in time") from None
        except Exception as error:  # noqa: BLE001
            # Besides its own errors, the SDK lets those of its sockets and its codec through.
            cause = printable(str(error).replace(self._settings.network, name))[:300] or type(error).__name__
            kind = RejectedError if isinstance(error, self._sdk.ChainError) else ChainError
            raise kind(f"the chain ({name}) gave an error: {cause}") from None

    async def block_seconds(self) -> float:
        async with self._calling(_READ_SECONDS):
            return await self._client.block_time()

    async def blocks(self) -> AsyncIterator[int]:
        """The number of each new block, as it is made."""
        headers = self._client.blocks()
        while True:
            async with self._calling(_SILENCE_SECONDS):
                header = await anext(headers)
            yield header.number

    async def subnet(self) -> Subnet:
        client, netuid = self._client, self._netuid
        async with self._calling(_READ_SECONDS):
            # Without the commitments, since the SDK fails on one that it cannot decode, and any miner can publish one.
            graph = await client.subnets.metagraph(netuid, commitments=False)
            rate_limit = await client.query(("SubtensorModule", "WeightsSetRateLimit"), [netuid])
        # A node that is still syncing says this too, so it must not pass for a subnet that everyone has left.
        if graph is None or not graph.neurons:
            raise ChainError(
                f"the chain ({self._settings.network_name}) has no subnet {netuid}; "
                "check --netuid and --subtensor.network"
            )
        neurons = {each.hotkey: Neuron(each.uid, each.total_stake.rao / _RAO, each.last_update) for each in graph}
        run = await self.commitment_of(graph.owner_hotkey)
        run = run if run is not None and run.founder and run.addresses else None
        return Subnet(graph.block, graph.last_step, int(rate_limit or 0), graph.owner_hotkey, neurons, run)

    async def commitment_of(self, hotkey: str) -> Commitment | None:
        async with self._calling(_READ_SECONDS):
            found = await self._client.identity.commitment(netuid=self._netuid, hotkey_ss58=hotkey)
        return None if found is None else Commitment.read(found.data)

    async def commit(self, commitment: Commitment, hotkey: "Keypair") -> None:
        """Publish it, unless the chain has it already: a hotkey may write only so many bytes in an epoch."""
        if await self.commitment_of(hotkey.ss58_address) == commitment:
            return
        data = commitment.text.encode()
        pieces = (data[start : start + FIELD_BYTES] for start in range(0, len(data), FIELD_BYTES))
        info = {"fields": [{f"Raw{len(piece)}": f"0x{piece.hex()}"} for piece in pieces]}
        async with self._calling(_WRITE_SECONDS):
            call = self._sdk.calls.Commitments.set_commitment(netuid=self._netuid, info=info)
            result = await self._client.submit_call(call, hotkey, signer="hotkey", wait_for_finalization=False)
            result.raise_for_failure()

    async def set_weights(self, weights: Mapping[int, float], hotkey: "Keypair") -> None:
        """The SDK sets them plainly or commits them under a timelock, whichever the subnet asks for."""
        async with self._calling(_WRITE_SECONDS):
            # A subnet's owner may require a version key, and any key from that one on is accepted.
            key = await self._client.query(("SubtensorModule", "WeightsVersionKey"), [self._netuid])
            intent = self._sdk.SetWeights(self._netuid, list(weights), list(weights.values()), version_key=key or 0)
            (await self._client.execute(intent, hotkey, wait_for_finalization=False)).raise_for_failure()


def read_subnet(settings: NetworkSettings) -> Subnet:
    """Connect, read the subnet once and hang up. It blocks, so call it where no event loop runs."""

    async def read() -> Subnet:
        async with Chain(settings) as chain:
            return await chain.subnet()

    return asyncio.run(read())
