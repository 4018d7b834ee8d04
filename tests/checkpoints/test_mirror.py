import json

import pytest

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.checkpoints.mirror import Mirror
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.errors import CheckpointError, ConfigError
from tests.support.checkpoints import Training, full_disk, names_in


@pytest.fixture
def checkpoints(tmp_path):
    training, store = Training(), CheckpointStore(tmp_path / "checkpoints", keep=2)
    return [training.train_and_save(store, step) for step in (1, 2)]


def test_holds_the_newest_and_keeps_the_users_files(tmp_path, checkpoints):
    folder = tmp_path / "repo"
    (folder / ".git").mkdir(parents=True)
    theirs = {"README.md": "my notes", ".git/HEAD": "ref", "config.json": "mine", "config.json.backup": "older"}
    for name, text in theirs.items():
        (folder / name).write_text(text)

    for checkpoint in checkpoints:
        Mirror(folder).update(checkpoint)
        assert open_checkpoint(folder).header == checkpoint.header

    theirs["config.json.backup.2"] = theirs.pop("config.json")
    assert {name: (folder / name).read_text() for name in theirs} == theirs
    extras = [".git", "README.md", "config.json.backup", "config.json.backup.2"]
    assert names_in(folder) == sorted([*checkpoints[1].file_names, *extras])


def test_another_runs_checkpoint_is_kept(tmp_path, checkpoints):
    mirror = Mirror(tmp_path / "repo")
    mirror.update(checkpoints[0])
    header = mirror.folder / "checkpoint.json"
    stored = json.loads(header.read_text())
    stored["progress"]["lineage"] = "another"
    header.write_text(json.dumps(stored))
    mirror.update(checkpoints[1])
    kept, original = mirror.folder / "model.safetensors.backup", checkpoints[0].folder / "model.safetensors"
    assert kept.read_bytes() == original.read_bytes()


def test_a_full_disk_leaves_the_last_copy_whole(tmp_path, checkpoints):
    mirror = Mirror(tmp_path / "repo")
    mirror.update(checkpoints[0])
    room_for_weights_only = checkpoints[1].header.files["model.safetensors"].size
    with pytest.raises(CheckpointError, match="cannot copy step 2"), full_disk(room_for_weights_only):
        mirror.update(checkpoints[1])
    assert open_checkpoint(mirror.folder).progress.step == 1
    assert names_in(mirror.folder) == sorted(checkpoints[0].file_names)


def test_a_file_is_refused(tmp_path):
    (tmp_path / "repo").write_text("mine")
    with pytest.raises(ConfigError, match="--repo_path"):
        Mirror(tmp_path / "repo")
    assert (tmp_path / "repo").read_text() == "mine"
