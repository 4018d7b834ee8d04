"""What the experts of one run agree on, and the check of tensors against it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import Field

from hivetrain.errors import ConfigError, MismatchError, ProtocolError
from hivetrain.protocol.manifest import EXPERTS_JOB
from hivetrain.protocol.wire import Record, Text

SPEC_VERSION = 1
PADDING = -1
_MOST_BYTES = 1 << 30
# Far beyond any trained model's hidden states or gradients, and far below where a square overflows.
_LARGEST_VALUE = 1e8

Size = Annotated[int, Field(gt=0, lt=2**31)]


class ExpertSpec(Record):
    """The shapes and limits that all experts of a run share. The founder signs it as the manifest's job."""

    version: int = SPEC_VERSION
    width: Annotated[int, Field(gt=0, le=16384)]
    max_call_samples: Size
    # The shape of an image or, for text, the most tokens in a sample.
    shape: Annotated[tuple[Size, ...], Field(min_length=1, max_length=3)]
    # For text: a hash of the tokenizer's vocabulary.
    tokenizer: Text | None = None

    @classmethod
    def of(cls, job: Mapping[str, Any]) -> Self:
        try:
            spec = cls.model_validate(job[EXPERTS_JOB])
        except ValueError:
            spec = None
        if spec is None or spec.version != SPEC_VERSION or spec.most_bytes > _MOST_BYTES:
            raise MismatchError("cannot read what the run's experts agree on; install its founder's hivetrain")
        return spec

    @property
    def is_of_text(self) -> bool:
        return self.tokenizer is not None

    @property
    def most_bytes(self) -> int:
        """The size of the largest call, which is a backward call with both inputs and gradients."""
        values = math.prod(self.shape)
        return self.max_call_samples * (values * (8 + 4 * self.width) if self.is_of_text else 4 * (values + self.width))

    def require_room_for(self, samples: int) -> None:
        if self.most_bytes > _MOST_BYTES:
            raise ConfigError("a call could exceed a gigabyte; lower max_call_samples, width or sequence_length")
        if samples > self.max_call_samples:
            raise ConfigError(
                f"this peer's calls would have {samples} samples, and the run allows {self.max_call_samples}; "
                "lower batch_size_per_step"
            )

    def require_same_inputs(self, own: "ExpertSpec") -> None:
        if own.is_of_text != self.is_of_text:
            raise MismatchError(f"this run's experts read {'text' if self.is_of_text else 'images'}; use such a config")
        if own.tokenizer != self.tokenizer:
            raise MismatchError("this run's experts have another tokenizer; name its founder's as --tokenizer")
        if own.shape != self.shape and self.is_of_text:
            raise MismatchError(f"this run's samples are of another length; pass --sequence_length {self.shape[0]}")
        if own.shape != self.shape:
            raise MismatchError(f"this run's images are {list(self.shape)}, not {list(own.shape)}; use other --data")

    def example(self) -> torch.Tensor:
        return torch.zeros(1, *self.shape, dtype=torch.int64 if self.is_of_text else torch.float32)

    def check_inputs(self, inputs: torch.Tensor) -> None:
        is_short_text = self.is_of_text and inputs.ndim == 2 and 0 < inputs.shape[1] <= self.shape[0]
        if inputs.dtype != self.example().dtype or not (is_short_text or inputs.shape[1:] == self.shape):
            wanted = f"int64 of shape [samples, at most {self.shape[0]}]"
            wanted = wanted if self.is_of_text else f"float32 of shape [samples, {str(list(self.shape))[1:]}"
            raise ProtocolError(f"inputs must be {wanted}, not {_describe(inputs)}")
        if not 0 < len(inputs) <= self.max_call_samples:
            raise ProtocolError(f"a call must have 1 to {self.max_call_samples} samples, not {len(inputs)}")
        _require_usable(inputs, "inputs")

    def check_hidden(self, hidden: torch.Tensor, inputs: torch.Tensor, what: str) -> None:
        """Check the shape and values of hidden states, or of their gradients."""
        shape = [*inputs.shape[: 1 + self.is_of_text], self.width]
        if hidden.dtype != torch.float32 or list(hidden.shape) != shape:
            raise ProtocolError(f"{what} must be float32 of shape {shape}, not {_describe(hidden)}")
        _require_usable(hidden, what)


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"


def _require_usable(tensor: torch.Tensor, what: str) -> None:
    if not tensor.detach().abs().max() <= _LARGEST_VALUE:
        raise ProtocolError(f"{what} must be finite, and within {_LARGEST_VALUE:g}")
