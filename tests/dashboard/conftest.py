import contextlib

import pytest

from tests.dashboard.staging import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Makes Stages on one folder, and closes them at the end."""
    monkeypatch.setattr("hivetrain.dashboard.recorder._LEAST_PAUSE", 0.05)
    monkeypatch.setattr("hivetrain.dashboard.service._LAST_LOOK_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Stage(tmp_path / "dashboard", **options))
