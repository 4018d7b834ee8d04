"""What another library's loop needs to know of the run after a micro-batch."""

from typing import NamedTuple

from hivetrain.optimizer import CollaborativeOptimizer


class Progress(NamedTuple):
    step: int
    finished: bool
    # The organiser can move the run's end.
    max_steps: int | None
    total_samples: int
    # The rate and the gradient's norm in the last step that this peer has applied, if any.
    learning_rate: float | None
    gradient_norm: float | None
    # The run's loss in each step that has just been applied, where this peer knows it.
    losses: list[float | None]


def read_progress(peer: CollaborativeOptimizer, since: int | None = None) -> Progress:
    """`since` is the step at which the micro-batch began."""
    manager, step, commit = peer._manager, peer.global_step, peer.last_commit
    # This is called for each micro-batch, and the log is on disk.
    outcome = commit.outcome if commit is not None and commit.step == step else manager.log.outcome_at(step)
    return Progress(
        step=step,
        finished=peer.finished,
        max_steps=manager.settings.max_steps,
        total_samples=outcome.total_samples,
        learning_rate=None if commit is None else commit.learning_rate or 0.0,
        gradient_norm=peer._replica.strategy.gradient_norm,
        losses=[manager.log.outcome_at(each + 1).loss for each in range(step if since is None else since, step)],
    )
