"""A run's records in hivemind's DHT: the trainers' metrics, where the founder is, and its experts."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.node import DHTNode
from hivemind.dht.schema import BytesWithPublicKey, SchemaValidator
from hivemind.dht.validation import CompositeValidator
from hivemind.moe.server.dht_handler import _declare_experts
from hivemind.p2p import PeerID
from hivemind.utils import get_dht_time
from hivemind.utils.crypto import RSAPrivateKey
from pydantic import v1

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.signing import public_key_of
from hivetrain.transport.libp2p.dht_guard import GuardedP2P
from hivetrain.transport.libp2p.node import Node

_OWNER = re.compile(RSASignatureValidator.PUBLIC_KEY_REGEX)

if TYPE_CHECKING:
    Owner = bytes
    _Announcement = bytes
else:
    Owner = BytesWithPublicKey
    # All of a key's values travel in one message, which a few large ones would overfill for everyone.
    _Announcement = v1.conbytes(strict=True, max_length=10_000)


class _Metrics(v1.BaseModel):
    """The record that hivemind's training scripts publish."""

    step: v1.StrictInt
    samples_per_second: v1.StrictFloat
    samples_accumulated: v1.StrictInt
    loss: v1.StrictFloat
    mini_steps: v1.StrictInt


class _Schema(v1.BaseModel):
    # hivemind changes a schema's Config, which would otherwise be the one that all pydantic models share.
    class Config:
        pass

    metrics: dict[Owner, _Metrics]
    founders: dict[Owner, list[v1.StrictStr]]
    experts: dict[Owner, _Announcement]


class RunRecords:
    """A DHT node in which each peer has one signed value under each key. Only peers that `admits` accepts may call
    it.
    """

    def __init__(self, node: Node, run_id: str, admits: Callable[[str], bool] = lambda peer: True) -> None:
        self._admits = admits
        self._node = node
        self._run_id = run_id
        self._starting = asyncio.create_task(self._start(node))

    async def started(self) -> None:
        """Wait for this before any other call."""
        await asyncio.shield(self._starting)

    async def _start(self, node: Node) -> None:
        # hivemind can load a key only by unpickling, which would test its primes a second time.
        key = RSAPrivateKey.__new__(RSAPrivateKey)
        der = node.identity.private_der()
        key._private_key = serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
        signer = RSASignatureValidator(key)
        self._owner = signer.local_public_key
        self._dht = await DHTNode.create(
            p2p=GuardedP2P(node, self._admits),
            client_mode=not node.contact.is_direct,
            record_validator=CompositeValidator([SchemaValidator(_Schema, prefix=self._run_id), signer]),
            # A cached copy would be served in place of the peers' newer values.
            cache_locally=False,
            cache_on_store=False,
            cache_nearest=0,
        )

    @property
    def alone(self) -> bool:
        return not self._dht.protocol.routing_table.uid_to_peer_id

    async def meet(self, contact: Contact) -> None:
        """Join the DHT that `contact` is in."""
        peer = PeerID.from_base58(contact.peer)
        await self._node.connect(contact)
        node_id = await self._dht.protocol.call_ping(peer)
        if node_id is None:
            raise NetworkError("that peer is not in a DHT; check the address")
        await self._dht.protocol.update_routing_table(node_id, peer)
        await self._dht.find_nearest_nodes([self._dht.node_id])

    async def store(self, name: str, value: Any, lifetime: float) -> None:
        await self._dht.store(f"{self._run_id}_{name}", value, get_dht_time() + lifetime, subkey=self._owner)

    async def declare_expert(self, uid: str, lifetime: float) -> None:
        """Publish the record that hivemind's `get_experts` reads. Anyone can forge one, so hivetrain reads its own."""
        dht = SimpleNamespace(num_workers=None, peer_id=self._node.p2p.peer_id)
        await _declare_experts(dht, self._dht, [uid], get_dht_time() + lifetime)

    async def read(self, name: str) -> dict[str, Any]:
        """Return the live values under a key, by their signers' peer ids."""
        found = await self._dht.get(f"{self._run_id}_{name}", latest=True)
        entries = found.value if found is not None and isinstance(found.value, dict) else {}
        return {peer: entry.value for owner, entry in entries.items() if (peer := _peer_id_of(owner))}


def _peer_id_of(owner: object) -> str | None:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm, ProtocolError):
        if isinstance(owner, bytes) and (found := _OWNER.search(owner)):
            key = serialization.load_ssh_public_key(found[1])
            if isinstance(key, rsa.RSAPublicKey):
                return public_key_of(key).peer_id
    return None
