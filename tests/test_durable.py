import pytest

from hivetrain.durable import replacing


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


@pytest.mark.parametrize("flush", [True, False])
def test_the_new_content_appears_only_when_it_is_whole(path, flush):
    with replacing(path, flush=flush) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_only_the_old_file(path, failure):
    with pytest.raises(failure), replacing(path) as partial:
        partial.write_text("ne")
        raise failure
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_link_replaces_a_link_although_a_killed_process_left_one_behind(tmp_path):
    (link := tmp_path / "best").symlink_to("first")
    (tmp_path / ".best.partial").symlink_to("second")
    with replacing(link, flush=False) as partial:
        partial.symlink_to("third")
    assert link.readlink().name == "third"
    assert list(tmp_path.iterdir()) == [link]
