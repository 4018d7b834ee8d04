"""Invitations, and the tokens that redeem them.

A token is a private key. Its holder signs its own peer id with it, so the token itself is never sent or stored.
"""

import secrets
from dataclasses import dataclass, field
from typing import Annotated, Self

import base58
from pydantic import Field

from hivetrain.config.base import TOKEN_PREFIX
from hivetrain.errors import ConfigError
from hivetrain.protocol.signing import Ed25519Key, Ed25519Signature, has_ed25519_signature
from hivetrain.protocol.wire import Digest, PeerId, Record, TaggedRecord, Text, digest

MAX_NAME = 100
_SEED_BYTES, _PIN_BYTES = 32, 12


class Invitation(TaggedRecord, tag="Invitation"):
    """The founder's signed permission for the holder of one token to join."""

    genesis: Text
    # The public half of the token.
    key: Digest
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
    # Unix time. Only the leader's clock decides whether the invitation has expired.
    expires_at: Annotated[float, Field(ge=0, le=1e11)]


class Claim(Record):
    """Binds an invitation to one peer id. No other peer can use the claim."""

    key: Digest
    peer: PeerId
    signature: Ed25519Signature

    @property
    def is_genuine(self) -> bool:
        return has_ed25519_signature(self.key, self.signature, _claim_text(self.peer))


def _claim_text(peer: str) -> bytes:
    return b"hivetrain/Claim/" + peer.encode()


def _pin(founder: str, genesis: str) -> bytes:
    return digest(f"{founder} {genesis}".encode())[:_PIN_BYTES]


@dataclass(frozen=True)
class Token:
    seed: bytes = field(repr=False)
    # A hash that ties the token to one run and its founder.
    pin: bytes

    @classmethod
    def new(cls, founder: str, genesis: str) -> Self:
        return cls(secrets.token_bytes(_SEED_BYTES), _pin(founder, genesis))

    @classmethod
    def read(cls, text: str) -> Self:
        try:
            raw = base58.b58decode_check(text.removeprefix(TOKEN_PREFIX)[:200])
        except ValueError:
            raw = b""
        if len(raw) != _SEED_BYTES + _PIN_BYTES:
            raise ConfigError("the invitation's token is mistyped or cut short; copy it again in full")
        return cls(raw[:_SEED_BYTES], raw[_SEED_BYTES:])

    def reveal(self) -> str:
        return TOKEN_PREFIX + base58.b58encode_check(self.seed + self.pin).decode()

    @property
    def key(self) -> bytes:
        return Ed25519Key(self.seed).public

    def is_for(self, founder: str, genesis: str) -> bool:
        return self.pin == _pin(founder, genesis)

    def claim(self, peer: str) -> Claim:
        return Claim(key=self.key, peer=peer, signature=Ed25519Key(self.seed).sign(_claim_text(peer)))
