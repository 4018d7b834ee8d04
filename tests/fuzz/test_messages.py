"""Any bytes give a ProtocolError or a valid record, in bounded memory. Every kind is found by itself."""

import contextlib
import importlib
import json
import math
import pkgutil
import struct

import msgpack
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError

import hivetrain.protocol
from hivetrain.errors import MismatchError, ProtocolError
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.signing import Identity, PublicKey, Signed
from hivetrain.protocol.wire import Message, Record, TaggedRecord, decode_message, encode_message
from tests.support.fuzzing import allocating_at_most, records, seeded, with_one_bit_flipped, with_one_mistake

for module in pkgutil.iter_modules(hivetrain.protocol.__path__):
    importlib.import_module(f"hivetrain.protocol.{module.name}")

MESSAGES = list(Message.kinds.values())
SIGNED = [kind for kind in TaggedRecord.__subclasses__() if kind is not Message]
RECORDS = [kind for kind in Record.__subclasses__() if kind is not TaggedRecord]


def each_of(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


@pytest.fixture(scope="module")
def identity():
    return Identity(rsa.generate_private_key(65537, 2048))


def is_finite(value):
    if isinstance(value, BaseModel):
        # A fingerprint must be able to say that the run has diverged, and a job is checked by the task that reads it.
        return all(is_finite(field) for name, field in value if name not in ("sketches", "job"))
    if isinstance(value, dict | tuple):
        return all(map(is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def assert_refused_or_valid(decode, data):
    try:
        record = decode(data)
    # A manifest may name a setting that this release lacks.
    except (ProtocolError, MismatchError) as error:
        assert str(error).isprintable() and len(str(error)) < 200
    else:
        assert is_finite(record)
        assert type(record).from_bytes(record.to_bytes()).to_bytes() == record.to_bytes()


def assert_survives_damage(decode, whole, wrongly_built):
    for length in range(0, len(whole), len(whole) // 100 + 1):
        with pytest.raises(ProtocolError):
            decode(whole[:length])
    with pytest.raises(ProtocolError):
        decode(whole + b"\0")
    for damaged in (*with_one_bit_flipped(whole), *wrongly_built):
        assert_refused_or_valid(decode, damaged)


@each_of(MESSAGES)
@seeded(5)
@given(data=st.data())
def test_a_message_round_trips_and_damage_is_refused_or_valid(kind, data):
    message = data.draw(records(kind))
    whole = encode_message(message)
    assert decode_message(memoryview(whole)) == message
    assert_survives_damage(decode_message, whole, map(msgpack.packb, with_one_mistake(msgpack.unpackb(whole))))


@each_of(RECORDS)
@seeded(4)
@given(data=st.data())
def test_a_record_round_trips_and_damage_is_refused_or_valid(kind, data):
    record = data.draw(records(kind))
    assert kind.from_bytes(record.to_bytes()) == record
    assert_survives_damage(
        kind.from_bytes, record.to_bytes(), map(msgpack.packb, with_one_mistake(record.model_dump()))
    )


@each_of(SIGNED)
@seeded(4)
@given(data=st.data())
def test_a_signed_record_round_trips_and_damage_is_refused_or_valid(kind, identity, data):
    record = data.draw(records(kind))
    signed = identity.sign(record)
    assert identity.public.open(kind, signed) == record
    for field in ("body", "signature"):
        for changed in (b"", *with_one_bit_flipped(getattr(signed, field), most=4)):
            with pytest.raises(ProtocolError, match="not signed"):
                identity.public.open(kind, Signed(**{**dict(signed), field: changed}))

    # The signer itself may send anything.
    pack = (lambda tree: json.dumps(tree, default=list).encode()) if kind is Manifest else msgpack.packb
    assert_survives_damage(kind.from_bytes, signed.body, map(pack, with_one_mistake(record.model_dump())))


@seeded(200)
@given(st.sampled_from(MESSAGES), st.binary(max_size=40))
def test_noise_is_refused_or_valid(kind, noise):
    for data in (noise, b"\x92" + msgpack.packb(kind.__name__) + noise):
        assert_refused_or_valid(decode_message, data)
    assert_refused_or_valid(Manifest.from_bytes, noise)


def test_a_damaged_public_key_is_refused_or_names_another_peer(identity):
    der = identity.public.der
    for damaged in (*with_one_bit_flipped(der, most=8 * len(der)), *(der[:length] for length in range(len(der)))):
        with contextlib.suppress(ProtocolError):
            assert PublicKey(damaged).peer_id != identity.peer_id


SIZE = 1 << 15


@pytest.mark.parametrize(
    "opening",
    [
        b"\xdd" + struct.pack(">I", SIZE),
        b"\xdf" + struct.pack(">I", SIZE // 2) + b"\xa0",
        b"\xc6\xff\xff\xff\xff",
        b"[",
    ],
    ids=["arrays", "maps", "bytes", "json"],
)
@pytest.mark.parametrize("decode", [decode_message, Signed.from_bytes, Manifest.from_bytes])
def test_lengths_that_promise_much_reserve_little(decode, opening):
    data = (opening * 1000).ljust(SIZE, b"\0" if opening != b"[" else opening)
    with allocating_at_most(8 * SIZE), pytest.raises(ProtocolError):
        decode(data)


@each_of([kind for kind in (*MESSAGES, *RECORDS) if kind.model_fields and kind is not Manifest])
def test_a_long_list_of_mistakes_costs_no_more_than_a_short_one(kind):
    """pydantic keeps an error for each, outside Python's allocator, so they are counted rather than weighed."""
    long_tuple, long_dict = ({},) * 1000, {str(key): [{}] for key in range(1000)}
    # Only records that the leader signs have dicts.
    for many in (long_tuple, long_dict) if kind in MESSAGES else (long_tuple,):
        with pytest.raises(ValidationError) as caught:
            kind.model_validate(dict.fromkeys(kind.model_fields, many))
        assert caught.value.error_count() < 200
