"""What is trained. The organiser prepares a job; every peer loads it as a task."""

from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.loading import load_task
from hivetrain.tasks.prepare import prepare_job

__all__ = ["LoadedTask", "load_task", "prepare_job"]
