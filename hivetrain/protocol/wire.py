"""How messages become bytes, and the bounded field types that they are made of."""

import operator
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgpack
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema

from hivetrain.config.base import MAX_PEER_NAME, is_plain
from hivetrain.errors import ProtocolError

PROTOCOL_VERSION = 3

Count = Annotated[int, Field(ge=0, lt=2**62)]
Digest = Annotated[bytes, Field(min_length=32, max_length=32)]
PeerId = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{1,64}$")]
Addresses = Annotated[tuple[Annotated[str, Field(pattern=r"^/[!-~]{1,400}$")], ...], Field(max_length=32)]
Weight = Annotated[float, Field(gt=0, le=1e15)]
PartValues = Annotated[int, Field(ge=4096, le=2**22)]
# A bit for each of the model's buffers.
BufferMask = Annotated[bytes, Field(max_length=2**15)]
Text = Annotated[str, Field(max_length=2000)]
Name = Annotated[str, Field(max_length=MAX_PEER_NAME)]
# Leaves an empty field out, so that what only some runs use costs the others no bytes.
IfAny = Field(exclude_if=operator.not_)

# A part's bytes. The state machines pass them on without looking inside.
Payload = memoryview


def digest(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def printable(text: str) -> str:
    """Make a peer's text safe to put in one line of a terminal."""
    return "".join(character if is_plain(character) else "?" for character in text)


def _stop_at_first_error(schema: Any) -> None:
    """Make validation fail fast. Otherwise pydantic keeps an error for each bad item, far more than the message's
    size.
    """
    if isinstance(schema, dict):
        if schema.get("type") in ("tuple", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        _stop_at_first_error(part)


class Record(BaseModel):
    """An immutable, validated model. Unknown fields are ignored, so that a later release may add some."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return _validate(cls, _unpack(data))


class TaggedRecord(Record):
    """A record that is signed or sent under a `tag`. Stored signatures cover the tag, so it must never change."""

    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.tag = tag


class Message(TaggedRecord, tag=""):
    """A record that travels alone. Its tag tells the receiver which class to read it as."""

    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls, tag: str, **kwargs: Any) -> None:
        super().__init_subclass__(tag, **kwargs)
        if Message.kinds.setdefault(tag, cls) is not cls:
            raise TypeError(f"two messages have the tag {tag}")


def encode_message(message: Message) -> bytes:
    return bytes(msgpack.packb((message.tag, message.model_dump())))


def decode_message(data: bytes | memoryview) -> Message:
    match _unpack(data):
        case (str(kind), dict(fields)) if kind in Message.kinds:
            return _validate(Message.kinds[kind], fields)
    raise ProtocolError("a peer sent a message of no known kind")


def _unpack(data: bytes | memoryview) -> Any:
    try:
        # msgpack reserves an array's stated length at once, so nested false lengths could take gigabytes.
        # This pass builds nothing, and fails unless all that is stated is there.
        scout = msgpack.Unpacker(max_buffer_size=len(data))
        scout.feed(data)
        scout.skip()
        return msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a peer sent bytes that are not a message ({type(error).__name__})") from None


R = TypeVar("R", bound=Record)


def _validate(kind: type[R], fields: Any) -> R:
    try:
        return kind.model_validate(fields)
    except ValueError:
        raise ProtocolError(f"a peer sent a malformed {kind.__name__}") from None
