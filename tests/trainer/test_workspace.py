import os

import pytest

from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.trainer.workspace import open_workspace

ADDRESS = "/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


def workspace(**settings):
    return open_workspace(TrainerArguments.parse({"initial_peers": ADDRESS, **settings}))


def test_two_trainers_with_the_same_command_differ_and_each_comes_back_to_its_folder():
    with workspace() as first:
        with workspace() as second:
            assert first.identity != second.identity
        with workspace() as restarted:
            assert restarted == second


def test_with_no_home_to_write_in_it_says_so_and_keeps_nothing(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with workspace() as temporary:
        assert temporary.files.is_dir()
    assert not temporary.files.exists()
    assert "pass --output_dir" in caplog.text


def test_a_folder_serves_one_trainer_at_a_time(tmp_path):
    with workspace(output_dir=tmp_path) as first, pytest.raises(ConfigError, match="another trainer"):
        workspace(output_dir=tmp_path).__enter__()
    with workspace(output_dir=tmp_path) as later:
        assert later == first


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"--output_dir .* name a folder that you can write in"):
        workspace(output_dir=tmp_path / "file" / "folder").__enter__()


def test_only_the_last_few_other_runs_keep_their_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for age in range(4):
        (old := tmp_path / "hivetrain" / f"run{age}-1" / "downloads").mkdir(parents=True)
        for name in ("trainer.lock", "trainer.key"):
            old.with_name(name).touch()
            os.utime(old.with_name(name), (100 - age, 100 - age))
    with workspace():
        assert sorted(path.parent.name for path in tmp_path.glob("*/run*/downloads")) == ["run0-1", "run1-1"]
    assert len(list(tmp_path.glob("*/run*/trainer.key"))) == 4
