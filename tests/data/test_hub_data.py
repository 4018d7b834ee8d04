import gzip
import io
import json
import random

import pytest
import torch
from PIL import Image

from hivetrain.config.data import DataSettings
from hivetrain.data.prepared import prepare_folder
from hivetrain.errors import ConfigError, HivetrainError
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


def epoch_of(folder, **settings):
    task = small_task(folder, **{"data": DATASET, "packing": False, "sequence_length": 32} | settings)
    return sorted(text_of(task.batch(range(task.dataset.samples))))


def test_an_epoch_has_every_row_once_however_unequal_the_files_and_row_groups(dataset_hub, tmp_path):
    groups = {"a": (900, 900), "b": (300, 7), "c": (1, 1), "d": (50, 20)}
    rows = {name: [f"{name}{number}\n" for number in range(count)] for name, (count, _) in groups.items()}
    files = {f"train-{name}.parquet": parquet({"text": rows[name]}, row_group_size=groups[name][1]) for name in rows}
    dataset_hub.commit(files | {"test.parquet": parquet({"text": ["held out"]})})
    assert epoch_of(tmp_path) == sorted(text for texts in rows.values() for text in texts)
    assert not list(tmp_path.rglob("*.parquet"))


def test_a_run_reads_no_more_than_it_can_train_on_and_a_restart_reads_nothing(
    dataset_hub, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("hivetrain.tasks.prepare._LEAST_HUB_TOKENS", 0)
    monkeypatch.setattr("hivetrain.data.tokens._CHARACTERS_AT_ONCE", 20_000)
    dataset_hub.commit(corpus_files())
    settings = small_settings(data=DATASET, shard_tokens=4096)
    first = load_task(*prepare_job(settings, tmp_path, run_samples=1000)).dataset
    assert first.samples >= 1000 and first.files == 1 == sum(map(bool, dataset_hub.sent.values()))
    sent = dataset_hub.sent.total()
    assert load_task(*prepare_job(settings, tmp_path, run_samples=10**6)).dataset == first
    assert dataset_hub.sent.total() == sent and "will repeat" in caplog.text


def test_a_run_can_keep_to_its_commit_when_the_branch_moves(dataset_hub, tmp_path):
    first = dataset_hub.commit(corpus_files("old", 2))
    _, files = prepare_job(small_settings(data=DATASET), tmp_path / "run")
    dataset_hub.commit(corpus_files("new", 2))
    assert (
        prepare_job(small_settings(data=f"hf://datasets/{DATASET}@{first}"), tmp_path / "run")[1].paths == files.paths
    )


def test_a_validation_split_is_what_is_held_out(dataset_hub, tmp_path):
    def lines(tag):
        return gzip.compress("".join(json.dumps({"Text": text}) + "\n" for text in documents(tag, 20)).encode())

    dataset_hub.commit({"train.jsonl.gz": lines("train"), "validation.jsonl.gz": lines("valid")})
    task = small_task(tmp_path, data=DATASET, packing=False)
    assert {bytes(tokens[:5].tolist()) for tokens in task._corpus.held_out(None)} == {b"valid"}
    assert {text[:5] for text in text_of(task.batch(range(20)))} == {"train"} and task.dataset.samples == 20


@pytest.fixture
def converted(dataset_hub):
    names = [
        "en/train/0000",
        "en/train/0001",
        "en/test/0000",
        "fr/train-part0/0000",
        "fr/train-part1/0000",
        "fr/test/0000",
    ]
    files = {f"{name}.parquet": parquet({"text": [name]}) for name in (*names, "de/partial-train/0000")}
    dataset_hub.branches["refs/convert/parquet"] = dataset_hub.commit(files)
    dataset_hub.commit({"loader.py": b""})
    return {"data_revision": "refs/convert/parquet"}


def test_the_hubs_conversion_gives_one_configuration_and_only_a_whole_one(converted, tmp_path):
    assert epoch_of(tmp_path, **converted, data_config="en") == ["en/train/0000\n", "en/train/0001\n"]
    assert epoch_of(tmp_path, **converted, data_config="fr") == ["fr/train-part0/0000\n", "fr/train-part1/0000\n"]
    with pytest.raises(ConfigError, match=r"\['de', 'en', 'fr'\]; name one as --data_config"):
        epoch_of(tmp_path, **converted)
    with pytest.raises(ConfigError, match="only the start"):
        epoch_of(tmp_path, **converted, data_config="de")


def test_a_hub_that_fails_leaves_no_prepared_folder_and_the_next_try_works(dataset_hub, tmp_path):
    dataset_hub.commit(corpus_files(count=2))
    dataset_hub.failures_left, dataset_hub.fails_after = 100, 1
    with pytest.raises(HivetrainError, match=f"cannot read '{DATASET}'"):
        prepare_folder(DataSettings(data=DATASET), tmp_path / "shards")
    dataset_hub.failures_left = 0
    assert prepare_folder(DataSettings(data=DATASET), tmp_path / "shards").dataset.files == 2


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


def test_trainers_get_the_text_from_the_run_and_never_ask_the_hub(dataset_hub, organiser):
    dataset_hub.commit(corpus_files(count=2))
    coordinator = organiser.coordinator(f"--data={DATASET}", "--max_steps=20", dataset_hub=dataset_hub.url)
    dataset_hub.authorizations.clear()
    trainer = organiser.trainer("a", dataset_hub=dataset_hub.url, environment={"HF_TOKEN": "hf_aVolunteersOwn"})
    assert (trainer.wait(), coordinator.wait()) == (0, 0)
    assert not dataset_hub.authorizations and organiser.metrics()[-1]["eval_loss"] < 4
