"""How a volunteer leaves before the run ends, and what they are told that they gave."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from hivetrain.display import duration
from hivetrain.errors import HivetrainError
from hivetrain.swarm.participant import Participant

logger = logging.getLogger(__name__)


class _TimeIsUpError(HivetrainError):
    pass


@contextlib.contextmanager
def leaving_in_good_order(participant: Participant, deadline: float | None) -> Iterator[None]:
    """At `deadline` the block ends quietly, out of whatever wait it is in. An interrupt is raised again."""
    seconds = threading.TIMEOUT_MAX if deadline is None else deadline - time.monotonic()
    timer = threading.Timer(seconds, participant.context.inbox.fail, [_TimeIsUpError("its time is up")])
    timer.daemon = True
    timer.start()
    try:
        yield
    except _TimeIsUpError:
        logger.info("Leaving the run, since --max_hours is up")
        participant.bow_out()
    except KeyboardInterrupt:
        participant.bow_out()
        raise
    finally:
        timer.cancel()


def contribution(participant: Participant) -> str:
    effort, context = participant.effort, participant.context
    tokens = context.manifest.settings.tokens_in(effort.samples)
    gave = f"{effort.samples:,} samples" + (f" ({tokens:,} tokens)" if tokens else "")
    share = f", {effort.share_of_run:.1%} of the run's work in that time" if effort.samples else ""
    earlier = participant.committed_samples > effort.samples
    total = f" With earlier visits, you have given {participant.committed_samples:,} samples." if earlier else ""
    traffic = context.node.traffic
    return (
        f"You contributed {gave} to {effort.steps:,} step{'s' * (effort.steps != 1)} in {duration(effort.seconds)}"
        f"{share}, sent {traffic.sent / 1e6:,.1f} MB and received {traffic.received / 1e6:,.1f} MB.{total}"
    )
