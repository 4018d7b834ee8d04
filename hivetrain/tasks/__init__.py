"""What is trained. The organiser prepares a job; every peer loads it as a task."""

from hivetrain.tasks.causal_lm import Task, load_task
from hivetrain.tasks.prepare import prepare_job

__all__ = ["Task", "load_task", "prepare_job"]
