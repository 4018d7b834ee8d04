"""Computes as much as a chat task does, on blank tokens and without reading any value, so that it can be traced."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from hivetrain.data.examples import Example
from hivetrain.tasks.base import Batch, Loss
from hivetrain.tasks.chat.answers import Answers
from hivetrain.tasks.chat.base import ChatBatch, ChatTask
from hivetrain.tasks.chat.sft import Sft


class ChatStandIn(Sft):
    def __init__(self, task: ChatTask, length: int) -> None:
        """Each sequence has `length` tokens, which all count."""
        super().__init__(task.job, task.files)
        self._sequences, self._example = task.sequences_a_sample, Example.of([0], np.zeros(max(1, length - 1)))

    def batch(self, indices: Sequence[int]) -> ChatBatch:
        return ChatBatch(Answers.of([self._example] * (len(indices) * self._sequences)), padding=0)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        if self.job.task != "sft":
            # This pass stands for dpo's reference model, or for grpo's sampling.
            with torch.no_grad():
                batch.inputs.logits(model)
            torch.clear_autocast_cache()
        return super().loss(model, batch)
