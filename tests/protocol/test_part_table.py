import random

import msgpack
import pytest

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Commit, PartRecord
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.transport.stream import MAX_LARGE_MESSAGE

# 70B parameters in int8.
PARTS = 68_850
# What the rest of a commit takes with the most members, generously.
OTHER_BYTES = 1 << 20


def commit_of(lists):
    parts = tuple(PartRecord(hash=bytes(32), size=1 << 20, **each) for each in lists)
    empty = {"contributors": (), "shares": (), "statement_hashes": (), "touched": b"", "groups": ()}
    place = {"parent": bytes(32), "step": 1, "round": 0, "part_values": 4096, "alive_peers": 1}
    return Commit(parts=parts, max_grad_norm=None, **place, **empty)


def some(count, rng):
    return tuple(sorted(rng.sample(range(MAX_MEMBERS + 1), count)))


def the_same_in_every_part(rng):
    absent = some(300, rng)
    return [{"absent": absent, "refused": absent[::2], "clipped": (0, MAX_MEMBERS)}] * 500


def others_in_every_part(rng):
    return [{"absent": some(500, rng)} for _ in range(500)]


@pytest.mark.parametrize("make", [the_same_in_every_part, others_in_every_part])
def test_a_huge_models_commit_fits_in_a_message_however_many_are_absent(make):
    commit = commit_of(make(random.Random(0)))
    assert Commit.from_bytes(body := commit.to_bytes()) == commit
    assert len(body) / len(commit.parts) * PARTS + OTHER_BYTES < MAX_LARGE_MESSAGE


def test_a_small_commit_keeps_the_released_form():
    (part,) = msgpack.unpackb(commit_of([{"absent": (1, 2)}]).to_bytes())["parts"]
    assert part == {"hash": bytes(32), "absent": [1, 2], "size": 1 << 20}


@pytest.mark.parametrize(
    ("masks", "row"),
    [([b""], (bytes(32), 1, 0, 0, 1)), ([bytes(200)], (bytes(32), 1, 0, 0, 0)), ([b""], (b"", 1, 0, 0, 0))],
)
def test_a_malformed_table_is_refused(masks, row):
    fields = commit_of([]).model_dump() | {"parts": {"masks": masks, "rows": [row]}}
    with pytest.raises(ProtocolError, match="malformed Commit"):
        Commit.from_bytes(msgpack.packb(fields))
