"""Turns the Hub client's failures into one line, and makes its stalled requests fail."""

import re
from http import HTTPStatus

from huggingface_hub import get_session, get_token, set_client_factory
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from hivetrain.errors import CheckpointError

LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that may write there"
# Xet uploads from Rust, and reports a failure as text that has the status and none of the headers.
_XET_STATUS = re.compile(r"\((\d{3}) [A-Z][\w ]+\)")
_SECONDS_AFTER_A_XET_429 = 30.0


class HubError(CheckpointError):
    """A request to the Hub failed. Its message is free of the token."""

    def __init__(self, cause: Exception) -> None:
        self.status: int | None
        if (failure := _http_error_behind(cause)) is not None:
            self.status, self.retry_after = failure.response.status_code, _requested_delay(failure.response)
        else:
            self.status = int(found[1]) if (found := _XET_STATUS.search(str(cause))) else None
            self.retry_after = _SECONDS_AFTER_A_XET_429 * (self.status == HTTPStatus.TOO_MANY_REQUESTS)
        self.denied = self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        said = _one_safe_line((failure and failure.server_message) or str(cause))
        if self.status == HTTPStatus.UNAUTHORIZED:
            # The Hub's own message would only repeat the token that it refused.
            super().__init__(f"HTTP {self.status}: {LOG_IN}")
        elif self.denied:
            is_quota = re.search("storage|quota", said, re.IGNORECASE)
            super().__init__(f"HTTP {self.status}: {said}; {'make room on the Hub' if is_quota else LOG_IN}")
        else:
            super().__init__(_one_safe_line(f"{type(cause).__name__}: {cause}"))


class _SilenceLimit:
    """A request hook. A timeout on the client is not enough, since some calls pass `timeout=None`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __call__(self, request: httpx.Request) -> None:
        asked = httpx.Timeout(None).as_dict() | request.extensions.get("timeout", {})
        request.extensions["timeout"] = {kind: min(own or self._seconds, self._seconds) for kind, own in asked.items()}


def limit_silence(seconds: float) -> None:
    """Make a stalled request fail. A slow transfer that keeps moving is left alone."""
    hooks = [hook for hook in get_session().event_hooks["request"] if not isinstance(hook, _SilenceLimit)]
    hooks.append(_SilenceLimit(seconds))
    set_client_factory(lambda: httpx.Client(event_hooks={"request": hooks}, follow_redirects=True, timeout=None))


def _http_error_behind(error: BaseException | None) -> HfHubHTTPError | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _requested_delay(response: httpx.Response) -> float:
    limit = parse_ratelimit_headers(response.headers)
    if limit is not None and limit.remaining == 0:
        return limit.reset_in_seconds
    delay = response.headers.get("Retry-After", "")
    return float(delay) if delay.isdecimal() else 0.0


def _one_safe_line(text: str) -> str:
    if token := get_token():
        text = text.replace(token, "[token]")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]
