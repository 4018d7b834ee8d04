"""Causal language modelling: predict each token of a text from the ones before it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import AutoModelForCausalLM, PreTrainedModel

from hivetrain.config.base import quote
from hivetrain.data.tokenizers import byte_tokenizer, open_tokenizer, tokenize
from hivetrain.data.windows import TokenWindows
from hivetrain.errors import ConfigError
from hivetrain.tasks import optimizers
from hivetrain.tasks.job import TEXT_FILE, TOKENIZER_FILE, Job, Pretrained, read_job
from hivetrain.tasks.model_config import blaming_the_model, build_config, new_model


def load_task(job: Mapping[str, Any], files: Mapping[str, Path]) -> "Task":
    """The task that `prepare_job` described. Neither argument is trusted."""
    return Task(read_job(job, files), files)


class Task:
    def __init__(self, job: Job, files: Mapping[str, Path]) -> None:
        self.job = job
        self._config = build_config(job.model)
        if job.tokenizer == "bytes":
            self.tokenizer = byte_tokenizer()
            tokens = np.fromfile(files[TEXT_FILE], np.uint8)
        else:
            self.tokenizer = open_tokenizer(files[TOKENIZER_FILE], job.special_tokens)
            tokens = tokenize(files[TEXT_FILE].read_bytes().decode(errors="replace"), self.tokenizer)
        self._windows = TokenWindows(tokens, job.sequence_length, job.seed)
        self._check_fit(max(len(self.tokenizer), int(tokens.max()) + 1))

    def build_model(self, initial_weights: bool) -> PreTrainedModel:
        """An fp32 model on the CPU, in training mode.

        With `initial_weights` it has the run's step 0, the same at every call. Without, it waits for the run's weights.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.job.seed)
            pretrained = self.job.pretrained if initial_weights else None
            model = self._load_pretrained(pretrained) if pretrained else new_model(self._config)
            self._check_causal(model)
        return model.train()

    def build_optimizer(self, model: PreTrainedModel) -> torch.optim.Optimizer:
        """Call it once the model is on its device."""
        return optimizers.build_optimizer(model, self.job)

    def build_scheduler(self, optimizer: torch.optim.Optimizer, max_steps: optimizers.MaxSteps) -> LRScheduler:
        """`max_steps` is a run setting and not part of the job, so that a restart can raise it."""
        return optimizers.build_scheduler(optimizer, self.job, max_steps)

    def batch(self, peer_id: str, position: int, size: int) -> torch.Tensor:
        """Samples `position` to `position + size` of a peer. Each depends on the seed, the peer and its index alone."""
        return self._windows.batch(peer_id, position, size)

    def loss(self, model: PreTrainedModel, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The mean loss in nats a token, and its weight: the number of tokens predicted."""
        batch = batch.to(model.device, non_blocking=model.device.type == "cuda")
        logits, targets = _logits(model, batch[:, :-1]), batch[:, 1:]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()), targets.numel()

    def held_out_loss(self, model: PreTrainedModel, max_samples: int | None = 2048) -> float:
        """The mean loss on the last 5% of the text, which nobody trains on."""
        with _evaluating(model):
            batches = self._windows.held_out(max_samples).split(self.job.batch_size_per_step)
            losses = [self.loss(model, batch) for batch in batches]
        return sum(loss.item() * weight for loss, weight in losses) / sum(weight for _, weight in losses)

    def sample(self, model: PreTrainedModel, prompt: str = "The ", length: int = 240, temperature: float = 0.7) -> str:
        """The prompt and `length` tokens that the model writes after it. It can hold any character."""
        generator = torch.Generator().manual_seed(self.job.seed)
        ids = self.tokenizer.encode(prompt, add_special_tokens=False)
        with _evaluating(model):
            for _ in range(length):
                # The window slides, since the model has never seen a longer one.
                context = torch.tensor([ids[-self.job.sequence_length :]], device=model.device)
                logits = _logits(model, context)[0, -1, : len(self.tokenizer)].cpu()
                ids.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        return str(self.tokenizer.decode(ids))

    def _load_pretrained(self, source: Pretrained) -> PreTrainedModel:
        with blaming_the_model(f"cannot load the weights of {quote(source.name)}", "it needs safetensors weights"):
            return AutoModelForCausalLM.from_pretrained(
                source.name,
                revision=None if Path(source.name).is_dir() else source.revision,
                config=self._config,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
            )

    def _check_fit(self, tokens_needed: int) -> None:
        config = self._config.get_text_config()
        vocab_size = getattr(config, "vocab_size", None)
        if isinstance(vocab_size, int) and vocab_size < tokens_needed:
            raise ConfigError(
                f"the tokenizer has {tokens_needed} tokens and the model only {vocab_size}; "
                "raise the model's vocab_size, or leave it out"
            )
        positions = getattr(config, "max_position_embeddings", None)
        if isinstance(positions, int) and 0 < positions < self.job.sequence_length:
            raise ConfigError(
                f"sequence_length is {self.job.sequence_length} and the model has only {positions} positions; "
                "lower it, or raise the model's max_position_embeddings"
            )

    def _check_causal(self, model: PreTrainedModel) -> None:
        """Some configs build but cannot run, and some let the model read the answer, which looks like fast learning."""
        with blaming_the_model("the model cannot run"), _evaluating(model):
            first, second = _logits(model, torch.tensor([[5, 6], [5, 7]]))[:, 0]
        if not torch.isfinite(first).all():
            raise ConfigError("the model's output is not finite before any training; check the model's settings")
        if (first - second).abs().max() > 1e-4 * first.abs().max():
            raise ConfigError("this model sees the tokens that it is to predict; choose a causal one, such as llama")


def _logits(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, use_cache=False, return_dict=True).logits.float()


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
