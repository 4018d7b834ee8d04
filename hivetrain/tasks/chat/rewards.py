"""What grpo scores completions with. A reward is called as in TRL, and no built-in one runs any text."""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from fractions import Fraction
from importlib.metadata import entry_points
from typing import Any

from hivetrain.config.base import did_you_mean, quote
from hivetrain.config.job import Recipe
from hivetrain.config.post_training import BUILT_IN_REWARDS
from hivetrain.data.chat_records import Record, RecordError
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.tasks.own import import_named

ENTRY_POINTS = "hivetrain.rewards"
_NUMBER = re.compile(
    # A hyphen after a word or a number is no minus sign.
    r"(?P<value>(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?)"
    r"(?:/(?P<divisor>0*[1-9]\d*)\b)?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# An answer that ends in one of these is not the last number in it.
_ENDS_IN_A_FORMULA = re.compile(r"(?:(?:\^|sqrt|frac\{.*\})[{(]?-?[\d.]+|\d \d{3}|\d\s*(?:\\pi|π))[^\d\w]*\Z")

Reward = Callable[..., Sequence[float | None]]


def exact(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    return [float(_text(each).strip() == _as_text(right)) for each, right in zip(completions, answer, strict=True)]


def number(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(_last_number(_text(each)) == _last_number(right)) for each, right in pairs]


def pattern(expression: str, /, completions: list[Any], **_: Any) -> list[float]:
    return [float(re.search(expression, _text(each)) is not None) for each in completions]


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _as_text(answer: Any) -> str:
    """A table's library may have turned 4 into 4.0."""
    return str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()


def _plain(value: Any) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", _as_text(value)).replace("\N{MINUS SIGN}", "-").replace("-$", "-")


def _last_number(value: Any) -> Fraction | None:
    if not (found := _NUMBER.findall(_plain(value))):
        return None
    number, divisor = found[-1]
    return Fraction(Decimal(number.replace(",", ""))) / Fraction(Decimal(divisor or 1))


def check_columns(rewards: Collection[str], columns: Record) -> None:
    """Refuse a record that the built-in rewards could not score."""
    answer = columns.get("answer")
    if {"exact", "number"}.intersection(rewards) and (not isinstance(answer, str | int | float) or answer == ""):
        raise RecordError(
            "the reward needs a text or a number in `answer`", "name yours, as in --columns answer=solution"
        )
    if "number" in rewards and (_last_number(answer) is None or _ENDS_IN_A_FORMULA.search(_plain(answer)[-200:])):
        raise RecordError(f"the answer {quote(answer)} ends in no plain number", "mend it, or use the reward `exact`")


class Rewards:
    """A job's rewards. One that is not built in is imported only if it is installed, or the user has `allowed` it."""

    def __init__(self, recipe: Recipe, allowed: Collection[str]) -> None:
        built_in: dict[str, Reward] = {"exact": exact, "number": number}
        built_in["pattern"] = functools.partial(pattern, recipe.reward_pattern or "")
        self._rewards = {name: built_in.get(name) or _find(name, allowed) for name in recipe.rewards or ()}

    def score(self, records: Sequence[Record], texts: Sequence[str], ids: Sequence[list[int]]) -> list[float]:
        """Return the sum of the rewards for each completion, given the record of its prompt."""
        arguments: dict[str, Any] = {name: [record.get(name) for record in records] for name in set().union(*records)}
        prompts = arguments.pop("prompt")
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        arguments |= {"prompts": prompts, "completions": completions, "completion_ids": list(ids)}
        scores = [_checked(name, reward(**arguments), len(texts)) for name, reward in self._rewards.items()]
        return [sum(each) for each in zip(*scores, strict=True)]


def _checked(name: str, scores: Any, count: int) -> list[float]:
    try:
        # None means that the reward does not apply to that prompt.
        numbers = [0.0 if each is None else float(each) for each in scores]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ConfigError(f"the reward {quote(name)} gave {quote(scores)}; return a finite number for each completion")
    return numbers


def _find(name: str, allowed: Collection[str]) -> Reward:
    installed = entry_points(group=ENTRY_POINTS)
    if ":" in name and name not in allowed:
        raise MismatchError(
            f"this run uses its organiser's own reward; if you have that code and trust it, pass --rewards {name}"
        )
    if ":" not in name and name not in installed.names:
        advice = did_you_mean(name, [*BUILT_IN_REWARDS, *installed.names], "install its package")
        raise ConfigError(f"no reward {quote(name)} is installed; {advice}")
    try:
        found = import_named(name) if ":" in name else installed[name].load()
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ConfigError(f"cannot load the reward {quote(name)}: {error}; check the name and the folder") from error
    if not callable(found):
        raise ConfigError(f"the reward {quote(name)} is not a function; name one")
    return found
