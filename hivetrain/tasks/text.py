"""What the language tasks share: a transformers model, a tokenizer and a corpus."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.data.corpus import Corpus, count_samples
from hivetrain.data.cutting import Samples
from hivetrain.data.files import INDEX_FILE, RunFiles
from hivetrain.data.shards import Index, Shard
from hivetrain.data.tokenizers import Template, TokenizerSpec
from hivetrain.errors import ConfigError
from hivetrain.protocol.dataset import Dataset
from hivetrain.tasks import base_precision, lora
from hivetrain.tasks.base import Batch, LoadedTask, Loss, Scores, evaluating, mean_scores
from hivetrain.tasks.initialization import initialize_as_gpt_neox
from hivetrain.tasks.job import SAVED_FILES, TOKENIZER_FILE, Job
from hivetrain.tasks.model_config import Head, blaming_the_model, build_config, new_model
from hivetrain.tasks.pretrained import load_pretrained
from hivetrain.tasks.saved_files import SavedFiles, unpack_files

IGNORED = -100

# A sample's tokens, and the key from which its random choices are drawn.
Sample = tuple[np.ndarray, str]


class TextTask(LoadedTask):
    head: ClassVar[Head]

    def __init__(self, job: Job, files: RunFiles) -> None:
        super().__init__(job, files)
        if job.lora_rank:
            lora.require_peft("a LoRA adapter")
        if job.base_precision == "4bit":
            extras.require("bitsandbytes", "a base in 4 bits")
        self._config = build_config(job.model, self.head)

    @classmethod
    def complete(cls, spec: TokenizerSpec) -> TokenizerSpec:
        """Add the special tokens that the task needs to a tokenizer."""
        return spec

    @functools.cached_property
    def _spec(self) -> TokenizerSpec:
        is_file = self.job.tokenizer == "file"
        description = self.files.path(TOKENIZER_FILE).read_bytes().decode(errors="replace") if is_file else None
        saved = unpack_files(self.files.path(SAVED_FILES)) if SAVED_FILES in self.files.labels else {}
        return TokenizerSpec(description, self.job.special_tokens, saved)

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return self.complete(self._spec).open()

    @property
    def saved_files(self) -> SavedFiles:
        return SavedFiles(self.complete(self._spec))

    @property
    def base_vocabulary(self) -> dict[str, int]:
        """The vocabulary without the tokens that the task adds."""
        return self._spec.open().get_vocab()

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    @functools.cached_property
    def _tokenizer_size(self) -> int:
        return 1 + max(self.tokenizer.get_vocab().values())

    @functools.cached_property
    def _vocabulary_size(self) -> int:
        """The number of tokens that both the tokenizer and the model have."""
        rows = getattr(self._config.get_text_config(), "vocab_size", None)
        return min(rows, self._tokenizer_size) if isinstance(rows, int) else self._tokenizer_size

    @functools.cached_property
    def index(self) -> Index:
        return Index.read(self.files.path(INDEX_FILE))

    @property
    def dataset(self) -> Dataset:
        return self.index.dataset

    @functools.cached_property
    def _corpus(self) -> Corpus:
        return Corpus(self.index, self.files, self._cut, self.job.seed)

    @abstractmethod
    def _cut(self, shard: Shard) -> Samples: ...

    def _room(self, added: int) -> int:
        """Return how many tokens of text fit in a sample beside `added` special tokens."""
        if self.job.sequence_length < added + 2:
            raise ConfigError(f"sequence_length leaves no room for text; make it at least {added + 2}")
        return self.job.sequence_length - added

    def counted(self, index: Index) -> Index:
        """Check that the model has every token of the text, and count the samples. This runs on the organiser's
        machine.
        """
        if self._vocabulary_size < self._tokenizer_size:
            for shard in (Shard(self.files.shard(ref)) for ref in (*index.shards, index.held_out)):
                self._require_known(self._tokens_in(shard.read(0, shard.size)))
        return count_samples(index, self.files, self._cut, repr(self._cutting()), self.job.sequence_length)

    def _cutting(self) -> tuple[object, ...]:
        """The settings that decide which sample an index means."""
        return self.job.task, self.job.seed, self.job.sequence_length, self.job.packing

    def _tokens_in(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def _require_known(self, tokens: np.ndarray) -> None:
        if (largest := int(tokens.max(initial=0))) >= self._vocabulary_size:
            token = self.tokenizer.convert_ids_to_tokens(largest)
            raise ConfigError(
                f"the token {quote(token or largest)} is needed, and the model has only the first "
                f"{self._vocabulary_size}; resize its embeddings, or choose another tokenizer"
            )

    def open_data(self) -> None:
        self.check_fit()
        self._corpus  # noqa: B018

    def check_fit(self) -> None:
        # A pretrained model's tokenizer may have spare tokens, as for images, which text never holds.
        if self.job.pretrained is None and self._vocabulary_size < self._tokenizer_size:
            raise ConfigError(
                f"the tokenizer has {self._tokenizer_size} tokens and the model only {self._vocabulary_size}; "
                "raise the model's vocab_size, or leave it out"
            )
        self._require_known(np.array(self._added_tokens()))
        self._check_positions(getattr(self._config.get_text_config(), "max_position_embeddings", None))

    def _added_tokens(self) -> list[int]:
        """The special tokens that the task puts into samples."""
        return self._template.prefix

    def _check_positions(self, positions: object) -> None:
        if isinstance(positions, int) and 0 < positions < self.job.sequence_length:
            raise ConfigError(
                f"sequence_length is {self.job.sequence_length} and the model has only {positions} positions; "
                "lower it, or raise the model's max_position_embeddings"
            )

    def architecture(self) -> nn.Module:
        dtype = base_precision.dtype_of(self.job.base_precision)
        return lora.adapted(new_model(self._config, self.head, dtype), self.job)

    def frozen_bytes(self, architecture: nn.Module) -> int:
        return base_precision.frozen_bytes(architecture, self.job.base_precision)

    def require_ranks(self, parallelism: str) -> None:
        if self.job.base_precision == "4bit":
            raise ConfigError("a base in 4 bits is for one card; start a trainer for each, with --device cuda:N")

    def _load_pretrained(self) -> PreTrainedModel:
        job = self.job
        assert job.pretrained is not None
        return load_pretrained(job.pretrained, self._config, self.head, self.files, job.keeps_base, job.base_precision)

    def _build(self, initial_weights: bool) -> nn.Module:
        job = self.job
        if job.pretrained and (initial_weights or job.lora_rank):
            model = self._load_pretrained()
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
        adapter = job.pretrained.adapter if job.pretrained and initial_weights else None
        return lora.adapted(model, job) if adapter is None else lora.from_adapter(model, job, adapter)

    @abstractmethod
    def _try_out(self, model: nn.Module) -> torch.Tensor:
        """Check that the model suits the task, and return some of its logits."""

    def shared_part(self, model: nn.Module) -> nn.Module | None:
        return None if self.job.lora_rank else model

    def batch(self, indices: Sequence[int]) -> Batch:
        return self._checked_batch([(self._corpus.sample(index), str(index)) for index in indices])

    def fetch_ahead(self, start: int, stop: int) -> None:
        self._corpus.fetch_ahead(start, stop)

    def _checked_batch(self, samples: Sequence[Sample]) -> Batch:
        self._require_known(self._tokens_in(np.concatenate([tokens for tokens, _ in samples])))
        return self._collate(samples)

    @abstractmethod
    def _collate(self, samples: Sequence[Sample]) -> Batch: ...

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """Return the loss in nats per token, and the number of tokens predicted."""
        means, weight = self._measure(model, batch)
        return means["loss"], weight

    @abstractmethod
    def _measure(self, model: nn.Module, batch: Batch) -> tuple[Mapping[str, Any], torch.Tensor]: ...

    def held_out_batches(self, max_samples: int | None, size: int | None = None) -> Iterator[Batch]:
        samples = ((tokens, f"held out/{number}") for number, tokens in enumerate(self._corpus.held_out(max_samples)))
        groups = iter(lambda: list(itertools.islice(samples, size or self.job.batch_size_per_step)), [])
        return map(self._checked_batch, groups)

    def evaluate(self, model: nn.Module, max_samples: int | None) -> Scores:
        return mean_scores(model, self.held_out_batches(max_samples), self._measure)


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
