"""What every request must pass, and every answer carries."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    # With trusted types required, the browser refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_WRONG_HOST = "this dashboard is for its own machine; open it as localhost, or start it with --dashboard_host 0.0.0.0"


class Guard:
    """Checks the Host header and adds security headers. `private_host` is the name of a dashboard on loopback.

    Such a dashboard answers to no other name. Otherwise any web site could point its own name at 127.0.0.1 and read it
    (DNS rebinding).
    """

    def __init__(self, app: ASGIApp, private_host: str | None) -> None:
        self._app, self._private_host = app, private_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        is_allowed = self._answers_to(Headers(scope=scope).get("host", "localhost"))
        app = self._app if is_allowed else JSONResponse({"error": _WRONG_HOST}, 403)
        await app(scope, receive, send_with_headers)

    def _answers_to(self, host: str) -> bool:
        if self._private_host is None:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in ("localhost", self._private_host):
                ip_address(name)  # an address cannot be pointed elsewhere
        except ValueError:
            return False
        return True
