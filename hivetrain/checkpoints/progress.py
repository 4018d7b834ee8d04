"""What a checkpoint says about the steps that led to it."""

from hivetrain.checkpoints.header import Progress
from hivetrain.protocol.manifest import Manifest
from hivetrain.swarm.commit_log import CommitLog


def lineage_of(manifest: Manifest) -> str:
    return manifest.genesis[:32]


def progress_at(step: int, since: int, log: CommitLog, manifest: Manifest) -> Progress:
    """Its loss is the mean over the steps after `since`."""
    loss_sum, samples = 0.0, 0
    for number in range(max(since, log.base.step) + 1, step + 1):
        commit = log.entry_at(number).commit
        if (loss := commit.loss) is not None:
            loss_sum, samples = loss_sum + loss * commit.samples, samples + commit.samples
    accounts = log.accounts_at(step)
    return Progress(
        run_id=manifest.settings.run_id,
        lineage=lineage_of(manifest),
        step=step,
        rollbacks=log.rollbacks_at(step),
        commit_hash=log.head_at(step).hash.hex(),
        loss=loss_sum / samples if samples else None,
        contributors={peer: account.samples for peer, account in accounts.items()},
        positions={peer: account.position for peer, account in accounts.items()},
        records={peer: account.record for peer, account in accounts.items() if account.record is not None},
    )
