"""For each family of models, the tokens, the loss and the saved folder are what transformers gives on one machine."""

import json
from collections import Counter

import pytest
import torch
import transformers

from hivetrain.checkpoints.contents import write_contents
from hivetrain.checkpoints.header import Progress
from hivetrain.errors import ConfigError
from tests.support.families import CAUSAL, MASKED, MIXTURE, PROSE, make_tokenizer, save_family
from tests.support.jobs import small_task

TEXTS = [text for text in PROSE.split("\n\n") if text.strip()][:55] + ["a", "the"] * 3
LENGTH = 24


def task_for(folder, texts=TEXTS, **settings):
    (folder / "train.json").write_text(json.dumps(texts))
    (folder / "eval.json").write_text(json.dumps(TEXTS[:4]))
    data = {"data": folder / "train.json", "eval_data": folder / "eval.json", "sequence_length": LENGTH}
    return small_task(folder / "run", **data | settings)


class Family:
    def __init__(self, name, folder):
        self.folder, self.is_causal, self.opener = folder, name in CAUSAL, save_family(name, folder / "base")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")

    def task(self, **settings):
        task = "causal_lm" if self.is_causal else "masked_lm"
        return task_for(self.folder, **{"model": str(self.folder / "base"), "task": task} | settings)

    def whole(self, text):
        """With the end token that language models are taught to stop on."""
        ids, end = self.tokenizer(text).input_ids, self.tokenizer.eos_token_id
        return ids if end in ids[1:][-2:] or not self.is_causal else [*ids, end]


@pytest.fixture(params=[*CAUSAL, *MASKED])
def family(request, tmp_path):
    return Family(request.param, tmp_path)


def epoch_of(task):
    batch = task.batch(range(task.dataset.samples))
    if isinstance(batch, dict):
        tokens = torch.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])
        batch = tokens.masked_fill(batch["attention_mask"] == 0, -1)
    return Counter(tuple(row[row >= 0].tolist()) for row in batch)


def test_a_document_has_the_tokens_that_its_tokenizer_gives(family):
    if family.is_causal:
        wanted = [family.whole(text)[:LENGTH] for text in TEXTS]
    else:
        wanted = family.tokenizer(TEXTS, truncation=True, max_length=LENGTH).input_ids
    task = family.task(packing=False)
    assert epoch_of(task) == Counter(map(tuple, wanted))
    assert task.dataset.cut_samples == sum(len(family.whole(text)) > LENGTH for text in TEXTS) > 0


@pytest.mark.parametrize("family", CAUSAL, indirect=True)
def test_packed_samples_are_the_documents_end_to_end_and_each_has_the_start_token(family):
    plain = family.tokenizer("a", add_special_tokens=False).input_ids
    start = (ids := family.tokenizer("a").input_ids)[: ids.index(plain[0])]
    stream, room = [token for text in TEXTS for token in family.whole(text)][len(start) :], LENGTH - len(start)
    windows = (stream[first : first + room] for first in range(0, len(stream) - 1, room))
    wanted = Counter(tuple(each if each[: len(start)] == start else start + each) for each in windows)
    assert epoch_of(family.task()) == wanted


def test_a_long_document_is_tokenised_as_if_in_one_piece(family):
    from hivetrain.data.documents import Chunk
    from hivetrain.data.tokenizers import find_tokenizer
    from hivetrain.data.tokens import Encoder, Tokens

    ids = Tokens.join(Encoder(find_tokenizer(str(family.folder / "base"), {})).encode([Chunk(PROSE)])).ids.tolist()
    assert ids == family.whole(PROSE)[-len(ids) :] and len(family.whole(PROSE)) - len(ids) <= 2


def test_the_loss_and_its_gradient_are_those_of_transformers(family):
    task = family.task(packing=False)
    ours, theirs = task.build_model(True).eval(), family.opener.from_pretrained(family.folder / "base").eval()
    inputs = batch = task.batch(range(61))
    if family.is_causal:
        assert (batch < 0).any()
        inputs = {"input_ids": batch.clamp(min=0), "attention_mask": (batch >= 0).long(), "labels": batch}
    losses = task.loss(ours, batch)[0], theirs(**inputs).loss
    torch.testing.assert_close(*losses)
    gradients = (
        torch.autograd.grad(loss, model.parameters()) for loss, model in zip(losses, (ours, theirs), strict=True)
    )
    torch.testing.assert_close(*gradients)


def test_a_checkpoint_has_what_save_pretrained_writes_also_on_a_peer_that_never_saw_the_base(family):
    task = family.task()
    (model := task.build_model(False)).load_state_dict(task.build_model(True).state_dict())
    (ours := family.folder / "ours").mkdir()
    progress = Progress(run_id="a", step=1, commit_hash="", loss=None, contributors={})
    write_contents(ours, model, task.saved_files, {}, progress)
    family.opener.from_pretrained(family.folder / "base").save_pretrained(theirs := family.folder / "theirs")
    family.tokenizer.save_pretrained(theirs)
    for path in filter(lambda path: path.is_file(), theirs.rglob("*")):
        read = json.loads if path.suffix == ".json" else bytes
        assert read((ours / path.relative_to(theirs)).read_bytes()) == read(path.read_bytes()), path.name
    assert transformers.AutoTokenizer.from_pretrained(ours).chat_template == family.tokenizer.chat_template


@pytest.mark.parametrize("family", ["gemma3_text"], indirect=True)
def test_a_spare_token_is_refused_only_if_the_text_has_it(family):
    family.tokenizer.add_tokens(["<picture>"], special_tokens=True)
    family.tokenizer.save_pretrained(family.folder / "base")
    task = family.task()
    assert task.loss(task.build_model(True), task.batch(range(2)))[0].isfinite()
    with pytest.raises(ConfigError, match="the token '<picture>' is needed"):
        family.task(texts=[*TEXTS, "A <picture> of a bee"])


def test_a_new_mixture_of_experts_is_balanced_unless_its_config_says_not(tmp_path):
    config = {key: value for key, value in MIXTURE.items() if key != "output_router_logits"} | {"model_type": "mixtral"}
    tasks = [small_task(tmp_path, model=config | changes) for changes in ({}, {"output_router_logits": False})]
    balanced, plain = (task.loss(task.build_model(True), task.batch(range(4)))[0].item() for task in tasks)
    # The router's loss is at least the number of experts that a token goes to.
    assert balanced - plain == pytest.approx(0.5 * 2, rel=0.1)


@pytest.mark.parametrize(
    ("special", "named", "start", "end"),
    [
        ({"bos_token": "<s>", "eos_token": "</s>"}, {}, [], "</s>"),
        (
            {"bos_token": "<go>", "eos_token": "<stop>"},
            {"bos_token": "<go>", "eos_token": "<stop>"},
            ["<go>"],
            "<stop>",
        ),
    ],
)
def test_a_bare_tokenizer_json_gets_its_usual_tokens_or_those_that_are_named(tmp_path, special, named, start, end):
    make_tokenizer("bytes", special, ()).backend_tokenizer.save(str(tmp_path / "bare.json"))
    task = task_for(tmp_path, ["the"], tokenizer=str(tmp_path / "bare.json"), special_tokens=named, packing=False)
    task.saved_files.save_pretrained(tmp_path / "saved")
    saved, ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), task.batch([0])[0].tolist()
    assert ids == [*saved("the").input_ids, saved.eos_token_id] and saved.eos_token == end
    assert saved.convert_ids_to_tokens(ids[: len(start)]) == start
    assert task.build_model(True).generation_config.eos_token_id == ids[-1]


@pytest.mark.parametrize("family", MASKED, indirect=True)
def test_masking_has_the_rates_of_transformers_collator(family):
    task = family.task(texts=[PROSE], sequence_length=62)
    ours = task.batch(range(2000))
    originals = torch.where(ours["labels"] >= 0, ours["labels"], ours["input_ids"])[ours["attention_mask"].all(1)]
    theirs = transformers.DataCollatorForLanguageModeling(family.tokenizer, seed=0)(originals.tolist())

    def rates(batch):
        chosen = batch["labels"] >= 0
        shown, mask = batch["input_ids"][chosen], family.tokenizer.mask_token_id
        assert not torch.isin(batch["labels"], torch.tensor(family.tokenizer.all_special_ids)).any()
        return [each.float().mean().item() for each in (chosen, shown == mask, shown == batch["labels"][chosen])]

    assert rates(ours) == pytest.approx(rates(theirs), abs=0.015)


@pytest.mark.parametrize("family", ["albert"], indirect=True)
def test_a_pair_is_framed_as_the_tokenizer_frames_it(family):
    words = ["of", "the"]
    assert len(family.tokenizer(" ".join(words), add_special_tokens=False).input_ids) == 2
    task = family.task(texts=[" ".join(words)] * 20, task="albert")
    batch = task.batch(range(20))
    tokens = torch.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])
    for ids, segments, is_swapped in zip(tokens, batch["token_type_ids"], batch["order"], strict=True):
        wanted = family.tokenizer(*words[:: -1 if is_swapped else 1], return_token_type_ids=True)
        assert (ids.tolist(), segments.tolist()) == (wanted.input_ids, wanted.token_type_ids)
    assert set(batch["order"].tolist()) == {0, 1}
