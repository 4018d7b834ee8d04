"""Network namespaces and the cables between them, for benchmarks and tests. Needs root and iproute2."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys


def why_no_namespaces() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need iproute2"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this machine does not allow network namespaces"
    return None


class Namespace:
    """Starts with loopback alone, and is removed when `stack` closes. It can be cabled only to another namespace."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.name = f"hivetrain-{os.getpid()}-{secrets.token_hex(4)}"
        # Put this before a command to run it here.
        self.prefix = ["ip", "netns", "exec", self.name]
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name], check=True)
        self.run("ip link set lo up")

    def run(self, command: str) -> None:
        subprocess.run([*self.prefix, *command.split()], check=True, stdout=subprocess.DEVNULL)

    def set_ipv4(self, setting: str, value: int) -> None:
        """A sysctl below net/ipv4, set without the `sysctl` command, which small images lack."""
        subprocess.run([*self.prefix, "sh", "-c", f"echo {value} > /proc/sys/net/ipv4/{setting}"], check=True)

    def cable(self, port: str, other: "Namespace", subnet: str, mbits: float | None = None) -> None:
        """Join `port` here, at `subnet`.1, to eth0 of `other`, at `subnet`.2. The rate holds in both directions."""
        self.run(f"ip link add {port} type veth peer name eth0 netns {other.name}")
        for namespace, device, last in ((self, port, 1), (other, "eth0", 2)):
            namespace.run(f"ip address add {subnet}.{last}/24 dev {device}")
            namespace.run(f"ip link set {device} up")
            if mbits is not None:
                # A fast link must pass whole 64 kB segments, or cutting them up costs more CPU than there is.
                burst = max(32, round(mbits / 4))
                namespace.run(f"tc qdisc add dev {device} root tbf rate {mbits}mbit burst {burst}kb latency 50ms")
