"""The tensors of a replica, and all work on them: the weights, the optimizer's state, and the strategy's own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError
from hivetrain.protocol.commit import Update
from hivetrain.replica.drift import OPTIMIZER_STATE, WEIGHTS
from hivetrain.replica.fingerprint import sketch
from hivetrain.replica.lr_schedule import Schedule
from hivetrain.replica.optimizer_state import load_optimizer, zero_optimizer
from hivetrain.replica.parameters import share_parameters
from hivetrain.replica.step_hooks import masters_in_model
from hivetrain.replica.stored_tensors import AnyTensor, OneAtATime, copy_into, in_memory, on_device
from hivetrain.strategies import Strategy, Work, make_strategy
from hivetrain.strategies.base import Gradients, GradientSource
from hivetrain.strategies.gradients import OwnGradients
from hivetrain.strategies.layout import Shape
from hivetrain.strategies.outer import LocalSteps
from hivetrain.strategies.placement import are_equal, copy_all
from hivetrain.strategies.shards import WHOLE, Shards

FROZEN = "frozen weights"


class Weights:
    """Each rank of a sharded peer has one for its own rows. `Replica` adds what a peer has only once."""

    # This exists once `follow` has been called.
    strategy: Strategy

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module | None = None,
        scheduler: LRScheduler | None = None,
        offload: bool = False,
        shards: Shards = WHOLE,
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS evaluates the loss again within a step, which a run cannot; use another optimizer")
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise ConfigError("scheduler must be a torch scheduler that was built on the optimizer that you pass")
        self.optimizer, self.shards = optimizer, shards
        self.parameters = share_parameters(optimizer, model, offload, shards)
        self.trained = [parameter for parameter in self.parameters if parameter.spec.trained]
        self.masters = [parameter.master for parameter in self.trained]
        self.workings = [parameter.working for parameter in self.trained]
        self.shapes = [parameter.spec.shape for parameter in self.trained]
        self.gradients: GradientSource = OwnGradients(self.workings)
        # This count rises whenever the model's weights change.
        self.version = 0
        self.outer_state: dict[str, list[torch.Tensor]] = {}
        self.schedule = Schedule(optimizer, scheduler)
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
    def settings(self) -> RunSettings:
        assert self._settings is not None, "this replica follows no run yet"
        return self._settings

    @property
    def work(self) -> Work:
        assert self.strategy.work is not None, "this peer does not train"
        return self.strategy.work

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

    @torch.no_grad()
    def take_step(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        """Step on the parts of an update that hold no buffers, with `room` from the strategy's `make_room`."""
        self.schedule.begin(update.entry.commit)
        self.strategy.apply(update, parts, room, final)
        room.clear()

    def look_ahead(self, ahead: bool) -> None:
        self.strategy.look_ahead(ahead)

    def descend(self, gradients: Gradients) -> None:
        for master, gradient in zip(self.masters, gradients, strict=True):
            master.grad = None if gradient is None else self._as_optimizer_wants(master, gradient)
        with masters_in_model(self.optimizer, self.trained):
            self.schedule.step_optimizer(self.shards)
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
        norms = torch._foreach_norm(weights)
        return self.shards.everywhere(all(float(norm) < self.strategy.largest_norm for norm in norms))

    @torch.no_grad()
    def reset_local_weights_if_broken(self) -> bool:
        """Go back to the shared weights, if local steps have ruined this peer's own. Return whether they had."""
        if not self._steps_locally or self._are_usable(self.masters):
            return False
        copy_all(self.masters, self.strategy.shared)
        zero_optimizer(self.optimizer)
        self._start_strategy(None)
        return True

    def sketch(self, seed: bytes) -> tuple[list[object], dict[str, tuple[float, ...]]]:
        """Return what a fingerprint compares exactly of the optimizer's state, and a sketch of each kind of tensor."""
        kinds: dict[str, list[tuple[torch.Tensor, Shape]]] = defaultdict(list)
        structure: list[object] = []
        for kind, tensors in sorted(self.outer_state.items()):
            kinds[f"outer {kind}"] = list(zip(tensors, self.shapes, strict=True))
        shared_state = {} if self._steps_locally else self.optimizer.state
        for index, (parameter, weights) in enumerate(zip(self.parameters, self._shared_weights(), strict=True)):
            kinds[WEIGHTS if parameter.spec.trained else FROZEN].append((weights, parameter.spec.shape))
            for key, value in sorted(shared_state.get(parameter.master, {}).items()):
                shape = tuple(getattr(value, "shape", ()))
                shape = parameter.spec.shape if shape == weights.shape else shape
                structure.append((index, key, shape))
                # Other single numbers are diagnostics, such as LAMB's norms, which differ more between kernels.
                if shape:
                    kinds[f"{OPTIMIZER_STATE}{key}"].append((torch.as_tensor(value), shape))
                elif key == "step":
                    # It is compared exactly, so that a missed update shows however small it was.
                    structure.append(float(value))
        sketches = {}
        for kind, pairs in kinds.items():
            tensors, shapes = [tensor for tensor, _ in pairs], [shape for _, shape in pairs]
            sketches[kind] = sketch(tensors, seed, kind.startswith(OPTIMIZER_STATE), self.shards, shapes)
        return structure, sketches

    # The next three return tensors that are not copies, so write them out before the next step.

    def shared_state(self) -> dict[str, Any]:
        """Return the tensors that a joiner needs."""
        return {
            "weights": self._shared_weights(),
            "local_weights": self.strategy.local_weights() if self._steps_locally else None,
            "state": {} if self._steps_locally else self.optimizer.state_dict()["state"],
            "outer_state": self.outer_state,
        }

    def checkpoint_state(self) -> dict[str, Any]:
        """Return the tensors that a checkpoint needs besides the model's own."""
        has_local = self._steps_locally and not self.shards.everywhere(are_equal(self.strategy.shared, self.masters))
        has_local |= self._settings is not None and self.strategy.is_ahead
        return {
            "optimizer": self.optimizer.state_dict(),
            "masters": {i: p.master.detach() for i, p in enumerate(self.parameters) if p.master is not p.working},
            "shared_weights": self.strategy.shared if has_local else None,
            "outer_state": self.outer_state,
        }

    def private_state(self) -> dict[str, Any]:
        """Return what only this trainer has, under local steps."""
        assert isinstance(self.strategy, LocalSteps)
        return {"optimizer": self.optimizer.state_dict()["state"], "unsent": self.strategy.unsent_progress()}

    # The rest take tensors that have been checked, and that may be stored.

    @torch.no_grad()
    def load_weights(
        self,
        weights: Sequence[AnyTensor],
        outer_state: Mapping[str, Sequence[AnyTensor]],
        local: Sequence[AnyTensor] | None,
    ) -> None:
        for parameter, given in zip(self.parameters, weights, strict=True):
            copy_into(parameter.master, given)
        self._load_outer_state(outer_state)
        self._start_strategy(None, local)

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

    def set_optimizer_state(self, state: dict[int, Any]) -> None:
        # Keep this peer's own groups, since the sender's may name a kernel that is not available here.
        load_optimizer(self.optimizer, {"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})

    def reset_optimizer_state(self) -> None:
        zero_optimizer(self.optimizer)

    def restore_progress(self, unsent: dict[str, Any], age: int, has_sent: bool) -> list[str]:
        """Hand the strategy the "unsent" entry of a `private_state`. Returns the names of the parts that it used."""
        assert isinstance(self.strategy, LocalSteps)
        readable = {
            key: OneAtATime(each) if isinstance(each, list) else in_memory(each) for key, each in unsent.items()
        }
        return self.strategy.restore_progress(readable, age, has_sent)
