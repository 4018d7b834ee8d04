"""The line that the organiser hands to volunteers."""

import shlex
import sys
from ipaddress import ip_address
from pathlib import Path

from hivetrain.config.addresses import without_secret
from hivetrain.config.job import BUILT_IN_TASKS
from hivetrain.config.subnet import MAIN_NETWORK, ChainSettings
from hivetrain.dashboard.state import JoinCommand, Reach
from hivetrain.protocol.manifest import Manifest

_AUDIENCES: dict[Reach, str] = {
    "machine": "This works on this machine only (set --host_maddrs to let others in)",
    "network": "This works on this network only (set --address to announce a public one)",
    "internet": "Volunteers join with",
}


def join_line(address: str, manifest: Manifest | None = None, chain: ChainSettings | None = None) -> str:
    """The command comes last, so that it can be copied to the end of the line."""
    job = manifest.job if manifest else {}
    packages = "peft" + " bitsandbytes" * (job.get("base_precision") == "4bit")
    needs = f" (after `pip install {packages}`)" * bool(job.get("lora_rank"))
    return f"{_AUDIENCES[_reach(address)]}{needs}: {join_command(address, manifest, chain).command}"


def join_command(address: str, manifest: Manifest | None = None, chain: ChainSettings | None = None) -> JoinCommand:
    # Only a clone has the scripts, and an organiser who uses them expects the same of volunteers.
    program = "python trainer.py" if Path(sys.argv[0]).name == "coordinator.py" else "hivetrain trainer"
    needs_invitation = manifest is not None and manifest.settings.admission == "invite"
    if manifest is not None and not manifest.job:
        # A run without a job is joined from the peers' own scripts, so give the keyword arguments.
        arguments = f'initial_peers="{address}"' + ', invite="TOKEN"' * needs_invitation
        return JoinCommand(arguments, _reach(address), needs_invitation)
    if manifest is not None and manifest.is_of_experts:
        program = "hivetrain expert --config FILE"
    command = f"{program} --initial_peers {address}"
    if chain is not None and chain.netuid is not None:
        # The organiser's own node may be private, and its URL may hold a key.
        network = "NETWORK" if "://" in chain.network else chain.network
        command = f"{program} --netuid {chain.netuid}" + f" --subtensor.network {network}" * (network != MAIN_NETWORK)
        command += " --wallet.name WALLET --wallet.hotkey HOTKEY"
    # The founder's own address ends in its id, which pins the run already.
    elif manifest is not None and not without_secret(address).endswith(manifest.founder):
        command += f" --founder {manifest.founder}"
    if manifest is not None and (task := manifest.job.get("task", BUILT_IN_TASKS[0])) not in BUILT_IN_TASKS:
        command += f" --task {shlex.quote(task)}"
    if manifest is not None and (rewards := [name for name in manifest.job.get("rewards") or () if ":" in name]):
        command += f" --rewards {shlex.quote(','.join(rewards))}"
    return JoinCommand(command + " --invite TOKEN" * needs_invitation, _reach(address), needs_invitation)


def _reach(address: str) -> Reach:
    host = address.split("/")[2]
    try:
        parsed = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "internet"
    return "machine" if parsed.is_loopback else "internet" if parsed.is_global else "network"
