import re
from pathlib import Path

import pytest

from hivetrain.cli.commands import _COMMANDS
from hivetrain.config.arguments import BaselineArguments, CoordinatorArguments, TrainerArguments
from hivetrain.config.common import common_settings
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import ConfigError

ROOT = Path(__file__).parents[2]
COMMANDS = [command for command, _ in _COMMANDS.values()] + [BaselineArguments]


@pytest.fixture
def help_of(capsys):
    def read(command, flag):
        with pytest.raises(SystemExit) as caught:
            parse_arguments(command, [flag])
        assert caught.value.code == 0
        return capsys.readouterr().out

    return read


def settings_in(text):
    flags = re.findall(r"^  --(\w+)", text, re.M)
    return [name for name in flags if name not in ("help_all", "config", "baseline")]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_at_most_a_dozen_settings_and_all_that_are_required(command, help_of):
    text = help_of(command, "--help")
    shown = settings_in(text)
    assert shown == list(common_settings(command)) and len(shown) <= 12
    assert {name for name, field in command.model_fields.items() if field.is_required()} <= set(shown)
    hidden = len(command.model_fields) - len(shown)
    assert f"the other {hidden} settings" in text if hidden else "--help_all" not in text


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_shows_each_setting_once_and_the_common_ones_first(command, help_of):
    shown, common = settings_in(help_of(command, "--help-all")), list(common_settings(command))
    assert sorted(shown) == sorted(command.model_fields)
    assert shown[: len(common)] == common


def test_a_misspelt_flag_is_matched_with_settings_that_help_leaves_out():
    with pytest.raises(ConfigError, match="did you mean --weight_decay"):
        parse_arguments(CoordinatorArguments, ["--weight_dekay=0"])


def test_the_docs_lead_with_the_settings_that_help_shows():
    first_section = (ROOT / "docs/settings.md").read_text().split("\n## ")[1]
    documented = re.findall(r"^\| `(\w+)`", first_section, re.M)
    assert documented == [*common_settings(CoordinatorArguments), *common_settings(TrainerArguments)]
