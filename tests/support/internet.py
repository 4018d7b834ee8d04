"""A small internet in network namespaces: public hosts, homes behind NAT, slow links and lost packets.

Every host hangs off one backbone router. No interface leads out of the namespaces, so the public addresses are
nobody's real ones.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import subprocess
from dataclasses import dataclass

from benchmarks.namespaces import Namespace, why_no_namespaces

_CLONE_NEWNET = 0x40000000

_BACKBONE_RULES = "table ip faults { chain lost { type filter hook forward priority 0; }; }"
# On a home's router, eth0 faces the backbone.
_NAT_RULES = """
table ip home {
    chain outbound { type nat hook postrouting priority 100; oifname eth0 masquerade; }
    chain forwarded { type nat hook prerouting priority -100; }
    chain own { type filter hook input priority 0; }
    chain inbound {
        type filter hook forward priority 0; policy drop;
        iifname lan accept; ct state established,related accept; ct status dnat accept;
    }
}
"""


@functools.cache
def why_unavailable():
    if reason := why_no_namespaces():
        return reason
    if not shutil.which("nft"):
        return "a NAT needs nftables"
    if subprocess.run(
        ["unshare", "--net", "nft", "-f", "-"], input=_NAT_RULES.encode(), capture_output=True
    ).returncode:
        return "this kernel has no NAT in nftables"
    return None


@dataclass(frozen=True)
class Host:
    namespace: Namespace
    # The address on its own interface, and the one that others see. They differ behind NAT.
    ip: str
    public_ip: str

    @property
    def prefix(self):
        """Put this before a command to run it on this host. The process keeps its id, so signals reach it."""
        return self.namespace.prefix

    def enter(self):
        """Move the calling thread here. The sockets, threads and processes that it then makes stay here."""
        with open(f"/run/netns/{self.namespace.name}") as here:
            _set_namespace(here)

    @contextlib.contextmanager
    def entered(self):
        with open("/proc/thread-self/ns/net") as home:
            self.enter()
            try:
                yield self
            finally:
                _set_namespace(home)

    def add_private_interface(self, ip="172.17.0.1"):
        """An address that leads nowhere, as Docker's bridge has."""
        self.namespace.run("ip link add docker0 type veth peer name container0")
        self.namespace.run(f"ip address add {ip}/16 dev docker0")
        for device in ("docker0", "container0"):
            self.namespace.run(f"ip link set {device} up")


class Internet(contextlib.ExitStack):
    """Leaving the block removes every namespace. Stop the processes in them first."""

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._numbers = itertools.count(1)
            self._backbone = self._router(_BACKBONE_RULES)
            on_failure.pop_all()
        return self

    def public_host(self, mbits=None):
        """A host at 11.77.N.2. `mbits` limits its link in each direction."""
        namespace = Namespace(self)
        ip = _plug(namespace, self._backbone, f"11.77.{next(self._numbers)}", mbits)
        return Host(namespace, ip, ip)

    def host_behind_nat(self, mbits=None, forwarded_port=None, drops_unsolicited=False):
        """A host at 192.168.N.2, whose router is 11.77.N.2. The router refuses strangers, or else ignores them."""
        number, router, namespace = next(self._numbers), self._router(_NAT_RULES), Namespace(self)
        public_ip = _plug(router, self._backbone, f"11.77.{number}", mbits)
        ip = _plug(namespace, router, f"192.168.{number}", port="lan")
        if forwarded_port is not None:
            for protocol in ("tcp", "udp"):
                _nft(router, f"add rule ip home forwarded iifname eth0 {protocol} dport {forwarded_port} dnat to {ip}")
        if drops_unsolicited:
            _nft(router, "add rule ip home own iifname eth0 ct state new drop")
        return Host(namespace, ip, public_ip)

    def partition(self, one_side, other_side):
        """Silently discard the packets between two hosts, or two lists of hosts."""
        sides = [[side] if isinstance(side, Host) else side for side in (one_side, other_side)]
        one, other = (", ".join(host.public_ip for host in side) for side in sides)
        self._discard(f"ip saddr {{ {one} }} ip daddr {{ {other} }}", f"ip saddr {{ {other} }} ip daddr {{ {one} }}")

    def drop(self, host):
        """Silently discard every packet to or from `host`."""
        self._discard(f"ip saddr {host.public_ip}", f"ip daddr {host.public_ip}")

    def heal(self):
        """Undo every `partition` and `drop`."""
        _nft(self._backbone, "flush chain ip faults lost")

    def _discard(self, *matches):
        _nft(self._backbone, "\n".join(f"add rule ip faults lost {match} drop" for match in matches))

    def _router(self, rules):
        router = Namespace(self)
        router.set_ipv4("ip_forward", 1)
        _nft(router, rules)
        return router


def _plug(namespace, router, subnet, mbits=None, port=None):
    router.cable(port or f"to{subnet}", namespace, subnet, mbits)
    namespace.run(f"ip route add default via {subnet}.1")
    return f"{subnet}.2"


def _nft(namespace, rules):
    subprocess.run([*namespace.prefix, "nft", "-f", "-"], input=rules + "\n", text=True, check=True)


def _set_namespace(file):
    # Python has os.setns only from 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
