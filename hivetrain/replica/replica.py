"""One peer's copy of the run's state: weights, optimizer and schedule, at a place in the history."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.errors import CheckpointError, ProtocolError
from hivetrain.protocol.commit import Fingerprint, Head, Outcome, Update
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.manifest import Blueprint
from hivetrain.protocol.wire import digest
from hivetrain.replica.drift import is_within_limit
from hivetrain.replica.lr_schedule import OutcomeAt, plain_options, scheduler_state
from hivetrain.replica.optimizer_state import load_optimizer, require_usable_shapes
from hivetrain.replica.shared_buffers import SharedBuffers
from hivetrain.replica.stored_tensors import (
    AnyTensor,
    copy_into,
    has_nan,
    in_memory,
    is_finite,
    tensors_in,
)
from hivetrain.replica.weights import Weights
from hivetrain.strategies.shards import WHOLE, Shards

STATE_VERSION = 1


class Replica(Weights):
    """Any thread may read `head` and `schedule`. Only one thread at a time may use the rest."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module | None = None,
        scheduler: LRScheduler | None = None,
        offload: bool = False,
        shards: Shards = WHOLE,
    ) -> None:
        super().__init__(optimizer, model, scheduler, offload, shards)
        self.buffers = SharedBuffers(model)
        # This is called in the caller's thread before a commit is applied. If it raises, the commit stays pending.
        self.before_commit: Callable[[], None] = lambda: None
        self.head = Head(step=0, hash=bytes(32))
        # How far the run is through its data at that step, if it deals its samples.
        self.data: DataProgress | None = None
        self.fingerprint_seconds = 0.0

    @property
    def step(self) -> int:
        return self.head.step

    @property
    def commit_hash(self) -> str:
        return self.head.hash.hex()

    def blueprint(self) -> Blueprint:
        kind = type(self.optimizer)
        return Blueprint(
            parameters=tuple(parameter.spec for parameter in self.parameters),
            buffers=self.buffers.specs,
            optimizer=kind.__name__,
            optimizer_attributes=plain_options({k: v for k, v in vars(self.optimizer).items() if k[0] != "_"}),
            groups=self.schedule.options(),
        )

    @torch.no_grad()
    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], leads: bool, final: bool) -> None:
        """Take the committed step, with `room` from the strategy's `make_room`."""
        update.entry.require_child_of(self.head)
        self.take_step(Update(update.entry, update.payloads[: len(parts)]), parts, room, final)
        self.buffers.apply(update.entry.commit, update.payloads[len(parts) :], final)
        self.schedule.finish(update.entry.commit, leads)
        self.head, self.data = update.entry.head, update.entry.commit.data

    def set_data(self, data: DataProgress | None) -> None:
        self.data = data
        self.schedule.set_data(data)

    def reset_nonfinite_weights(self) -> bool:
        """Go back to the shared weights and buffers, if local steps have ruined the model. Return whether they had."""
        if were_broken := self.reset_local_weights_if_broken():
            self.buffers.reset_model()
        return were_broken

    def fingerprint(self, seed: bytes) -> Fingerprint:
        started = time.perf_counter()
        structure, sketches = self.sketch(seed)
        self.fingerprint_seconds = time.perf_counter() - started
        return Fingerprint(
            step=self.step,
            commit_hash=self.head.hash,
            seed=seed,
            structure=digest(repr([*sorted(self.outer_state), self.data, *structure]).encode()),
            buffers=self.buffers.digest(),
            sketches=sketches,
        )

    def snapshot(self) -> dict[str, Any]:
        """Return all that a joiner needs. The tensors are not copies, so write them out before the next step."""
        return {
            "step": self.step,
            "commit_hash": self.head.hash,
            **self.shared_state(),
            "buffers": self.buffers.values,
            "group_state": self.schedule.group_state(),
            "data": self.data and self.data.model_dump(mode="json"),
        }

    @torch.no_grad()
    def load_snapshot(self, snapshot: Any, outcome_at: OutcomeAt = lambda step: Outcome(None, 0)) -> None:
        """Load a peer's snapshot, or raise ProtocolError before changing anything. Its tensors may be stored."""
        head = snapshot_head(snapshot)
        try:
            weights = list(snapshot["weights"])
            self.buffers.check(snapshot["buffers"])
            if any(
                own.spec.shape != given.shape or has_nan(given)
                for own, given in zip(self.parameters, weights, strict=True)
            ):
                raise ValueError("a tensor has the wrong shape, or holds NaN")
            if not all(map(is_finite, tensors_in(snapshot["state"]))):
                raise ValueError("the optimizer's state is not finite")
            local = snapshot.get("local_weights") and self._like_masters(snapshot["local_weights"])
            outer_state = self._checked_outer_state(snapshot.get("outer_state", {}))
            data, buffers = _data_in(snapshot), in_memory(snapshot["buffers"])
            if self._steps_locally:
                self.reset_optimizer_state()
            else:
                groups = zip(self.optimizer.param_groups, in_memory(snapshot["group_state"]), strict=True)
                group_state = [plain_options(options) for _, options in groups]
                self.load_optimizer_state(snapshot["state"])
                self.schedule.load_group_state(group_state)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ProtocolError(f"the snapshot cannot be used: {error}") from None
        self.load_weights(weights, outer_state, local)
        self.buffers.load(buffers)
        self.schedule.seek(head.step, outcome_at)
        self.set_data(data)
        self.head = head

    def _like_masters(self, tensors: Any) -> list[AnyTensor]:
        pairs = list(zip(self.shapes, tensors, strict=True))
        if any(shape != given.shape or not is_finite(given) for shape, given in pairs):
            raise ValueError("a tensor has the wrong shape, or is not finite")
        return [given for _, given in pairs]

    def _checked_outer_state(self, state: Any) -> dict[str, list[AnyTensor]]:
        return {str(kind): self._like_masters(tensors) for kind, tensors in state.items()}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        """Take another peer's `training_state` as a snapshot would be taken.

        Load the model's weights first, or give them in the state as "weights".
        """
        weights = state.get("weights") or [parameter.working.detach() for parameter in self.parameters]
        head = {"step": state["step"], "commit_hash": bytes.fromhex(state["commit_hash"]), "data": state.get("data")}
        shared = {"state": state["optimizer"]["state"], "group_state": state["group_state"]}
        outer_state = state.get("outer_state", {})
        buffers = self.buffers.values_in(in_memory(state.get("buffers", {})))
        self.load_snapshot({**head, **shared, "weights": weights, "buffers": buffers, "outer_state": outer_state})

    def load_optimizer_state(self, state: dict[int, Any]) -> None:
        require_usable_shapes(self.optimizer, state, [parameter.spec.shape for parameter in self.parameters])
        self.set_optimizer_state(state)

    def training_state(self) -> dict[str, Any]:
        """Return what a checkpoint needs besides the model's own weights and buffers. The tensors are not copies."""
        scheduler = self.schedule.scheduler
        return {
            "version": STATE_VERSION,
            "step": self.step,
            "commit_hash": self.commit_hash,
            **self.checkpoint_state(),
            "scheduler": scheduler_state(scheduler) if scheduler is not None else None,
            "group_state": self.schedule.group_state(),
            "buffers": self.buffers.state(),
            "data": self.data and self.data.model_dump(mode="json"),
        }

    @torch.no_grad()
    def load_training_state(self, state: dict[str, Any]) -> None:
        """Take up a `training_state`, whose tensors may be stored. Load the model's weights first."""
        if state["version"] > STATE_VERSION:
            raise CheckpointError(f"this state has format {state['version']}, which is too new; upgrade hivetrain")
        load_optimizer(self.optimizer, state["optimizer"])
        self.schedule.state_keys = {key for group in state.get("group_state", ()) for key in group}
        for index, parameter in enumerate(self.parameters):
            if parameter.master is not parameter.working or index in state["masters"]:
                copy_into(parameter.master, state["masters"].get(index, parameter.working))
        self.buffers.load_state(in_memory(state.get("buffers", {})))
        self._load_outer_state(self._checked_outer_state(state.get("outer_state", {})))
        self._start_strategy(state.get("shared_weights"))
        self.schedule.restore(state["step"], in_memory(state["scheduler"]))
        self.set_data(_data_in(state))
        self.head = Head(step=state["step"], hash=bytes.fromhex(state["commit_hash"]))


def _data_in(state: Any) -> DataProgress | None:
    return DataProgress.model_validate(state["data"]) if state.get("data") else None


def plain_state(step: int = 0, scheduler: dict[str, Any] | None = None) -> dict[str, Any]:
    """What `training_state` adds to an optimizer's own, for one that has trained outside any run."""
    return {"version": STATE_VERSION, "step": step, "commit_hash": "00" * 32, "scheduler": scheduler, "masters": {}}


def disagreement(mine: Fingerprint, leaders: Fingerprint) -> str | None:
    """What differs between two fingerprints of one step by more than drift may, if anything."""
    if mine.commit_hash != leaders.commit_hash:
        return "history"
    if mine.structure != leaders.structure:
        return "optimizer's state"
    if mine.buffers != leaders.buffers:
        return "buffers"
    pairs = ((kind, own, leaders.sketches.get(kind, ())) for kind, own in mine.sketches.items())
    return next((kind for kind, own, theirs in pairs if not is_within_limit(kind, own, theirs)), None)


def snapshot_head(snapshot: Any) -> Head:
    try:
        return Head(step=snapshot["step"], hash=snapshot["commit_hash"])
    except (ValueError, TypeError, LookupError):
        raise ProtocolError("the snapshot does not say which step it is of") from None
