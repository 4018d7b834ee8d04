"""What `--resume_from` may name: folders, and repositories on a local stand-in for the Hub."""

import json
import logging
import os
import shutil
import subprocess
import sys

import pytest

from hivetrain.checkpoints import download
from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.checkpoints.hub import HubRepo
from hivetrain.checkpoints.mirror import Mirror
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.errors import CheckpointError, ConfigError
from tests.support.checkpoints import Training, full_disk, names_in
from tests.support.fake_hub import REPO, SIGNATURE, TOKEN, Cut, Reply
from tests.support.swarm import ROOT, wait_until

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    store, training = CheckpointStore(tmp_path_factory.mktemp("saved"), keep=2), Training()
    return {step: training.train_and_save(store, step) for step in (9, 10)}


@pytest.fixture(autouse=True)
def run(saved, hub, tmp_path, monkeypatch):
    """A run's folder in the working directory, whose steps are on the Hub too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "_RETRY_SECONDS", (0.01, 0.01))
    for step, checkpoint in saved.items():
        hub.upload(checkpoint.folder, tag=f"step-{step}")
        shutil.copytree(checkpoint.folder, tmp_path / "run" / "checkpoints" / checkpoint.folder.name)
    return tmp_path / "run"


@pytest.fixture
def fetch(tmp_path):
    return lambda source=REPO: fetch_checkpoint(str(source), tmp_path / "scratch")


@pytest.fixture
def refused(fetch, caplog):
    def check(source, kind, cause):
        with pytest.raises(kind, match=cause) as caught:
            fetch(source)
        assert str(caught.value).isprintable()
        assert not any(secret in str(caught.value) + caplog.text for secret in (TOKEN, SIGNATURE))

    return check


def change_header(files, change):
    header = json.loads(files["checkpoint.json"])
    change(header)
    files["checkpoint.json"] = json.dumps(header).encode()


def first_bytes(hub):
    return [first for first, _ in hub.lfs_reads]


@pytest.mark.parametrize(
    ("source", "step"), [("run", 10), ("run/checkpoints", 10), (" 'run/checkpoints/step-9/' ", 9), ("~/run", 10)]
)
def test_a_local_checkpoint_is_returned_in_place(fetch, run, hub, source, step, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    assert fetch(source).folder.samefile(run / "checkpoints" / f"step-{step}")
    assert (names_in(run.parent), hub.requests) == (["run"], [])


def test_a_repo_path_wins_over_a_repository_of_its_name(fetch, saved, tmp_path):
    Mirror(tmp_path / REPO).update(saved[9])
    assert fetch(REPO).header == saved[9].header


def test_damage_is_passed_over_among_steps_and_refused_by_name(fetch, refused, run):
    (run / "checkpoints/step-10" / WEIGHTS).write_bytes(b"")
    assert fetch("run").progress.step == 9
    refused("run/checkpoints/step-10", CheckpointError, f"{WEIGHTS} does not match its hash; resume from another")
    (run / "checkpoints/step-9/checkpoint.json").unlink()
    refused("run/checkpoints/step-9", CheckpointError, "checkpoint.json is missing")
    refused("run", CheckpointError, "every checkpoint in 'run/checkpoints' is damaged")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (" ", "is empty"),
        ("rnu", "no such folder"),
        ("run/chekpoints", "no such folder"),
        ("run/checkpoints/step-11", "no such folder"),
        ("a\nb\0", "no such folder"),
        ("x" * 5000, "no such folder"),
        ("run/checkpoints/step-9/config.json", "is a file"),
        ("empty", "holds no checkpoint"),
        ("plain", "not a hivetrain checkpoint.*--model"),
        ("owner/two--dashes", "nor a repository's OWNER/NAME"),
        ("https://huggingface.co/datasets/owner", "not that of a model"),
        (f"https://user:{TOKEN}@example.invalid/{REPO}", "not that of a model"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_source_is_named_without_asking_the_hub(refused, hub, tmp_path, source, cause):
    for name in ("empty", "plain"):
        (tmp_path / name).mkdir()
    (tmp_path / "plain/config.json").write_text("{}")
    refused(source, ConfigError, cause)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("source", "step"),
    [
        (REPO, 10),
        (f"{REPO}@step-9", 9),
        (f"{REPO}:step-9", 9),
        (f"hf://{REPO}", 10),
        (f"hf://models/{REPO}@step-9", 9),
        (f"huggingface.co/{REPO}/", 10),
        (f"https://huggingface.co/{REPO}/tree/step-9?library=transformers", 9),
    ],
)
def test_each_spelling_of_a_repository(fetch, saved, source, step):
    assert open_checkpoint(fetch(source).folder).header == saved[step].header


def test_what_was_pushed_comes_back_without_the_card_and_the_token_stays_with_the_hub(fetch, saved, hub):
    hub.history[-1].files.clear()
    HubRepo(REPO).push(saved[9])
    fetched = fetch()
    assert fetched.header == saved[9].header
    assert names_in(fetched.folder) == sorted(fetched.file_names)
    assert sorted(hub.downloads) == [(hub.history[-1].sha, name) for name in sorted(fetched.file_names)]
    assert hub.lfs_reads == [(0, None)] * 2


def test_a_private_repository_needs_a_good_token_and_a_public_one_none(fetch, refused, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN + "Revoked")
    refused(REPO, ConfigError, "HTTP 401.*a token that may read")
    monkeypatch.delenv("HF_TOKEN")
    refused(REPO, ConfigError, "if it is private run `hf auth login`")
    hub.public = True
    assert fetch().progress.step == 10


def test_a_repository_that_cannot_be_had_is_named(refused, hub, monkeypatch):
    refused("owner/other", ConfigError, "no folder, nor a repository that your token can see")
    refused(f"{REPO}@step-11", ConfigError, "has no tag 'step-11'")
    hub.faults["resolve"].append(Reply(403, headers={"X-Error-Code": "GatedRepo"}))
    refused(REPO, ConfigError, "is gated")
    for page in (b"<html>Log in to the hotel's network", {"id": REPO, "sha": "../up"}):
        hub.faults["info"].append(Reply(body=page))
        refused(REPO, CheckpointError, "named no commit")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused(REPO, ConfigError, "unset HF_HUB_OFFLINE")


def test_an_unreachable_hub_is_given_up(refused, unused_port, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{unused_port}")
    refused(REPO, CheckpointError, "cannot download owner/model.*refused")


def resize(size):
    return lambda files: change_header(files, lambda header: header["files"][WEIGHTS].update(size=size))


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        (lambda files: files.pop("checkpoint.json"), ConfigError, "not a hivetrain checkpoint.*--model"),
        (lambda files: files.update({"checkpoint.json": b"{"}), CheckpointError, "checkpoint.json is unreadable"),
        (lambda files: files.pop(WEIGHTS), CheckpointError, f"damaged on the Hub: {WEIGHTS} is missing"),
        (lambda files: files.update({WEIGHTS: files[WEIGHTS][::-1]}), CheckpointError, "does not match its hash"),
        (lambda files: files.update({WEIGHTS: files[WEIGHTS][:-1]}), CheckpointError, "does not match its hash"),
        (lambda files: files.update({WEIGHTS: files[WEIGHTS] + bytes(10**6)}), CheckpointError, "does not match"),
        (resize(-1), CheckpointError, "impossible size"),
        (resize(10**18), CheckpointError, "GB free: make room"),
        (
            lambda files: change_header(files, lambda header: header.update(format_version=99)),
            CheckpointError,
            "^owner/model has checkpoint format 99.*upgrade hivetrain",
        ),
        (
            lambda files: change_header(
                files, lambda header: header["files"].update({"../up": header["files"][WEIGHTS]})
            ),
            CheckpointError,
            "checkpoint.json is unreadable",
        ),
    ],
)
def test_a_bad_checkpoint_on_the_hub_is_named_and_cannot_fill_the_disk(refused, hub, change, kind, cause):
    change(hub.history[-1].files)
    with full_disk(200_000):
        refused(REPO, kind, cause)


def test_it_outlasts_any_number_of_drops_that_each_bring_bytes_and_reports_progress(fetch, hub, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "hivetrain")
    monkeypatch.setattr(download, "_SECONDS_BETWEEN_LINES", 0)
    hub.faults["lfs_get"].extend([Cut(1000)] * 5)
    assert open_checkpoint(fetch().folder).progress.step == 10
    assert first_bytes(hub) == [0, 1000, 2000, 3000, 4000, 5000, 0]
    assert "Downloading owner/model: 0.1 of 0.2 MB, 00:0" in caplog.text


def test_it_waits_out_a_stall_an_outage_and_a_rate_limit(fetch, hub, monkeypatch):
    monkeypatch.setattr(download, "_SILENCE_SECONDS", 0.5)
    hub.faults["info"].extend([Reply(503), Reply(429, headers={"Retry-After": 1})])
    hub.stall("lfs_get", after=1000)
    assert fetch().progress.step == 10
    assert hub.requests[2][2] - hub.requests[1][2] >= 1
    assert first_bytes(hub) == [0, 1000, 0]


def test_a_server_that_ignores_ranges_works_but_cannot_loop_for_ever(fetch, refused, hub):
    hub.serves_ranges = False
    hub.faults["lfs_get"].extend([Cut(1000)] * 3)
    refused(REPO, CheckpointError, "cannot download")
    assert open_checkpoint(fetch().folder).progress.step == 10


def test_a_full_disk_or_an_outage_keeps_what_came(fetch, refused, hub):
    with full_disk(20_000):
        refused(REPO, CheckpointError, "cannot write in .*scratch")
    hub.faults["lfs_get"].extend([Reply(503, {"error": TOKEN})] * 3)
    refused(REPO, CheckpointError, r"\(HTTP 503\): run the same command later")
    assert fetch().progress.step == 10
    assert first_bytes(hub) == [0, 20_000, 0]


def test_bytes_that_were_spoilt_here_are_fetched_again_and_an_older_commits_are_removed(fetch, hub):
    folder = fetch().folder
    (folder / WEIGHTS).write_bytes(bytes(1000))
    assert open_checkpoint(fetch().folder).progress.step == 10
    assert first_bytes(hub) == [0, 0, 1000, 0]
    (folder.parent / "hub-notes").mkdir()
    other = fetch(f"{REPO}@step-9").folder
    assert names_in(folder.parent) == [other.name, "hub-notes"]


def test_a_killed_process_is_resumed_and_needed_no_torch(fetch, hub, tmp_path):
    script = (
        "import pathlib, sys; sys.modules.update(torch=None, transformers=None);"
        "from hivetrain.checkpoints.source import fetch_checkpoint;"
        "fetch_checkpoint(sys.argv[1], pathlib.Path(sys.argv[2]))"
    )
    hub.stall("lfs_get", after=5000)
    environment = {**os.environ, "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
    with subprocess.Popen(
        [sys.executable, "-c", script, REPO, tmp_path / "scratch"], cwd=ROOT, env=environment
    ) as first:
        try:
            wait_until(lambda: [path.stat().st_size for path in tmp_path.glob(f"scratch/*/{WEIGHTS}")] == [5000])
        finally:
            first.kill()
    assert open_checkpoint(fetch().folder).progress.step == 10
    assert first_bytes(hub) == [0, 5000, 0]
    assert [name for _, name in hub.downloads].count("config.json") == 1
