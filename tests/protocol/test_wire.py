import contextlib
import random

import msgpack
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head, pack_bits, unpack_bits
from hivetrain.protocol.messages import Contact, Contribution, Delegation, Plan
from hivetrain.protocol.orders import Order
from hivetrain.protocol.signing import Identity
from hivetrain.protocol.wire import decode_message, encode_message, printable

HEAD = Head(step=1, hash=bytes(32))
PLAN = Plan(
    round=1,
    revision=0,
    parent=HEAD,
    contributors=("a",),
    dropped=(),
    reducers=(Contact(peer="a", addresses=("/ip4/127.0.0.1/tcp/1",)),),
    part_values=4096,
    deal=(0, 0),
)


def test_damaged_bytes_give_a_message_or_a_protocol_error():
    whole, rng = encode_message(PLAN), random.Random(0)
    assert decode_message(whole) == PLAN
    for length in range(len(whole)):
        with pytest.raises(ProtocolError):
            decode_message(whole[:length])
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        with contextlib.suppress(ProtocolError):
            assert isinstance(decode_message(bytes(damaged)), Plan)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), 1e300, None])
def test_a_weight_must_be_positive_and_finite(weight):
    with pytest.raises(ProtocolError, match="malformed Contribution"):
        decode_message(msgpack.packb(("Contribution", {"round": 1, "part": 0, "weight": weight})))


def test_a_field_from_a_later_release_is_ignored():
    fields = {"round": 1, "part": 0, "weight": 2.0}
    assert decode_message(msgpack.packb(("Contribution", {**fields, "new": 1}))) == Contribution(**fields)


def test_a_signature_binds_the_key_the_kind_and_the_bytes():
    signer, other = (Identity(rsa.generate_private_key(65537, 2048)) for _ in range(2))
    signed = signer.sign(order := Order(genesis="run", serial=1))
    assert signer.public.open(Order, signed) == order
    changed = signed.model_copy(update={"body": Order(genesis="run", serial=2).to_bytes()})
    for key, kind, given in ((other, Order, signed), (signer, Delegation, signed), (signer, Order, changed)):
        with pytest.raises(ProtocolError, match="is not signed by"):
            key.public.open(kind, given)


def test_bits_round_trip():
    flags = [index % 3 == 0 for index in range(19)]
    assert unpack_bits(pack_bits(flags), 19) == flags


def test_a_peers_text_cannot_steer_a_terminal():
    assert printable("a\x1b[2J\nb é") == "a?[2J?b é"
