"""Short forms of messages, for a person who reads a schedule's trace."""

from hivetrain.protocol.commit import Entry, Head, Statement
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.wire import Record

_LEFT_OUT = {"addresses", "genesis", "groups", "instance", "manifest", "part_values", "public_key"}


def describe(*values: object) -> str:
    return " ".join(map(_describe, values))


def _describe(value: object) -> str:
    match value:
        case Contact():
            return value.peer
        case Head():
            return f"{value.step}:{value.hash.hex()[:4]}"
        case Entry():
            return f"Commit({_describe(value.head)} of {','.join(share.peer for share in value.commit.shares)})"
        case Statement():
            return f"Statement(positions={value.share.positions} base_step={value.share.base_step})"
        case Record():
            fields = [_field(name, field) for name, field in value if name not in _LEFT_OUT and field not in (None, ())]
            return f"{type(value).__name__}({' '.join(fields)})"
        case tuple():
            return f"[{','.join(map(_describe, value))}]"
    return str(value)


def _field(name: str, value: object) -> str:
    if name.endswith("round") and isinstance(value, int):
        # The term, and the count within it.
        return f"{name}={value >> 40}.{value % 128}"
    return f"{name}={_describe(value)}"
