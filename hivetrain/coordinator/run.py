"""The coordinator's entry point."""

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.public_address import ask_for_address
from hivetrain.coordinator.wandb_logger import require_wandb


def run_coordinator(arguments: CoordinatorArguments) -> None:
    """Return at `max_steps`. A stop signal reaches its handler after the replica has been saved."""
    if arguments.wandb_project:
        require_wandb()
    if arguments.address_from:
        arguments = arguments.model_copy(update={"address": ask_for_address(arguments.address_from)})
    with RunFolder(arguments.output_dir, arguments.run_id, arguments.monitor_only) as folder:
        # Imported late: a wrong folder is refused at once, and a monitor never loads transformers.
        if arguments.monitor_only:
            from hivetrain.coordinator.monitor import monitor_run

            monitor_run(arguments, folder)
        else:
            from hivetrain.coordinator.lead import lead_run

            lead_run(arguments, folder)
