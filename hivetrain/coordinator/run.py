"""The coordinator's entry point."""

import functools
import threading
from typing import TypeVar

from hivetrain.config.arguments import CoordinatorArguments, CoordinatorSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.public_address import ask_for_address
from hivetrain.dashboard import Dashboard
from hivetrain.loggers import require_packages

K = TypeVar("K", bound=CoordinatorSettings)


def made_ready(arguments: K) -> K:
    """Check that the packages that the arguments need are installed, and resolve `address_from`."""
    require_packages(arguments)
    if arguments.address_from:
        return arguments.model_copy(update={"address": ask_for_address(arguments.address_from)})
    return arguments


def run_coordinator(arguments: CoordinatorArguments) -> None:
    """Return at the run's end. A stop signal reaches its handler after the replica has been saved."""
    arguments = made_ready(arguments)
    with (
        RunFolder(arguments.output_dir, arguments.run_id, arguments.monitor_only) as folder,
        Dashboard(arguments, folder.dashboard_dir, arguments.run_id) as dashboard,
    ):
        # Imported late: a wrong folder is refused at once, and a monitor never loads transformers.
        if arguments.monitor_only:
            from hivetrain.coordinator.monitor import monitor_run

            monitor_run(arguments, folder, dashboard)
        else:
            from hivetrain.coordinator.lifecycle import lead_run, print_join_line
            from hivetrain.coordinator.model_source import TaskModelSource

            announce = functools.partial(print_join_line, arguments=arguments)
            lead_run(arguments, TaskModelSource(arguments), folder, dashboard, announce, threading.Event())
