"""Group relative policy optimization (Shao et al., 2024): favour the completions that score above their group."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from hivetrain.data.cutting import Samples
from hivetrain.data.examples import Example, Examples
from hivetrain.data.files import RunFiles
from hivetrain.data.order import draw
from hivetrain.data.shards import Shard
from hivetrain.errors import ConfigError
from hivetrain.tasks.base import Scores, mean_scores, to_device
from hivetrain.tasks.chat.answers import Answers
from hivetrain.tasks.chat.base import ChatBatch, ChatTask
from hivetrain.tasks.chat.rewards import Rewards
from hivetrain.tasks.chat.sampling import Choice, complete
from hivetrain.tasks.job import Job

_LEAST_DEVIATION = 1e-4


class Prompts(NamedTuple):
    examples: list[Example]
    # The random numbers of each prompt's completions: [prompts, completions, tokens].
    draws: torch.Tensor


class Grpo(ChatTask):
    """A sample is a prompt, whose group of completions one peer samples, scores and learns from at once.

    The weights have not moved since the sampling, so the ratio of probabilities is 1 and there is nothing to clip.
    """

    def __init__(self, job: Job, files: RunFiles, allowed_rewards: Collection[str] = ()) -> None:
        super().__init__(job, files)
        self._allowed_rewards = allowed_rewards

    @functools.cached_property
    def _rewards(self) -> Rewards:
        return Rewards(self.job, self._allowed_rewards)

    def open_data(self) -> None:
        super().open_data()
        self._rewards  # noqa: B018

    @property
    def sequences_a_sample(self) -> int:
        return self.job.num_generations

    def require_ranks(self, parallelism: str) -> None:
        super().require_ranks(parallelism)
        if parallelism != "ddp":
            raise ConfigError("grpo samples from a whole model on each card; pass --parallelism ddp")

    def _cut(self, shard: Shard) -> Samples:
        return Examples(shard, self.job.sequence_length, self.job.max_completion_length)

    def _cutting(self) -> tuple[object, ...]:
        return *super()._cutting(), self.job.max_completion_length

    def _most_shown_tokens(self) -> int:
        return self.job.max_completion_length

    def _inputs(self, examples: list[Example], keys: list[str]) -> Prompts:
        shape = self.job.num_generations, self.job.max_completion_length
        generators = (torch.Generator().manual_seed(draw(f"{self.job.seed}/{key}/completions")) for key in keys)
        return Prompts(examples, torch.stack([torch.rand(shape, generator=each) for each in generators]))

    def roll_out(self, model: nn.Module, prompts: Prompts) -> tuple[list[Example], torch.Tensor]:
        """Sample each prompt's completions. Return them, group by group, and a row of rewards for each group."""
        job, draws = self.job, prompts.draws
        asked = [example for example in prompts.examples for _ in range(draws.shape[1])]
        choice = Choice(self._vocabulary_size, draws.flatten(0, 1), job.temperature)
        ids = complete(model, [each.tokens for each in asked], job.max_completion_length, job.stop_tokens, choice)
        rewards = self._rewards.score([each.columns or {} for each in asked], list(map(self._decode, ids)), ids)
        completed = [Example.of(each.tokens, answer) for each, answer in zip(asked, ids, strict=True)]
        return completed, torch.tensor(rewards).view(draws.shape[:2])

    def _measure(self, model: nn.Module, batch: ChatBatch) -> tuple[Mapping[str, Any], torch.Tensor]:
        completed, rewards = self.roll_out(model, batch.inputs)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + _LEAST_DEVIATION)
        answers, advantages = to_device((Answers.of(completed), advantages), batch.inputs.draws.device)
        log_probabilities = answers.log_probabilities(model, self.job.temperature)
        ratios = (log_probabilities - log_probabilities.detach()).exp()
        return {"loss": -(ratios * advantages.flatten()[answers.rows]).mean()}, torch.tensor(len(ratios))

    def evaluate(self, model: nn.Module, max_samples: int | None) -> Scores:
        """The training loss is near 0 however good the model is, so the held-out loss is the negative reward."""

        def measure(model: nn.Module, batch: ChatBatch) -> tuple[Mapping[str, Any], int]:
            completed, rewards = self.roll_out(model, Prompts(batch.inputs.examples, batch.inputs.draws[:, :1]))
            length = sum(int(each.is_answer.sum()) for each in completed) / len(completed)
            return {"loss": -rewards.mean(), "reward": rewards.mean(), "completion_length": length}, len(completed)

        size = self.job.batch_size_per_step * self.job.num_generations
        return mean_scores(model, self.held_out_batches(max_samples, size), measure)
