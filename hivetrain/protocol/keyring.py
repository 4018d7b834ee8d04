"""The secret in a run's addresses, which keeps out everyone who was not given one.

The secret is never sent. A caller sends a *proof*: a keyed hash of its own id and the callee's, which libp2p has
authenticated, so that nobody who receives a proof can use it.
"""

import hmac
import secrets
from collections.abc import Callable, Iterable
from typing import Annotated, Self

from pydantic import Field

from hivetrain.config.addresses import SECRET_BYTES
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.signing import Identity
from hivetrain.protocol.wire import Count, Message, TaggedRecord, Text

_Hash = Annotated[bytes, Field(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
# A caller proves the newest secret and, in case the callee has missed a change, the previous and original ones.
_PROOFS_SENT = 3
_CALLERS_REMEMBERED = 4 * MAX_MEMBERS

NO_SECRET = "this run is private; pass the whole address from its organiser's join line, which ends in /secret/..."
WRONG_SECRET = "the secret in that address is not this run's, or has been changed; ask its organiser for the join line"


def _hash(key: bytes, text: str) -> bytes:
    return hmac.digest(key, f"hivetrain/{text}".encode(), "sha256")[:SECRET_BYTES]


def first_secret(founder: Identity, run_id: str) -> bytes:
    """Derive the run's secret from the founder's key, so that the join line stays the same across restarts."""
    return _hash(founder.private_der(), f"secret/{run_id}")


class Proof(Message, tag="Proof"):
    """The first message on every stream."""

    proofs: Annotated[bytes, Field(max_length=_PROOFS_SENT * SECRET_BYTES)] = b""


class SecretChange(TaggedRecord, tag="SecretChange"):
    """A change of secret that the founder signs. Only a holder of the previous secret can compute the new one."""

    genesis: Text
    serial: Count
    # A hash of the previous secret.
    follows: _Hash
    nonce: _Hash

    @classmethod
    def after(cls, secret: bytes, genesis: str, serial: int) -> Self:
        nonce = secrets.token_bytes(SECRET_BYTES)
        return cls(genesis=genesis, serial=serial, follows=_hash(secret, "name"), nonce=nonce)

    def next_secret(self, secret: bytes) -> bytes | None:
        return _hash(secret, f"next/{self.nonce.hex()}") if _hash(secret, "name") == self.follows else None


class Keyring:
    """Makes and checks proofs. The newest secret admits anyone, and an older one only peers that are already known."""

    def __init__(
        self,
        secret: bytes | None = None,
        changes: Callable[[], Iterable[SecretChange]] = tuple,
        is_required: Callable[[], bool] = lambda: False,
        is_member: Callable[[str], bool] = lambda peer: False,
    ) -> None:
        self.secret, self.is_required = secret, is_required
        self._changes, self._is_member = changes, is_member
        self._callers: dict[str, None] = {}

    def _secrets(self) -> list[bytes]:
        """Return the known secrets, newest first."""
        if self.secret is None:
            return []
        known = [self.secret]
        for change in self._changes():
            if (following := change.next_secret(known[0])) is not None:
                known.insert(0, following)
        return known

    @property
    def newest(self) -> bytes | None:
        return next(iter(self._secrets()), None)

    def prove(self, caller: str, callee: str) -> bytes:
        known = self._secrets()
        used = dict.fromkeys([*known[:2], *known[-1:]])
        return b"".join(_hash(secret, f"proof/{caller}/{callee}") for secret in used)

    def knows(self, peer: str) -> bool:
        return peer in self._callers or self._is_member(peer)

    def objection(self, caller: str, callee: str, proofs: bytes) -> str | None:
        if not self.is_required():
            return None
        given = [proofs[n * SECRET_BYTES : (n + 1) * SECRET_BYTES] for n in range(_PROOFS_SENT)]
        for secret in self._secrets()[: None if self.knows(caller) else 1]:
            if any(hmac.compare_digest(_hash(secret, f"proof/{caller}/{callee}"), each) for each in given):
                self._callers[caller] = self._callers.pop(caller, None)
                if len(self._callers) > _CALLERS_REMEMBERED:
                    del self._callers[next(iter(self._callers))]
                return None
        return WRONG_SECRET if proofs else NO_SECRET
