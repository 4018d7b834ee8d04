"""What the language tasks share: a transformers model, a tokenizer and a corpus."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerFast

from hivetrain import extras
from hivetrain.data.corpus import Corpus, Cut
from hivetrain.data.files import INDEX_FILE, RunFiles
from hivetrain.data.shards import Index
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.errors import ConfigError
from hivetrain.tasks import lora
from hivetrain.tasks.base import Batch, LoadedTask, Loss, Scores, evaluating, mean_scores
from hivetrain.tasks.initialization import initialize_as_gpt_neox
from hivetrain.tasks.job import TOKENIZER_FILE, Job
from hivetrain.tasks.model_config import Head, blaming_the_model, build_config, new_model
from hivetrain.tasks.pretrained import load_pretrained

IGNORED = -100

# A sample's tokens, and the key from which its random choices are drawn.
Sample = tuple[np.ndarray, str]


class TextTask(LoadedTask):
    head: ClassVar[Head]
    # What a sample takes from the corpus beyond `sequence_length`; less, if it adds tokens of its own.
    extra_tokens: ClassVar[int]
    packed_cut: ClassVar[Cut] = "window"

    def __init__(self, job: Job, files: RunFiles) -> None:
        super().__init__(job, files)
        if job.lora_rank:
            extras.require("peft", "a LoRA adapter")
        self._config = build_config(job.model, self.head)

    @classmethod
    def complete(cls, spec: TokenizerSpec) -> TokenizerSpec:
        """With the special tokens that the task needs."""
        return spec

    @functools.cached_property
    def _spec(self) -> TokenizerSpec:
        is_file = self.job.tokenizer == "file"
        description = self.files.path(TOKENIZER_FILE).read_bytes().decode(errors="replace") if is_file else None
        return TokenizerSpec(description, self.job.special_tokens)

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return self.complete(self._spec).open()

    @property
    def base_vocabulary(self) -> dict[str, int]:
        """Without the tokens that the task adds."""
        return self._spec.open().get_vocab()

    @functools.cached_property
    def _vocabulary_size(self) -> int:
        return 1 + max(self.tokenizer.get_vocab().values())

    @functools.cached_property
    def index(self) -> Index:
        return Index.read(self.files.path(INDEX_FILE))

    @functools.cached_property
    def _corpus(self) -> Corpus:
        job = self.job
        if (length := job.sequence_length + self.extra_tokens) < 2:
            raise ConfigError(f"sequence_length leaves no room for text; make it at least {2 - self.extra_tokens}")
        return Corpus(
            self.index, self.files, self._spec, job.seed, length, self.packed_cut if job.packing else "document"
        )

    def open_data(self) -> None:
        self.check_fit()
        self._corpus  # noqa: B018

    def check_fit(self) -> None:
        config = self._config.get_text_config()
        vocab_size = getattr(config, "vocab_size", None)
        if isinstance(vocab_size, int) and vocab_size < self._vocabulary_size:
            raise ConfigError(
                f"the tokenizer has {self._vocabulary_size} tokens and the model only {vocab_size}; "
                "raise the model's vocab_size, or leave it out"
            )
        self._check_positions(getattr(config, "max_position_embeddings", None))

    def _check_positions(self, positions: object) -> None:
        if isinstance(positions, int) and 0 < positions < self.job.sequence_length:
            raise ConfigError(
                f"sequence_length is {self.job.sequence_length} and the model has only {positions} positions; "
                "lower it, or raise the model's max_position_embeddings"
            )

    def architecture(self) -> nn.Module:
        return lora.adapted(new_model(self._config, self.head), self.job)

    def _build(self, initial_weights: bool) -> nn.Module:
        job = self.job
        if job.pretrained and (initial_weights or job.lora_rank):
            model = load_pretrained(job.pretrained, self._config, self.head, self.files, is_base=bool(job.lora_rank))
        else:
            model = new_model(self._config, self.head)
            if job.initialization == "gpt_neox" and initial_weights:
                initialize_as_gpt_neox(model)
        for name, layer in model.named_modules():
            # RoBERTa and its kin count positions from the padding token's id.
            if name.endswith("position_embeddings") and isinstance(layer, nn.Embedding) and layer.padding_idx:
                self._check_positions(layer.num_embeddings - layer.padding_idx - 1)
        # Some configs build but cannot run.
        with blaming_the_model("the model cannot run"), evaluating(model):
            if not self._try_out(model).isfinite().all():
                raise ConfigError("the model's output is not finite before any training; check the model's settings")
        return lora.adapted(model, job)

    @abstractmethod
    def _try_out(self, model: nn.Module) -> torch.Tensor:
        """Some logits, having checked that the model suits the task."""

    def shared_part(self, model: nn.Module) -> nn.Module | None:
        return None if self.job.lora_rank else model

    def batch(self, peer_id: str, position: int, size: int) -> Batch:
        indices = range(position, position + size)
        return self._checked_batch([(self._corpus.sample(peer_id, i), f"{peer_id}/{i}") for i in indices])

    def any_batch(self) -> Batch:
        return self._checked_batch([(next(self._corpus.held_out(1)), "")])

    def _checked_batch(self, samples: Sequence[Sample]) -> Batch:
        if np.concatenate([tokens for tokens, _ in samples]).max(initial=0) >= self._vocabulary_size:
            raise ConfigError("the run's data has tokens that its tokenizer lacks; the organiser must prepare it again")
        return self._collate(samples)

    @abstractmethod
    def _collate(self, samples: Sequence[Sample]) -> Batch: ...

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """In nats a token. Its weight is the number of tokens predicted."""
        means, weight = self._measure(model, batch)
        return means["loss"], weight

    @abstractmethod
    def _measure(self, model: nn.Module, batch: Batch) -> tuple[Mapping[str, Any], torch.Tensor]: ...

    def evaluate(self, model: nn.Module, max_samples: int | None) -> Scores:
        held_out = self._corpus.held_out(max_samples, overlap=max(0, self.extra_tokens))
        samples = ((tokens, f"held out/{number}") for number, tokens in enumerate(held_out))
        groups = iter(lambda: list(itertools.islice(samples, self.job.batch_size_per_step)), [])
        return mean_scores(model, map(self._checked_batch, groups), self._measure)


def padded(rows: Sequence[np.ndarray], filler: int, least_width: int = 2) -> torch.Tensor:
    table = np.full((len(rows), max(least_width, *map(len, rows))), filler, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean over the targets that are not IGNORED, or 0 if there are none; and their number."""
    count = (targets != IGNORED).sum()
    total = nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")
    return total / count.clamp(min=1), count
