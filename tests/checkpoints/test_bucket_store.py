"""Checkpoints in a bucket: pushed, pruned and fetched again."""

import json

import pytest

from hivetrain.checkpoints.bucket_store import BucketStore
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.errors import CheckpointError, ConfigError
from tests.support.checkpoints import Training


@pytest.fixture
def save(tmp_path):
    training, local = Training(), CheckpointStore(tmp_path / "local", keep=100)
    return lambda step: training.train_and_save(local, step)


def folders(store):
    return sorted({key.split("/")[3].rpartition("-")[0] for key in store.keys("/step-")})


@pytest.mark.parametrize("kind", ["s3", "folder"])
def test_the_newest_comes_back_whole_from_the_bucket_the_runs_folder_or_its_own(request, save, tmp_path, kind):
    location = request.getfixturevalue("store").url() if kind == "s3" else str(tmp_path / "bucket")
    bucket_store, saved = BucketStore(location, 2, "ab12"), [save(step) for step in (9, 10, 11)]
    assert all(map(bucket_store.push, saved))
    assert [bucket_store.holds(checkpoint) for checkpoint in saved] == [False, True, True]
    for below, step in (("/", 2), ("/checkpoints/ab12", 2), ("/checkpoints/ab12/step-10-00000000", 1)):
        assert fetch_checkpoint(location + below, tmp_path / "scratch").header == saved[step].header
    with pytest.raises((ConfigError, CheckpointError)):
        fetch_checkpoint(f"{location}/checkpoints/ab12/step-9-00000000", tmp_path / "scratch")


def test_an_earlier_step_replaces_a_later_one_only_after_a_rollback(store, save, tmp_path):
    bucket_store, early, late = BucketStore(store.url(), 2, "ab12"), save(10), save(20)
    assert bucket_store.push(late) and not bucket_store.push(early)
    bucket_store.rollbacks = 1
    assert bucket_store.push(early) and folders(store) == ["step-10"]
    assert fetch_checkpoint(store.url(), tmp_path / "scratch").progress.step == 10


def test_a_push_that_fails_halfway_is_never_fetched_and_is_cleared_by_the_next(store, save, tmp_path):
    bucket_store = BucketStore(store.url(), 3, "ab12")
    bucket_store.push(save(1))
    store.fault = lambda method, path: "throttle" if "training_state" in path else None
    with pytest.raises(CheckpointError, match="reduce your request rate"):
        bucket_store.push(save(2))
    store.fault = lambda method, path: None
    assert folders(store) == ["step-1", "step-2"]
    assert fetch_checkpoint(store.url(), tmp_path / "scratch").progress.step == 1
    bucket_store.push(save(3))
    assert folders(store) == ["step-1", "step-3"]


@pytest.mark.parametrize("file", ["model.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("fault", ["lose", "truncate"])
def test_a_damaged_checkpoint_is_passed_over(store, save, tmp_path, caplog, file, fault):
    bucket_store = BucketStore(store.url(), 2, "ab12")
    bucket_store.push(save(1))
    store.fault = lambda method, path: fault if method == "PUT" and path.endswith(file) else None
    bucket_store.push(save(2))
    assert fetch_checkpoint(store.url(), tmp_path / "scratch").progress.step == 1
    assert f"is damaged: {file}" in caplog.text
    bucket_store.push(save(3))
    with pytest.raises(CheckpointError, match="every checkpoint"):
        fetch_checkpoint(store.url(), tmp_path / "scratch")


def test_a_damaged_index_is_rebuilt_and_a_newer_one_is_left_alone(store, save, tmp_path):
    bucket_store, index = BucketStore(store.url(), 3, "ab12"), f"/first/{store.prefix}/checkpoints/ab12/index.json"
    for step in (9, 10):
        bucket_store.push(save(step))
    store.replace(index, b'{"vers')
    assert fetch_checkpoint(store.url(), tmp_path / "scratch").progress.step == 10
    bucket_store.push(save(11))
    store.replace(index, json.dumps({"version": 2}).encode())
    with pytest.raises(CheckpointError, match="upgrade hivetrain"):
        bucket_store.push(save(12))
    assert folders(store) == ["step-10", "step-11", "step-9"]


def test_a_download_goes_on_from_the_files_that_it_has(store, save, tmp_path):
    BucketStore(store.url(), 1, "ab12").push(checkpoint := save(1))
    store.fault = lambda method, path: "throttle" if "training_state" in path else None
    with pytest.raises(CheckpointError, match="goes on from where it stopped"):
        fetch_checkpoint(store.url(), tmp_path / "scratch")
    store.fault = lambda method, path: None
    assert fetch_checkpoint(store.url(), tmp_path / "scratch").header == checkpoint.header
    assert len(store.seen("GET", "model.safetensors")) == 1


def test_a_bucket_with_no_run_or_two_says_so(store, save, tmp_path):
    with pytest.raises(ConfigError, match="holds no checkpoint"):
        fetch_checkpoint(store.url(), tmp_path)
    for step, lineage in ((1, "ab12"), (2, "cd34")):
        BucketStore(store.url(), 1, lineage).push(save(step))
    with pytest.raises(ConfigError, match=f"holds 2 runs; name one, as in {store.url()}/checkpoints/ab12, "):
        fetch_checkpoint(store.url(), tmp_path)


def test_a_push_that_another_coordinator_overtakes_leaves_the_later_checkpoint_alone(store, save, tmp_path):
    early, late = save(1), [save(2)]

    def overtake(method, path):
        if method == "PUT" and late:
            BucketStore(store.url(), 1, "ab12").push(late.pop())

    store.fault = overtake
    assert not BucketStore(store.url(), 1, "ab12").push(early)
    assert fetch_checkpoint(store.url(), tmp_path / "scratch").progress.step == 2
