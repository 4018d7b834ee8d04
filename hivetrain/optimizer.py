"""CollaborativeOptimizer, the library's main entry point."""

import contextlib
import dataclasses
import logging
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, ProtocolError
from hivetrain.loop_checks.checks import LoopChecks
from hivetrain.loop_checks.views import param_groups_of, state_of
from hivetrain.protocol.commit import Commit
from hivetrain.protocol.ranges import Ranges
from hivetrain.replica.replica import Replica, plain_state
from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm import Manager, Peer, flush_before_leaving, found_run, join_run, status_card
from hivetrain.transport.requests import Progress

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 2**30
_MAX_WEIGHT = 1e12


class CollaborativeOptimizer(torch.optim.Optimizer):
    """Steps a torch optimizer together with other peers, on the mean of everyone's gradients or local steps.

    With `initial_peers=None` it founds a run; with addresses it joins one, and returns with the run's weights loaded.
    Call `step()` after each micro-batch's `backward()`, and `close()` at the end, or use it as a context manager.

    Run settings, such as `target_batch_size`, `window_seconds`, `strategy`, `compression` and `max_steps`, are the
    founder's, and a joiner may leave them out. Peer settings, such as `host_maddrs`, `identity_path`, `client_mode` and
    `bucket`, are each peer's own. docs/settings.md describes them all.
    """

    # None in hivetrain's own trainer, whose loop needs no checking.
    _checks: LoopChecks | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        run_id: str,
        initial_peers: Sequence[str] | str | None = None,
        target_batch_size: int | None = None,
        batch_size_per_step: int | None = None,
        model: nn.Module | None = None,
        scheduler: LRScheduler | None = None,
        host_maddrs: Sequence[str] | None = None,
        identity_path: str | os.PathLike[str] | None = None,
        client_mode: bool = False,
        offload_optimizer: bool = False,
        **settings: Any,
    ) -> None:
        settings.update(run_id=run_id, initial_peers=initial_peers, target_batch_size=target_batch_size)
        settings.update(host_maddrs=host_maddrs, identity_path=identity_path, client_mode=client_mode)
        given = {name: value for name, value in settings.items() if value is not None}
        peer_settings = PeerSettings.parse({name: given.pop(name) for name in PeerSettings.model_fields & given.keys()})
        joins = peer_settings.initial_peers is not None
        if not joins and not given.keys() & {"target_batch_size", "window_seconds"}:
            raise ConfigError(
                "a founder needs target_batch_size, or window_seconds; to join a run instead, give initial_peers"
            )
        run_settings = RunSettings.parse(given)
        require_optimizer(optimizer)
        self._prepare(Replica(optimizer, model, scheduler, offload_optimizer), batch_size_per_step)
        with contextlib.ExitStack() as resources:
            peer = resources.enter_context(Peer(peer_settings))
            if joins:
                _warn_of_overruled(run_settings, peer.find_run(run_settings.run_id).settings, given)
                peer.find_reach()
            self._enter(self._join(peer, None) if joins else found_run(peer, self._replica, run_settings), resources)
        self._checks = LoopChecks(self._manager, model)
        self._resources.callback(self._checks.close)

    @classmethod
    def from_peer(
        cls,
        peer: Peer,
        replica: Replica,
        *,
        on_download: Progress | None = None,
        read_checkpoint: Callable[[], dict[str, Any]] | None = None,
    ) -> Self:
        """For hivetrain's own trainer, which needs the run's manifest to build its model. Not a public interface."""
        self = cls.__new__(cls)
        self._prepare(replica, None)
        if read_checkpoint is not None:
            try:
                self._replica.load_checkpoint(read_checkpoint())
            except ProtocolError as error:
                logger.warning("Cannot go on from the checkpoint (%s); downloading the state", error)
        self._enter(self._join(peer, on_download), contextlib.ExitStack())
        return self

    def _prepare(self, replica: Replica, batch_size_per_step: int | None) -> None:
        if batch_size_per_step is not None:
            _check_batch_size("batch_size_per_step", batch_size_per_step)
        self._batch_size = batch_size_per_step
        self._replica = replica
        # torch's own way to set up an optimizer's hooks without adding parameters.
        self.__setstate__({"defaults": replica.optimizer.defaults})

    def _join(self, peer: Peer, on_download: Progress | None) -> Manager:
        assert peer.run is not None
        mine, theirs = self._replica.schedule.options(), peer.run.manifest.blueprint.groups
        manager = join_run(peer, self._replica, on_download)
        pairs = zip(mine, theirs, strict=True)
        differing = {key for own, run in pairs for key in own.keys() & run.keys() if own[key] != run[key]}
        if "initial_lr" in theirs[0]:
            # The founder's schedule has already changed its rate, so a difference is no sign of a mistake.
            differing.discard("lr")
        if differing:
            logger.warning("The run's optimizer has another %s; this peer follows it", ", ".join(sorted(differing)))
        return manager

    def _enter(self, manager: Manager, resources: contextlib.ExitStack) -> None:
        # The manager is held in a list, so that the finalizer closes the current one without keeping `self` alive.
        managers = self._managers = [manager]
        resources.callback(lambda: managers[0].close())
        resources.callback(lambda: flush_before_leaving(managers[0]))
        self._resources = resources.pop_all()
        self._finalizer = weakref.finalize(self, _close_abandoned, self._resources)
        manager.training.keep_to_quotas(self._batch_size or 1)

    @property
    def _manager(self) -> Manager:
        return self._managers[0]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return param_groups_of(self._replica)

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        return state_of(self._replica)

    @property
    def addresses(self) -> list[str]:
        """Strings for other peers' `initial_peers`. Empty in client mode."""
        return self._manager.peer.addresses

    def change_secret(self) -> None:
        """Give `addresses` a new secret. Peers that are in the run stay, and the old addresses admit nobody new."""
        manager = self._manager
        if manager.settings.admission == "open":
            raise ConfigError("this run is open, and has no secret")
        if manager.manifest.founder != self.peer_id or not manager.leads:
            raise ConfigError("only the founder can change the secret, and only while it leads")
        manager.peer.change_secret()

    @property
    def peer_id(self) -> str:
        return self._manager.peer.peer_id

    @property
    def global_step(self) -> int:
        """The number of commits that this peer has applied."""
        return self._replica.step

    @property
    def finished(self) -> bool:
        """Whether this peer has applied the commit that reaches the run's end."""
        return self._manager.finished

    @property
    def position(self) -> int:
        """The index of this peer's next sample. Commits record these, so that a batch can be rebuilt."""
        return self._manager.training.accumulator.position

    @property
    def committed_samples(self) -> int:
        """The number of this peer's samples in the run's commits."""
        return self._manager.committed_samples

    @property
    def last_commit(self) -> Commit | None:
        """The commit applied last, with its `step`, `samples`, `loss`, `learning_rate` and `alive_peers`."""
        return self._manager.last_commit

    def next_batch_size(self, largest: int, multiple_of: int = 1) -> int:
        """Return the size, up to `largest`, that the next micro-batch should have for all peers to finish together.

        A loop that can cut its micro-batches to any size may call this before each one.
        """
        _check_batch_size("largest", largest)
        _check_batch_size("multiple_of", multiple_of)
        if largest % multiple_of:
            raise ConfigError(f"largest is {largest}; give a multiple of {multiple_of}")
        return self._manager.training.fit_batch(int(largest), int(multiple_of))

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        batch_size: int | None = None,
        weight: float | torch.Tensor | None = None,
        loss: float | torch.Tensor | None = None,
    ) -> Any:
        """Contribute the gradients of one micro-batch, and apply the run's new commits.

        The gradients are those of a mean loss; `weight` is its denominator, by default `batch_size`. They are used up:
        each `grad` is None afterwards. Under any strategy but `gradients` they make a local step. Once the step needs
        no more from this peer, it blocks until the commit, and while the run is paused until it resumes. An interrupt
        stops the wait, keeps the micro-batch and leaves the peer in the run.
        """
        self._require_open()
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        self._contribute(self._micro_batch(batch_size, weight, result if loss is None else loss))
        return result

    def step_on_dealt(self, indices: Ranges, weight: float, loss: float, padding: int) -> MicroBatch:
        """For hivetrain's own trainer, whose samples the leader deals. Not a public interface."""
        batch = dataclasses.replace(self._micro_batch(len(indices), weight, loss), indices=indices, padding=padding)
        self._contribute(batch)
        return batch

    def _contribute(self, batch: MicroBatch) -> None:
        try:
            if not self.finished:
                self._manager.training.step(batch, lambda: self._check_loop(batch))
        finally:
            self._replica.drop_gradients()
            self._return_to_loop()

    def _check_loop(self, batch: MicroBatch) -> None:
        if self._checks is not None:
            self._checks.before_step(self._manager, batch.samples)

    def _return_to_loop(self) -> None:
        if self._checks is not None:
            self._checks.remember()

    def _micro_batch(self, batch_size: int | None, weight: Any, loss: Any) -> MicroBatch:
        samples = self._batch_size if batch_size is None else batch_size
        if samples is None:
            raise ConfigError("the micro-batch has no size; give batch_size_per_step, or step(batch_size=...)")
        _check_batch_size("batch_size", samples)
        denominator = _number("weight", samples if weight is None else weight)
        if not 0 <= denominator <= _MAX_WEIGHT:
            raise ConfigError(f"weight is {denominator}; give the loss's denominator, from 0 to {_MAX_WEIGHT:g}")
        value = math.nan if loss is None else _number("loss", loss)
        return MicroBatch(int(samples), denominator, value if math.isfinite(value) else None)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of the micro-batch in progress. Those that `step()` has taken are safe."""
        self._replica.drop_gradients()
        if not set_to_none and self._checks is not None:
            self._checks.fill_gradients_with_zeros()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError("a run's parameters are fixed when it is founded; add the group to the optimizer first")

    def load_state_from_peers(self) -> None:
        """Replace this peer's weights and optimizer state with the run's. `step()` does so itself when it must."""
        self._require_open()
        try:
            self._manager.load_state()
        finally:
            self._return_to_loop()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's `state_dict`, with the step, the schedule and any fp32 masters under "hivetrain"."""
        manager = self._manager

        def gather() -> dict[str, Any]:
            state = self._replica.training_state()
            totals = {peer: (its.samples, its.position) for peer, its in manager.history.accounts_of_replica().items()}
            own = {"position": self.position, "accounts": totals, "local": manager.local_state.live()}
            return {**state.pop("optimizer"), "hivetrain": {**state, **own}}

        # A signal handler may call this in the middle of a step, which the state thread then finishes first.
        return manager.peer.runtime.change_state(gather) if self._finalizer.alive else gather()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On a founder before anyone joins: go on from a saved state. Load the model's weights first.

        Under local steps a joiner may call it too, to restore what is still valid of its own earlier state. A joiner
        must not load its old weights into the model.
        """
        self._require_open()
        inner = {key: value for key, value in state_dict.items() if key != "hivetrain"}
        state = {**state_dict.get("hivetrain", plain_state()), "optimizer": inner}
        manager, local = self._manager, state.get("local")
        is_a_joiners = local is not None and local["run"] == manager.manifest.genesis and not manager.leads
        try:
            if state["commit_hash"] == self._replica.commit_hash and not is_a_joiners:
                manager.peer.runtime.change_state(lambda: self._replica.load_training_state(state))
            elif not is_a_joiners:
                self._found_again(state)
            else:
                # A joiner that has loaded its old weights too would pull the run back to them.
                self._replica.before_commit()
            if local and manager.settings.steps_locally:
                self._manager.local_state.restore(local)
        finally:
            self._return_to_loop()

    def _found_again(self, state: dict[str, Any]) -> None:
        manager = self._manager
        if not manager.leads or self._manager.members or manager.log.head != manager.log.base:
            raise ConfigError(
                "a run that has begun cannot load another state; load it on the founder before anyone joins, "
                "or call load_state_from_peers()"
            )
        self._manager.close()
        try:
            self._replica.load_training_state(state)
        finally:
            settings, accounts = manager.run.description.manifest.settings, state.get("accounts")
            self._managers[0] = found_run(manager.peer, self._replica, settings, accounts=accounts)
        self._manager.training.accumulator.position = state.get("position", 0)
        self._manager.training.keep_to_quotas(self._batch_size or 1)

    def _repr_html_(self) -> str:
        return status_card(self._manager)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise ConfigError("this optimizer is closed; make a new one to join the run again")

    def close(self) -> None:
        """Leave the run, and stop the background thread and the daemon. The model keeps its weights.

        Under local steps, if this peer leads or is the last trainer, a last round first averages all local progress.
        """
        self._finalizer.detach()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise ConfigError("a peer cannot be copied or pickled; save its state_dict()")


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, CollaborativeOptimizer):
        raise ConfigError("the first argument must be a torch optimizer, such as torch.optim.AdamW(parameters)")


def _close_abandoned(resources: contextlib.ExitStack) -> None:
    # The garbage collector may run in one of the peer's own threads, where closing would wait for itself.
    if threading.current_thread().name.startswith("hivetrain-"):
        threading.Thread(target=resources.close).start()
    else:
        resources.close()


def _check_batch_size(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 < int(value) <= _MAX_BATCH_SIZE:
        raise ConfigError(f"{name} is {value!r}; give the number of samples in a micro-batch, at least 1")


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"{name} must be one number; reduce it with .mean() or .sum()") from None


def _warn_of_overruled(asked: RunSettings, run: RunSettings, given: dict[str, Any]) -> None:
    for name in given:
        if (mine := getattr(asked, name)) != (theirs := getattr(run, name)):
            logger.warning("The run's %s is %r, not %r; this peer follows the run", name, theirs, mine)
