"""What a run trains, on what, and how."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hivetrain.config.base import quote, read_json, read_words
from hivetrain.config.data import DataSettings, check_source
from hivetrain.config.post_training import CHAT_TASKS, READ_BY, ChatDataSettings, ObjectiveSettings, defaults_for
from hivetrain.config.schedule import ScheduleSettings

TEXT_TASKS = ("causal_lm", "masked_lm", "albert", *CHAT_TASKS)
BUILT_IN_TASKS = (*TEXT_TASKS, "image_classification")


def check_task_name(value: str) -> str:
    if len(value) > 200 or not re.fullmatch(r"[\w.-]+(:\w+)?", value, re.ASCII):
        raise ValueError(f"{quote(value)} is not a task; name one of {', '.join(BUILT_IN_TASKS)}, or module:Class")
    return value.lower().replace("-", "_") if value.lower().replace("-", "_") in BUILT_IN_TASKS else value


class Recipe(ObjectiveSettings, ScheduleSettings):
    """The part of a job that means the same on every machine, and so travels as it is."""

    task: str = Field(
        default="causal_lm", description=f"{', '.join(BUILT_IN_TASKS)}, an installed task's name, or module:Class."
    )
    task_options: dict[str, Any] = Field(default={}, description="Passed to a task of your own.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Decides the initial weights and everyone's samples.")
    sequence_length: int = Field(default=64, gt=0, lt=2**31, description="Tokens in one sample.")
    batch_size_per_step: int = Field(default=16, gt=0, le=2**20, description="Samples in a trainer's micro-batch.")
    optimizer: Literal["adamw", "muon", "lamb", "sgd"] = Field(default="adamw", description="The optimizer.")
    learning_rate: float = Field(default=1e-3, gt=0, description="The learning rate at the end of the warm-up.")
    weight_decay: float = Field(default=0.01, ge=0, description="Weight decay; biases and norms get none.")
    adam_beta1: float = Field(default=0.9, ge=0, lt=1, description="AdamW and LAMB: decay of the first moment.")
    adam_beta2: float = Field(default=0.999, ge=0, lt=1, description="AdamW and LAMB: decay of the second moment.")
    adam_epsilon: float = Field(default=1e-8, gt=0, description="AdamW and LAMB: added to the denominator.")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SGD and Muon: momentum.")
    clamp_value: float = Field(default=10.0, gt=0, description="LAMB: the cap on a weight's norm in the trust ratio.")
    debias: bool = Field(default=False, description="LAMB: correct the learning rate for the moments' bias.")
    packing: bool = Field(default=True, description="Fill each sample with text; if not, it is one document, padded.")
    mask_probability: float = Field(default=0.15, gt=0, lt=1, description="masked_lm and albert: the share to predict.")
    initialization: Literal["default", "gpt_neox"] = Field(
        default="default", description="How a new language model's weights are drawn."
    )
    lora_rank: int | None = Field(default=None, gt=0, le=4096, description="Train only a LoRA adapter of this rank.")
    lora_alpha: float | None = Field(default=None, gt=0, description="LoRA: its scale; by default, twice the rank.")
    lora_dropout: float = Field(default=0.0, ge=0, lt=1, description="LoRA: dropout on the adapter's input.")
    lora_targets: list[str] | None = Field(
        default=None, description="LoRA: the names of the layers to adapt; by default, all linear ones but the head."
    )
    base_precision: Literal["fp32", "bf16", "4bit"] | None = Field(
        default=None, description="LoRA: how the frozen base is held; by default fp32, or for a chat task as published."
    )

    @property
    def keeps_base(self) -> bool:
        """Whether trainers need the pretrained weights: under an adapter, or as dpo's reference model."""
        return self.lora_rank is not None or self.task == "dpo"

    @field_validator("optimizer", "base_precision", mode="before")
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("task")
    @classmethod
    def _check_task(cls, value: str) -> str:
        return check_task_name(value)

    @field_validator("task_options", mode="before")
    @classmethod
    def _read_options(cls, value: Any) -> Any:
        return read_json(value)

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _read_targets(cls, value: Any) -> Any:
        return read_words(value)


class JobSettings(ChatDataSettings, DataSettings, Recipe):
    """A recipe, and where the organiser's model, tokenizer and data are."""

    model: dict[str, Any] | str | None = Field(
        default=None,
        description="A pretrained model's Hub name or folder; or a transformers config, written out, for a new model.",
    )
    model_config_path: str | None = Field(
        default=None, description="A transformers config for a new model: a JSON file, a folder or a Hub name."
    )
    model_revision: str | None = Field(default=None, description="The branch, tag or commit of a model on the Hub.")
    tie_embeddings: bool | None = Field(
        default=None, description="Whether a new model's head shares its embeddings; by default, as its config says."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_the_tasks_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or (task := str(values.get("task")).lower()) not in CHAT_TASKS:
            return values
        defaults = defaults_for(task, has_adapter=str(values.get("lora_rank")).lower() not in ("none", "null"))
        return {name: value for name, value in defaults.items() if name in cls.model_fields} | dict(values)

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, value: Any) -> Any:
        if (value := read_json(value)) is not None and not isinstance(value, str | dict):
            raise ValueError(f"{quote(value)} will not do; give a name, or `name: value` lines that include model_type")
        return value

    @field_validator("model", "model_config_path")
    @classmethod
    def _check_source(cls, value: Any) -> Any:
        return check_source(value)

    @model_validator(mode="after")
    def _check_one_model(self) -> Self:
        is_pretrained = isinstance(self.model, str)
        if is_pretrained and self.model_config_path:
            raise ValueError("model names pretrained weights and model_config_path asks for new ones; keep one")
        if is_pretrained and (self.tie_embeddings is not None or self.initialization != "default"):
            raise ValueError(
                "tie_embeddings and initialization are for a new model; leave them out with pretrained weights"
            )
        if self.lora_rank is not None and not (is_pretrained and self.task in TEXT_TASKS):
            raise ValueError("lora_rank adapts a pretrained language model; name one as model, or leave it out")
        if self.task_options and self.task in BUILT_IN_TASKS:
            raise ValueError(f"task_options are for a task of your own, and {self.task} reads none; leave them out")
        if self.base_precision is not None and self.lora_rank is None:
            raise ValueError("base_precision is for the frozen base of an adapter; set lora_rank, or leave it out")
        return self

    @model_validator(mode="after")
    def _check_chat_task(self) -> Self:
        if self.task in CHAT_TASKS and self.packing:
            raise ValueError(f"{self.task} gives each record a sample of its own; leave packing out")
        if self.task == "dpo" and (self.model_config_path or isinstance(self.model, dict)):
            raise ValueError("dpo compares the model with its pretrained self; give model a Hub name or a folder")
        if self.task == "grpo":
            self._check_grpo()
        return self

    def _check_grpo(self) -> None:
        if not self.rewards:
            raise ValueError("grpo has no reward; set rewards to exact, number, pattern or your own module:function")
        if ("pattern" in self.rewards) != (self.reward_pattern is not None):
            raise ValueError("the reward `pattern` and reward_pattern go together; give both, or neither")
        if self.max_completion_length >= self.sequence_length:
            raise ValueError("max_completion_length leaves no room for a prompt; lower it, or raise sequence_length")

    def require_model(self) -> None:
        if self.task in TEXT_TASKS and self.model is None and self.model_config_path is None:
            raise ValueError("there is no model; pass --model_config_path, --model, or a --config that has one")

    def require_only_its_tasks_settings(self) -> None:
        """This is for a founder. A standby names no task, and gives `rewards` only to allow them."""
        for name, tasks in READ_BY.items():
            if self.task not in tasks and getattr(self, name) != JobSettings.model_fields[name].default:
                raise ValueError(f"{name} is for --task {' or '.join(tasks)}, and this is {self.task}; leave it out")
