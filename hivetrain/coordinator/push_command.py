"""`hivetrain push`."""

from hivetrain.checkpoints.hub import HubRepo
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.checkpoints.uploader import Uploader
from hivetrain.config.admin import PushArguments
from hivetrain.errors import ConfigError


def run_push(arguments: PushArguments) -> None:
    if not (folder := arguments.checkpoint).is_dir():
        raise ConfigError(f"{folder} is not a folder; name a run's folder, or one of its checkpoints")
    checkpoint = fetch_checkpoint(str(folder), folder)
    # This command does not know how many checkpoints the organiser keeps on the Hub, so it deletes none.
    repo = HubRepo(arguments.hub_repo, public=arguments.hub_public)
    repo.check_access()
    repo.require_own(checkpoint.progress.lineage, [arguments.continues])
    (uploader := Uploader(repo)).submit(checkpoint)
    if not uploader.close():
        raise uploader.failure()
