"""Starts hivemind's libp2p daemon so that it ignores the terminal's interrupts and dies with this process."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import ConfigError, NetworkError
from hivetrain.protocol.limits import MAX_MEMBERS

logger = logging.getLogger(__name__)

_STARTUP_SECONDS = 60

# `P2P.create` leaves the daemon in our process group, and it outlives a killed parent. Here a shell in a session
# of its own waits on a pipe from this process; a line, or the pipe's end, stops the daemon and removes its folder.
_SUPERVISOR = """
folder=$1; shift
"$@" </dev/null &
exec >/dev/null 2>&1
read -r line
kill -9 $!; wait; rm -rf "$folder"
"""


class PortTakenError(NetworkError):
    """Something took a port between its being found free and the daemon's binding it."""


def is_loopback(maddr: str) -> bool:
    kind, host, *_ = *maddr.split("/")[1:3], ""
    try:
        return ipaddress.ip_address(host).is_loopback if kind in ("ip4", "ip6") else host == "localhost"
    except ValueError:
        return False


class Daemon:
    """The daemon's process. `folder` is private to it, and is removed when it stops."""

    def __init__(
        self,
        settings: PeerSettings,
        key_path: Path,
        folder: Path,
        on_death: Callable[[str], None],
        relays: Sequence[str] = (),
        offers_relay: bool = False,
    ) -> None:
        self.control_maddr = f"/unix{folder}/p2pd.sock"
        self.listen_maddrs = [] if settings.client_mode else _with_ports(settings.host_maddrs)
        self.maps_ports = settings.port_mapping and not all(map(is_loopback, self.listen_maddrs))
        self._on_death = on_death
        self._last_line = "it printed nothing"
        self._ready = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None
        command = [str(files("hivemind.hivemind_cli") / "p2pd"), *self._flags(settings, key_path)]
        command += _relay_flags(relays, offers_relay)
        # On one thread, the race that relay.py describes nearly always ends well.
        threads = {"GOMAXPROCS": "1"} if offers_relay else {}
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "p2pd-supervisor", str(folder), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
            # With port reuse a second peer would share a taken port silently, and crossing dials would collide.
            env={"GOLOG_LOG_LEVEL": "error", **os.environ, "LIBP2P_TCP_REUSEPORT": "false", **threads},
        )

    def _flags(self, settings: PeerSettings, key_path: Path) -> list[str]:
        flags = [f"-listen={self.control_maddr}", f"-id={key_path}", "-connManager", "-connLo=2048", "-connHi=4096"]
        if settings.client_mode:
            return [*flags, "-noListenAddrs", "-dhtClient"]
        flags += ["-dhtServer", "-autonat", f"-hostAddrs={','.join(self.listen_maddrs)}"]
        if announced := _announced(settings, self.listen_maddrs):
            flags.append(f"-announceAddrs={','.join(announced)}")
        if self.maps_ports:
            flags.append("-natPortMap")
        return flags

    async def wait_until_ready(self) -> None:
        self._reader = asyncio.create_task(self._read_output())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ready.wait(), _STARTUP_SECONDS)
        if self._reader.done() or not self._ready.is_set():
            kind = PortTakenError if "address already in use" in self._last_line else NetworkError
            raise kind(
                f"the libp2p daemon did not start ({self._last_line}); check host_maddrs, "
                "and that hivemind was installed for this platform"
            )

    async def _read_output(self) -> None:
        lines = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), self._process.stdout)
        with contextlib.closing(pipe):
            async for line in lines:
                self._last_line = line.decode(errors="replace").strip()
                logger.debug("p2pd: %s", self._last_line)
                if line.startswith(b"Peer ID:"):
                    self._ready.set()
        if self._ready.is_set():
            self._on_death("the libp2p daemon (p2pd) has died; start this peer again")
        self._ready.set()

    def stop(self) -> None:
        if self._reader is not None:
            self._reader.cancel()
        assert self._process.stdin is not None
        # Send a line rather than rely on closing the pipe, which a forked data loader could hold open.
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(b"\n")
        self._process.wait()


def _relay_flags(relays: Sequence[str], offers_relay: bool) -> list[str]:
    """libp2p relays only once it believes itself public, and asks for a relay only once it believes itself private."""
    if offers_relay:
        # By default it would cut a member off from a relayed leader every half hour, and serve only 16 of them.
        room = [f"-relayMaxReservations={MAX_MEMBERS}", f"-relayMaxCircuits={MAX_MEMBERS}", "-relayBufferSize=65536"]
        return ["-forceReachabilityPublic", *room, "-relayTimeLimit=8760h", f"-relayDataLimit={2**50}"]
    flags = ["-relayService=false"]
    if relays:
        flags += ["-autoRelay", "-relayDiscovery=false", "-forceReachabilityPrivate"]
        flags.append(f"-trustedRelays={','.join(relays)}")
    return flags


def _with_ports(host_maddrs: list[str]) -> list[str]:
    """Choose the ports that were left at 0, since announcing needs them, and name an address that cannot be bound."""
    chosen = []
    for maddr in host_maddrs:
        match maddr.split("/"):
            case ["", "ip4" | "ip6" as kind, host, "tcp" | "udp" as transport, port, *rest]:
                family = socket.AF_INET if kind == "ip4" else socket.AF_INET6
                with socket.socket(family, socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, transport == "tcp")
                    try:
                        probe.bind((host, int(port)))
                    except OSError as error:
                        raise ConfigError(f"cannot listen on {maddr} ({error.strerror}); change host_maddrs") from None
                    maddr = "/".join(["", kind, host, transport, str(probe.getsockname()[1]), *rest])
        chosen.append(maddr)
    return chosen


def _announced(settings: PeerSettings, listen_maddrs: list[str]) -> list[str]:
    announced = list(settings.announce_maddrs or [])
    if settings.address is not None:
        try:
            kind = f"ip{ipaddress.ip_address(settings.address).version}"
        except ValueError:
            kind = "dns"
        outward = [maddr for maddr in listen_maddrs if not is_loopback(maddr)] or listen_maddrs
        announced += [f"/{kind}/{settings.address}/{maddr.split('/', 3)[3]}" for maddr in outward]
    return list(dict.fromkeys(announced))
