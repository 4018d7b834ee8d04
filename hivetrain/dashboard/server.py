"""The dashboard's socket, and the thread that serves it."""

import asyncio
import contextlib
import errno
import logging
import os
import selectors
import socket
import threading
from ipaddress import ip_address

from hivetrain.config.dashboard import DEFAULT_PORT, DashboardSettings
from hivetrain.dashboard.state import DashboardState
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

# This many ports are tried in turn, so that a second coordinator on a machine also keeps its port over a restart.
_USUAL_PORTS = 10
_EXIT_SECONDS = 10.0


class Server:
    """Listens at once. The web framework is loaded for the first visitor, so an unwatched run pays nothing for it."""

    def __init__(self, settings: DashboardSettings, state: DashboardState) -> None:
        self._state, self._host = state, settings.dashboard_host
        self._socket = _listen(settings.dashboard_host, settings.dashboard_port)
        address, port = self._socket.getsockname()[:2]
        self._is_private = ip_address(address).is_loopback
        shown = socket.gethostname() if ip_address(address).is_unspecified else self._host
        self.url = f"http://[{shown}]:{port}/" if ":" in shown else f"http://{shown}:{port}/"
        # Closing `_closer` makes `_closed` readable, which wakes the server's thread.
        self._closer, self._closed = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="hivetrain-dashboard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        # A shutdown, unlike a close, gets through even if the caller has forked since.
        with contextlib.suppress(OSError), self._closer:
            self._closer.shutdown(socket.SHUT_WR)
        self._thread.join(_EXIT_SECONDS)

    def _run(self) -> None:
        try:
            with self._socket, self._closed:
                if self._wait_for_a_visitor():
                    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                        runner.run(self._serve())
        except Exception as error:  # noqa: BLE001 - whatever the dashboard does, training goes on
            logger.warning("The dashboard stopped (%r); training goes on", error)

    def _wait_for_a_visitor(self) -> bool:
        with selectors.DefaultSelector() as selector:
            for each in (self._socket, self._closed):
                selector.register(each, selectors.EVENT_READ)
            return all(key.fileobj is self._socket for key, _ in selector.select())

    async def _serve(self) -> None:
        import uvicorn

        from hivetrain.dashboard.app import make_app
        from hivetrain.dashboard.connections import BoundedConnection

        config = uvicorn.Config(
            make_app(self._state, self._host if self._is_private else None),
            http=BoundedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        # Off the main thread, uvicorn installs no signal handlers.
        server, loop = uvicorn.Server(config), asyncio.get_running_loop()

        def stop() -> None:
            loop.remove_reader(self._closed)
            server.should_exit = True

        loop.add_reader(self._closed, stop)
        await server.serve([self._socket])


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        # IPv4 first, which is what most clients take `localhost` for.
        family, *_, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM), key=lambda each: each[0])
    except (OSError, UnicodeError):
        raise ConfigError(f"--dashboard_host {host} has no address; give one of this machine's, or 0.0.0.0") from None
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    for each in [*range(DEFAULT_PORT, DEFAULT_PORT + _USUAL_PORTS), 0] if port is None else [port]:
        try:
            return socket.create_server((address[0], each, *address[2:]), family=family, dualstack_ipv6=both)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise ConfigError(
                    f"the dashboard cannot listen on {host} ({os.strerror(error.errno or 0)}); "
                    "give one of this machine's addresses as --dashboard_host, or pass --dashboard false"
                ) from None
            cause = "is taken" if error.errno == errno.EADDRINUSE else "needs root"
    raise ConfigError(f"--dashboard_port {port} {cause}; choose another, or leave it out to get a free one")
