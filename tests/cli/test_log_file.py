import logging

import pytest

from hivetrain.cli.terminal import log_to_file
from hivetrain.config.loggers import LogFileSettings
from hivetrain.errors import ConfigError


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setattr(root := logging.getLogger(), "handlers", [])
    yield root
    for handler in root.handlers:
        handler.close()


def test_it_rotates_and_keeps_neither_tokens_nor_escapes(tmp_path, root):
    log_to_file(LogFileSettings(log_file=tmp_path / "a.log", log_file_mb=0.001, log_files_kept=2))
    for number in range(100):
        root.warning("line %d of \x1b[31m hivetrain1_secret", number)
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["a.log", "a.log.1", "a.log.2"]
    assert all(file.stat().st_size <= 1000 for file in files)
    assert files[0].read_text().endswith("warning: line 99 of \\x1b[31m <token>\n")


def test_a_full_disk_is_one_warning_and_a_wrong_path_an_error(tmp_path, root, capsys):
    with pytest.raises(ConfigError, match="cannot write --log_file"):
        log_to_file(LogFileSettings(log_file=tmp_path))
    log_to_file(LogFileSettings(log_file="/dev/full"))
    root.warning("one")
    root.warning("two")
    root.handlers[-1].stream = None
    assert capsys.readouterr().err.count("\n") == 1
