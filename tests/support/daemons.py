"""Starts libp2p daemons without relaying, in the tests where no peer is behind NAT.

Even with `-relayService=false` the daemon starts a relay, which builds a table of the internet's networks. That takes
two thirds of a short-lived daemon's time. Real peers cannot turn it off, since they could then dial no relayed peer.
"""

from pathlib import Path

from hivetrain.transport.libp2p import daemon

_real_flags = daemon._relay_flags
# The flag alone does nothing, since it can only turn on what the config has turned off.
_NO_RELAY = ["-relay=false", f"-f={Path(__file__).with_name('no_relay.json')}"]


def _lean_flags(relays, offers_relay):
    return _real_flags(relays, offers_relay) if relays or offers_relay else _NO_RELAY


def use_lean_daemons(lean):
    daemon._relay_flags = _lean_flags if lean else _real_flags


def daemons_are_lean():
    return daemon._relay_flags is _lean_flags
