"""Opens a volunteer's peer and finds the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from hivetrain.config.arguments import TrainerArguments
from hivetrain.swarm import Peer
from hivetrain.trainer.workspace import Workspace


@contextmanager
def connect_to_run(arguments: TrainerArguments, workspace: Workspace) -> Iterator[Peer]:
    """A peer that has found the run, and knows whether the others can reach it."""
    identity = {"identity_path": arguments.identity_path or workspace.identity}
    with Peer(arguments.peer_settings().model_copy(update=identity), offers_relay=arguments.auxiliary) as peer:
        peer.use_peer_cache(workspace.peer_cache)
        peer.find_run(arguments.run_id)
        peer.find_reach()
        yield peer
