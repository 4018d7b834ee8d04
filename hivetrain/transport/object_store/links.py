"""Reads objects through the links that other peers send. A link is a stranger's text, and may be signed."""

import ipaddress
import socket
import time
from collections.abc import Iterable
from http import HTTPStatus

import requests
from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from hivetrain.transport.object_store.bucket import (
    SILENCE_SECONDS,
    BucketError,
    MissingObjectError,
    RefusedByBucketError,
    persist,
)

_BLOCK = 1 << 16
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

Origin = tuple[str, str, int]


def _origin_of(link: str) -> Origin:
    """Parse the link with the same parser that the request will use, so that the two cannot disagree."""
    try:
        url = parse_url(link)
    except HTTPError:
        raise RefusedByBucketError("its link is not a URL") from None
    if url.scheme not in ("http", "https") or not url.host or url.auth:
        raise RefusedByBucketError("its link is not a plain web address")
    return url.scheme, url.host.strip("[]"), url.port or (443 if url.scheme == "https" else 80)


def _is_public(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise BucketError("its link's host has no address") from None
    return all(ipaddress.ip_address(address[4][0]).is_global for address in addresses)


class LinkReader:
    """Reads links. It contacts only public hosts over TLS, and the hosts that it is told to trust."""

    def __init__(self, trusted: Iterable[str]) -> None:
        self._trusted = set(map(_origin_of, trusted))
        self._public: set[Origin] = set()
        self._session = requests.Session()
        # Otherwise requests would send the password that ~/.netrc has for the host.
        self._session.auth = lambda request: request
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_connections=64, pool_maxsize=256))

    def trust(self, link: str) -> None:
        self._trusted.add(_origin_of(link))

    def read(self, link: str, offset: int, size: int, seconds: float) -> bytes:
        """Read `size` bytes from `offset`, or fewer if the object ends sooner."""
        self._require_allowed(_origin_of(link))
        deadline = time.monotonic() + seconds
        return persist(lambda: self._get(link, offset, size, deadline), seconds)

    def _require_allowed(self, origin: Origin) -> None:
        scheme, host, port = origin
        if origin in self._trusted or origin in self._public:
            return
        # It is safe if the name later resolves to a private address, since the server there lacks its certificate.
        if scheme != "https" or not _is_public(host):
            raise RefusedByBucketError(
                f"its link is to a private host, or not https; to use it, put {scheme}://{host}:{port} in read_buckets"
            )
        if len(self._public) < 4096:
            self._public.add(origin)

    def _get(self, link: str, offset: int, size: int, deadline: float) -> bytes:
        headers = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        data, silence = bytearray(), min(SILENCE_SECONDS, max(0.1, deadline - time.monotonic()))
        try:
            # Use the adapter directly, since a session reads a redirect's whole body even when it does not follow it.
            request = self._session.prepare_request(requests.Request("GET", link, headers=headers))
            options = self._session.merge_environment_settings(link, {}, True, None, None)
            with self._session.get_adapter(link).send(request, timeout=silence, **options) as response:
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b""
                _require_bytes(response.status_code, offset)
                while len(data) < size and (block := response.raw.read1(min(_BLOCK, size - len(data)), False)):
                    data += block
                    if time.monotonic() > deadline:
                        raise RefusedByBucketError("it comes too slowly")
        except (OSError, HTTPError, ValueError) as error:
            raise BucketError(f"its link failed with {type(error).__name__}") from None
        return bytes(data)

    def close(self) -> None:
        self._session.close()


def _require_bytes(status: int, offset: int) -> None:
    if status == HTTPStatus.PARTIAL_CONTENT or (status == HTTPStatus.OK and not offset):
        return
    if status == HTTPStatus.NOT_FOUND:
        raise MissingObjectError("it is missing")
    raise (BucketError if status >= 500 or status in _PASSING else RefusedByBucketError)(f"its link gave HTTP {status}")
