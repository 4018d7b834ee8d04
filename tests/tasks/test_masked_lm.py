import pytest
import torch

from hivetrain.errors import ConfigError
from tests.support.jobs import SMALL_ALBERT, SMALL_BERT, SMALL_LLAMA, SMALL_XLM, small_task

ALPHABET = bytes(range(48, 123))


def originals(batch):
    return torch.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])


def test_it_masks_fifteen_percent_as_bert_does_and_the_same_again(tmp_path):
    task = small_task(tmp_path, task="masked_lm", model=SMALL_BERT, sequence_length=102)
    batch, tokenizer = task.batch(range(400)), task.tokenizer
    chosen = batch["labels"] >= 0
    assert set(chosen.sum(1).tolist()) == {15} and not chosen[:, [0, -1]].any() and chosen[:, 1:-1].any(0).all()
    assert batch["input_ids"][:, [0, -1]].unique(dim=0).tolist() == [[tokenizer.cls_token_id, tokenizer.sep_token_id]]
    shown = batch["input_ids"][chosen]
    masked, kept = (shown == tokenizer.mask_token_id).float().mean(), (shown == batch["labels"][chosen]).float().mean()
    assert (masked, kept) == pytest.approx((0.8, 0.1), abs=0.02)
    assert torch.equal(task.batch(range(7, 10))["input_ids"], batch["input_ids"][7:10])


@pytest.mark.parametrize("model", [SMALL_BERT, SMALL_XLM], ids=["bert", "xlm"])
def test_the_loss_is_the_one_that_transformers_computes(tmp_path, model):
    task = small_task(tmp_path, task="masked_lm", model=model)
    model, batch = task.build_model(True).eval(), task.batch(range(3))
    torch.testing.assert_close(task.loss(model, batch)[0], model(**batch).loss)


@pytest.mark.parametrize(
    ("name", "model"), [("masked_lm", SMALL_BERT), ("masked_lm", SMALL_XLM), ("albert", SMALL_ALBERT)]
)
def test_the_weighted_mean_does_not_depend_on_padding_or_on_micro_batches(tmp_path, name, model):
    (tmp_path / "lines.txt").write_text("".join("b" + "z" * (number % 40) + "\n" for number in range(300)))
    data = {"data": tmp_path / "lines.txt", "split_text": "lines", "packing": False, "sequence_length": 32}
    task = small_task(tmp_path, task=name, model=model, **data)
    model = task.build_model(True).eval()
    loss, weight = task.loss(model, task.batch(range(12)))
    alone = [task.loss(model, task.batch(range(index, index + 1))) for index in range(12)]
    assert weight == sum(count for _, count in alone) and len({int(count) for _, count in alone}) > 1
    torch.testing.assert_close(loss * weight, sum(each * count for each, count in alone))


def test_albert_swaps_half_of_its_pairs_and_says_which(tmp_path):
    (tmp_path / "lines.txt").write_bytes((ALPHABET + b"\n") * 100)
    task = small_task(tmp_path, task="albert", model=SMALL_ALBERT, data=tmp_path / "lines.txt", split_text="lines")
    batch = task.batch(range(200))
    for tokens, segments, is_swapped in zip(originals(batch), batch["token_type_ids"], batch["order"], strict=True):
        first, second = (bytes(tokens[(segments == side) & (tokens < 256)].tolist()) for side in (0, 1))
        assert first and second and (second + first if is_swapped else first + second) in ALPHABET + b"\n"
    assert 70 < batch["order"].sum() < 130


def test_a_documents_end_does_not_give_the_order_away(tmp_path, pretrained):
    (tmp_path / "lines.txt").write_text("Bees dance\n" * 200)
    data = {"data": tmp_path / "lines.txt", "split_text": "lines", "tokenizer": str(pretrained)}
    task = small_task(tmp_path / "run", task="albert", model=SMALL_ALBERT, **data)
    assert task.tokenizer.eos_token_id not in originals(task.batch(range(50)))


def test_alberts_loss_is_the_one_that_transformers_computes(tmp_path):
    task = small_task(tmp_path, task="albert", model=SMALL_ALBERT)
    model, batch = task.build_model(True).eval(), task.batch(range(3))
    loss, _ = task.loss(model, batch)
    torch.testing.assert_close(loss, model(sentence_order_label=batch.pop("order"), **batch).loss)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "masked_lm", "model": SMALL_LLAMA}, "no masked language model of type 'llama'; choose another"),
        ({"task": "albert", "model": SMALL_BERT}, "no model of sentence order of type 'bert'"),
        ({"task": "masked_lm", "model": SMALL_XLM | {"causal": True}}, "cannot see the tokens after"),
        (
            {"task": "masked_lm", "model": SMALL_LLAMA | {"model_type": "roberta"}, "sequence_length": 256},
            "only 254 pos",
        ),
        ({"task": "masked_lm", "model": SMALL_BERT, "packing": False}, "pass --split_text"),
        ({"task": "albert", "model": SMALL_ALBERT, "sequence_length": 4}, "at least 5"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        small_task(tmp_path, **changes).build_model(True)
