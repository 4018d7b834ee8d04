"""The optimizer that every rank's loop steps. On rank 0 it holds the peer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.errors import ConfigError, HivetrainError, LostRankError
from hivetrain.integrations.progress import Progress, read_progress
from hivetrain.integrations.ranks.exchange import Exchange
from hivetrain.integrations.ranks.model import RankModel
from hivetrain.integrations.ranks.whole_copy import move_optimizer
from hivetrain.loop_checks.views import groups_showing
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.protocol.commit import Outcome
from hivetrain.protocol.manifest import Options
from hivetrain.replica.lr_schedule import Schedule
from hivetrain.replica.parameters import model_parameter
from hivetrain.trainer.ranks.buffers import RankBuffers
from hivetrain.trainer.ranks.process_groups import Channel, RankInfo

T = TypeVar("T")


class _News(NamedTuple):
    progress: Progress
    options: tuple[Options, ...]
    # This changes whenever the peer's weights do.
    version: int


class RankOptimizer(torch.optim.Optimizer):
    """Every rank calls each method at the same time, `enter` first and `close` last. `state_dict` is the exception.

    An error of rank 0's peer is raised on every rank.
    """

    progress: Progress

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        if hasattr(optimizer, "consolidate_state_dict") or hasattr(optimizer, "averager"):
            name = type(optimizer).__name__
            raise ConfigError(f"{name} steps on every rank, and a run steps on rank 0; use the optimizer that it wraps")
        self.peer: CollaborativeOptimizer | None = None
        self._inner, self._schedule = optimizer, Schedule(optimizer, scheduler)
        self._shown: dict[int, torch.Tensor] = {}
        # The version of the peer's weights that the ranks have. It is None while this rank is in no run.
        self._version: int | None = None
        self._resources = contextlib.ExitStack()
        # torch's own way to set up an optimizer's hooks without adding parameters.
        self.__setstate__({"defaults": optimizer.defaults})

    def enter(
        self,
        model: RankModel,
        found_or_join: Callable[[nn.Module], CollaborativeOptimizer],
        resume: Callable[[CollaborativeOptimizer], None],
    ) -> None:
        """Only rank 0 calls the two functions. Afterwards every rank has the run's weights."""
        # Rank 0 may wait for the run for hours. The others wait on this channel, since NCCL's watchdog would end them.
        self._channel = Channel(RankInfo(dist.get_rank(), dist.get_world_size(), 0, 1))
        self._resources.callback(self._channel.close)
        self._model, self._exchange = model, Exchange(model)
        self._buffers = RankBuffers(self._channel, self._exchange.module)
        held = {id(model_parameter(each)) for group in self._inner.param_groups for each in group["params"]}
        self._is_held = [id(shard.parameter) in held for shard in model.shards]
        self._trained = [n for n, whole in enumerate(self._exchange.wholes) if self._is_held[n] and whole.requires_grad]
        self._probe = self.on_first(lambda: self._start_peer(found_or_join, resume))
        news = self.on_first(self._read_news)
        self._exchange.send_weights(range(len(model.shards)))
        self._version = news.version
        self._follow(news)

    def _start_peer(
        self,
        found_or_join: Callable[[nn.Module], CollaborativeOptimizer],
        resume: Callable[[CollaborativeOptimizer], None],
    ) -> int | None:
        """Returns the index of the parameter whose gradient shows whether the loop clips."""
        wholes = self._exchange.wholes
        if self._model.is_sharded:
            move_optimizer(self._inner, self._exchange.wholes_by_shard())
            self._shown = {id(whole): shard.parameter for whole, shard in zip(wholes, self._model.shards, strict=True)}
        self.peer = self._resources.enter_context(found_or_join(self._exchange.module))
        resume(self.peer)
        assert self.peer._checks is not None
        self._clipping = self.peer._checks.clipping
        return next((index for index, whole in enumerate(wholes) if whole is self._clipping.probe), None)

    def on_first(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone, and return its result on every rank."""
        if self._channel.rank:
            result, error = self._channel.hand_out()
            if error is not None:
                raise error
            return result
        try:
            result = work()
        except BaseException as error:
            lost = LostRankError(f"rank 0 of this peer has stopped ({type(error).__name__}); look for its error")
            with contextlib.suppress(LostRankError):
                self._channel.tell_all((None, error if type(error).__module__ == HivetrainError.__module__ else lost))
            raise
        self._channel.tell_all((result, None))
        return result

    def add_up(self, values: Sequence[float]) -> list[float]:
        """Return the sum of each value over the ranks."""
        return self._channel.share(values).sum(0).tolist()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups show this rank's own parameters, where a `GradScaler` looks for gradients."""
        return groups_showing(self._inner.param_groups if self.peer is None else self.peer.param_groups, self._shown)

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        return {} if self.peer is None or self._shown else self.peer.state

    @property
    def global_step(self) -> int:
        return self.progress.step

    def state_dict(self) -> dict[str, Any]:
        """The peer's on rank 0, and empty on the others."""
        return {} if self.peer is None else self.peer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise ConfigError("a peer of several ranks loads a state only as it starts; give the trainer the checkpoint")

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            raise ConfigError("a peer of several ranks keeps no gradients of zero; leave set_to_none at True")
        self._model.zero_grad()

    def note_backward(self) -> None:
        """Call it after a micro-batch's last backward pass, so that the peer can tell if the loop then clips."""
        if self._probe is not None and self.add_up([self._model.shards[self._probe].has_gradient()])[0]:
            self._exchange.gather_gradient(self._probe)
            if self.peer is not None:
                self._clipping.note_backward(self._clipping.probe)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        batch_size: int,
        loss: float | torch.Tensor,
        weight: float | None = None,
    ) -> Any:
        """Contribute the ranks' mean gradient. The ranks' sizes and weights are added up, and their losses averaged."""
        with torch.enable_grad():
            result = None if closure is None else closure()
        own = [held and shard.has_gradient() for held, shard in zip(self._is_held, self._model.shards, strict=True)]
        totals = self.add_up([batch_size, batch_size if weight is None else weight, float(loss), *own])
        self._exchange.gather_gradients([count > 0 for count in totals[3:]])
        self._buffers.average()

        def contribute() -> _News:
            assert self.peer is not None
            self.peer.step(batch_size=round(totals[0]), weight=totals[1], loss=totals[2] / self._channel.ranks)
            return self._read_news(since=self.progress.step)

        news = self.on_first(contribute)
        if news.version != self._version and (name := self._find_edit()):
            raise ConfigError(
                f"parameter {name} was edited outside the optimizer's step, so the replicas would differ; "
                "load weights before training starts, and make no other edit"
            )
        self._follow(news)
        return result

    def _find_edit(self) -> str | None:
        """Return the name of a parameter whose shard has been changed on any rank, and not by the run."""
        if not (edits := self._exchange.find_edits()):
            return None
        pairs = zip(self._model.module.named_parameters(), self.add_up(edits), strict=True)
        return next((name for (name, _), count in pairs if count), None)

    def _read_news(self, since: int | None = None) -> _News:
        assert self.peer is not None
        return _News(read_progress(self.peer, since), self._schedule.options(), self.peer._replica.version)

    def _follow(self, news: _News) -> None:
        if news.version != self._version:
            self._exchange.send_weights(self._trained)
        self._buffers.broadcast()
        self.progress, self._version = news.progress, news.version
        if self.peer is None:
            # These ranks take no step, but their loops may read or log the schedule.
            self._schedule.seek(news.progress.step, lambda _: Outcome(None, 0))
            self._schedule.set_options(news.options)

    def close(self, has_failed: bool) -> None:
        """Leave the run. Unless this rank has failed, it then takes the weights with which the peer has left."""

        def leave() -> _News:
            assert self.peer is not None
            self.peer.close()
            return _News(self.progress, self._schedule.options(), self.peer._replica.version)

        with self._resources:
            if self._version is not None and not has_failed:
                news = self.on_first(leave)
                # The loop may have loaded its best weights, which then stay.
                if news.version != self._version and not self._find_edit():
                    self._follow(news)
        self._version = None
