import time

import pytest

from hivetrain.transport.object_store.bucket import BucketError, MissingObjectError, persist


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (recorded := []).append)
    return recorded


def failing(error, times):
    errors = [error] * times

    def request():
        if errors:
            raise errors.pop()
        return "done"

    return request


def test_a_short_outage_is_waited_out_with_doubling_pauses(pauses):
    assert persist(failing(BucketError("slow down"), 5)) == "done"
    assert pauses == [0.05, 0.1, 0.2, 0.4, 0.8]


def test_a_long_outage_raises_the_stores_own_error(pauses):
    with pytest.raises(BucketError, match="slow down"):
        persist(failing(BucketError("slow down"), 6))
    assert len(pauses) == 5


def test_no_try_begins_after_the_time_limit(pauses):
    with pytest.raises(BucketError):
        persist(failing(BucketError("slow down"), 1), seconds=0.04)
    assert pauses == []


@pytest.mark.parametrize("error", [MissingObjectError("it is missing"), ValueError(), KeyboardInterrupt()])
def test_only_an_outage_is_tried_again(error, pauses):
    with pytest.raises(type(error)):
        persist(failing(error, 1))
    assert pauses == []
