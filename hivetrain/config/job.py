"""What a run trains, on what, and how."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hivetrain.config.base import Settings, quote
from hivetrain.config.text_files import check_file

BYTE_TOKENIZER = "bytes"


class Recipe(Settings):
    """The part of a job that means the same on every machine, and so travels as it is."""

    task: Literal["causal_lm"] = Field(default="causal_lm", description="What the model learns.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Decides the initial weights and everyone's samples.")
    sequence_length: int = Field(default=64, gt=0, lt=2**31, description="Tokens in one sample.")
    batch_size_per_step: int = Field(default=16, gt=0, le=2**20, description="Samples in a trainer's micro-batch.")
    optimizer: Literal["adamw", "lamb", "sgd"] = Field(default="adamw", description="The optimizer.")
    learning_rate: float = Field(default=1e-3, gt=0, description="The learning rate at the end of the warm-up.")
    warmup_steps: int = Field(default=0, ge=0, description="Steps over which the learning rate rises.")
    min_lr_ratio: float = Field(
        default=0.1, ge=0, le=1, description="The share of the learning rate that cosine decay leaves at max_steps."
    )
    weight_decay: float = Field(default=0.01, ge=0, description="Weight decay; biases and norms get none.")
    adam_beta1: float = Field(default=0.9, ge=0, lt=1, description="AdamW and LAMB: decay of the first moment.")
    adam_beta2: float = Field(default=0.999, ge=0, lt=1, description="AdamW and LAMB: decay of the second moment.")
    adam_epsilon: float = Field(default=1e-8, gt=0, description="AdamW and LAMB: added to the denominator.")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SGD: momentum.")
    clamp_value: float = Field(default=10.0, gt=0, description="LAMB: the cap on a weight's norm in the trust ratio.")
    debias: bool = Field(default=False, description="LAMB: correct the learning rate for the moments' bias.")

    @field_validator("optimizer", mode="before")
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


class JobSettings(Recipe):
    """A recipe, and where the organiser's model, tokenizer and text are."""

    model: dict[str, Any] | str | None = Field(
        default=None,
        description="A pretrained model's Hub name or folder; or a transformers config, written out, for a new model.",
    )
    model_config_path: str | None = Field(
        default=None, description="A transformers config for a new model: a JSON file, a folder or a Hub name."
    )
    model_revision: str | None = Field(default=None, description="The branch, tag or commit of a model on the Hub.")
    tokenizer: str | None = Field(
        default=None,
        description="`bytes`, a Hub name or a folder. By default a pretrained model's own, and otherwise `bytes`.",
    )
    data: Path | None = Field(default=None, description="The text file to train on; by default, Python's own manual.")

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                return json.loads(value)
            except ValueError as error:
                raise ValueError(f"not valid JSON ({error}); mend it, or put the model in a config file") from None
        if value is not None and not isinstance(value, str | dict):
            raise ValueError(f"{quote(value)} will not do; give a name, or `name: value` lines that include model_type")
        return value

    @field_validator("model", "model_config_path", "tokenizer")
    @classmethod
    def _check_source(cls, value: Any) -> Any:
        """Catch a mistyped path now, rather than after the imports and a question to the Hub."""
        if not isinstance(value, str):
            return value
        if "://" in value:
            raise ValueError(f"{quote(value)} is a URL; download it and give its path, or give a Hub name (owner/name)")
        path = Path(value).expanduser()
        is_path = value.startswith(("/", ".", "~")) or value.endswith((".json", "/")) or value.count("/") > 1
        if is_path and not path.is_dir():
            check_file(path)
        return str(path) if is_path else value

    @field_validator("data")
    @classmethod
    def _check_data(cls, value: Path | None) -> Path | None:
        if value is not None:
            check_file(value)
        return value

    @model_validator(mode="after")
    def _check_one_model(self) -> Self:
        if isinstance(self.model, str) and self.model_config_path:
            raise ValueError("model names pretrained weights and model_config_path asks for new ones; keep one")
        return self
