"""A chain for the real SDK to talk to. It keeps subtensor's limits, and skips its codec and its consensus.

Its state is in a file, so that a test and all its commands share it.
"""

import asyncio
import contextlib
import fcntl
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import bittensor as bt
from bittensor.result import RpcConnectionError

NETUID, BLOCK_SECONDS = 7, 0.05
MOST_FIELDS, LARGEST_RAW, BYTES_AN_EPOCH, LEAST_BYTES_CHARGED = 3, 128, 3100, 100


@dataclass
class Neuron:
    hotkey: str
    stake: float = 0.0
    has_permit: bool = False
    last_update: int = 0


@dataclass
class State:
    began: float = field(default_factory=time.monotonic)
    # The first is the owner's, and a neuron's place is its uid.
    neurons: list = field(default_factory=list)
    # The rate limit is the longer, so that a validator that minds only the epochs is refused.
    tempo: int = 20
    rate_limit: int = 30
    version_key: int = 3
    commit_reveal: bool = False
    # None, "down" (calls fail), "silent" (they hang), or "syncing" (the node does not know the subnet).
    fault: str | None = None
    commitments: dict = field(default_factory=dict)
    bytes_used: dict = field(default_factory=dict)
    # Every transaction that went through, and the name of the error for each that did not.
    accepted: list = field(default_factory=list)
    refused: list = field(default_factory=list)

    @property
    def block(self):
        return 1000 + int((time.monotonic() - self.began) / BLOCK_SECONDS)

    def uid_of(self, hotkey):
        return next((uid for uid, each in enumerate(self.neurons) if each.hotkey == hotkey), None)

    def commitment_of(self, hotkey):
        pieces = (value for each in self.commitments.get(hotkey, ()) for value in each.values())
        return b"".join(bytes.fromhex(piece[2:]) for piece in pieces).decode()

    def set_commitment(self, uid, netuid, info):
        hotkey, fields, size = self.neurons[uid].hotkey, info["fields"], 0
        if len(fields) > MOST_FIELDS:
            return "TooManyFieldsInCommitmentInfo"
        for ((kind, value),) in map(dict.items, fields):
            size += (length := len(bytes.fromhex(value[2:])))
            if kind != f"Raw{length}" or length > LARGEST_RAW:
                return "BadField"
        epoch = hotkey, self.block // self.tempo
        if (used := self.bytes_used.get(epoch, 0) + max(size, LEAST_BYTES_CHARGED)) > BYTES_AN_EPOCH:
            return "SpaceLimitExceeded"
        self.commitments[hotkey], self.bytes_used[epoch] = fields, used

    def set_mechanism_weights(self, uid, netuid, mecid, dests, weights, version_key):
        if self.commit_reveal:
            return "CommitRevealEnabled"
        if version_key < self.version_key:
            return "IncorrectWeightVersionKey"
        if len(set(dests)) != len(weights) or max(dests) >= len(self.neurons):
            return "UidVecContainInvalidOne"
        return self._update_weights(uid)

    def commit_timelocked_mechanism_weights(self, uid, **_):
        return self._update_weights(uid) if self.commit_reveal else "CommitRevealDisabled"

    def _update_weights(self, uid):
        if uid and not self.neurons[uid].has_permit:
            return "NeuronNoValidatorPermit"
        if self.block - self.neurons[uid].last_update < self.rate_limit:
            return "SettingWeightsTooFast"
        self.neurons[uid].last_update = self.block


class SharedState:
    def __init__(self, path):
        self.path = Path(path)

    def read(self):
        return pickle.loads(self.path.read_bytes())

    @contextlib.contextmanager
    def changing(self):
        with self.path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (state := self.read() if self.path.exists() else State())
            (draft := self.path.with_suffix(".new")).write_bytes(pickle.dumps(state))
            draft.replace(self.path)

    def set(self, **changes):
        with self.changing() as state:
            vars(state).update(changes)


class Substrate:
    """As much of `bittensor.Substrate` as hivetrain's calls reach."""

    def __init__(self, path):
        self._shared, self.token_symbols = SharedState(path), {}

    async def _state(self):
        while (state := self._shared.read()).fault == "silent":
            await asyncio.sleep(BLOCK_SECONDS)
        if state.fault == "down":
            raise RpcConnectionError("connection refused")
        return state

    async def connect(self):
        await self._state()

    async def close(self):
        pass

    async def block_number(self):
        return (await self._state()).block

    async def block_hash(self, block=None):
        return f"0x{block or await self.block_number():064x}"

    async def block_time(self):
        return BLOCK_SECONDS

    async def blocks(self, *, finalized=False):
        while True:
            await asyncio.sleep(BLOCK_SECONDS - (time.monotonic() - (await self._state()).began) % BLOCK_SECONDS)
            yield {"header": {"number": await self.block_number()}}

    async def query_map(self, module, name, params=None, block_hash=None):
        return {"TokenSymbol": []}[name]

    async def query(self, module, name, params=None, block_hash=None):
        state = await self._state()
        fields = state.commitments.get(params[-1])
        return {
            "CommitmentOf": fields and {"block": 1, "deposit": 0, "info": {"fields": fields}},
            "Uids": state.uid_of(params[-1]),
            "CommitRevealWeightsEnabled": state.commit_reveal,
            "WeightsSetRateLimit": state.rate_limit,
            "WeightsVersionKey": state.version_key,
            "LastUpdate": [each.last_update for each in state.neurons],
            "MinAllowedWeights": 1,
            "MaxWeightsLimit": 65535,
            "SubnetEpochConsensus": "Yuma",
            "Tempo": state.tempo,
            "RevealPeriodEpochs": 1,
            "LastEpochBlock": state.block - state.block % state.tempo,
            "PendingEpochAt": 0,
            "SubnetEpochIndex": state.block // state.tempo,
            "BlocksSinceLastStep": state.block % state.tempo,
        }[name]

    async def runtime_call(self, api, method, params, block_hash=None):
        assert method == "get_metagraph"
        state = await self._state()
        if params != [NETUID] or state.fault == "syncing":
            return None
        block, neurons = state.block, state.neurons
        return {
            "block": block,
            "tempo": state.tempo,
            "last_step": block - block % state.tempo,
            "blocks_since_last_step": block % state.tempo,
            "network_registered_at": 0,
            "owner_hotkey": neurons[0].hotkey,
            "owner_coldkey": "",
            "hotkeys": [each.hotkey for each in neurons],
            "total_stake": [round(each.stake * 1e9) for each in neurons],
            "validator_permit": [each.has_permit for each in neurons],
            "last_update": [each.last_update for each in neurons],
        }

    async def compose(self, call):
        return call

    async def estimate_fee(self, call, keypair):
        return bt.Balance.from_rao(0)

    async def submit(self, call, keypair, **_):
        await self._state()
        _, function, params = call
        assert bt.sp_core.verify(b"extrinsic", bytes(keypair.sign(b"extrinsic")), keypair.ss58_address)
        with self._shared.changing() as state:
            uid = state.uid_of(keypair.ss58_address)
            error = "HotKeyNotRegisteredInSubNet" if uid is None else getattr(state, function)(uid, **params)
            done = SimpleNamespace(uid=uid, function=function, block=state.block, **params)
            state.refused.append(error) if error else state.accepted.append(done)
        return bt.ExtrinsicResult(not error, error or "", error=bt.ChainError(error, error) if error else None)


def in_place_of_the_network(path):
    """What to put in place of `bittensor.client.RpcSubstrate`."""

    def connect(endpoint, *, fallback_endpoints, archive_endpoints, retry_forever):
        assert (endpoint, fallback_endpoints, archive_endpoints) == ("ws://127.0.0.1:9944", [], [])
        return Substrate(path)

    return connect
