"""One peer's copy of the run's state: weights, optimizer and schedule, at a place in the history."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.config.run import RunSettings
from hivetrain.errors import CheckpointError, ConfigError, ProtocolError
from hivetrain.protocol.commit import Fingerprint, Head, Outcome, Update
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.manifest import Blueprint
from hivetrain.protocol.wire import digest
from hivetrain.replica.drift import OPTIMIZER_STATE, WEIGHTS, is_within_limit
from hivetrain.replica.fingerprint import sketch
from hivetrain.replica.lr_schedule import OutcomeAt, Schedule, plain_options, scheduler_state
from hivetrain.replica.optimizer_state import load_optimizer, require_usable_shapes
from hivetrain.replica.parameters import share_parameters
from hivetrain.replica.shared_buffers import SharedBuffers
from hivetrain.replica.state_tree import flatten
from hivetrain.replica.step_hooks import masters_in_model
from hivetrain.replica.stored_tensors import (
    AnyTensor,
    OneAtATime,
    copy_into,
    has_nan,
    in_memory,
    is_finite,
    on_device,
    tensors_in,
)
from hivetrain.strategies import Strategy, make_strategy
from hivetrain.strategies.base import Gradients, GradientSource
from hivetrain.strategies.gradients import OwnGradients
from hivetrain.strategies.placement import are_equal, copy_all

STATE_VERSION = 1
FROZEN = "frozen weights"


class Replica:
    """Any thread may read `head` and `schedule`. Only one thread at a time may use the rest."""

    # This exists once `follow` has been called.
    strategy: Strategy

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module | None = None,
        scheduler: LRScheduler | None = None,
        offload: bool = False,
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS evaluates the loss again within a step, which a run cannot; use another optimizer")
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise ConfigError("scheduler must be a torch scheduler that was built on the optimizer that you pass")
        self.optimizer = optimizer
        self.parameters = share_parameters(optimizer, model, offload)
        self.trained = [parameter for parameter in self.parameters if parameter.spec.trained]
        self.masters = [parameter.master for parameter in self.trained]
        self.workings = [parameter.working for parameter in self.trained]
        self.buffers = SharedBuffers(model)
        self.gradients: GradientSource = OwnGradients(self.workings)
        # This count rises whenever the model's weights change.
        self.version = 0
        # This is called in the caller's thread before a commit is applied. If it raises, the commit stays pending.
        self.before_commit: Callable[[], None] = lambda: None
        self.outer_state: dict[str, list[torch.Tensor]] = {}
        self.schedule = Schedule(optimizer, scheduler)
        self.head = Head(step=0, hash=bytes(32))
        # How far the run is through its data at that step, if it deals its samples.
        self.data: DataProgress | None = None
        self.fingerprint_seconds = 0.0
        self._settings: RunSettings | None = None
        # Shared weights that were loaded before the strategy was known.
        self._shared_to_load: Sequence[AnyTensor] | None = None

    def follow(self, settings: RunSettings, trains: bool) -> None:
        """Take up a run's strategy, from the state that the replica holds."""
        settings.require_checkable_work()
        if self._settings is None:
            self.strategy, self._settings = make_strategy(settings, self, trains), settings
            self._load_outer_state(self.outer_state)
            self._start_strategy(self._shared_to_load)

    @property
    def _steps_locally(self) -> bool:
        return self._settings is not None and self._settings.steps_locally

    def _start_strategy(self, shared: Sequence[AnyTensor] | None, local: Sequence[AnyTensor] | None = None) -> None:
        self._shared_to_load = shared if self._settings is None else None
        if self._settings is not None:
            self.strategy.load(OneAtATime(shared) if shared else None, OneAtATime(local) if local else None)
            if not self._steps_locally:
                self.outer_state = {}
        self.refresh_model()

    def _shared_weights(self) -> list[torch.Tensor]:
        """Return the weights that all replicas agree on, including the frozen ones."""
        trained = iter(self.masters if self._settings is None else self.strategy.shared)
        return [(next(trained) if each.spec.trained else each.master).detach() for each in self.parameters]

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
        self.schedule.begin(update.entry.commit)
        self.strategy.apply(Update(update.entry, update.payloads[: len(parts)]), parts, room, final)
        self.buffers.apply(update.entry.commit, update.payloads[len(parts) :], final)
        self.schedule.finish(update.entry.commit, leads)
        room.clear()
        self.head, self.data = update.entry.head, update.entry.commit.data

    def set_data(self, data: DataProgress | None) -> None:
        self.data = data
        self.schedule.set_data(data)

    def descend(self, gradients: Gradients) -> None:
        for master, gradient in zip(self.masters, gradients, strict=True):
            master.grad = None if gradient is None else self._as_optimizer_wants(master, gradient)
        with masters_in_model(self.optimizer, self.trained):
            self.schedule.step_optimizer()
        self.drop_gradients()
        self.refresh_model()

    def _as_optimizer_wants(self, master: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient.to(master.device)
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            return gradient.to_sparse(1)
        # Fused kernels walk a parameter and its gradient in memory order.
        return gradient if master.stride() == gradient.stride() else torch.empty_like(master).copy_(gradient)

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            if parameter.spec.group is not None:
                parameter.working.grad = parameter.master.grad = None

    @torch.no_grad()
    def refresh_model(self) -> None:
        self.version += 1
        for parameter in self.trained:
            if parameter.working is not parameter.master:
                parameter.working.detach().copy_(parameter.master)

    @torch.no_grad()
    def has_finite_weights(self) -> bool:
        """Weights so large that their norm overflows count as not finite, since no forward pass survives them."""
        return self._are_usable(self.strategy.shared)

    def _are_usable(self, weights: list[torch.Tensor]) -> bool:
        return all(float(norm) < self.strategy.largest_norm for norm in torch._foreach_norm(weights))

    @torch.no_grad()
    def reset_nonfinite_weights(self) -> bool:
        """Go back to the shared weights, if local steps have ruined this peer's own. Return whether they had."""
        if not self._steps_locally or self._are_usable(self.masters):
            return False
        copy_all(self.masters, self.strategy.shared)
        self.buffers.reset_model()
        self.reset_optimizer_state()
        self._start_strategy(None)
        return True

    def fingerprint(self, seed: bytes) -> Fingerprint:
        started = time.perf_counter()
        kinds: dict[str, list[torch.Tensor]] = defaultdict(list)
        structure: list[object] = [*sorted(self.outer_state), self.data]
        for kind, tensors in sorted(self.outer_state.items()):
            kinds[f"outer {kind}"] = tensors
        shared_state = {} if self._steps_locally else self.optimizer.state
        for index, (parameter, weights) in enumerate(zip(self.parameters, self._shared_weights(), strict=True)):
            kinds[WEIGHTS if parameter.spec.trained else FROZEN].append(weights)
            for key, value in sorted(shared_state.get(parameter.master, {}).items()):
                shape = tuple(getattr(value, "shape", ()))
                structure.append((index, key, shape))
                # Other single numbers are diagnostics, such as LAMB's norms, which differ more between kernels.
                if shape:
                    kinds[f"{OPTIMIZER_STATE}{key}"].append(torch.as_tensor(value))
                elif key == "step":
                    # It is compared exactly, so that a missed update shows however small it was.
                    structure.append(float(value))
        sketches = {kind: sketch(each, seed, roots=kind.startswith(OPTIMIZER_STATE)) for kind, each in kinds.items()}
        self.fingerprint_seconds = time.perf_counter() - started
        return Fingerprint(
            step=self.step,
            commit_hash=self.head.hash,
            seed=seed,
            structure=digest(repr(structure).encode()),
            buffers=self.buffers.digest(),
            sketches=sketches,
        )

    def snapshot(self) -> dict[str, Any]:
        """Return all that a joiner needs. The tensors are not copies, so write them out before the next step."""
        return {
            "step": self.step,
            "commit_hash": self.head.hash,
            "weights": self._shared_weights(),
            "local_weights": self.strategy.local_weights() if self._steps_locally else None,
            "buffers": self.buffers.values,
            "state": {} if self._steps_locally else self.optimizer.state_dict()["state"],
            "outer_state": self.outer_state,
            "group_state": self.schedule.group_state(),
            "data": self.data and self.data.model_dump(mode="json"),
        }

    @torch.no_grad()
    def load_snapshot(self, snapshot: Any, outcome_at: OutcomeAt = lambda step: Outcome(None, 0)) -> None:
        """Load a peer's snapshot, or raise ProtocolError before changing anything. Its tensors may be stored."""
        head = snapshot_head(snapshot)
        try:
            pairs = list(zip([parameter.master for parameter in self.parameters], snapshot["weights"], strict=True))
            self.buffers.check(snapshot["buffers"])
            if any(own.shape != given.shape or has_nan(given) for own, given in pairs):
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
        for own, given in pairs:
            copy_into(own, given)
        self.buffers.load(buffers)
        self._load_outer_state(outer_state)
        self._start_strategy(None, local)
        self.schedule.seek(head.step, outcome_at)
        self.set_data(data)
        self.head = head

    def _like_masters(self, tensors: Any) -> list[AnyTensor]:
        pairs = list(zip(self.masters, tensors, strict=True))
        if any(own.shape != given.shape or not is_finite(given) for own, given in pairs):
            raise ValueError("a tensor has the wrong shape, or is not finite")
        return [given for _, given in pairs]

    def _checked_outer_state(self, state: Any) -> dict[str, list[AnyTensor]]:
        return {str(kind): self._like_masters(tensors) for kind, tensors in state.items()}

    def _load_outer_state(self, state: Mapping[str, Sequence[AnyTensor]]) -> None:
        """Put it beside the shared weights or, until the strategy says where those are, on the CPU."""
        devices = [torch.device("cpu")] * len(self.masters)
        if self._settings is not None:
            devices = [each.device for each in self.strategy.shared]
        # The old state is freed before the new one is read.
        self.outer_state = {}
        for kind, tensors in state.items():
            pairs = zip(tensors, devices, strict=True)
            self.outer_state[kind] = [on_device(tensor, device, torch.float32) for tensor, device in pairs]

    def reset_optimizer_state(self) -> None:
        """Zero the optimizer's state. It is not deleted, since some optimizers create theirs only once."""
        for tensor in flatten(self.optimizer.state_dict()["state"])[1].values():
            tensor.zero_()

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        """Take another peer's `training_state` as a snapshot would be taken. Load the model's weights first."""
        weights = [parameter.working.detach() for parameter in self.parameters]
        head = {"step": state["step"], "commit_hash": bytes.fromhex(state["commit_hash"]), "data": state.get("data")}
        shared = {"state": state["optimizer"]["state"], "group_state": state["group_state"]}
        outer_state = state.get("outer_state", {})
        buffers = self.buffers.values_in(in_memory(state.get("buffers", {})))
        self.load_snapshot({**head, **shared, "weights": weights, "buffers": buffers, "outer_state": outer_state})

    def load_optimizer_state(self, state: dict[int, Any]) -> None:
        require_usable_shapes(self.optimizer, state)
        # Keep this peer's own groups, since the sender's may name a kernel that is not available here.
        load_optimizer(self.optimizer, {"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})

    def training_state(self) -> dict[str, Any]:
        """Return what a checkpoint needs besides the model's own weights and buffers. The tensors are not copies."""
        scheduler = self.schedule.scheduler
        has_local = self._steps_locally and not are_equal(self.strategy.shared, self.masters)
        return {
            "version": STATE_VERSION,
            "step": self.step,
            "commit_hash": self.commit_hash,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": scheduler_state(scheduler) if scheduler is not None else None,
            "group_state": self.schedule.group_state(),
            "masters": {i: p.master.detach() for i, p in enumerate(self.parameters) if p.master is not p.working},
            "buffers": self.buffers.state(),
            "shared_weights": self.strategy.shared if has_local else None,
            "outer_state": self.outer_state,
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
