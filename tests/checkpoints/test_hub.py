"""The real Hub client, through the uploader, against a local server."""

import logging
import threading

import pytest

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.checkpoints.hub import HubError, HubRepo
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.checkpoints.uploader import Uploader
from hivetrain.errors import ConfigError
from tests.support.checkpoints import Training, names_in
from tests.support.fake_hub import REPO, TOKEN, LostReply, Reply


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "checkpoints", keep=1)


@pytest.fixture
def save(store):
    training = Training()
    return lambda step, **progress: training.train_and_save(store, step, **progress)


def start_uploader(interval=0.0, **options):
    return Uploader(HubRepo(REPO, **options), interval, first_backoff=0.01)


def tagged_titles(hub):
    return {tag: hub.at(tag).title for tag in hub.tags}


def test_each_checkpoint_is_one_tagged_commit_that_opens(hub, save, tmp_path):
    repo = HubRepo("model")
    repo.check_access()
    checkpoints = [save(1), save(2)]
    for checkpoint in checkpoints:
        repo.push(checkpoint)

    assert hub.titles == ["Step 1", "Step 2"]
    assert len(hub.lfs_objects) == 4
    for step, checkpoint in enumerate(checkpoints, start=1):
        copy = hub.download(f"step-{step}", tmp_path / f"copy-{step}")
        assert open_checkpoint(copy).header == checkpoint.header
        assert f"| QmLarge | {3 * step} | 75.0% |" in (copy / "README.md").read_text()


@pytest.mark.parametrize(("token", "message"), [(TOKEN, "HTTP 403"), ("hf_wrong", "HTTP 401"), ("", "needs a")])
def test_write_access_is_checked_at_the_start(hub, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.exists, hub.may_write = True, False
    with pytest.raises(ConfigError, match=f"{message}.*hf auth login") as refusal:
        HubRepo(REPO).check_access()
    assert "hf_" not in str(refusal.value)


def test_a_bad_name_is_refused(hub):
    with pytest.raises(ConfigError, match="OWNER/NAME"):
        HubRepo(f"{hub.url}/{REPO}")


def test_an_outage_at_the_start_does_not_stop_the_run(hub, save, caplog):
    hub.faults["create"].append(Reply(503))
    repo = HubRepo(REPO)
    repo.check_access()
    assert "Cannot check write access" in caplog.text
    repo.push(save(1))
    assert hub.titles == ["Step 1"]


@pytest.mark.parametrize(
    ("route", "fault"),
    [
        ("commit", Reply(503)),
        ("commit", Reply(403)),
        ("commit", LostReply()),
        ("lfs_put", Reply(403)),
        ("lfs_put", Reply(503)),
        ("tag", Reply(503)),
        ("tag", LostReply()),
    ],
)
def test_a_fault_still_gives_one_commit_and_its_tag(hub, save, route, fault):
    hub.faults[route].append(fault)
    uploader = start_uploader()
    uploader.submit(save(1))
    assert uploader.close()
    assert not hub.faults[route]
    assert hub.titles == ["Step 1"]
    assert tagged_titles(hub) == {"step-1": "Step 1"}


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_429_is_waited_out_even_at_the_exit(hub, save, headers):
    hub.faults["commit"].append(Reply(429, headers=headers))
    uploader = start_uploader()
    uploader.submit(save(1))
    hub.wait_until(lambda: any(status == 429 for _, status, _ in hub.requests))
    assert uploader.close()

    refused = [status for _, status, _ in hub.requests].index(429)
    assert hub.requests[refused + 1][2] - hub.requests[refused][2] >= 1
    assert hub.titles == ["Step 1"]


@pytest.mark.parametrize("route", ["info", "commit"])
def test_a_stalled_request_is_given_up_and_cannot_land_twice(hub, save, route):
    stall = hub.stall(route)
    uploader = start_uploader(silence_timeout=1.0)
    uploader.submit(save(1))
    assert uploader.close()

    handled = len(hub.requests)
    stall.release.set()
    hub.wait_until(lambda: len(hub.requests) > handled)
    assert hub.titles == ["Step 1"]


def test_a_commit_whose_reply_was_lost_is_tagged_by_the_next_process(hub, save):
    hub.faults["commit"].append(LostReply())
    with pytest.raises(HubError):
        HubRepo(REPO).push(save(1))
    HubRepo(REPO).push(save(2))
    assert tagged_titles(hub) == {"step-1": "Step 1", "step-2": "Step 2"}


def test_a_restart_does_not_push_the_same_checkpoint_again(hub, save):
    checkpoint = save(1)
    HubRepo(REPO).push(checkpoint)
    HubRepo(REPO).push(checkpoint)
    assert hub.titles == ["Step 1"]


def test_a_step_made_again_after_a_rollback_takes_the_tag(hub, save):
    repo = HubRepo(REPO)
    repo.push(save(1, commit_hash="aa"))
    repo.push(save(1, commit_hash="bb"))
    assert hub.titles == ["Step 1", "Step 1"]
    assert hub.tags == {"step-1": hub.history[-1].sha}


def test_only_the_newest_waits_and_pruning_spares_the_one_in_upload(hub, store, save):
    stall = hub.stall("lfs_put")
    uploader = start_uploader()
    uploader.submit(save(1))
    assert stall.reached.wait(30)
    for step in (2, 3, 4):
        uploader.submit(save(step))
        store.prune(spare=uploader.folders_in_use())
    assert names_in(store.folder) == ["step-1", "step-4"]

    stall.release.set()
    assert uploader.close()
    assert hub.titles == ["Step 1", "Step 4"]
    assert uploader.folders_in_use() == set()


def test_uploads_keep_their_interval(hub, save):
    first, second = save(1), save(2)
    uploader = start_uploader(interval=1.0)
    uploader.submit(first)
    hub.wait_until(lambda: "step-1" in hub.tags)
    handled = len(hub.requests)
    uploader.submit(second)
    hub.wait_until(lambda: "step-2" in hub.tags)
    assert hub.requests[handled][2] - hub.requests[handled - 1][2] >= 1
    assert uploader.close()


def test_the_final_checkpoint_does_not_wait_for_the_interval(hub, save):
    uploader = start_uploader(interval=3600)
    uploader.submit(save(1))
    hub.wait_until(lambda: "step-1" in hub.tags)
    uploader.submit(save(2))
    assert uploader.close()
    assert hub.titles == ["Step 1", "Step 2"]


def test_a_stalled_upload_cannot_hold_up_the_exit(hub, save, caplog):
    checkpoint, stall = save(1), hub.stall("lfs_put")
    threads_before = set(threading.enumerate())
    uploader = start_uploader()
    uploader.submit(checkpoint)
    assert stall.reached.wait(30)

    assert not uploader.close(timeout=0.1)
    assert "step-1 is not on the Hub" in caplog.text
    # Python joins a pool's threads at exit, daemons or not.
    started = set(threading.enumerate()) - threads_before
    assert all(thread.daemon and "ThreadPool" not in thread.name for thread in started)
    stall.release.set()
    assert uploader.close()


def test_a_lasting_failure_is_given_up_at_the_exit_and_logs_no_token(hub, save, caplog):
    caplog.set_level(logging.DEBUG)
    hub.faults["commit"].extend([Reply(500, {"error": f"cannot parse\nBearer {TOKEN}"})] * 1000)
    uploader = start_uploader()
    uploader.submit(save(1))
    assert not uploader.close(timeout=3600)
    assert "cannot parse Bearer [token]" in caplog.text
    assert TOKEN not in caplog.text


def test_a_later_step_of_the_same_run_is_replaced_only_after_a_rollback(hub, save, caplog):
    repo, early = HubRepo(REPO), save(2, lineage="ours")
    repo.push(save(6, lineage="ours"))
    assert not repo.push(early)
    assert "the Hub has step 6 of this run" in caplog.text
    repo.rollbacks = 1
    assert repo.push(early)
    assert repo.push(save(1, lineage="another"))
    assert hub.titles == ["Step 6", "Step 2", "Step 1"]


@pytest.mark.parametrize("leader_pushes", [True, False])
def test_a_standby_pushes_the_last_checkpoint_only_if_the_leader_does_not(hub, save, monkeypatch, leader_pushes):
    monkeypatch.setattr("hivetrain.checkpoints.uploader._BASE_EXIT_SECONDS", 0.1)
    last, standby = save(3), start_uploader()
    if leader_pushes:
        HubRepo(REPO).push(last)
    standby.submit_if_nobody_does(last)
    assert standby.close(30)
    assert hub.titles == ["Step 3"]
