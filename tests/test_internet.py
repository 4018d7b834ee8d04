"""The test networks do what the tests on them assume."""

import contextlib
import ipaddress
import os
import socket
import subprocess

import pytest

from tests.support.internet import Internet

OPEN, CLOSED = 4000, 4001


@pytest.fixture
def listen():
    with contextlib.ExitStack() as sockets:

        def start(host, port=OPEN):
            with host.entered():
                return sockets.enter_context(socket.create_server(("0.0.0.0", port)))

        yield start


def dial(host, ip, port=OPEN, timeout=5):
    with host.entered():
        socket.create_connection((ip, port), timeout).close()


def assert_silent(host, ip, port=OPEN):
    with pytest.raises(TimeoutError):
        dial(host, ip, port, timeout=0.2)


def test_a_nat_masquerades_and_lets_in_only_the_forwarded_port(internet, listen):
    server, home = internet.public_host(), internet.host_behind_nat(forwarded_port=OPEN)
    silent = internet.host_behind_nat(drops_unsolicited=True)
    assert [ipaddress.ip_address(ip).is_global for ip in (server.ip, home.public_ip, home.ip)] == [True, True, False]
    listener = listen(server)
    for host in (home, silent):
        listen(host, OPEN), listen(host, CLOSED)
        dial(host, server.ip)
        connection, (seen_as, _) = listener.accept()
        connection.close()
        assert seen_as == host.public_ip

    dial(server, home.public_ip, OPEN)
    with pytest.raises(ConnectionRefusedError):
        dial(server, home.public_ip, CLOSED)
    with pytest.raises(OSError, match="unreachable"):
        dial(server, home.ip)
    assert_silent(server, silent.public_ip)


def test_partitions_and_drops_are_silent_and_heal(internet, listen):
    left, right, bystander = internet.host_behind_nat(), internet.public_host(), internet.public_host()
    listen(right), listen(bystander)
    internet.partition(left, [right])
    assert_silent(left, right.ip)
    assert_silent(right, left.public_ip)
    dial(left, bystander.ip), dial(bystander, right.ip)
    internet.drop(bystander)
    assert_silent(left, bystander.ip)
    assert_silent(bystander, right.ip)
    internet.heal()
    dial(left, right.ip), dial(left, bystander.ip)


@pytest.mark.usefixtures("internet")
def test_processes_see_only_their_host_and_nothing_is_left():
    before = os.readlink("/proc/thread-self/ns/net")
    with Internet() as network:
        host = network.public_host()
        host.add_private_interface()
        command = ["ip", "-4", "-brief", "address"]
        with host.entered():
            listing = subprocess.check_output(command, text=True)
        assert subprocess.check_output([*host.prefix, *command], text=True) == listing
        assert {line.split()[-1] for line in listing.splitlines()} == {"127.0.0.1/8", f"{host.ip}/24", "172.17.0.1/16"}
    assert os.readlink("/proc/thread-self/ns/net") == before
    assert host.namespace.name not in os.listdir("/run/netns")
