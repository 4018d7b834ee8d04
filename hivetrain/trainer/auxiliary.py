"""`--auxiliary`: lends a run this machine's bandwidth, and trains nothing."""

import logging

from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.base import quote
from hivetrain.devices import pick_device
from hivetrain.swarm import Auxiliary
from hivetrain.trainer.connect import connect_to_run
from hivetrain.trainer.workspace import open_workspace

logger = logging.getLogger(__name__)


def run_auxiliary(arguments: TrainerArguments) -> None:
    device = pick_device(arguments.device, "--device")
    with open_workspace(arguments) as workspace, connect_to_run(arguments, workspace) as peer:
        peer.require_reach("an auxiliary peer")
        logger.info("Serving %s as the auxiliary peer %s", quote(peer.run_settings().run_id), peer.addresses[0])
        auxiliary = Auxiliary(peer, device)
        has_ended = False
        try:
            has_ended = auxiliary.run(arguments.max_hours and 3600 * arguments.max_hours)
        finally:
            how = "The run ended" if has_ended else "Left the run"
            logger.info("%s at step %d, with %d parts reduced here", how, auxiliary.step, auxiliary.parts_reduced)
