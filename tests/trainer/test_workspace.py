import pytest

from hivetrain.errors import ConfigError
from hivetrain.trainer.workspace import open_workspace


def test_without_a_folder_nothing_is_shared_or_kept():
    with open_workspace(None) as first, open_workspace(None) as second:
        assert first.files.is_dir() and first.files != second.files
        assert first.identity is None
    assert not first.files.exists()


def test_a_folder_serves_one_trainer_at_a_time(tmp_path):
    with open_workspace(tmp_path) as first, pytest.raises(ConfigError, match="another trainer"):
        open_workspace(tmp_path).__enter__()
    with open_workspace(tmp_path) as later:
        assert later == first


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="choose another --output_dir"):
        open_workspace(tmp_path / "file" / "folder").__enter__()
