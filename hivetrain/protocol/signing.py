"""Signatures made with a peer's libp2p identity key, so that a peer id is enough to check them."""

import functools
import hashlib
from typing import Annotated, TypeVar

import base58
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa
from pydantic import Field

from hivetrain.errors import ProtocolError
from hivetrain.protocol.wire import Record, TaggedRecord, digest

R = TypeVar("R", bound=TaggedRecord)

Ed25519Signature = Annotated[bytes, Field(max_length=64)]


class Signed(Record):
    """A record's exact bytes, and a signature over them."""

    body: bytes
    signature: bytes
    # The signer's public key.
    key: bytes = b""

    @property
    def signer(self) -> "PublicKey":
        return _public_key(self.key)

    @property
    def hash(self) -> bytes:
        return digest(self.body)


def _signed_text(kind: type[TaggedRecord], body: bytes) -> bytes:
    # The tag is covered too, so that a signature for one purpose serves no other.
    return b"hivetrain/" + kind.tag.encode() + b"/" + digest(body)


class PublicKey:
    def __init__(self, der: bytes) -> None:
        try:
            key = serialization.load_der_public_key(der)
        except (ValueError, UnsupportedAlgorithm):
            raise ProtocolError("a peer sent a malformed public key") from None
        if not isinstance(key, rsa.RSAPublicKey) or not 2048 <= key.key_size <= 8192:
            raise ProtocolError("a peer's key is not an RSA key of 2048 to 8192 bits")
        self._key = key
        self.der = der
        # libp2p's rule: the SHA-256 multihash of a protobuf with the key's type (RSA is 0) and bytes.
        protobuf = b"\x08\x00\x12" + bytes([len(der) & 0x7F | 0x80, len(der) >> 7]) + der
        self.peer_id: str = base58.b58encode(b"\x12\x20" + hashlib.sha256(protobuf).digest()).decode()

    def open(self, kind: type[R], signed: Signed) -> R:
        """Return the record if this key signed it."""
        try:
            self._key.verify(signed.signature, _signed_text(kind, signed.body), padding.PKCS1v15(), hashes.SHA256())
        except InvalidSignature:
            raise ProtocolError(f"a {kind.__name__} is not signed by {self.peer_id}") from None
        return kind.from_bytes(signed.body)


_public_key = functools.lru_cache(maxsize=64)(PublicKey)


def public_key_of(key: rsa.RSAPublicKey) -> PublicKey:
    return PublicKey(key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo))


class Identity:
    def __init__(self, key: rsa.RSAPrivateKey) -> None:
        self._key = key
        self.public = public_key_of(key.public_key())
        self.peer_id = self.public.peer_id

    def sign(self, record: TaggedRecord) -> Signed:
        body = record.to_bytes()
        signature = self._key.sign(_signed_text(type(record), body), padding.PKCS1v15(), hashes.SHA256())
        return Signed(body=body, signature=signature, key=self.public.der)

    def private_der(self) -> bytes:
        return self._key.private_bytes(
            serialization.Encoding.DER, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )


class Ed25519Key:
    """An Ed25519 key, which signs twenty times as fast as an identity and in a quarter of the bytes."""

    def __init__(self, seed: bytes) -> None:
        self._key = ed25519.Ed25519PrivateKey.from_private_bytes(seed)
        self.public = self._key.public_key().public_bytes_raw()

    def sign(self, text: bytes) -> bytes:
        return self._key.sign(text)


def has_ed25519_signature(key: bytes, signature: bytes, text: bytes) -> bool:
    try:
        ed25519.Ed25519PublicKey.from_public_bytes(key).verify(signature, text)
    except (InvalidSignature, ValueError):
        return False
    return True
