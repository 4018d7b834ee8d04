"""An expert's weights, and the two ways in which they change: its own steps, and its callers' gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hivetrain.config.expert import ExpertArguments
from hivetrain.errors import CheckpointError, MismatchError, ProtocolError
from hivetrain.experts.rankings import RANKING_RATE, Ranking, moved_toward
from hivetrain.experts.router import Router
from hivetrain.experts.spec import PADDING, ExpertSpec
from hivetrain.experts.split_model import SplitBatch, Trunk
from hivetrain.swarm import changes_between
from hivetrain.tasks import LoadedTask
from hivetrain.tasks.base import evaluating, to_device
from hivetrain.tasks.schedules import Ends, rate_factor
from hivetrain.transport.libp2p.expert_rpc import Direction

STATE_VERSION = 1
# The distillation weight falls to about a third for each quarter of a nat by which the remote loss exceeds the local.
_SCEPTICISM = 4.0


class NotFiniteError(Exception):
    """The weights must be loaded again before they are used."""


@dataclass(frozen=True)
class Losses:
    """One line of an expert's `metrics.jsonl`. The remote and distillation losses are None if no expert answered."""

    step: int
    learning_rate: float
    local_loss: float | None = None
    remote_loss: float | None = None
    distillation_loss: float | None = None
    experts: int = 0


class Learner:
    """Use it from one thread."""

    def __init__(
        self, task: LoadedTask, arguments: ExpertArguments, spec: ExpertSpec, device: torch.device, seed: int
    ) -> None:
        self.task, self._arguments, self._spec, self._device = task, arguments, spec, device
        self.model = task.build_model(initial_weights=True)
        self.trunk = Trunk(self.model, spec.width, task.job.seed).to(device)
        self.router = Router(spec.width, self.trunk.head.in_features, device, seed)
        self._optimizer = task.build_optimizer(self.trunk)
        self._trained = [parameter for parameter in self.trunk.parameters() if parameter.requires_grad]
        self.step = 0
        self.ranking: Ranking = {}
        # A moving average of the remote loss less the local one.
        self._gap: float | None = None

    def learn(self, lesson: SplitBatch, answers: Mapping[str, torch.Tensor]) -> Losses:
        """Take a step on a batch and the experts' answers, and leave the remote loss's gradient in each answer's
        `grad`.
        """
        inputs, targets = lesson.inputs.to(self._device), lesson.targets.to(self._device)
        with self.trunk.watching() as seen:
            local, _ = self.task.loss(self.model, to_device(lesson.batch, self._device))
        if not math.isfinite(local.item()):
            raise NotFiniteError
        if not answers:
            local.backward()
            return self._finish_step(local_loss=local.item())
        mixture, weights = self.router.mix(inputs, {peer: each.requires_grad_() for peer, each in answers.items()})
        logits = self.trunk.head(mixture[: len(targets)])
        remote = nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
        if not math.isfinite(remote.item()):
            return self.learn(lesson, {})
        # The remote loss does not train the model, so poor experts reach it only through the weighted distillation.
        remote.backward(inputs=[*self.router.parameters(answers), *answers.values()])
        self.router.step(answers)
        student = (
            torch.cat([seen[0], self.trunk.hidden(inputs[len(targets) :])]) if len(inputs) > len(targets) else seen[0]
        )
        errors = (student - mixture.detach()).square().mean(-1)
        distillation = errors[inputs != PADDING].mean() if self._spec.is_of_text else errors.mean()
        gap = remote.item() - local.item()
        self._gap = gap if self._gap is None else self._gap + RANKING_RATE * (gap - self._gap)
        heed = self._arguments.distillation_weight * math.exp(-_SCEPTICISM * max(0.0, self._gap))
        (local + heed * distillation).backward()
        self.ranking = moved_toward(self.ranking, weights)
        losses = {"local_loss": local.item(), "remote_loss": remote.item(), "distillation_loss": distillation.item()}
        return self._finish_step(experts=len(answers), **losses)

    def _finish_step(self, **losses: Any) -> Losses:
        rate = self._descend()
        self.step += 1
        return Losses(self.step, rate, **losses)

    def _descend(self) -> float:
        job, ends = self.task.job, Ends(self._arguments.max_steps, tokens_per_sample=self.task.job.sequence_length)
        rate = job.learning_rate * rate_factor(job, ends, self.step, self.step * job.batch_size_per_step)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        nn.utils.clip_grad_norm_(self._trained, self._arguments.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if not nn.utils.get_total_norm(self._trained).isfinite():
            raise NotFiniteError
        return rate

    def answer(
        self, direction: Direction, tensors: Sequence[torch.Tensor], compute: Callable[[], Any]
    ) -> tuple[Any, Losses | None]:
        """Answer a call, or raise ProtocolError. Also returns the step's losses if callers' gradients are its only
        steps.
        """
        if len(tensors) != (wanted := 1 + (direction == "backward")):
            raise ProtocolError(f"a {direction} call takes {wanted} tensor{'s' * (wanted > 1)}, not {len(tensors)}")
        self._spec.check_inputs(tensors[0])
        if direction == "backward":
            self._spec.check_hidden(tensors[1], tensors[0], "gradients")
        try:
            # Without dropout, so that a backward call meets the same function as its forward call did.
            with evaluating(self.trunk):
                result = compute()
            if direction == "forward" or not self._arguments.applies_gradients or not tensors[1].any():
                return result, None
            if not nn.utils.get_total_norm([p.grad for p in self._trained if p.grad is not None]).isfinite():
                raise ProtocolError("those gradients overflow in this expert")
            if self._arguments.serve_only:
                return result, self._finish_step()
            self._descend()
            return result, None
        finally:
            self._optimizer.zero_grad()

    def _fixed_settings(self) -> dict[str, Any]:
        fixed = self.task.job.model_dump(mode="json", include={"task", "model", "optimizer"})
        return fixed | {"width": self._spec.width}

    def state(self) -> dict[str, Any]:
        """Return the training state, which is everything but the model's own weights."""
        return {
            "expert_version": STATE_VERSION,
            "step": self.step,
            "fixed": self._fixed_settings(),
            "optimizer": self._optimizer.state_dict(),
            "projection": self.trunk.projection.state_dict(),
            "router": self.router.state_dict(),
            "ranking": self.ranking,
            "gap": self._gap,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        if "expert_version" not in state or state["expert_version"] > STATE_VERSION:
            raise CheckpointError("that folder's checkpoints are a coordinator's, or a newer hivetrain's; use another")
        if (change := next(changes_between("", self._fixed_settings(), state["fixed"]), None)) is not None:
            raise MismatchError(f"cannot resume this expert: {change}; change it back, or pass a new --output_dir")
        # Keep the optimizer's current options, rather than the checkpoint's.
        groups = self._optimizer.state_dict()["param_groups"]
        self._optimizer.load_state_dict({"state": state["optimizer"]["state"], "param_groups": groups})
        self._optimizer.zero_grad()
        self.trunk.projection.load_state_dict(state["projection"])
        self.router.load_state_dict(state["router"])
        self.step, self.ranking, self._gap = state["step"], state["ranking"], state["gap"]
