"""An evaluation's sample generations, on their way to a file, a logger or a page."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hivetrain.config.base import is_plain

COLUMNS = ("step", "prompt", "completion")
_MOST_PAIRS, _MOST_CHARACTERS = 16, 10_000


class Generations(NamedTuple):
    step: int
    # Each is a prompt and its completion.
    pairs: Sequence[tuple[str, str]]

    def map(self, change: Callable[[str], str]) -> "Generations":
        return Generations(self.step, [(change(prompt), change(completion)) for prompt, completion in self.pairs])

    def bounded(self) -> "Generations":
        return Generations(self.step, self.pairs[:_MOST_PAIRS]).map(lambda text: shortened(text, _MOST_CHARACTERS))

    def escaped(self) -> "Generations":
        """Spell out every character that is not ordinary text, a line break or a tab, as Python would."""
        return self.map(lambda text: "".join(c if is_plain(c) or c in "\n\t" else ascii(c)[1:-1] for c in text))

    def as_dicts(self) -> list[dict[str, str]]:
        return [{"prompt": prompt, "completion": completion} for prompt, completion in self.pairs]


def shortened(text: str, most: int) -> str:
    """Cut the middle, since a prompt's question is often at its end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
