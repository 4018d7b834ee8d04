"""Chat data as people have it, and which of its tokens count."""

import csv
import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import trl
from transformers import AutoTokenizer

from hivetrain.data.chat_records import text_or_turns
from hivetrain.data.chat_template import ChatTemplate
from hivetrain.data.examples import Example
from hivetrain.data.tokenizers import TEMPLATE_FILE, TokenizerSpec
from hivetrain.errors import ConfigError
from tests.support.chats import (
    MARKED_TEMPLATE,
    TEMPLATE,
    chat_task,
    example_at,
    records_for,
    save_chat_model,
    shown,
    turns,
    write_records,
)
from tests.support.jobs import small_task

ONE_TURN = "<turn>user\nsay yes<over>\n<turn>assistant\n«yes<over>\n»"
TWO_TURNS = ONE_TURN + "<turn>user\nsay no<over>\n<turn>assistant\n«no<over>\n»"
SYSTEM = "<turn>system\nbees<over>\n"
SHAREGPT = [{"from": "human", "value": "say yes"}, {"from": "gpt", "value": "yes"}]
QUESTION, ANSWER = turns("say yes", "yes")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": turns("say yes", "yes", "say no", "no")}, TWO_TURNS),
        ({"Messages": json.dumps([QUESTION, ANSWER]), "id": 3}, ONE_TURN),
        ({"messages": [QUESTION | {"content": [{"type": "text", "text": "say yes"}]}, ANSWER]}, ONE_TURN),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, ONE_TURN),
        ({"prompt": "say yes", "completion": "yes"}, ONE_TURN),
        ({"prompt": "say yes", "completion": 72}, ONE_TURN.replace("«yes", "«72")),
        ({"prompt": "say yes", "completion": '{"a": 1}'}, ONE_TURN.replace("«yes", '«{"a": 1}')),
        ({"prompt": "say yes<over>\n<turn>", "completion": "yes"}, "say yes<over>\n<turn>«yes<over>»"),
        ({"instruction": "say", "context": "yes", "response": "yes"}, ONE_TURN.replace("say yes", "say\n\nyes")),
        (
            {"prompt": "say yes", "completion": json.dumps([ANSWER])},
            ONE_TURN.replace("«yes", "«" + json.dumps([ANSWER])),
        ),
        ({"prompt": str([QUESTION]), "completion": str([ANSWER])}, ONE_TURN),
        ({"messages": [], "prompt": "say yes", "completion": "yes", "label": True}, ONE_TURN),
        ({"messages": turns("say yes", "yes", "say no", None)}, TWO_TURNS.replace("«no<over>\n»", "<over>\n")),
        ({"instruction": "say yes", "input": "", "output": "yes", "text": "no"}, ONE_TURN),
        ({"instruction": "say", "input": "yes", "output": "yes"}, ONE_TURN.replace("say yes", "say\n\nyes")),
        ({"conversations": SHAREGPT}, ONE_TURN),
        ({"conversations": SHAREGPT, "system": "bees"}, SYSTEM + ONE_TURN),
        ({"conversations": [{"from": "system", "value": "bees"}, *SHAREGPT]}, SYSTEM + ONE_TURN),
        ({"text": "bees dance"}, "«bees dance<end>»"),
        ({"prompt": "say yes\ud83d", "completion": "yes"}, None),
        *(
            (record, TWO_TURNS.replace("«yes<over>\n»", "yes<over>\n"))
            for record in (
                {"prompt": turns("say yes", "yes", "say no"), "completion": "no"},
                {"instruction": "say no", "output": "no", "history": [["say yes", "yes"]]},
                {"messages": [QUESTION, ANSWER | {"weight": 0}, *turns("say no", "no")]},
            )
        ),
    ],
)
def test_each_kind_of_record_counts_only_its_answers(tmp_path, model, record, text):
    (found,) = shown(chat_task(tmp_path, "sft", [record], model=model))
    assert found == text if text else found.endswith("«yes<over>\n»")


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, ONE_TURN),
        ({"apply_chat_template": False}, "say yes«yes<end>»"),
        ({"assistant_only_loss": False}, "«" + ONE_TURN.replace("«", "")),
    ],
)
def test_settings_name_the_columns_and_what_counts(tmp_path, model, changes, text):
    records, columns = [{"Question": "say yes", "answer": "yes"}], "prompt=question, completion=answer"
    assert shown(chat_task(tmp_path, "sft", records, model=model, columns=columns, **changes)) == [text]


def test_every_file_format_gives_the_same_samples(tmp_path, model):
    calls = [[{"function": {"name": "add", "arguments": arguments}}] for arguments in ({"a": 1.5}, {"b": "é"})]
    records = [{"messages": [QUESTION, {"role": "assistant", "content": None, "tool_calls": each}]} for each in calls]
    (tmp_path / "array.json").write_text(json.dumps(records, indent=2, ensure_ascii=False), "utf-16", newline="\r\n")
    (tmp_path / "lines.jsonl.gz").write_bytes(gzip.compress(write_records(tmp_path / "a.txt", records).read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "table.parquet")
    with (tmp_path / "table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["id", "messages"], *([1, json.dumps(r["messages"])] for r in records)]
        )
    names = ["a.txt", "array.json", "lines.jsonl.gz", "table.parquet", "table.csv"]
    first, *others = (shown(chat_task(tmp_path, "sft", model=model, data=tmp_path / name)) for name in names)
    assert '«{"name": "add", "arguments": {"a": 1.5}}<over>\n»' in first[0]
    assert others == [first] * 4


@pytest.mark.parametrize("template", [TEMPLATE, MARKED_TEMPLATE])
def test_tool_calls_count_and_their_results_do_not(tmp_path, template):
    call, tools = {"name": "add", "arguments": {"a": 1}}, [{"type": "function", "function": {"name": "add"}}]
    openai = [{"id": "1", "function": call | {"arguments": '{"a": 1}'}}]
    chat = [QUESTION, {"role": "assistant", "tool_calls": openai}, {"role": "tool", "content": "2"}, ANSWER]
    sharegpt = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}]
    records = [
        {"messages": chat, "tools": tools},
        {"conversations": [SHAREGPT[0], *sharegpt, SHAREGPT[1]], "tools": json.dumps(tools)},
    ]
    text = (
        f"<turn>tools\n{json.dumps(tools)}<over>\n<turn>user\nsay yes<over>\n"
        f"<turn>assistant\n«{json.dumps(call)}<over>\n»<turn>tool\n2<over>\n<turn>assistant\n«yes<over>\n»"
    )
    assert shown(chat_task(tmp_path, "sft", records, model=save_chat_model(tmp_path / "m", template))) == [text] * 2


@pytest.mark.parametrize("name", ["llama3_1", "llama3_1_v2", "qwen2_5", "qwen3", "phi3", "gemma3", "gptoss", "cohere"])
def test_answers_are_found_in_published_templates_without_their_marks(name):
    source = Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    roles = {"bos_token": "<s>", "eos_token": "</s>"}
    backend = TokenizerSpec(None, roles).open().backend_tokenizer
    backend.add_special_tokens(re.findall(r"<\|\w+\|>|<\w+_of_\w+>", source))
    # The comment keeps TRL from recognising the template.
    template = ChatTemplate(TokenizerSpec(backend.to_str(), roles, {TEMPLATE_FILE: f"{source}{{#- -#}}".encode()}))
    assert template._with_marks is None
    ids, counts = template.tokens_and_answers(text_or_turns(turns("Q1", "A1", "Q2", "A2")), {})
    text = backend.decode([token for token, counted in zip(ids, counts, strict=True) if counted], False)
    assert re.fullmatch(r"(?s).*A1<[|\w]+>.*A2<[|\w]+>\n?(</s>)?", text)
    assert not re.search("Q|user|assistant|model|USER|CHATBOT|header", text)
    assert backend.id_to_token(template.end_of_turn) in text


def test_records_without_room_for_an_answer_are_counted_and_reported(tmp_path, model, caplog):
    chats = [turns("say yes", "yes"), turns("say yes", "yes" + " no" * 30), turns("bees " * 30, "yes"), turns("a"), []]
    records = [*({"messages": chat} for chat in chats), {"prompt": "say", "completion": "no", "label": False}]
    task = chat_task(tmp_path, "sft", records, model=model, sequence_length=24)
    sizes = sorted(len(example_at(task, index).tokens) for index in range(2))
    whole = len(AutoTokenizer.from_pretrained(model).apply_chat_template(chats[1])["input_ids"])
    data = task.dataset
    assert (data.samples, data.left_out, data.cut_samples) == (2, 4, 1)
    assert (sizes[1], data.tokens, data.cut_tokens) == (24, sum(sizes), whole - 24)
    assert task.padding_in(task.batch([0, 1])) == 24 - sizes[0]
    assert "Left out 4 of the records" in caplog.text and "without 4 records" in data.describe()
    with pytest.raises(ConfigError, match="none of the 6 records has an answer that fits in 4 tokens"):
        chat_task(tmp_path, "sft", records, model=model, sequence_length=4)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "say yes", "chosen": "yes", "rejected": "no"},
        {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [ANSWER | {"content": "no"}]},
        {"chosen": [QUESTION, ANSWER], "rejected": turns("say yes", "no")},
        {"prompt": "say yes", "chosen": [QUESTION, ANSWER], "rejected": turns("say yes", "no"), "messages": []},
        {"prompt": "say yes", "chosen": [QUESTION, ANSWER], "rejected": "no"},
        {"prompt": [QUESTION], "chosen": [QUESTION, ANSWER], "rejected": turns("say yes", "no")},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "no"}},
    ],
)
def test_each_kind_of_pair_gives_the_same_sample(tmp_path, model, record):
    task = chat_task(tmp_path, "dpo", [record], model=model)
    assert shown(task) == [ONE_TURN]
    assert task.tokenizer.decode(example_at(task, 0).rejected.tolist()) == "no<over>\n"


def test_a_pair_keeps_a_prompt_that_its_answers_do_not_repeat(tmp_path, model):
    pair = {"prompt": [QUESTION, ANSWER], "chosen": turns("say no", "no"), "rejected": turns("say no", "yes")}
    assert shown(chat_task(tmp_path, "dpo", [pair], model=model))[0].startswith(ONE_TURN.replace("«", "")[:-1])


def test_a_table_may_hold_turns_as_pandas_writes_them(tmp_path, model):
    (path := tmp_path / "a.csv").write_text(f'prompt,completion\nsay yes,"{[ANSWER]}"\n')
    assert shown(chat_task(tmp_path, "sft", model=model, data=path)) == [ONE_TURN]


def test_a_stored_record_keeps_its_meaning():
    stored = [7, 0x4000_0008, 0x8000_0009, 0xC000_007B, 0xC000_007D]
    assert Example.of([7], [8], [9], {}).pack().tolist() == stored
    tokens, is_answer, rejected, columns = Example.unpack(np.array(stored))
    assert (tokens.tolist(), is_answer.tolist(), rejected.tolist(), columns) == ([7, 8], [False, True], [9], {})


def test_pairs_of_plain_text_share_their_start(tmp_path, model):
    pairs = [{"chosen": "bees say yes", "rejected": "bees say no"}, {"chosen": "a", "rejected": "a"}]
    task = chat_task(tmp_path, "dpo", pairs, model=model)
    assert (shown(task), task.dataset.left_out) == (["bees say« yes<end>»"], 1)


@pytest.mark.parametrize(
    ("task", "record", "message"),
    [
        ("sft", {"question": "a", "answer": "b"}, "these are ['question', 'answer']; name yours, as in --columns"),
        ("sft", records_for("dpo")[0], "--task dpo"),
        ("dpo", records_for("sft")[0], "--task sft"),
        ("sft", {"messages": [{"role": "narrator", "content": "a"}]}, "'narrator' is not a role"),
        ("sft", {"messages": ["a"]}, "'a' is not a turn"),
        ("sft", {"messages": "[{'role': 'user'}\n {'role': 'user'}]"}, "is not a whole list of turns"),
        ("sft", {"messages": "hello"}, "is not a list of turns"),
        (
            "sft",
            {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"chat_template": "a"}},
            "not a record's to set",
        ),
        *(("grpo", {"prompt": "a", "answer": each}, "no plain number") for each in ("2^{10}", r"3\pi", "1 000")),
        ("sft", {"messages": turns([{"type": "image"}], "a")}, "is not text"),
        ("sft", {"messages": [QUESTION, ANSWER | {"tool_calls": ["a"]}]}, "is not a tool call"),
        ("sft", {"messages": [QUESTION, ANSWER], "tools": "add"}, "tools is not a list"),
        ("sft", "a", "is not a record"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "have no prompt"),
        ("grpo", {"prompt": "a"}, "needs a text or a number in `answer`"),
        ("grpo", {"prompt": "a", "answer": "many"}, "no plain number"),
    ],
)
def test_a_bad_record_is_named_with_its_line_and_cause(tmp_path, model, task, record, message):
    with pytest.raises(ConfigError, match=f"records.jsonl', line 2: .*{re.escape(message)}"):
        chat_task(tmp_path, task, [records_for(task)[0], record], model=model)


def test_a_template_that_cannot_show_the_records_is_refused_and_another_can_be_named(tmp_path):
    chat = [QUESTION, ANSWER | {"tool_calls": [{"name": "add", "arguments": {}}]}]
    model = save_chat_model(tmp_path / "none", template=None)
    with pytest.raises(ConfigError, match="the tokenizer has no chat template"):
        chat_task(tmp_path, "sft", [{"messages": chat}], model=model)
    (path := tmp_path / "own.jinja").write_text(TEMPLATE.replace("turn.tool_calls", "[]"))
    with pytest.raises(ConfigError, match="leaves tool calls out"):
        chat_task(tmp_path, "sft", [{"messages": chat}], model=model, chat_template_path=path)
    path.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    task = chat_task(tmp_path, "sft", [{"messages": [QUESTION, ANSWER]}], model=model, chat_template_path=path)
    assert shown(task) == [ONE_TURN]
    task.saved_files.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == TEMPLATE


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize(
    ("record", "task"),
    [
        ({"messages": "a"}, "sft"),
        ({"instruction": "a", "output": "b"}, "sft"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo"),
    ],
)
def test_a_chat_file_given_to_another_task_names_its_own(tmp_path, name, record, task):
    write_records(tmp_path / "a.jsonl", [record])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"{','.join(record)}\n{','.join(record.values())}\n")
    with pytest.raises(ConfigError, match=f"this is chat data, so train on it with --task {task}"):
        small_task(tmp_path, data=tmp_path / name)
