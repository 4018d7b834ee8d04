import gzip
import io
import json
import random

import pytest
import torch
from PIL import Image

from hivetrain.config.data import DataSettings
from hivetrain.data.prepared import prepare_folder
from hivetrain.errors import ConfigError, NetworkError
from hivetrain.tasks import load_task, prepare_job
from tests.support.dataset_hub import DATASET, parquet
from tests.support.images import striped
from tests.support.jobs import small_settings, small_task


def documents(tag, count=200):
    """They do not compress, so that bytes sent tell how much was read."""
    return [f"{tag} {number} {random.Random(f'{tag}{number}').randbytes(500).hex()}" for number in range(count)]


def corpus_files(tag="train", count=6, rows=200):
    tables = ({"text": documents(f"{tag}{n}", rows), "html": documents("other", rows)} for n in range(count))
    return {
        f"data/train-{n:05}-of-{count:05}.parquet": parquet(t, row_group_size=rows // 20) for n, t in enumerate(tables)
    }


def text_of(batch):
    return [bytes(row[row >= 0].tolist()).decode() for row in batch]


def test_only_the_pages_that_are_used_are_downloaded(dataset_hub, tmp_path):
    dataset_hub.commit(files := corpus_files(count=3, rows=3000))
    task = small_task(tmp_path, data=DATASET, packing=False)
    sent_to_start, whole = dataset_hub.sent.total(), sum(map(len, files.values()))
    texts = text_of(task.batch("a", 0, 16))
    assert len(set(texts)) == 16 and all(text.startswith("train") for text in texts)
    assert sent_to_start < whole / 10 and dataset_hub.sent.total() - sent_to_start < whole / 15
    sent = dataset_hub.sent.total()
    assert text_of(load_task(task.job.model_dump(), task.files).batch("a", 4, 8)) == texts[4:12]
    assert dataset_hub.sent.total() == sent


def test_a_run_keeps_to_its_commit_when_the_branch_moves(dataset_hub, tmp_path):
    first = dataset_hub.commit(corpus_files("old", 2))
    job, files = prepare_job(small_settings(data=DATASET, packing=False), tmp_path / "run")
    dataset_hub.commit(corpus_files("new", 2))
    assert {text[:3] for text in text_of(load_task(job, files).batch("a", 0, 8))} == {"old"}
    pinned = prepare_job(small_settings(data=f"hf://datasets/{DATASET}@{first}", packing=False), tmp_path / "run")[1]
    assert pinned.paths == files.paths


def test_a_validation_split_is_what_is_held_out(dataset_hub, tmp_path):
    def lines(tag):
        return gzip.compress("".join(json.dumps({"Text": text}) + "\n" for text in documents(tag, 20)).encode())

    dataset_hub.commit({"train.jsonl.gz": lines("train"), "validation.jsonl.gz": lines("valid")})
    task = small_task(tmp_path, data=DATASET, packing=False)
    assert [text[:5] for text in text_of(task.any_batch()) + text_of(task.batch("a", 0, 1))] == ["valid", "train"]


def test_without_one_nobody_trains_on_what_is_held_out(dataset_hub, tmp_path):
    """The first file has fewer pages than the second, so its first page is read again."""
    tables = {"train-0.parquet": documents("a", 20), "train-1.parquet": documents("b", 30)}
    dataset_hub.commit({name: parquet({"text": texts}, row_group_size=10) for name, texts in tables.items()})
    task = small_task(tmp_path, data=DATASET, packing=False)
    trained_on = set(text_of(task.batch("a", 0, 200)))
    assert text_of(task.any_batch())[0] not in trained_on and len(trained_on) > 35


def test_a_failing_hub_is_asked_again_until_patience_ends(dataset_hub, tmp_path):
    dataset_hub.commit(corpus_files(count=1))
    task = small_task(tmp_path, data=DATASET)
    dataset_hub.failures_left = 1
    assert task.batch("a", 0, 1).shape == (1, 17) and not dataset_hub.failures_left
    dataset_hub.failures_left, task.files.patience = 100, 0
    with pytest.raises(NetworkError, match=f"cannot read '{DATASET}'"):
        task.batch("b", 0, 4)


@pytest.mark.parametrize("name", ["train.jsonl.gz", "train.parquet"])
def test_preparing_goes_on_after_a_failure_in_mid_file(dataset_hub, tmp_path, monkeypatch, name):
    texts = documents("train", 3000)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    dataset_hub.commit({name: gzip.compress(lines) if "gz" in name else parquet({"text": texts}, row_group_size=500)})
    monkeypatch.setattr("hivetrain.data.hub._STREAM_BLOCK_BYTES", 100_000)
    dataset_hub.failures_left, dataset_hub.fails_after = 1, 1_000_000
    index = prepare_folder(DataSettings(data=DATASET), tmp_path / "shards")
    assert index.training_tokens + index.held_out_tokens == sum(len(text) + 1 for text in texts)
    assert not dataset_hub.failures_left


def test_a_file_that_is_too_large_for_a_page_is_refused(dataset_hub, tmp_path, monkeypatch):
    dataset_hub.commit({"train.txt": b"bees " * 1000})
    monkeypatch.setattr("hivetrain.data.hub._LARGEST_WHOLE_FILE", 4000)
    with pytest.raises(ConfigError, match="refs/convert/parquet"):
        small_task(tmp_path, data=DATASET)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": "owner/nothing"}, "cannot read 'owner/nothing' on the Hub"),
        ({"data_revision": "v2"}, "--data_revision"),
        ({"data_split": "dev"}, "has no split 'dev'"),
        ({"data_config": "french"}, "french"),
        ({"text_column": "body"}, "no column 'body'"),
    ],
)
def test_a_wrong_name_is_named(dataset_hub, tmp_path, changes, message):
    dataset_hub.commit(corpus_files(count=1))
    with pytest.raises(ConfigError, match=message):
        small_task(tmp_path, **{"data": DATASET} | changes)


def test_images_come_by_their_hub_name_in_mnists_layout(dataset_hub, tmp_path):
    def split(seed):
        images, labels = striped(30, seed)
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            Image.fromarray(image).save(file, "png")
        return parquet(
            {"image": [{"bytes": f.getvalue(), "path": "x.png"} for f in files], "label": labels.astype(int)}
        )

    card = """---
configs: [{config_name: mnist, default: true, data_files: [{split: train, path: mnist/train-*}, {split: test, path: mnist/test-*}]}]
dataset_info:
  config_name: mnist
  features: [{name: image, dtype: image}, {name: label, dtype: {class_label: {names: {'0': a, '1': b, '2': c}}}}]
---
"""  # noqa: E501
    dataset_hub.commit(
        {"README.md": card.encode(), "mnist/train-0.parquet": split(0), "mnist/test-0.parquet": split(1)}
    )
    task = small_task(tmp_path, task="image_classification", model=None, data=DATASET)
    ((images, labels),) = task._images.held_out(None, 100)
    assert torch.equal(images, torch.from_numpy(striped(30, 1)[0])) and labels.tolist() == striped(30, 1)[1].tolist()


def test_trainers_read_pages_themselves_and_without_their_login(dataset_hub, organiser):
    dataset_hub.commit(corpus_files(count=2))
    coordinator = organiser.coordinator(f"--data={DATASET}", "--max_steps=20", dataset_hub=dataset_hub.url)
    dataset_hub.authorizations.clear()
    trainer = organiser.trainer("a", dataset_hub=dataset_hub.url, environment={"HF_TOKEN": "hf_aVolunteersOwn"})
    assert (trainer.wait(), coordinator.wait()) == (0, 0)
    assert dataset_hub.authorizations == {None}
    assert len(list((organiser.root / "a" / "downloads").glob("*.page"))) >= 4
    assert organiser.metrics()[-1]["eval_loss"] < 4
