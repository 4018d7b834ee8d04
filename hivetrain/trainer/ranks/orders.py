"""Rank 0's orders for work on the peer's state, which the other ranks carry out in a thread of their own."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from hivetrain.errors import LostRankError
from hivetrain.trainer.device import is_out_of_memory
from hivetrain.trainer.ranks.process_groups import ProcessGroups

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

# A rank that has failed waits this long for the others, which may be waiting for it in the middle of the order.
_SECONDS_AFTER_FAILING = 120.0


class Orders:
    """Any of rank 0's threads may give orders. They run one at a time, and in the same sequence on every rank.

    An order is a function and its arguments. Each rank calls it on its own target, and rank 0 raises any rank's error.
    """

    def __init__(self, groups: ProcessGroups) -> None:
        self._channel, self._outcomes = groups.state, groups.outcomes
        self._lock = threading.Lock()
        self._is_broken = False

    def call(self, order: Callable[Concatenate[T, P], R], target: T, /, *arguments: P.args, **named: P.kwargs) -> R:
        """Carry out the order on every rank, and return what it gave here."""
        with self.giving(functools.partial(order, **named), *arguments):
            return order(target, *arguments, **named)

    @contextlib.contextmanager
    def giving(self, order: Callable[..., object], *arguments: Any) -> Iterator[None]:
        """The other ranks carry out the order while the block does rank 0's part. It ends when all have finished."""
        with self._lock:
            if self._is_broken:
                raise LostRankError("another rank of this peer has stopped; look for its error")
            self._is_broken = True
            self._channel.tell_all((order, arguments))
            error = None
            try:
                yield
            except LostRankError:
                raise
            except Exception as own:  # noqa: BLE001 - it is raised below, once the ranks are in step again
                error = own
            errors = self._compare_outcomes(error)
            self._is_broken = False
            if error or errors:
                raise error or errors[0]

    def obey(self, target: object) -> None:
        """On any other rank: carry out orders until rank 0 dismisses it. Raises LostRankError if a rank has gone."""
        while (message := self._channel.hand_out()) is not None:
            order, arguments = message
            try:
                order(target, *arguments)
            except LostRankError:
                raise
            except Exception as error:  # noqa: BLE001 - rank 0 raises it
                if is_out_of_memory(error):
                    # The others may be in the middle of the order, and then never hear of it.
                    logger.error("Rank %d ran out of memory; try --offload_optimizer", self._channel.rank)
                self._compare_outcomes(error)
            else:
                self._compare_outcomes(None)

    def _compare_outcomes(self, error: Exception | None) -> list[Exception]:
        try:
            failed = self._outcomes.share([error is not None], _SECONDS_AFTER_FAILING if error else None).any()
        except LostRankError as lost:
            raise error or lost from None
        return list(filter(None, self._outcomes.gather(error))) if failed else []

    def dismiss(self) -> bool:
        """Returns False if the ranks are in the middle of an order that will never end."""
        with self._lock:
            was_broken, self._is_broken = self._is_broken, True
            if not was_broken:
                self._channel.tell_all(None)
            return not was_broken
