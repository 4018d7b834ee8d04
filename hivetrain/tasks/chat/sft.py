"""Supervised fine-tuning: predict the tokens of each record's answers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hivetrain.data.examples import Example
from hivetrain.tasks.chat.answers import Answers
from hivetrain.tasks.chat.base import ChatBatch, ChatTask
from hivetrain.tasks.text import token_loss


class Sft(ChatTask):
    has_dropout = True

    def _inputs(self, examples: list[Example], keys: list[str]) -> Answers:
        return Answers.of(examples)

    def _measure(self, model: nn.Module, batch: ChatBatch) -> tuple[Mapping[str, Any], torch.Tensor]:
        logits, targets = batch.inputs.logits(model), batch.inputs.targets
        loss, count = token_loss(logits[None], targets)
        if model.training:
            return {"loss": loss}, count
        accuracy = (logits.argmax(-1) == targets).sum() / count.clamp(min=1)
        return {"loss": loss, "log_perplexity": loss, "accuracy": accuracy}, count
