"""The base of all settings, and validation that fails with one line."""

import difflib
import itertools
import json
import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from hivetrain.errors import ConfigError

TOKEN_PREFIX = "hivetrain1_"
MAX_PEER_NAME = 64
_MOST_LEVELS, _MOST_VALUES = 32, 1_000_000

# `str.isprintable` refuses these, although people's names need them.
_ALSO_PLAIN = re.compile(
    "["
    "\u00ad\u180e\u200b-\u200d\u2060"  # These say where letters or emoji join and where words break.
    "\u061c\u200e\u200f"  # A direction mark acts as one letter of its script would, unlike an override.
    "\U000e0020-\U000e007f"  # Tags spell out flags such as Scotland's.
    "\U0001f000-\U0001fffd\U00020000-\U0003fffd"  # Emoji and ideographs may be newer than Python's tables.
    "]"
)

_QUOTER = reprlib.Repr()
_QUOTER.maxstring = _QUOTER.maxother = 200


def without_tokens(text: str) -> str:
    """Hide invitation tokens, which may have been pasted where something else belongs."""
    return re.sub(rf"{TOKEN_PREFIX}\w+", "<token>", text)


def quote(value: object) -> str:
    """Someone else's value, escaped and short enough for one line of a message."""
    value = os.fspath(value) if isinstance(value, Path) else value
    return without_tokens(_QUOTER.repr(without_tokens(value) if isinstance(value, str) else value))


def is_plain(character: str) -> bool:
    """Whether a character is ordinary text, which cannot break a line, steer a terminal or reverse what follows."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or bool(_ALSO_PLAIN.match(character))


def check_line(text: str) -> str:
    if not all(map(is_plain, text)):
        raise ValueError(f"{quote(text)} has a line break or a control character; use plain text")
    if TOKEN_PREFIX in text:
        raise ValueError("it holds an invitation's token, which must stay secret; use other words")
    return text


def read_json(value: Any) -> Any:
    """A nested setting, which a flag or a variable gives as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except RecursionError:
            raise ValueError(f"it is nested more than {_MOST_LEVELS} deep; flatten it") from None
        except ValueError as error:
            raise ValueError(f"not valid JSON ({error}); mend it, or put it in a config file") from None
    require_bounded(
        value, lambda each: each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    )
    return value


def read_words(value: Any) -> Any:
    """A list of names, which may be typed with commas or spaces between them."""
    words = [value] if isinstance(value, str) else value
    return " ".join(map(str, words)).replace(",", " ").split() or None if isinstance(words, list) else value


def require_bounded(root: Any, children_of: Callable[[Any], Iterable[Any]]) -> None:
    """Refuse a tree that is too large or deep. Repeats count, since a few YAML aliases can stand for billions of
    values.
    """
    level, left = [root], _MOST_VALUES
    for _ in range(_MOST_LEVELS):
        level = list(itertools.islice(itertools.chain.from_iterable(map(children_of, level)), left + 1))
        if (left := left - len(level)) < 0:
            raise ValueError(f"it has more than {_MOST_VALUES:,} values; shorten it")
    if level:
        raise ValueError(f"it is nested more than {_MOST_LEVELS} deep; flatten it")


def did_you_mean(word: str, known: Iterable[str], otherwise: str, prefix: str = "") -> str:
    """Suggest the known word nearest to `word`, or give the advice `otherwise` when none is near."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.7)
    return f"did you mean {prefix}{matches[0]}?" if matches else otherwise


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], labels: Mapping[str, str] | None = None) -> Self:
        """Validate `values`, raising a one-line ConfigError. `labels` say where the user wrote each value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A misspelt key also shows as a missing one, and the misspelling is the cause.
            first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            raise ConfigError(cls._explain(first, labels or {})) from None

    @classmethod
    def accepted_types(cls, name: str) -> set[Any]:
        """The types that a field takes, such as {list, NoneType} for `list[str] | None`."""
        annotation = cls.model_fields[name].annotation
        options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        return {get_origin(option) or option for option in options}

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Flags, variables and YAML all arrive as text; pydantic reads most of it, and this the rest."""
        types = cls.accepted_types(str(info.field_name))
        is_number = bool(types & {int, float})
        if is_number and isinstance(value, bool):
            raise ValueError(f"{value} is not a number; give one")
        if not isinstance(value, str) or list in types:
            return value
        if not value.strip():
            raise ValueError("the value is empty (an unset shell variable?); give one, or leave the setting out")
        if is_number and NoneType in types and value.strip().lower() in ("none", "null"):
            return None
        if int in types and "e" in value.lower():
            with suppress(ValueError):
                return float(value)
        return os.path.expanduser(value) if Path in types else value

    @classmethod
    def _explain(cls, error: ErrorDetails, labels: Mapping[str, str]) -> str:
        if not error["loc"]:
            return error["msg"].removeprefix("Value error, ")
        name = str(error["loc"][0])
        path = ".".join(map(str, error["loc"]))
        label = labels.get(name, path if path.isprintable() else quote(path))
        match error["type"]:
            case "extra_forbidden":
                advice = did_you_mean(name, cls.model_fields, "check its name in docs/settings.md")
                return f"{label}: no such setting; {advice}"
            case "missing":
                return f"{label} is missing; set it"
            case "value_error":
                return f"{label}: {error['msg'].removeprefix('Value error, ')}"
        rule = error["msg"].split(", unable to")[0].replace("Input should", "it should")
        return f"{label}: {quote(error['input'])} will not do; {rule[0].lower()}{rule[1:]}"
