"""Peers that start in the wrong order, slowly, or not at all."""

import importlib.util
import logging
import signal
import socket
import sys
import threading
import time
from importlib.resources import files

import psutil
import pytest

from hivetrain.config.addresses import without_secret
from hivetrain.errors import HivetrainError, NetworkError
from hivetrain.transport.libp2p import daemon
from tests.support.swarm import Swarm, assert_identical, build_model, wait_until

STRANGER = "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


@pytest.fixture
def replace_daemon(monkeypatch, tmp_path):
    """Make hivemind's package hold another `p2pd`."""

    def replace(content, mode=0o755):
        (tmp_path / "__init__.py").touch()
        (tmp_path / "p2pd").write_bytes(content)
        (tmp_path / "p2pd").chmod(mode)
        spec = importlib.util.spec_from_file_location("hivemind.hivemind_cli", tmp_path / "__init__.py")
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))

    return replace


@pytest.fixture
def new_processes():
    before = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - before


def real_daemon():
    return files("hivemind.hivemind_cli") / "p2pd"


def slow_daemon(key_path, seconds):
    """The real daemon, which first sleeps if it is given that key."""
    return (
        f"#!{sys.executable}\nimport os, sys, time\n"
        f"time.sleep({seconds} * any({str(key_path)!r} in word for word in sys.argv))\n"
        f"os.execv({str(real_daemon())!r}, sys.argv)\n"
    ).encode()


@pytest.mark.parametrize(
    ("build", "mode", "cause"),
    [
        (lambda real: real, 0o644, "Permission denied"),
        (lambda real: real[:18] + b"\x16\0" + real[20:], 0o755, "Exec format error"),
        (lambda real: real[:100_000], 0o755, "did not start"),
    ],
    ids=["not executable", "for another processor", "cut short"],
)
def test_a_daemon_that_cannot_run_is_one_line(swarm, replace_daemon, new_processes, build, mode, cause):
    replace_daemon(build(real_daemon().read_bytes()), mode)
    with pytest.raises(HivetrainError, match=f"(?=.*{cause}).*hivemind") as caught:
        swarm.add()
    assert str(caught.value).isprintable()
    assert not new_processes()


def test_a_port_that_is_taken_just_before_the_daemon_binds_it_is_chosen_again(swarm, monkeypatch):
    choose = daemon._with_ports
    with socket.create_server(("127.0.0.1", 0)) as thief:
        taken = [[f"/ip4/127.0.0.1/tcp/{thief.getsockname()[1]}"]]
        monkeypatch.setattr(daemon, "_with_ports", lambda maddrs: taken.pop() if taken else choose(maddrs))
        swarm.add()
    swarm.add()
    assert not taken
    assert_identical(swarm.trainers)


def test_a_trainer_waits_for_a_founder_whose_daemon_needs_20_s_beside_a_dead_address(
    swarm, replace_daemon, new_processes, unused_port, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "hivetrain")
    key = tmp_path / "founder.key"
    with Swarm() as earlier:
        (address,) = earlier.add(identity_path=key).opt.addresses
    founder = {"identity_path": key, "host_maddrs": [address.partition("/p2p/")[0]], "max_steps": 2, "min_peers": 2}
    dead = f"/ip4/127.0.0.1/tcp/{unused_port}/p2p/{STRANGER}"
    replace_daemon(slow_daemon(key, 20))

    # Two tries that fail: one gives up on its addresses, and one is interrupted while its daemon starts.
    with pytest.raises(NetworkError, match=f"{STRANGER}: nobody listens.*nor through.*nobody listens"):
        swarm.add(initial_peers=[dead, address], join_timeout=0.3)
    assert not new_processes()
    interrupt = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        swarm.add(**founder)
    assert not new_processes()

    caplog.clear()
    model = build_model(1)
    joining = swarm.start(lambda: swarm.add(model, initial_peers=[dead, address]))
    wait_until(lambda: f"No answer from {without_secret(address)}" in caplog.text)
    started = time.monotonic()
    swarm.add(**founder)
    assert time.monotonic() - started > 20
    joining.result()
    swarm.train()
    assert_identical(swarm.trainers)
    assert caplog.text.count("No answer from") == 2
