"""Turns files of chats, preference pairs or prompts into examples, as TRL's trainers do."""

import inspect
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from trl.data_utils import common_prefix_length, maybe_extract_prompt

from hivetrain.config.base import quote
from hivetrain.config.job import JobSettings
from hivetrain.config.post_training import ChatDataSettings
from hivetrain.data.chat_records import (
    LEADING_COLUMNS,
    Message,
    Record,
    RecordError,
    as_text,
    from_json_text,
    opening_turns,
    task_for,
    text_or_turns,
    with_usual_columns,
)
from hivetrain.data.chat_template import ChatTemplate, Options
from hivetrain.data.documents import format_of, read_records
from hivetrain.data.examples import Example
from hivetrain.data.records import refusal, without_surrogates
from hivetrain.data.tokenizers import TEMPLATE_FILE, TokenizerSpec
from hivetrain.data.tokens import Tokens

_RECORDS_AT_ONCE = 1024
_NEEDS = {
    "sft": "messages, or prompt and completion",
    "dpo": "prompt, chosen and rejected",
    "grpo": "prompt",
}
# It is stored, with a token of no meaning, only so that the run counts it among those left out.
_UNUSABLE = Example(np.empty(0, np.int64), np.empty(0, bool), np.zeros(1, np.int64))
# A data set may be a stranger's, and must not replace the template.
_RESERVED_OPTIONS = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {
    "documents",
    "tools",
}

Said = str | list[Message]


class ChatReader:
    """A `Reader` for sft, dpo or grpo. `check` is given each grpo prompt's columns, and may raise a RecordError."""

    def __init__(self, settings: JobSettings, spec: TokenizerSpec, check: Callable[[Record], None]) -> None:
        self._settings, self._tokenizer, self._check = settings, spec.open(), check
        self._template = ChatTemplate(spec) if TEMPLATE_FILE in spec.files else None
        self._example_of = {"sft": self._answered, "dpo": self._pair, "grpo": self._prompt}[settings.task]
        chosen = settings.model_dump(mode="json", include={"task", "rewards", *ChatDataSettings.model_fields})
        templates = {name: content.hex() for name, content in spec.files.items() if name.endswith(".jinja")}
        self.recipe = [spec.description, spec.special_tokens, chosen, templates]

    def read(self, file: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
        own_names = self._settings.columns
        for place, record in read_records(file, name, self._settings, [*own_names.values()] or LEADING_COLUMNS):
            try:
                record = without_surrogates(record)
                yield self._example_of(with_usual_columns(record, own_names, format_of(name) == "table"), record).pack()
            except RecursionError:
                raise refusal(name, place, "it is nested too deeply", "mend it") from None
            except RecordError as error:
                raise refusal(name, place, *error.args) from None

    def encode(self, examples: Iterable[np.ndarray]) -> Iterator[Tokens]:
        each = (Tokens(values, np.zeros(1, np.int64)) for values in examples)
        return map(Tokens.join, iter(lambda: list(itertools.islice(each, _RECORDS_AT_ONCE)), []))

    def _answered(self, record: Record, original: Record) -> Example:
        prompt: Said
        answer: Said
        if record.get("messages") and task_for(record) != "dpo":
            prompt, answer = [], self._chat(record, self._turns_in(record, "messages"))
        elif {"prompt", "completion"} <= record.keys():
            prompt, answer = self._exchange(record, record["prompt"], record["completion"])
        elif "messages" in record and task_for(record) != "dpo":
            return _UNUSABLE
        elif "text" in record and task_for(record) is None:
            prompt, answer = "", as_text(record["text"])
        else:
            raise self._other_columns(original)
        # KTO's files mark a bad answer with a false label.
        if not _has_an_answer(answer) or str(record.get("label")).lower() == "false":
            return _UNUSABLE
        if isinstance(prompt, str):
            tokens = self._tokens(record, prompt, answer)
            example = Example.of(tokens[: (start := self._start_of_answers(record, prompt, tokens))], tokens[start:])
        else:
            ids, is_answer = self._chat_template.tokens_and_answers([*prompt, *answer], _options(record), len(prompt))
            example = Example(np.array(ids, np.int64), is_answer)
        counts_all = not self._settings.assistant_only_loss
        return example._replace(is_answer=example.is_answer | counts_all)

    def _pair(self, record: Record, original: Record) -> Example:
        if not {"chosen", "rejected"} <= record.keys():
            raise self._other_columns(original)
        pair: dict[str, Any] = {name: text_or_turns(record[name]) for name in ("chosen", "rejected")}
        if not all(map(_has_an_answer, pair.values())) or pair["chosen"] == pair["rejected"]:
            return _UNUSABLE
        prompt, chosen = text_or_turns(record.get("prompt", record.get("messages"))), pair["chosen"]
        if isinstance(chosen, list) and chosen[0]["role"] != "assistant":
            if isinstance(pair["rejected"], str):
                pair["rejected"] = [*chosen[:-1], *_as_turns(pair["rejected"], "assistant")]
            # Many data sets repeat the prompt at the start of both answers.
            prompt = [] if isinstance(prompt, str) or chosen[: len(prompt)] == prompt else prompt
        prompt, *answers = (prompt, *pair.values()) if prompt else maybe_extract_prompt(pair).values()
        if not prompt:
            raise RecordError(
                "chosen and rejected begin differently, and have no prompt", "name its column in --columns"
            )
        # A prompt that was cut out of plain text has its speakers' names in it already.
        is_whole = not record.get("prompt") and isinstance(prompt, str)
        prompt, *answers = (prompt, *answers) if is_whole else self._exchange(record, prompt, *answers)
        chosen, rejected = (self._tokens(record, prompt, answer) for answer in answers)
        start = min(self._start_of_answers(record, prompt, tokens) for tokens in (chosen, rejected))
        return Example.of(chosen[:start], chosen[start:], rejected[start:])

    def _prompt(self, record: Record, original: Record) -> Example:
        if "prompt" not in record:
            raise self._other_columns(original)
        if not (given := text_or_turns(record["prompt"])):
            return _UNUSABLE
        columns = original | {"prompt": given} | ({"answer": record["answer"]} if "answer" in record else {})
        self._check(columns)
        (prompt,) = self._exchange(record, given)
        return Example.of(self._tokens(record, prompt), columns=columns)

    def _exchange(self, record: Record, *columns: Any) -> list[Any]:
        """Return a prompt and its answers, either all as plain text or all as turns."""
        prompt, *answers = said = [text_or_turns(each) for each in columns]
        if all(isinstance(each, str) for each in said) and not self._is_a_users_turn(str(prompt)):
            return said
        return [self._chat(record, _as_turns(prompt, "user")), *(_as_turns(each, "assistant") for each in answers)]

    def _is_a_users_turn(self, prompt: str) -> bool:
        return self._template is not None and self._settings.apply_chat_template and not self._end_of_turn_in(prompt)

    def _end_of_turn_in(self, prompt: str) -> str | None:
        """Return the token that ends a turn, if the prompt has it and so has been through the template already."""
        if self._template is None or self._template.end_of_turn is None:
            return None
        return (
            end if (end := str(self._tokenizer.convert_ids_to_tokens(self._template.end_of_turn))) in prompt else None
        )

    def _chat(self, record: Record, turns: list[Message]) -> list[Message]:
        return turns if turns and turns[0]["role"] == "system" else [*opening_turns(record), *turns]

    def _turns_in(self, record: Record, column: str) -> list[Message]:
        if isinstance(turns := text_or_turns(record[column]), str) and turns.strip():
            raise RecordError(
                f"{quote(turns)} is not a list of turns", "write them as JSON, each with a role and a content"
            )
        return turns if isinstance(turns, list) else []

    def _tokens(self, record: Record, prompt: Any, answer: Any = None) -> list[int]:
        """Tokenise a prompt as the model is asked it or, given an answer, the two together."""
        if isinstance(prompt, list):
            return self._chat_template.tokens(prompt + (answer or []), _options(record), answer is None)
        start, end = self._tokenizer.bos_token, self._end_of_turn_in(prompt) or self._tokenizer.eos_token or ""
        text = prompt if answer is None else prompt + answer + end * (not answer.rstrip().endswith(end))
        return self._tokenizer.encode(text, add_special_tokens=not (start and text.startswith(start)))

    def _start_of_answers(self, record: Record, prompt: Said, tokens: list[int]) -> int:
        return common_prefix_length(self._tokens(record, prompt), tokens)

    @property
    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise RecordError(
                "this is a chat, and the tokenizer has no chat template",
                "use an instruction-tuned model, or name a Jinja file as --chat_template_path",
            )
        return self._template

    def _other_columns(self, record: Record) -> RecordError:
        task, fitting = self._settings.task, task_for(record)
        advice = "name yours, as in --columns prompt=question" + ",completion=answer" * (task == "sft")
        if fitting not in (None, task):
            advice += f", or train on these with --task {fitting}"
        return RecordError(f"{task} reads the columns {_NEEDS[task]}, and these are {quote(list(record))}", advice)


def _as_turns(said: Said, role: str) -> list[Message]:
    return [{"role": role, "content": said}] if isinstance(said, str) else said


def _has_an_answer(said: Said) -> bool:
    answers = (turn for turn in _as_turns(said, "assistant") if turn["role"] == "assistant")
    return any(turn["content"].strip() or "tool_calls" in turn for turn in answers)


def _options(record: Record) -> Options:
    tools, options = (from_json_text(record.get(name)) or None for name in ("tools", "chat_template_kwargs"))
    if not (isinstance(tools, list | None) and isinstance(options, dict | None)):
        raise RecordError("tools is not a list, or chat_template_kwargs is not an object", "write them as JSON")
    if reserved := sorted(_RESERVED_OPTIONS.intersection(options or ())):
        raise RecordError(
            f"chat_template_kwargs sets {quote(reserved[0])}, which is not a record's to set", "remove it"
        )
    return {"tools": tools, **(options or {})}
