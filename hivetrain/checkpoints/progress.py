"""What a checkpoint says about the steps that led to it."""

from collections.abc import Collection, Iterable

from hivetrain.checkpoints.header import Progress
from hivetrain.protocol.manifest import Manifest
from hivetrain.storage.commit_log import CommitLog


def lineage_of(manifest: Manifest) -> str:
    return manifest.genesis[:32]


def mean_loss(steps: Iterable[tuple[float | None, int]]) -> float | None:
    """Return the mean loss by samples, given each step's loss and samples."""
    loss_sum, total = 0.0, 0
    for loss, samples in steps:
        if loss is not None:
            loss_sum, total = loss_sum + loss * samples, total + samples
    return loss_sum / total if total else None


def progress_at(step: int, since: int, log: CommitLog, manifest: Manifest, banned: Collection[str] = ()) -> Progress:
    """Describe the run at `step`, with the mean loss after `since`. Banned peers' names are kept off the model card."""
    commits = (log.entry_at(number).commit for number in range(max(since, log.base.step) + 1, step + 1))
    accounts = log.accounts_at(step)
    return Progress(
        run_id=manifest.settings.run_id,
        lineage=lineage_of(manifest),
        step=step,
        rollbacks=log.rollbacks_at(step),
        commit_hash=log.head_at(step).hash.hex(),
        loss=mean_loss((commit.loss, commit.samples) for commit in commits),
        contributors={peer: account.samples for peer, account in accounts.items()},
        positions={peer: account.position for peer, account in accounts.items()},
        records={peer: account.record for peer, account in accounts.items() if account.record is not None},
        names={peer: account.name for peer, account in accounts.items() if account.name and peer not in banned},
    )
