import errno
import socket
from contextlib import closing

import pytest

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import ConfigError, NetworkError
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.libp2p import daemon
from hivetrain.transport.libp2p.key_file import KeyFile, read_identity
from tests.support.swarm import LOOPBACK


def peer(**settings):
    return Peer(PeerSettings.parse({"host_maddrs": LOOPBACK, **settings}))


def test_a_stream_that_the_daemon_opens_and_never_describes_is_no_error(caplog):
    with peer() as running, socket.socket(socket.AF_UNIX) as as_the_daemon:
        as_the_daemon.settimeout(30)
        as_the_daemon.connect(str(running.node.p2p._client_listen_maddr).removeprefix("/unix"))
        as_the_daemon.shutdown(socket.SHUT_WR)
        assert as_the_daemon.recv(1) == b""
    assert "Unhandled exception" not in caplog.text


def test_a_new_key_is_private_and_gives_the_daemons_peer_id(tmp_path):
    path = tmp_path / "keys" / "identity.key"
    with peer(identity_path=path) as running:
        assert running.node.p2p.peer_id.to_base58() == running.peer_id
    assert path.stat().st_mode & 0o077 == 0
    assert list(path.parent.iterdir()) == [path]


def test_a_key_that_hivemind_made_keeps_its_peer_id(tmp_path):
    from hivemind.p2p import P2P, PeerID

    P2P.generate_identity(str(path := tmp_path / "key"))
    with peer(identity_path=path) as running:
        assert running.peer_id == PeerID.from_identity(path.read_bytes()).to_base58()


@pytest.mark.parametrize(("length", "cause"), [(0, "is empty"), (300, "is not a whole")])
def test_a_damaged_key_is_named_and_left_alone(tmp_path, length, cause):
    KeyFile(path := tmp_path / "key").close()
    path.write_bytes(damaged := path.read_bytes()[:length])
    with pytest.raises(ConfigError, match=f"{path} {cause}"):
        KeyFile(path)
    assert path.read_bytes() == damaged


def test_a_taken_port_is_named_and_is_free_at_once_after_close():
    with peer() as first, pytest.raises(ConfigError, match="already in use"):
        peer(host_maddrs=first.listen_maddrs)
    with peer(host_maddrs=first.listen_maddrs) as second:
        assert second.listen_maddrs == first.listen_maddrs


def test_address_announces_the_port_that_was_chosen():
    with peer(address="localhost") as running:
        port = running.listen_maddrs[0].rsplit("/", 1)[1]
        assert running.addresses == [f"/dns/localhost/tcp/{port}/p2p/{running.peer_id}"]


def test_a_daemon_that_cannot_run_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr(daemon, "files", lambda package: tmp_path)
    with pytest.raises(NetworkError, match=r"did not start \(.*p2pd"):
        peer()


def test_a_key_is_made_on_a_file_system_without_links(tmp_path, monkeypatch):
    def no_links(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("os.link", no_links)
    with closing(KeyFile(tmp_path / "key")) as key:
        assert read_identity(tmp_path / "key").peer_id == key.identity.peer_id
