"""Which names a peer may take, and that they are shown as they were given."""

import html

import pytest

from benchmarks.dashboard import overview_of
from hivetrain.checkpoints.card import model_card
from hivetrain.checkpoints.header import Progress
from hivetrain.cli import terminal
from hivetrain.cli.status_text import describe_run
from hivetrain.config.peer import PeerSettings
from hivetrain.display import as_cell
from hivetrain.errors import ConfigError
from hivetrain.protocol.overview import PeerView
from hivetrain.protocol.wire import printable
from tests.support.names import NAMES


def everywhere(name):
    """The name as the leader, a log, the status, a CSV file and the model card give it."""
    run = overview_of(1, 0, peers=(PeerView(peer="Qm", name=name, state="training"),))
    progress = Progress(run_id="run", step=1, commit_hash="12", loss=2, contributors={"Qm": 1}, names={"Qm": name})
    card = html.unescape(model_card(progress, []))
    return [printable(name), terminal.printable(name), describe_run(run), as_cell(name), card]


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_a_name_in_any_script_is_taken_and_shown_unchanged(name):
    assert PeerSettings.parse({"name": name}).name == name
    assert all(name in text for text in everywhere(name))


@pytest.mark.parametrize("character", "\0\t\r\x1b\x7f\x85\x9b\u2028\u2029\u202a\u202d\u202e\u2066\u2067\u2069", ids=ord)
def test_a_control_character_or_an_override_is_refused_and_never_shown(character):
    with pytest.raises(ConfigError, match="control character"):
        PeerSettings.parse({"name": f"a{character}b"})
    assert not any(character in text for text in everywhere(f"a{character}b"))
