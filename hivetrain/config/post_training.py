"""The settings of the tasks that tune a chat model: sft, dpo and grpo. Where TRL has a setting, its name is used."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from hivetrain.config.base import Settings, did_you_mean, quote, read_json, read_words
from hivetrain.config.text_files import check_file

CHAT_TASKS = ("sft", "dpo", "grpo")
BUILT_IN_REWARDS = ("exact", "number", "pattern")
COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected", "answer", "system", "tools", "text")

# The tasks that read each setting.
READ_BY = {
    **dict.fromkeys(("columns", "chat_template_path", "apply_chat_template"), CHAT_TASKS),
    "assistant_only_loss": ("sft",),
    "beta": ("dpo",),
    **dict.fromkeys(
        ("rewards", "reward_pattern", "num_generations", "max_completion_length", "temperature"), ("grpo",)
    ),
}
_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "grpo": 1e-6}
_ADAPTERS_FACTOR = 10
# A dpo sample is two sequences, and a grpo sample a whole group.
_MICRO_BATCHES = {"sft": 4, "dpo": 2, "grpo": 1}


def defaults_for(task: str, has_adapter: bool) -> dict[str, Any]:
    """Return a chat task's own defaults, since those for a new model would wreck a pretrained one."""
    return {
        "learning_rate": _LEARNING_RATES[task] * (_ADAPTERS_FACTOR if has_adapter else 1),
        "sequence_length": 1024,
        "batch_size_per_step": _MICRO_BATCHES[task],
        "max_grad_norm": 1.0,
        "packing": False,
    }


def read_rewards(value: Any) -> Any:
    for name in words if isinstance(words := read_words(value), list) else ():
        if len(name) > 200 or not re.fullmatch(r"[\w.-]+(:\w+)?", name, re.ASCII):
            raise ValueError(f"{quote(name)} is not a reward; name {', '.join(BUILT_IN_REWARDS)}, or module:function")
    return words


class ObjectiveSettings(Settings):
    """What every peer needs in order to compute the loss."""

    beta: float = Field(default=0.1, gt=0, description="dpo: higher keeps the model closer to where it began.")
    rewards: list[str] | None = Field(
        default=None, description="grpo: any of exact, number, pattern, an installed reward or module:function; summed."
    )
    reward_pattern: str | None = Field(
        default=None, max_length=10_000, description="grpo: the regular expression that the pattern reward looks for."
    )
    num_generations: int = Field(default=8, ge=2, le=1024, description="grpo: completions sampled for each prompt.")
    max_completion_length: int = Field(default=256, gt=0, description="grpo: the most tokens in a completion.")
    temperature: float = Field(default=1.0, ge=0.01, le=100, description="grpo: the temperature of the sampling.")

    @field_validator("rewards", mode="before")
    @classmethod
    def _read_rewards(cls, value: Any) -> Any:
        return read_rewards(value)

    @field_validator("reward_pattern")
    @classmethod
    def _check_pattern(cls, value: str | None) -> str | None:
        try:
            re.compile(value or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{quote(value)} is not a regular expression ({error}); mend it") from None
        return value


class ChatDataSettings(Settings):
    """How the organiser's records become tokens."""

    columns: dict[str, str] = Field(
        default={}, description="Your records' names for the usual columns, as prompt=question,completion=answer."
    )
    chat_template_path: Path | None = Field(
        default=None, description="A Jinja file to use in place of the tokenizer's chat template."
    )
    apply_chat_template: bool = Field(
        default=True, description="Treat a prompt that is plain text as a user's turn, if there is a chat template."
    )
    assistant_only_loss: bool = Field(default=True, description="sft: count only the answers in the loss.")

    @field_validator("columns", mode="before")
    @classmethod
    def _read_columns(cls, value: Any) -> Any:
        if isinstance(value := read_json(value), str):
            pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
            if not all(theirs.strip() for _, _, theirs in pairs):
                raise ValueError(f"{quote(value)} will not do; write pairs, as in prompt=question,completion=answer")
            value = {usual.strip(): theirs.strip() for usual, _, theirs in pairs}
        if isinstance(value, dict) and (odd := [name for name in value if name not in COLUMNS]):
            advice = did_you_mean(str(odd[0]), COLUMNS, f"put one of {', '.join(COLUMNS)} first, and then your own")
            raise ValueError(f"{quote(odd[0])} is not a column that a task reads; {advice}")
        return value

    @field_validator("chat_template_path")
    @classmethod
    def _check_template(cls, value: Path | None) -> Path | None:
        if value is not None:
            check_file(value)
        return value
