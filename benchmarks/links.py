"""Hosts in network namespaces, behind links of limited bandwidth and long round trips. Needs root and iproute2.

Each host has a veth to a router namespace, with `tbf` on both ends. The router sends every packet through a TUN
device, where this module's process holds it for half a round trip; that needs no `netem` in the kernel. The device
takes segmentation offload, so TCP sees a 1,500-byte MTU while the delay costs little CPU.
"""

import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

ROUND_TRIP_SECONDS = 0.040

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER = 0x0001 | 0x1000 | 0x4000
_CHECKSUM_AND_TSO4 = 0x01 | 0x02


class Host(NamedTuple):
    namespace: str | None
    ip: str


def why_unavailable() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0:
        return "shaped links need root on Linux"
    if not (shutil.which("ip") and shutil.which("tc") and os.path.exists("/dev/net/tun")):
        return "shaped links need iproute2 and /dev/net/tun"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this machine does not allow network namespaces"
    return None


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def shaped_network(mbits: Sequence[float]) -> Iterator[list[Host]]:
    """One host for each rate, which holds in both directions. No packet can leave the namespaces."""
    router = f"hivetrain-{os.getpid()}"
    hosts = [Host(f"{router}-{index}", f"10.77.{index}.2") for index in range(len(mbits))]
    with contextlib.ExitStack() as stack:
        for namespace in (router, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
            _run(f"ip -n {namespace} link set lo up")
        settings = "ip_forward=1", "conf.all.rp_filter=0", "conf.default.rp_filter=0"
        _run(f"ip netns exec {router} sysctl " + " ".join(f"net.ipv4.{setting}" for setting in settings))
        delay = subprocess.Popen(["ip", "netns", "exec", router, sys.executable, __file__], stdout=subprocess.PIPE)
        stack.enter_context(delay)
        stack.callback(delay.kill)
        assert delay.stdout is not None
        delay.stdout.readline()
        _run(f"ip -n {router} link set delay up txqueuelen 10000")
        _run(f"ip -n {router} route add default dev delay table 100")
        for index, (host, rate) in enumerate(zip(hosts, mbits, strict=True)):
            _run(f"ip -n {router} link add port{index} type veth peer name eth0 netns {host.namespace}")
            for namespace, device, last in ((router, f"port{index}", 1), (host.namespace, "eth0", 2)):
                _run(f"ip -n {namespace} address add 10.77.{index}.{last}/24 dev {device}")
                _run(f"ip -n {namespace} link set {device} up")
                _run(f"tc -n {namespace} qdisc add dev {device} root tbf rate {rate}mbit burst 32kb latency 50ms")
            _run(f"ip -n {host.namespace} route add 10.77.0.0/16 via 10.77.{index}.1")
            _run(f"ip -n {router} rule add iif port{index} table 100")
        yield hosts


def _delay_packets() -> None:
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
                held.append((now + ROUND_TRIP_SECONDS / 2 - 0.001, os.read(tun, 70000)))
        while held and held[0][0] <= now:
            os.write(tun, held.popleft()[1])


if __name__ == "__main__":
    _delay_packets()
