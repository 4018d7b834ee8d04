"""Recognises a record of chat data by its columns, and brings its turns into the form that chat templates read."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from hivetrain.config.base import quote

Message = dict[str, Any]
Record = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
# ShareGPT's and Alpaca's names, with the usual ones.
_SYNONYMS = {
    **dict.fromkeys(("conversations", "conversation"), "messages"),
    **dict.fromkeys(("output", "response"), "completion"),
}
# A table's header has at least one of these.
LEADING_COLUMNS = ("messages", "conversations", "conversation", "prompt", "instruction", "chosen", "text")
# A list of turns in a table's cell, as JSON or as pandas writes it.
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls)["']""")


class RecordError(Exception):
    """Its arguments are the cause and the advice. Whoever reads the file adds the place."""


def task_for(columns: Iterable[Any]) -> str | None:
    """Return the task that reads records with these columns, if they are chat data."""
    names = {_SYNONYMS.get(name, name) for name in (str(each).strip().casefold() for each in columns)}
    if {"chosen", "rejected"} <= names:
        return "dpo"
    if "messages" in names or ("completion" in names and names & {"prompt", "instruction"}):
        return "sft"
    return "grpo" if "prompt" in names else None


def advice_on_columns(columns: Iterable[Any], otherwise: str) -> str:
    task = task_for(columns)
    return otherwise if task is None else f"this is chat data, so train on it with --task {task}"


def with_usual_columns(record: Any, own_names: Mapping[str, str], is_of_a_table: bool) -> Record:
    """Return the record's values under the usual names, which `own_names` maps to the file's."""
    if not isinstance(record, dict):
        raise RecordError(f"{quote(record)} is not a record with columns", "write each as an object")
    folded = {name.strip().casefold(): value for name, value in record.items()}
    usual = {_SYNONYMS[name]: value for name, value in folded.items() if name in _SYNONYMS} | folded
    if "instruction" in usual:
        usual.setdefault("prompt", usual["instruction"])
    if own_names.keys() & {"prompt", "completion"} and "messages" not in own_names:
        usual.pop("messages", None)
    for name, own in own_names.items():
        if own.strip().casefold() not in folded:
            raise RecordError(f"no column {quote(own)} among {quote(list(record))}", "check --columns")
        usual[name] = folded[own.strip().casefold()]
    # Alpaca's input, and Dolly's context, are part of the question.
    for more in (usual.get(name) for name in ("input", "context") if name not in own_names.values()):
        if isinstance(prompt := usual.get("prompt"), str) and isinstance(more, str) and more.strip() not in prompt:
            usual["prompt"] = f"{prompt}\n\n{more}"
    # Outside a table, an answer that looks like turns is text that the model is to write, unless its prompt is so too.
    holds_turns = is_of_a_table or (_WRITTEN_TURNS.match(str(usual.get("prompt"))) and isinstance(usual["prompt"], str))
    written = ("messages", "prompt", *("completion", "chosen", "rejected") * bool(holds_turns))
    return usual | {name: _read_turns(usual[name]) for name in written if isinstance(usual.get(name), str)}


def _read_turns(text: str) -> Any:
    if not _WRITTEN_TURNS.match(text):
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return parse(text.strip())
    raise RecordError(f"{quote(text)} is not a whole list of turns", "write it as JSON, or use JSON Lines or Parquet")


def as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(as_text(part.get("text")) for part in value)
    if not isinstance(value, str | int | float | Decimal | None):
        raise RecordError(f"{quote(value)} is not text", "mend it, since only text can be trained on")
    return "" if value is None else str(value)


def text_or_turns(value: Any) -> str | list[Message]:
    """Read a column that holds plain text, one turn, or a list of turns."""
    turns = [value] if isinstance(value, dict) else value
    return [_message(turn) for turn in turns] if isinstance(turns, list) else as_text(value)


def from_json_text(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def opening_turns(record: Record) -> list[Message]:
    """Return the turns that a record keeps in columns of their own: a system prompt, and Alpaca's history."""
    system, history = as_text(record.get("system")), from_json_text(record.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise RecordError(
            f"the history {quote(history)} is not a list of pairs", "give a question and an answer in each"
        )
    turns = [("system", system)] * bool(system.strip())
    turns += [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": as_text(text)} for role, text in turns]


def _is_a_turn(value: Any) -> bool:
    return isinstance(value, dict) and (
        {"from", "value"} <= value.keys() or ("role" in value and bool(value.keys() & {"content", "tool_calls"}))
    )


def _message(turn: Any) -> Message:
    if not _is_a_turn(turn):
        raise RecordError(f"{quote(turn)} is not a turn of a chat", "give it a role and a content")
    message = {name: value for name, value in turn.items() if value is not None and name not in ("from", "value")}
    speaker = str(turn.get("role") or turn.get("from")).strip().casefold()
    if speaker not in _ROLES:
        raise RecordError(f"{quote(speaker)} is not a role", "use system, user, assistant or tool")
    message |= {"role": _ROLES[speaker], "content": as_text(message.get("content", turn.get("value")))}
    calls = from_json_text(message.pop("tool_calls", None) or message.pop("function_call", None))
    if speaker == "function_call":
        calls, message["content"] = from_json_text(message["content"]), ""
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif message["role"] == "assistant" and not message["content"].strip():
        # Learning it would teach the model to stop at once.
        message["weight"] = 0
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RecordError(f"{quote(call)} is not a tool call", "give it a name and arguments")
    # OpenAI's files hold the arguments as JSON text, which a template would quote a second time.
    function = function | {"arguments": from_json_text(function.get("arguments", {}))}
    return {"type": "function", **(call if "function" in call else {}), "function": function}
