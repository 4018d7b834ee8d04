"""Reads libp2p addresses as people paste them, and says what is wrong with a bad one.

These functions are pydantic validators, so they raise ValueError. hivemind's own parser would import torch.
"""

import contextlib
import ipaddress
import re
from collections.abc import Collection, Iterable
from typing import Any

import base58

from hivetrain.config.base import TOKEN_PREFIX, quote

SECRET_BYTES = 16
_SECRET_PART = "/secret/"
_DIAL_FORM = "/ip4/HOST/tcp/PORT/p2p/PEER_ID"
_LISTEN_FORM = "/ip4/HOST/tcp/PORT"
_WRAPPING = "\"'`[]()<>\\\u2018\u2019\u201c\u201d\u200b\ufeff"
_HOST_NAME = re.compile(r"(?!.*\.\d+$)(?!\d+$)[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_HOSTS = {"ip4", "ip6", "dns", "dns4", "dns6", "dnsaddr"}
_PORTS = {"tcp", "udp"}
_WITHOUT_VALUE = {"quic", "quic-v1", "tls", "ws", "wss", "p2p-circuit"}


def read_initial_peers(value: Any) -> list[str]:
    addresses = _split(value, "pass the address that the coordinator printed")
    if len(set(filter(None, map(_secret_in, addresses)))) > 1:
        raise ValueError("the addresses have different secrets; take them all from the newest join line")
    for address in map(without_secret, addresses):
        parts = _parse(address, _DIAL_FORM)
        if parts[-1][0] != "p2p":
            raise ValueError(f"{quote(address)} has no peer id; copy the whole address, which ends in /p2p/PEER_ID")
        if _has_port_zero(parts):
            raise ValueError(f"{quote(address)} has port 0, which nobody can dial; use the address that was printed")
    return addresses


def with_secret(address: str, secret: bytes | None) -> str:
    return address if secret is None else f"{address}{_SECRET_PART}{base58.b58encode_check(secret).decode()}"


def without_secret(address: str) -> str:
    return address.partition(_SECRET_PART)[0]


def hiding_secrets(text: str) -> str:
    """Replace the secrets in any addresses, for a page or a log that others may read."""
    return re.sub(rf"{_SECRET_PART}[\w-]+", f"{_SECRET_PART}SECRET", text)


def secret_of(addresses: Iterable[str]) -> bytes | None:
    return next(filter(None, map(_secret_in, addresses)), None)


def _secret_in(address: str) -> bytes | None:
    if _SECRET_PART not in address:
        return None
    text = address.partition(_SECRET_PART)[2]
    with contextlib.suppress(ValueError):
        if len(secret := base58.b58decode_check(text[:200])) == SECRET_BYTES:
            return secret
    fault = "is left out of the dashboard and of logs" if text == "SECRET" else "is mistyped or cut short"
    raise ValueError(f"the secret at the address's end {fault}; copy the whole join line from the run's organiser")


def read_host_maddrs(value: Any) -> list[str]:
    addresses = _split(value, "give an address such as /ip4/0.0.0.0/tcp/31337, or leave the setting out")
    for address in addresses:
        parts = _parse_own(address)
        if parts[0][0] not in ("ip4", "ip6"):
            raise ValueError(f"cannot listen on the name in {quote(address)}; use /ip4/0.0.0.0 and announce the name")
    return addresses


def read_announce_maddrs(value: Any) -> list[str]:
    addresses = _split(value, f"give {_LISTEN_FORM}, or leave the setting out")
    for address in addresses:
        parts = _parse_own(address)
        if _has_port_zero(parts):
            raise ValueError(f"cannot announce port 0 in {quote(address)}; fix a port in host_maddrs and announce it")
        if parts[0][1] in ("0.0.0.0", "::"):
            raise ValueError(f"others cannot dial {quote(address)}; announce this machine's public IP or host name")
    return addresses


def read_standbys(value: Any) -> list[str]:
    """Peer ids, which may be given as whole addresses; or the one word all, or none."""
    names = read_peer_ids(value, words=("all",))
    if "all" in names and len(names) > 1:
        raise ValueError("'all' is not a peer id; give it alone, or the ids that the standbys print")
    return names or ["none"]


def read_peer_ids(value: Any, words: Collection[str] = ()) -> list[str]:
    """Peer ids, which may be given as whole addresses, and any of `words`. The word none gives no peer."""
    if isinstance(value, list | tuple) and not value:
        return []
    advice = f"give the ids that the peers print, or {', or '.join([*words, 'none'])}"
    names = [without_secret(name).rpartition("/p2p/")[2] for name in _split(value, advice)]
    if len(names) == 1 and names[0].lower() == "none":
        return []
    for name in names:
        if not (name.lower() in words or _is_peer_id(name)):
            raise ValueError(f"{quote(name)} is not a peer id; {advice}")
    return list(dict.fromkeys(name.lower() if name.lower() in words else name for name in names))


def read_peer_id(value: str) -> str:
    name = without_secret(value.strip().strip(_WRAPPING)).rpartition("/p2p/")[2]
    if not _is_peer_id(name):
        raise ValueError(f"{quote(value)} is not a peer id; copy the whole id, which begins with Qm")
    return name


def read_token(value: Any) -> str:
    """Check the form of an invitation's token. Errors never repeat the value, since it is secret."""
    token = str(value).strip().strip(_WRAPPING)
    if not re.fullmatch(rf"{TOKEN_PREFIX}\w+", token, re.ASCII):
        raise ValueError(f"that is not an invitation's token; copy the whole word that begins with {TOKEN_PREFIX}")
    return token


def read_host(value: str) -> str:
    host = value.strip().strip(_WRAPPING)
    if not (_ip_version(host) or _HOST_NAME.fullmatch(host)) or host in ("0.0.0.0", "::"):
        raise ValueError(f"{quote(value)} is not a public IP or host name; give the host alone, with no port or scheme")
    return host


def maddr_of_endpoint(endpoint: str) -> str:
    """The multiaddr for HOST:PORT, in which `*` is any port."""
    host, _, port = endpoint.strip().rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    if not _ip_version(host):
        raise ValueError(f"{quote(endpoint)} is not IP:PORT; write it as 0.0.0.0:31337")
    return f"/ip{_ip_version(host)}/{host}/tcp/{'0' if port == '*' else port}"


def _split(value: Any, advice: str) -> list[str]:
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str | bytes) and not hasattr(value, "protocols")
    # str() also takes hivemind's Multiaddr objects, which iterate over their protocols.
    items = [str(item) for item in value] if is_sequence else [str(value)]
    if not items:
        raise ValueError(f"the list is empty; {advice}")
    words = [word.strip(_WRAPPING).rstrip("/.") for item in items for word in re.split(r"[\s,;]+", item)]
    if not any(words) or not all(item.strip() for item in items):
        raise ValueError(f"an address is an empty string, as from an unset shell variable; {advice}")
    return list(dict.fromkeys(word for word in words if word))


def _parse_own(address: str) -> list[tuple[str, str]]:
    parts = _parse(address, _LISTEN_FORM)
    if parts[-1][0] == "p2p":
        raise ValueError(f"{quote(address)} ends in a peer id; leave out /p2p/ and what follows")
    return parts


def _parse(address: str, form: str) -> list[tuple[str, str]]:
    """The (protocol, value) pairs of a multiaddr."""
    if "://" in address:
        raise ValueError(f"{quote(address)} is a URL, and peers have libp2p addresses; write {form}")
    if re.fullmatch(r"[^/]*:\d+", address):
        raise ValueError(f"{quote(address)} is host:port, and peers have libp2p addresses; write {form}")
    first, *words = address.split("/")
    if first or not words or words[0] not in _HOSTS:
        raise ValueError(f"{quote(address)} is not a libp2p address; write {form}")
    parts = []
    while words:
        protocol = words.pop(0)
        value = words.pop(0) if words and protocol not in _WITHOUT_VALUE else ""
        if fault := _fault(protocol, value):
            raise ValueError(f"{quote(address)} {fault}; copy it again in full, as {form}")
        parts.append((protocol, value))
    if parts[0][0] != "dnsaddr" and not any(protocol in _PORTS for protocol, _ in parts):
        raise ValueError(f"{quote(address)} has no port; write {form}")
    return parts


def _fault(protocol: str, value: str) -> str | None:
    if protocol in ("ip4", "ip6"):
        return None if f"ip{_ip_version(value)}" == protocol else f"has no IPv{protocol[-1]} address after /{protocol}/"
    if protocol in _HOSTS:
        return None if _HOST_NAME.fullmatch(value) else "has a malformed host name"
    if protocol in _PORTS:
        return None if re.fullmatch("[0-9]{1,5}", value) and int(value) < 65536 else "has no port from 0 to 65535"
    if protocol == "p2p":
        return None if _is_peer_id(value) else "has a peer id that is malformed or cut short"
    return None if protocol in _WITHOUT_VALUE else f"has the unknown part {quote(protocol)}"


def _has_port_zero(parts: list[tuple[str, str]]) -> bool:
    return any(protocol in _PORTS and int(value) == 0 for protocol, value in parts)


def _ip_version(host: str) -> int | None:
    try:
        return ipaddress.ip_address(host).version
    except ValueError:
        return None


def _is_peer_id(text: str) -> bool:
    """A peer id is a base58 multihash: an inlined key (0x00) or a SHA-256 (0x12), its length, then the bytes."""
    try:
        raw = base58.b58decode(text[:200])
    except ValueError:
        return False
    return len(raw) > 2 and raw[0] in (0x00, 0x12) and raw[1] == len(raw) - 2
