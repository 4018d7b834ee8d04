"""Does a finished run again on one machine, from the positions in its commits."""

from contextlib import closing

import torch

from hivetrain.protocol.commit import Head
from hivetrain.storage.commit_log import CommitLog


def commits_in(folder):
    with closing(CommitLog(Head(step=0, hash=bytes(32)), {}, folder / "state" / "commits.log")) as log:
        return [entry.commit for entry in log.entries_after(0)]


def batches_of(task, commit, size=None):
    """Each share as one batch, or in batches of `size`."""
    for share in commit.shares:
        indices = list(share.indices())
        for first in range(0, len(indices), size or len(indices)):
            yield task.batch(indices[first : first + (size or len(indices))])


def descend(task, model, batches, rate):
    """One step of plain SGD on the mean over all their tokens."""
    losses = [task.loss(model, batch) for batch in batches]
    mean = sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(mean, trained)
    with torch.no_grad():
        torch._foreach_add_(trained, gradients, alpha=-rate)
