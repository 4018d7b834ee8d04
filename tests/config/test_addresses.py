import pytest

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import ConfigError

RSA_ID = "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
ED25519_ID = "12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"
A = f"/ip4/127.0.0.1/tcp/31337/p2p/{RSA_ID}"
B = f"/ip6/::1/udp/4001/quic-v1/p2p/{ED25519_ID}"


@pytest.mark.parametrize(
    "pasted",
    [
        [A, B],
        (A, B),
        f"{A} {B}",
        f"{A},{B}",
        f"['{A}', '{B}']",
        [f'["{A}",', f'"{B}"]'],
        [f"  {A}\n", f"\u201c{B}\u201d"],
        [f"<{A}>", f"`{B}`", A],
        [f"{A}/", f"{B}."],
    ],
)
def test_addresses_are_read_as_pasted(pasted):
    assert PeerSettings.parse({"initial_peers": pasted}).initial_peers == [A, B]


@pytest.mark.parametrize(
    "address", [A, f"/dns4/run.example.org/tcp/1/p2p/{RSA_ID}", f"{A}/p2p-circuit/p2p/{ED25519_ID}"]
)
def test_a_lone_string_is_one_address(address):
    assert PeerSettings.parse({"initial_peers": address}).initial_peers == [address]


def test_hivemind_multiaddrs_are_accepted():
    from hivemind.utils.multiaddr import Multiaddr

    assert PeerSettings.parse({"initial_peers": [Multiaddr(A)]}).initial_peers == [A]
    assert PeerSettings.parse({"initial_peers": Multiaddr(A)}).initial_peers == [A]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("initial_peers", [], "list is empty"),
        ("initial_peers", "", "empty string"),
        ("initial_peers", [A, ""], "empty string"),
        ("initial_peers", "127.0.0.1:31337", "is host:port"),
        ("initial_peers", "[::1]:31337", "is host:port"),
        ("initial_peers", "http://127.0.0.1:31337", "is a URL"),
        ("initial_peers", "/ip4/127.0.0.1/tcp/31337", "has no peer id"),
        ("initial_peers", A[:-3], "malformed or cut short"),
        ("initial_peers", A[:-1] + "0", "malformed or cut short"),
        ("initial_peers", "/ip4/127.0.0.1/tcp/31337/p2p/", "malformed or cut short"),
        ("initial_peers", RSA_ID, "not a libp2p address"),
        ("initial_peers", A.replace("31337", "0"), "port 0"),
        ("initial_peers", A.replace("31337", "70000"), "0 to 65535"),
        ("initial_peers", A.replace("127.0.0.1", "localhost"), "no IPv4 address"),
        ("initial_peers", A.replace("/tcp/31337", ""), "has no port"),
        ("initial_peers", A.replace("tcp", "tpc"), "unknown part 'tpc'"),
        ("host_maddrs", "0.0.0.0:31337", "is host:port"),
        ("host_maddrs", A, "ends in a peer id"),
        ("host_maddrs", "/dns4/example.org/tcp/1", "cannot listen on the name"),
        ("announce_maddrs", "/ip4/127.0.0.1/tcp/0", "cannot announce port 0"),
        ("announce_maddrs", "/ip4/0.0.0.0/tcp/1", "others cannot dial"),
        ("address", "example.org:80", "host alone"),
        ("address", "1.2.3.400", "host alone"),
    ],
)
def test_each_bad_address_has_its_own_message(name, value, cause):
    with pytest.raises(ConfigError, match=f"^{name}: .*{cause}") as caught:
        PeerSettings.parse({name: value})
    assert str(caught.value).isprintable()
