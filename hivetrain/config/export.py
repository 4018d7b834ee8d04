"""The arguments of `hivetrain export`."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from hivetrain.config.arguments import Arguments
from hivetrain.config.data import check_source
from hivetrain.config.output import check_folder

_SHORT_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class ExportArguments(Arguments):
    """Merge a checkpoint's adapter into its base, and write a folder that transformers loads."""

    positional: ClassVar[str | None] = "checkpoint"

    checkpoint: str = Field(
        default="run", description="A checkpoint, or a run for its newest: a folder, a bucket or hf://OWNER/NAME@TAG."
    )
    output_dir: Path = Field(description="A new folder for the model.")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        default="auto",
        description="Of the written weights; auto is the base's, or fp32 if that would round the adapter away.",
    )
    model: str | None = Field(
        default=None, description="The adapter's base, if it is no longer where the run found it."
    )

    @field_validator("dtype", mode="before")
    @classmethod
    def _read_dtype(cls, value: Any) -> Any:
        return _SHORT_NAMES.get(name := str(value).lower().removeprefix("torch."), name)

    @field_validator("output_dir")
    @classmethod
    def _check_output_dir(cls, value: Path) -> Path | None:
        if check_folder(value) and value.is_dir() and any(value.iterdir()):
            raise ValueError("the folder has files already; name a new one")
        return value

    @field_validator("model")
    @classmethod
    def _check_model(cls, value: str | None) -> str | None:
        return check_source(value)
