import json

import pytest

from hivetrain.config.peer import PeerSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.errors import CheckpointError, ConfigError


@pytest.fixture
def used(tmp_path):
    with RunFolder(tmp_path, "run") as folder:
        folder.remember(["/ip4/127.0.0.1/tcp/4001", "/ip6/::1/tcp/4002", "/ip4/127.0.0.1/udp/4003/quic"])
    return tmp_path


def enter(*arguments):
    with RunFolder(*arguments):
        pass


def test_a_second_coordinator_is_refused_until_the_first_ends(tmp_path):
    with RunFolder(tmp_path, "run"), pytest.raises(ConfigError, match="another coordinator"):
        enter(tmp_path, "run")
    enter(tmp_path, "run")


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("/ip4/127.0.0.1/tcp/0", "/ip4/127.0.0.1/tcp/4001"),
        ("/ip6/::1/tcp/0", "/ip6/::1/tcp/4002"),
        ("/ip4/127.0.0.1/udp/0/quic", "/ip4/127.0.0.1/udp/4003/quic"),
        ("/ip4/0.0.0.0/tcp/0", "/ip4/0.0.0.0/tcp/4001"),
        ("/ip4/127.0.0.1/tcp/5000", "/ip4/127.0.0.1/tcp/5000"),
    ],
)
def test_a_restart_takes_the_last_port_unless_one_is_named(used, asked, given):
    with RunFolder(used, "run") as folder:
        settings = folder.at_same_address(PeerSettings(host_maddrs=[asked]))
    assert settings.host_maddrs == [given]
    assert settings.identity_path == used / "identity.key"


def test_the_users_own_identity_wins(used):
    with RunFolder(used, "run") as folder:
        assert folder.at_same_address(PeerSettings(identity_path=used / "mine")).identity_path == used / "mine"


def test_another_run_or_a_monitor_is_refused(used):
    with pytest.raises(ConfigError, match="holds the run 'run', not 'other'"):
        enter(used, "other")
    with pytest.raises(ConfigError, match="made without --monitor_only"):
        enter(used, "run", True)
    enter(used, "run")


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"format_version": 2}), "upgrade"), ("{", "unreadable")])
def test_a_newer_or_broken_record_is_refused_and_kept(used, text, message):
    (used / "coordinator.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        enter(used, "run")
    assert (used / "coordinator.json").read_text() == text


def test_a_path_through_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot use --output_dir"):
        enter(tmp_path / "file" / "run", "run")
