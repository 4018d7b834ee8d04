"""How a volunteer leaves before the run ends, and what they are told that they gave."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from hivetrain.display import duration
from hivetrain.errors import HivetrainError
from hivetrain.signals import DeferredStop
from hivetrain.swarm import Manager, flush_before_leaving

logger = logging.getLogger(__name__)


class _LeavingError(HivetrainError):
    pass


@contextlib.contextmanager
def leaving_in_good_order(manager: Manager, deadline: float | None, save: Callable[[], None]) -> Iterator[None]:
    """At `deadline` or a stop signal, the block ends in its next `step()`. The signal then goes to its handler.

    An interrupt raised at just any line could leave a lock held that the peer needs in order to close.
    `save` is called once the peer has stopped training, also if it has lost the run.
    """
    inbox, is_leaving = manager.inbox, False
    _note_earlier_samples(manager)

    def end_the_block() -> None:
        with inbox.changed:
            if not is_leaving:
                inbox.fail(_LeavingError("this peer is leaving"))

    def leave_in(seconds: float) -> None:
        loop = manager.peer.runtime.loop
        loop.call_soon_threadsafe(loop.call_later, seconds, end_the_block)

    if deadline is not None:
        leave_in(deadline - time.monotonic())
    with DeferredStop(lambda: leave_in(0)) as stop:
        try:
            yield
        except _LeavingError:
            logger.info("Leaving the run%s", "" if stop.requested else ", since --max_hours is up")
            with inbox.changed:
                is_leaving = True
                inbox.clear_error()
            flush_before_leaving(manager)
            manager.stop_contributing()
            # The last commit may hold this peer's work, and the saved state should be of the step after it.
            with contextlib.suppress(HivetrainError):
                manager.apply_received()
        except (RuntimeError, HivetrainError):
            # torchrun also signals this rank when another has died.
            if not stop.requested:
                save()
                raise
        save()


def _note_earlier_samples(manager: Manager) -> None:
    stats, log = manager.stats, manager.log
    credited = log.samples_at(stats.peer, max(manager.replica.step, log.base.step))
    stats.earlier_samples = credited - stats.samples


def contribution(manager: Manager) -> str:
    stats = manager.stats
    gave = f"{stats.samples:,} samples" + (f" ({stats.tokens:,} tokens)" if stats.tokens else "")
    share = f", {stats.share_of_run:.1%} of the run's work in that time" if stats.samples else ""
    credited, total = manager.committed_samples, ""
    if dropped := stats.dropped_samples(credited):
        total = (
            f" The run went back to an earlier step, which dropped {dropped:,} of your samples,"
            f" so it credits you with {credited:,} in all."
        )
    elif credited > stats.samples:
        total = f" With earlier visits, you have given {credited:,} samples."
    traffic = manager.peer.node.traffic
    return (
        f"You contributed {gave} to {stats.steps:,} step{'s' * (stats.steps != 1)} in {duration(stats.seconds)}"
        f"{share}, sent {traffic.sent / 1e6:,.1f} MB and received {traffic.received / 1e6:,.1f} MB.{total}"
    )
