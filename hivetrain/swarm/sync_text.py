"""Tells a user why a replica is not in sync."""

from hivetrain.protocol.sync import Cause, DownloadFailed, FingerprintMismatch, Reason, StepFailed

DIVERGED = (
    "the run's weights are not finite, and with no coordinator there is no checkpoint to go back to; "
    "start again with a lower learning rate, or with max_grad_norm"
)

_CAUSES = {
    Cause.NOT_FINITE: "its weights are not finite",
    Cause.DRIFTED: "its hardware rounds otherwise than the leader's, and its weights have slowly drifted",
    Cause.TOO_FAR_BEHIND: "it fell too far behind the run",
    Cause.ROLLED_BACK: "the run was rolled back",
    Cause.OUTWEIGHED: (
        "its last steps are not in the history that the run kept, which has more samples or is all that was left"
    ),
    Cause.MOVED_ON: "the run has moved on while it was away",
}


def explain(reason: Reason | None) -> str:
    """Return a clause about the peer, which can follow "because"."""
    match reason:
        case None:
            return "its last download was interrupted"
        case FingerprintMismatch(what, step):
            return f"its {what} did not match the leader's at step {step}"
        case StepFailed(step, error):
            return f"step {step} raised {error.__name__}"
        case DownloadFailed(error):
            return str(error)
        case _:
            return _CAUSES[reason]
