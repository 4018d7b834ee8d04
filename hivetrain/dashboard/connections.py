"""Bounds what visitors can hold, since the dashboard shares the coordinator's file descriptors."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 256
SILENT_SECONDS = 30.0


class BoundedConnection(H11Protocol):
    """Uvicorn alone would keep any number of connections that never finish a request, for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        is_one_too_many = len(self.connections) > MOST_CONNECTIONS
        self._deadline = self.loop.call_later(0 if is_one_too_many else SILENT_SECONDS, transport.abort)

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(SILENT_SECONDS, self.transport.abort)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)
