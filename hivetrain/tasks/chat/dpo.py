"""Direct preference optimization (Rafailov et al., 2023): make each chosen answer likelier than its rejected one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hivetrain.data.examples import Example
from hivetrain.data.files import RunFiles
from hivetrain.errors import ConfigError
from hivetrain.tasks.chat.answers import Answers
from hivetrain.tasks.chat.base import ChatBatch, ChatTask
from hivetrain.tasks.job import Job


class Dpo(ChatTask):
    """A sample is a pair. A batch has the chosen sequences, and then the rejected ones."""

    def __init__(self, job: Job, files: RunFiles) -> None:
        super().__init__(job, files)
        # Without an adapter: copies of the pretrained model, by device and by whether they serve an evaluation, which
        # runs in a thread of its own.
        self._references: dict[tuple[torch.device, bool], nn.Module] = {}

    @property
    def sequences_a_sample(self) -> int:
        return 2

    def frozen_bytes(self, architecture: nn.Module) -> int:
        reference = 0 if self.job.lora_rank else sum(parameter.nbytes for parameter in architecture.parameters())
        return super().frozen_bytes(architecture) + reference

    def require_ranks(self, parallelism: str) -> None:
        super().require_ranks(parallelism)
        if not self.job.lora_rank:
            raise ConfigError("dpo without an adapter is for one card; start a trainer for each, with --device cuda:N")

    def _inputs(self, examples: list[Example], keys: list[str]) -> Answers:
        return Answers.of([*examples, *(Example.of(example.prompt, example.rejected) for example in examples)])

    def _measure(self, model: nn.Module, batch: ChatBatch) -> tuple[Mapping[str, Any], torch.Tensor]:
        answers: Answers = batch.inputs
        reference = self._reference_log_probabilities(model, answers)
        gains = answers.log_probabilities(model) - reference
        chosen, rejected = gains.new_zeros(len(answers.tokens)).index_add(0, answers.rows, gains).chunk(2)
        margins = self.job.beta * (chosen - rejected)
        scores = {"loss": -nn.functional.logsigmoid(margins), "accuracy": (margins > 0).float(), "margin": margins}
        return {name: each.mean() for name, each in scores.items()}, torch.tensor(len(margins))

    @torch.no_grad()
    def _reference_log_probabilities(self, model: nn.Module, answers: Answers) -> torch.Tensor:
        if not self.job.lora_rank:
            if (key := (answers.tokens.device, model.training)) not in self._references:
                self._references[key] = nn.Module.to(self._load_pretrained(), key[0])
            return answers.log_probabilities(self._references[key])
        from peft.helpers import rescale_adapter_scale

        # peft's `disable_adapter` would also freeze the adapter meanwhile, which other threads could notice.
        with rescale_adapter_scale(model, 0):
            reference = answers.log_probabilities(model)
        # Autocast would otherwise reuse the weights that it cast here, through which no gradient flows.
        torch.clear_autocast_cache()
        return reference
