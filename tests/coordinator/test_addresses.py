"""Which address the coordinator prints."""

import http.server
import threading

import pytest

from hivetrain.coordinator.public_address import ask_for_address
from hivetrain.errors import ConfigError, NetworkError

EVERYWHERE = "--host_maddrs=/ip4/0.0.0.0/tcp/31337"


def test_it_prints_its_public_address_and_a_volunteer_behind_nat_needs_only_that(internet, organiser):
    server = internet.public_host()
    server.add_private_interface()
    coordinator = organiser.coordinator(EVERYWHERE, "--max_steps=5", host=server)
    assert f"Volunteers join with: hivetrain trainer --initial_peers /ip4/{server.ip}/tcp/31337/" in coordinator.output
    trainer = organiser.command("trainer", f"--initial_peers={organiser.address}", host=internet.host_behind_nat())
    assert (coordinator.wait(), trainer.wait()) == (0, 0)
    assert "is in client mode" in trainer.output


def test_behind_nat_it_says_so_and_works_with_a_forwarded_port(internet, organiser):
    home = internet.host_behind_nat(forwarded_port=31337)
    home.add_private_interface()
    with organiser.coordinator(EVERYWHERE, host=home) as private:
        assert "this network only (set --address" in private.output
        assert organiser.address.startswith(f"/ip4/{home.ip}/")
    coordinator = organiser.coordinator(EVERYWHERE, "--max_steps=5", f"--address={home.public_ip}", host=home)
    trainer = organiser.command("trainer", f"--initial_peers={organiser.address}", host=internet.host_behind_nat())
    assert (coordinator.wait(), trainer.wait()) == (0, 0)


@pytest.fixture
def echo(monkeypatch):
    """A server whose page /X holds X."""

    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{self.path[1:]}\n".encode())

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_it_asks_the_service_that_it_is_told_to(organiser, echo, unused_port):
    organiser.coordinator(f"--address_from={echo}/127.0.0.9")
    assert organiser.address.startswith("/ip4/127.0.0.9/")
    with pytest.raises(ConfigError, match="just an IP address"):
        ask_for_address(f"{echo}/welcome")
    with pytest.raises(NetworkError, match="pass --address instead"):
        ask_for_address(f"http://127.0.0.1:{unused_port}")
