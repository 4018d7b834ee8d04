"""Parts, history and the state as objects, on a real S3 server and in folders."""

import asyncio
import contextlib
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from hivetrain.protocol.messages import Chunk, Contribution, ObjectRef, Reduced
from hivetrain.protocol.wire import decode_message, encode_message
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.stream import Stream
from tests.support.s3 import OWNERS, secret_of
from tests.support.swarm import assert_identical, build_model, one_round, wait_until


@pytest.fixture
def frames(monkeypatch):
    """What any peer puts on a stream: the message's bytes, and the payload's size."""
    sent, send = [], Stream.send

    def noted(stream, message, payload=None):
        sent.append((message if isinstance(message, bytes) else encode_message(message), len(payload or b"")))
        send(stream, message, payload)

    monkeypatch.setattr(Stream, "send", noted)
    return sent


@pytest.fixture
def patient(monkeypatch):
    """Otherwise a write that a busy machine delays by two seconds is rightly given up, and its part goes directly."""
    monkeypatch.setattr(BucketIO, "_seconds_in_a_round", lambda *_: 60.0)
    monkeypatch.setattr("hivetrain.protocol.timing.GRACE_SECONDS", 30.0)


def sent_directly(frames, kinds=(Contribution, Reduced, Chunk)):
    return sum(size for message, size in frames if size and isinstance(decode_message(message), kinds))


def full_rounds(trainers, count):
    """Each with everyone's work in every part."""
    for _ in range(count):
        commit = one_round(trainers)
        assert len(commit.shares) == len(trainers) and not any(part.absent for part in commit.parts)
    assert_identical(trainers)


def pair(swarm, first, second=None, **settings):
    founder = swarm.add(target_batch_size=16, **first, **settings)
    return [founder, swarm.add(**(first if second is None else second))]


@pytest.mark.usefixtures("patient")
def test_every_strategy_trains_and_joins_with_no_part_on_a_stream(store, swarm, frames, every_strategy):
    trainers = [swarm.add(target_batch_size=24, bucket=store.url("first"))]
    trainers += [swarm.add(bucket=store.url("second")), swarm.add(bucket=store.url("second"))]
    full_rounds(trainers, 4)
    assert sent_directly(frames, (Contribution, Reduced)) == 0
    assert (sent_directly(frames) == 0) == (every_strategy != "slices")
    for owner, writers in (("first", trainers[:1]), ("second", trainers[1:])):
        written = {path.split("/")[5] for path in store.seen("PUT", f"/{owner}/") if "probe" not in path}
        assert written == {trainer.opt.peer_id for trainer in writers}
    reduced = [path for path in store.seen("GET", "/parts/") if "Signature" in path]
    assert len(reduced) > len(set(reduced)) > 0, "a reduced part is written once, and read by several"
    assert not any(secret_of(owner).encode() in message for message, _ in frames for owner in OWNERS)


def test_a_peer_with_no_bucket_reads_a_public_one(store, swarm, frames):
    public = {"bucket": store.url("public"), "bucket_links": f"{store.endpoint}/public/{store.prefix}"}
    full_rounds(pair(swarm, public, {"read_buckets": store.endpoint}), 2)
    assert store.seen("GET", "/parts/") and store.seen("GET", "/state/")
    assert not any(b"Signature" in message for message, _ in frames)


@pytest.mark.usefixtures("patient")
def test_peers_read_with_their_own_credentials_and_send_no_links(store, swarm, frames):
    first, second = store.url("first"), store.url("second")
    store.url("admin")
    settings = {"bucket_links": "none", "read_buckets": ["s3://first", second]}
    full_rounds(pair(swarm, {"bucket": first, **settings}, {"bucket": second, **settings}), 2)
    assert sent_directly(frames) == 0
    assert not any(b"http" in message for message, _ in frames)


@pytest.mark.usefixtures("patient")
def test_a_shared_folder_is_a_bucket_and_its_path_stays_private(swarm, frames, tmp_path):
    (tmp_path / "mounted elsewhere").symlink_to(tmp_path / "shared [1]")
    trainers = pair(swarm, {"bucket": tmp_path / "shared [1]"}, {"bucket": f"file://{tmp_path}/mounted%20elsewhere"})
    full_rounds(trainers, 3)
    assert sent_directly(frames) == 0
    assert not any(tmp_path.name.encode() in message for message, _ in frames)


@pytest.mark.parametrize("links", ["presigned", "none"])
def test_what_a_peer_may_not_read_comes_directly_and_it_is_told_how_to_allow_it(store, swarm, caplog, links):
    trainers = pair(swarm, {"bucket": store.url(), "bucket_links": links}, {})
    full_rounds(trainers, 2)
    assert not store.seen("GET", "/parts/") + store.seen("GET", "/state/")
    assert f"put {store.endpoint if links == 'presigned' else repr(store.url())} in read_buckets" in caplog.text
    assert "Signature" not in caplog.text


@pytest.mark.usefixtures("patient")
def test_throttling_is_waited_out(store, swarm, frames):
    tried = set()

    def first_try_of_each(method, path):
        is_new = (method, path) not in tried
        tried.add((method, path))
        return "throttle" if is_new else None

    store.fault = first_try_of_each
    full_rounds(pair(swarm, {"bucket": store.url("first")}), 3)
    assert sent_directly(frames) == 0
    assert len(store.seen("PUT", "/parts/")) == 2 * len(set(store.seen("PUT", "/parts/")))


@pytest.mark.parametrize(
    ("method", "fault", "warning"),
    [
        ("PUT", "lose", "it is missing"),
        ("PUT", "truncate", "it is cut short"),
        ("PUT", "throttle", "Cannot write to the bucket"),
        ("PUT", "hang", "it is too slow"),
        ("GET", "hang", "it comes too slowly"),
    ],
)
def test_a_failing_bucket_costs_no_work_and_is_used_again(store, swarm, frames, caplog, method, fault, warning):
    trainers = [swarm.add(build_model(0, 64), target_batch_size=16, bucket=store.url())]
    trainers.append(swarm.add(build_model(1, 64), bucket=store.url()))
    store.fault = lambda verb, path: fault if verb == method and "/parts/" in path else None
    full_rounds(trainers, 1)
    assert warning in caplog.text and sent_directly(frames)
    store.fault = lambda verb, path: None

    def a_round_goes_by_objects():
        frames.clear()
        full_rounds(trainers, 1)
        return not sent_directly(frames)

    wait_until(a_round_goes_by_objects)
    assert not any(trainer.manager.resyncs for trainer in trainers)


def test_old_objects_are_deleted_and_a_peer_that_leaves_takes_its_parts(store, swarm):
    trainers = pair(swarm, {"bucket": store.url(), "max_history": 3})
    full_rounds(trainers, 2)
    early = {path.split("/", 2)[2] for path in store.seen("PUT", "/parts/")}
    full_rounds(trainers, 5)

    def steps():
        return sorted(int(key.rpartition("/")[2].partition("-")[0]) for key in store.keys("/history/"))

    wait_until(lambda: steps() == [5, 6, 7] and not store.keys("/state/") and not early & set(store.keys()))
    for trainer in reversed(trainers):
        trainer.opt.close()
    assert store.keys() == store.keys("/history/") != []


def test_leftovers_are_found_in_a_listing_of_over_a_thousand_keys(store, swarm):
    trainers = pair(swarm, {"bucket": store.url()})
    prefix = f"/first/{store.prefix}/{trainers[1].manager._bucket_io.prefix}"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: store.replace(f"{prefix}/parts/{number:024}", b"x"), range(1100)))
    store.replace(f"{prefix}/parts/notes.txt", b"not a part")
    assert len(store.keys("/parts/00000000")) == 1100
    full_rounds(trainers, 1)
    wait_until(lambda: store.seen("POST", "/first") and not store.keys("/parts/00000000"))
    assert any("continuation-token" in path for _, path in store.requests)
    assert store.keys("notes.txt")


def with_history_only_in_the_bucket(store, swarm, steps):
    """A leader whose bucket has the state of step 1, and the steps after it."""
    leader = swarm.add(target_batch_size=8, bucket=store.url())
    leader.manager.inbox.updates.history_budget = 0
    one_round([leader])
    swarm.add(bucket=store.url()).opt.close()
    for _ in range(steps):
        one_round([leader])
    wait_until(lambda: leader.manager.history.bucket.holds(leader.manager.log.head))
    return leader


@pytest.mark.usefixtures("patient")
def test_a_joiner_catches_up_from_the_stored_state_and_the_history(store, swarm, frames, caplog):
    caplog.set_level(logging.INFO, "hivetrain")
    leader = with_history_only_in_the_bucket(store, swarm, steps=6)
    joiner = swarm.add(bucket=store.url("second"))
    assert "Caught up from the checkpoint of step 1 to step 7" in caplog.text
    assert len(store.seen("PUT", "/state/")) == 1 and sent_directly(frames) == 0
    assert_identical([leader, joiner])
    one_round([joiner], [leader])
    assert_identical([leader, joiner])


def test_the_state_is_written_again_once_replaying_would_cost_more(store, swarm):
    leader = with_history_only_in_the_bucket(store, swarm, steps=13)
    assert_identical([leader, swarm.add(bucket=store.url())])
    assert len(store.seen("PUT", "/state/")) == 2 and not store.seen("GET", "/history/")


@pytest.mark.parametrize(("word", "damage"), list(itertools.product(["/state/1-", "/history/3-"], ["lose", "change"])))
def test_a_joiner_takes_nothing_from_a_damaged_object(store, swarm, caplog, word, damage):
    leader = with_history_only_in_the_bucket(store, swarm, steps=4)
    (key,) = store.keys(word)
    if damage == "lose":
        store.admin.delete_object(Bucket="first", Key=key)
    else:
        content = bytearray(store.admin.get_object(Bucket="first", Key=key)["Body"].read())
        content[-1] ^= 1
        store.replace(f"/first/{key}", content)
    assert_identical([leader, swarm.add(bucket=store.url())])
    assert ("it is missing" if damage == "lose" else "it has other bytes") in caplog.text


def test_a_run_in_buckets_outlives_its_leader(store, swarm, frames):
    leader, *others = [swarm.add(target_batch_size=16, bucket=store.url()) for _ in range(3)]
    one_round(others, [leader])
    wait_until(lambda: all(len(other.standbys) == 2 for other in others))
    leader.crash()
    swarm.train(others, until=lambda trainer: trainer.opt.global_step >= 4)
    (heir,) = [other for other in others if other.leads]
    wait_until(lambda: store.keys(f"{heir.opt.peer_id}/history/4-"))
    last = max(other.opt.global_step for other in others)
    assert others[0].states.keys() & others[1].states.keys() and last >= 4
    for step in others[0].states.keys() & others[1].states.keys():
        assert others[0].states[step] == others[1].states[step]


def test_a_bucket_that_stalls_is_given_up_before_its_peer_counts_as_a_straggler(store, swarm, monkeypatch):
    # As with large parts, for which a reducer's timeout far outlasts that for a straggler.
    monkeypatch.setattr("hivetrain.protocol.timing.MIN_RATE", 5000)
    trainers = [swarm.add(target_batch_size=24, bucket=store.url()) for _ in range(3)]
    full_rounds(trainers, 2)
    store.fault = lambda method, path: "hang" if method == "PUT" and trainers[2].opt.peer_id in path else None
    full_rounds(trainers, 1)


def test_reads_that_never_end_hold_few_threads(store, swarm):
    manager = swarm.add(read_buckets=store.endpoint).manager
    store.fault = lambda method, path: "hang"
    ref = ObjectRef(bucket="", name="parts/0", link=f"{store.endpoint}/held", offset=0, size=1, hash=bytes(32))

    async def begin_and_give_up():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(manager._bucket_io.read("hostile", ref), 0.05)

    with pytest.raises(BucketError, match="earlier reads have not ended"):
        for _ in range(20):
            manager.peer.runtime.run(begin_and_give_up())
    assert len(store.requests) <= 6
