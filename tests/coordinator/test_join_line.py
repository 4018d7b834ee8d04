import pytest

from hivetrain.coordinator.join_line import join_line


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("/ip4/127.0.0.1", "this machine only (set --host_maddrs"),
        ("/ip6/::1", "this machine only (set --host_maddrs"),
        ("/dns4/localhost", "this machine only"),
        ("/ip4/192.168.1.20", "this network only (set --address"),
        ("/ip4/93.184.216.34", "Volunteers join"),
        ("/dns4/run.example.org", "Volunteers join"),
    ],
)
def test_says_who_can_use_the_address(host, words):
    line = join_line(f"{host}/tcp/4001/p2p/QmPeer")
    assert words in line
    assert line.endswith(f": hivetrain trainer --initial_peers {host}/tcp/4001/p2p/QmPeer")
