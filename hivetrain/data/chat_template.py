"""Renders a chat with the model's template, and finds the tokens that the assistant wrote.

Only the organiser's machine runs a template. Volunteers get tokens.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from trl.chat_template_utils import (
    get_chat_template_end_of_turn_token_id,
    get_training_chat_template,
    is_chat_template_stop_token_trained,
)
from trl.data_utils import common_prefix_length

from hivetrain.config.base import quote
from hivetrain.data.chat_records import Message, RecordError
from hivetrain.data.tokenizers import TEMPLATE_FILE, TokenizerSpec
from hivetrain.errors import ConfigError

_TOOLS_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
# It stands in for an answer, to show where the template puts one.
_MARK = "\ue000answer\ue000"
_MARKED_TURN = {"role": "assistant", "content": _MARK}

# What a template is given beside the turns, such as `tools`.
Options = Mapping[str, Any]
# TRL's function compares any two sequences.
_shared: Callable[[Any, Any], int] = common_prefix_length


class ChatTemplate:
    def __init__(self, spec: TokenizerSpec) -> None:
        self._tokenizer = tokenizer = spec.open()
        tokenizer.chat_template = spec.files[TEMPLATE_FILE].decode()
        self._for_tools = spec.files.get(_TOOLS_TEMPLATE_FILE, b"").decode() or None
        self._special = tokenizer.get_added_vocab()
        try:
            # What follows an answer, which is usually a special token and a line break.
            self._closing = self._text([{"role": "user", "content": "a"}, _MARKED_TURN], {}).split(_MARK)[1]
            self.end_of_turn: int | None = get_chat_template_end_of_turn_token_id(tokenizer)
        except (RecordError, IndexError) as error:
            cause = error.args[0] if isinstance(error, RecordError) else "the chat template leaves answers out"
            raise ConfigError(f"{cause}; name another as --chat_template_path") from None
        # Llama 3's first template opens another turn after the last one, whether it is asked to or not.
        self._next_opening, first = "", next(filter(self._closing.startswith, self._special), None)
        if first is not None and "assistant" in self._closing.removeprefix(first):
            self.end_of_turn = self._special[first]
            self._closing, self._next_opening = first, self._closing.removeprefix(first)

    @functools.cached_property
    def _with_marks(self) -> str | None:
        """The template with its answers between `{% generation %}` marks, if it has those or TRL has such a copy."""
        template = str(self._tokenizer.chat_template)
        with suppress(Exception):  # TRL's probes fail in whichever way the template does.
            template = get_training_chat_template(self._tokenizer) or template
        # Marks that leave out the end of a turn would teach the model not to stop.
        is_usable = "endgeneration" in template and is_chat_template_stop_token_trained(self._tokenizer, template)
        return template if is_usable else None

    def tokens(self, turns: Sequence[Message], options: Options, asks_for_an_answer: bool = False) -> list[int]:
        return self._tokenizer.encode(self._checked_text(turns, options, asks_for_an_answer), add_special_tokens=False)

    def tokens_and_answers(
        self, turns: Sequence[Message], options: Options, first: int = 0
    ) -> tuple[list[int], np.ndarray]:
        """Return the tokens, and which of them are in the assistant's turns from number `first` on."""
        answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        # OpenAI's files give a weight of 0 to a turn that is not to be learned.
        counted = [number for number in answers if number >= first and turns[number].get("weight", 1) != 0]
        if not first and counted == answers and self._with_marks and not (self._for_tools and options.get("tools")):
            self._checked_text(turns, options := {**options, "chat_template": self._with_marks})
            marked = self._apply(turns, options, return_assistant_tokens_mask=True)
            return marked["input_ids"], np.array(marked["assistant_masks"], bool)
        text = self._checked_text(turns, options)
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        spans, is_answer = np.array(encoding["offset_mapping"]), np.zeros(len(encoding["input_ids"]), bool)
        is_special = np.isin(encoding["input_ids"], list(self._special.values()))
        for start, stop in (self._find_answer(text, turns, number, options) for number in counted):
            stop = len(text[:stop].removesuffix(self._next_opening))
            stop = spans[spans[:, 1] <= stop, 1].max(initial=0)
            is_answer |= (start < spans[:, 1]) & (spans[:, 1] <= stop)
            # Some templates end an earlier turn with another token than the last one, or only with the next role.
            if not text[:stop].rstrip().endswith(tuple(self._special)):
                is_answer |= is_special & (spans[:, 0] == stop)
        return encoding["input_ids"], is_answer

    def _find_answer(self, text: str, turns: Sequence[Message], number: int, options: Options) -> tuple[int, int]:
        """Return where a turn starts and stops in the chat's `text`."""
        prompt = self._text(turns[:number], options, add_generation_prompt=True) if number else None
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        if start is not None and text.startswith(so_far := self._text(turns[: number + 1], options)):
            return start, len(so_far)
        # Many templates write a turn differently when it is the last, so see what changes when it is replaced.
        replaced = self._text([*turns[:number], _MARKED_TURN, *turns[number + 1 :]], options)
        before, mark, after = replaced.partition(_MARK)
        if not mark:
            raise RecordError(f"the chat template leaves turn {number + 1} out", "check the order of the roles")
        later_turns = after[_shared(after, self._closing) :]
        return start or _shared(text, before), len(text) - _shared(text[::-1], later_turns[::-1])

    def _checked_text(self, turns: Sequence[Message], options: Options, asks_for_an_answer: bool = False) -> str:
        text = self._text(turns, options, asks_for_an_answer)
        calls = (call for turn in turns for call in turn.get("tool_calls", ()))
        if any(call["function"]["name"] not in text for call in calls):
            raise RecordError(
                "the chat template leaves tool calls out", "use a model that calls tools, or --chat_template_path"
            )
        return text

    def _text(self, turns: Sequence[Message], options: Options, add_generation_prompt: bool = False) -> str:
        return self._apply(turns, options, tokenize=False, add_generation_prompt=add_generation_prompt)

    def _apply(self, turns: Sequence[Message], options: Options, **how: Any) -> Any:
        template = {"chat_template": self._for_tools} if options.get("tools") else {}
        try:
            return self._tokenizer.apply_chat_template(list(turns), **{**template, **options, **how})
        except Exception as error:  # a template can fail as any Python expression does
            raise RecordError(f"the chat template fails ({quote(str(error))})", "mend the turns") from error
