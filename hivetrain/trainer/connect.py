"""Opens a volunteer's peer and finds the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hivetrain.config.arguments import TrainerArguments
from hivetrain.subnet.joining import find_on_chain, mining
from hivetrain.subnet.wallet import load_hotkey
from hivetrain.swarm import Peer
from hivetrain.trainer.workspace import Workspace


@contextmanager
def connect_to_run(arguments: TrainerArguments, workspace: Workspace) -> Iterator[Peer]:
    """A peer that has found the run, and knows whether the others can reach it."""
    hotkey = None if arguments.netuid is None else load_hotkey(arguments)
    settings = arguments.peer_settings() if hotkey is None else find_on_chain(arguments, hotkey, workspace.commitment)
    identity = {"identity_path": arguments.identity_path or workspace.identity}
    with Peer(settings.model_copy(update=identity), offers_relay=arguments.auxiliary) as peer, ExitStack() as stack:
        peer.use_peer_cache(workspace.peer_cache)
        if hotkey is None:
            peer.find_run(arguments.run_id)
        else:
            stack.enter_context(mining(peer, arguments, hotkey))
        peer.find_reach()
        yield peer
