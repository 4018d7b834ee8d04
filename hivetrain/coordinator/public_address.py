"""`--address_from`: the one case in which hivetrain asks an outside service where it is."""

import http.client
import ipaddress
import urllib.request

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError, NetworkError

_TIMEOUT_SECONDS = 10
_LONGEST_ANSWER = 100


def ask_for_address(url: str) -> str:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            answer = response.read(_LONGEST_ANSWER).decode(errors="replace").strip()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise NetworkError(f"--address_from {quote(url)} did not answer ({error}); pass --address instead") from None
    try:
        return str(ipaddress.ip_address(answer))
    except ValueError:
        raise ConfigError(
            f"--address_from {quote(url)} answered {quote(answer)}; name a page that holds just an IP address"
        ) from None
