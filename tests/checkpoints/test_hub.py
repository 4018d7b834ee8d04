"""The real Hub client, through the uploader, against a local server."""

import json
import logging
import shlex
import threading

import pytest

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.checkpoints.hub import HubRepo
from hivetrain.checkpoints.hub_errors import HubError
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.checkpoints.uploader import Uploader
from hivetrain.cli import main
from hivetrain.errors import ConfigError
from hivetrain.tasks.job import Pretrained
from hivetrain.tasks.pretrained import warn_if_volunteers_need_a_login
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


@pytest.mark.parametrize("public", [False, True])
def test_a_new_repository_is_private_unless_asked_and_the_log_says_which(hub, caplog, public):
    caplog.set_level(logging.INFO)
    (HubRepo(REPO, public=True) if public else HubRepo(REPO)).check_access()
    assert hub.public == public and f"which is {'public' if public else 'private'}" in caplog.text


def test_another_runs_model_is_not_pushed_over_unless_this_run_went_on_from_it(hub, save):
    HubRepo(REPO).push(save(5, lineage="theirs"))
    repo, ours = HubRepo(REPO), save(6, lineage="ours")
    with pytest.raises(ConfigError, match="another run's model"):
        repo.require_own("ours")
    with pytest.raises(HubError, match="another run's model"):
        repo.push(ours)
    repo.require_own("ours", ["theirs"])
    assert repo.push(ours) and hub.titles == ["Step 5", "Step 6"]


def test_a_push_removes_the_last_checkpoints_files_and_none_of_the_owners(hub, save):
    (repo := HubRepo(REPO)).push(save(1))
    files = hub.history[-1].files
    header = json.loads(files["checkpoint.json"])
    header["files"]["chat_template.jinja"] = next(iter(header["files"].values()))
    files |= {"checkpoint.json": json.dumps(header).encode(), "chat_template.jinja": b"", "notes.md": b"mine"}
    # An earlier release left this behind, so no header lists it.
    files["adapter_config.json"] = b"{}"
    repo.push(save(2))
    assert files.keys() - hub.at("main").files.keys() == {"adapter_config.json", "chat_template.jinja"}


def test_only_the_newest_checkpoints_keep_their_room_and_those_that_were_not_this_runs_to_delete(hub, save):
    HubRepo(REPO).push(save(1))
    repo = HubRepo(REPO, keep=2, on_deleted=(deleted := []).append)
    for step, commit_hash in [(2, ""), (3, ""), (4, ""), (5, "aa"), (5, "bb"), (6, "")]:
        repo.push(save(step, commit_hash=commit_hash))
        hub.tags.setdefault("paper", hub.history[-1].sha)
    assert hub.tags.keys() == {"step-1", "paper", "step-5", "step-6"}
    assert deleted == [repo.url_of(step) for step in (2, 3, 4)]
    kept = {each for tag in hub.tags for name, each in hub.at(tag).files.items() if name.endswith(".safetensors")}
    assert set(hub.lfs_objects.values()) == kept and len(kept) == 8


def test_a_run_deletes_none_of_the_checkpoints_of_the_run_that_it_began_from(hub, save):
    earlier = HubRepo(REPO, keep=8)
    for step in (1, 2, 3):
        earlier.push(adopted := save(step, lineage="theirs"))
    (repo := HubRepo(REPO, keep=1)).require_own("ours", ["theirs"])
    repo.push(adopted)
    for step in (4, 5):
        repo.push(save(step, lineage="ours"))
    assert hub.tags.keys() == {"step-1", "step-2", "step-3", "step-5"}


def test_after_a_rollback_the_undone_checkpoints_are_deleted_first(hub, save):
    repo = HubRepo(REPO, keep=2)
    for step in (7, 8):
        repo.push(save(step, lineage="ours"))
    repo.rollbacks = 1
    repo.push(save(4, lineage="ours"))
    assert hub.tags.keys() == {"step-4", "step-8"}
    repo.push(save(5, lineage="ours", rollbacks=1))
    assert hub.tags.keys() == {"step-4", "step-5"} and len(hub.lfs_objects) == 4


def test_a_429_on_the_xet_path_asks_for_a_pause_and_the_next_try_reaches_the_hub(hub, save, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    for name, value in {"CACHE": tmp_path, "CLIENT_RETRY_MAX_ATTEMPTS": 1, "CLIENT_RETRY_BASE_DELAY": "1ms"}.items():
        monkeypatch.setenv(f"HF_XET_{name}", str(value))
    repo, checkpoint = HubRepo(REPO), save(1)
    for _ in range(2):
        hub.requests.clear()
        with pytest.raises(HubError) as failure:
            repo.push(checkpoint)
        assert (failure.value.status, failure.value.retry_after) == (429, 30)
        assert "cas" in [route for route, *_ in hub.requests]


@pytest.mark.parametrize("public", [False, True])
def test_the_organiser_is_warned_of_a_base_that_volunteers_cannot_read(hub, caplog, public):
    hub.exists, hub.public = True, public
    warn_if_volunteers_need_a_login(Pretrained(name=REPO, revision="0" * 40, is_folder=False))
    assert ("gated or private" in caplog.text) != public


def test_a_full_quota_is_reported_in_the_hubs_words(hub, save):
    hub.faults["lfs_batch"].append(Reply(403, {"error": "Private repository storage limit reached"}))
    with pytest.raises(HubError, match="storage limit reached; make room"):
        HubRepo(REPO).push(save(1))


def test_the_command_that_is_printed_after_a_failure_pushes(hub, save):
    assert main(shlex.split(HubRepo(REPO).way_to_push(save(1)).partition("hivetrain ")[2])) == 0
    assert hub.titles == ["Step 1"] and not hub.public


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


def test_a_stalled_upload_cannot_hold_up_the_exit(hub, save):
    checkpoint, stall = save(1), hub.stall("lfs_put")
    threads_before = set(threading.enumerate())
    uploader = start_uploader()
    uploader.submit(checkpoint)
    assert stall.reached.wait(30)

    assert not uploader.close(timeout=0.1)
    assert f"step-1 is not on the Hub; push it later with: hivetrain push {checkpoint.folder}" in str(
        uploader.failure()
    )
    # Python joins a pool's threads at exit, daemons or not.
    started = set(threading.enumerate()) - threads_before
    assert all(thread.daemon and "ThreadPool" not in thread.name for thread in started)
    stall.release.set()
    assert uploader.close()


def test_the_exit_keeps_trying_for_the_stated_time_and_logs_no_token(hub, save, caplog):
    caplog.set_level(logging.DEBUG)
    hub.faults["commit"].extend([Reply(500, {"error": f"cannot parse\nBearer {TOKEN}"})] * 6)
    uploader = start_uploader()
    uploader.submit(save(1))
    assert uploader.close(timeout=3600)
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
