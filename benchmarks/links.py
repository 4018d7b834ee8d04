"""Hosts in network namespaces, behind links of limited bandwidth and long round trips. Needs root and iproute2.

Each host has a veth to a router namespace, with `tbf` on both ends. The router sends every packet through a TUN
device, where this module's process holds it for half a round trip; that needs no `netem` in the kernel. The device
takes segmentation offload, so TCP sees a 1,500-byte MTU while the delay costs little CPU.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.namespaces import Namespace, why_no_namespaces

ROUND_TRIP_SECONDS = 0.040

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER = 0x0001 | 0x1000 | 0x4000
_CHECKSUM_AND_TSO4 = 0x01 | 0x02


class Host(NamedTuple):
    namespace: str | None
    ip: str
    router: str | None = None

    def set_dropped(self, dropped: bool) -> None:
        """Have the router discard every packet to and from this host, without a word, or stop that."""
        for way in ("from", "to"):
            rule = ["add" if dropped else "delete", way, self.ip, "priority", "1", "blackhole"]
            subprocess.run(["ip", "-netns", str(self.router), "rule", *rule], check=True)


def why_unavailable() -> str | None:
    return why_no_namespaces() or (None if os.path.exists("/dev/net/tun") else "shaped links need /dev/net/tun")


@contextlib.contextmanager
def shaped_network(mbits: Sequence[float], round_trip: float = ROUND_TRIP_SECONDS) -> Iterator[list[Host]]:
    """One host for each rate, which holds in both directions. No packet can leave the namespaces."""
    with contextlib.ExitStack() as stack:
        router = Namespace(stack)
        for setting, value in (("ip_forward", 1), ("conf/all/rp_filter", 0), ("conf/default/rp_filter", 0)):
            router.set_ipv4(setting, value)
        command = [*router.prefix, sys.executable, "-m", __name__, str(round_trip)]
        delay = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE))
        stack.callback(delay.kill)
        assert delay.stdout is not None
        delay.stdout.readline()
        router.run("ip link set delay up txqueuelen 10000")
        router.run("ip route add default dev delay table 100")
        hosts = []
        for index, rate in enumerate(mbits):
            host = Namespace(stack)
            router.cable(f"port{index}", host, f"10.77.{index}", rate)
            host.run(f"ip route add 10.77.0.0/16 via 10.77.{index}.1")
            router.run(f"ip rule add iif port{index} table 100")
            hosts.append(Host(host.name, f"10.77.{index}.2", router.name))
        yield hosts


@contextlib.contextmanager
def own_loopback() -> Iterator[Host]:
    """A host whose loopback carries nothing else, in packets as small as Ethernet's, so that its counters are true."""
    with contextlib.ExitStack() as stack:
        host = Namespace(stack)
        host.run("ip link set lo mtu 1500 gso_max_segs 1")
        yield Host(host.name, "127.0.0.1")


def _delay_packets(round_trip: float) -> None:
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", b"delay", _TUN_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tun, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO4)
    # A wire does not wait for a free core.
    os.nice(-20)
    print("ready", flush=True)
    held: deque[tuple[float, bytes]] = deque()
    while True:
        if held:
            time.sleep(0.001)
        else:
            select.select([tun], [], [])
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            while True:
                # A packet waits half a turn of this loop to be read, and half a turn to be written.
                held.append((now + round_trip / 2 - 0.001, os.read(tun, 70000)))
        while held and held[0][0] <= now:
            os.write(tun, held.popleft()[1])


if __name__ == "__main__":
    _delay_packets(float(sys.argv[1]))
