"""The line that the organiser hands to volunteers."""

from ipaddress import ip_address

from hivetrain.protocol.manifest import Manifest


def join_line(address: str, manifest: Manifest | None = None) -> str:
    """The command comes last, so that it can be copied to the end of the line."""
    line = f"{_audience(address)}: python trainer.py --initial_peers {address}"
    # The founder's own address ends in its id, which pins the run already.
    if manifest is not None and not address.endswith(manifest.founder):
        line += f" --founder {manifest.founder}"
    return line + " --invite TOKEN" * (manifest is not None and manifest.settings.admission == "invite")


def _audience(address: str) -> str:
    host = address.split("/")[2]
    try:
        parsed = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "Volunteers join with"
    if parsed.is_loopback:
        return "This works on this machine only (set --host_maddrs to let others in)"
    if not parsed.is_global:
        return "This works on this network only (set --address to announce a public one)"
    return "Volunteers join with"
