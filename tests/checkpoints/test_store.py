import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hivetrain.checkpoints import contents
from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.errors import CheckpointError, MismatchError
from hivetrain.replica.stored_tensors import in_memory
from tests.support.checkpoints import TOKENS, Training, full_disk, names_in


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "checkpoints", keep=2)


def reopened(store):
    return CheckpointStore(store.folder, keep=2)


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_opens_a_checkpoint(store, tied):
    training = Training(tied=tied)
    training.train_and_save(store, 7)

    model = AutoModelForCausalLM.from_pretrained(store.folder / "step-7")
    assert torch.equal(model(TOKENS).logits, training.model(TOKENS).logits)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert AutoTokenizer.from_pretrained(store.folder / "step-7").encode("cab") == [2, 0, 1]
    assert len({path.stat().st_mode for path in (store.folder / "step-7").iterdir()}) == 1


@pytest.mark.parametrize("tied", [False, True])
def test_resumed_training_is_bit_identical(store, tied):
    first, resumed = Training(seed=0, tied=tied), Training(seed=1, tied=tied)
    first.train_and_save(store, 1)

    state = in_memory(load_contents(reopened(store).newest(), resumed.model))
    resumed.optimizer.load_state_dict(state["optimizer"])
    resumed.scheduler.load_state_dict(state["scheduler"])
    for _ in range(2):
        first.train()
        resumed.train()
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_another_model_is_refused_by_its_first_difference(store):
    checkpoint = Training(width=16).save(store, 1)
    with pytest.raises(MismatchError, match=r"lm_head.weight is \(256, 16\) there and \(256, 32\) here"):
        load_contents(checkpoint, Training(width=32).model)


@pytest.mark.parametrize("place", ["weight", "optimizer value"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_value_is_never_saved(store, place, value):
    training = Training()
    training.train_and_save(store, 1)
    weight = training.model.lm_head.weight
    (weight.data if place == "weight" else training.optimizer.state[weight]["exp_avg"])[3, 3] = value

    with pytest.raises(CheckpointError, match=f"non-finite {place}"):
        training.save(store, 2)
    assert names_in(store.folder) == ["step-1"]


def test_keeps_the_last_and_the_best_across_a_restart(store):
    training = Training()
    for step, loss in [(5, None), (10, 1.0), (20, 3.0), (90, 2.0), (100, 2.5)]:
        training.save(store, step, loss)
        store.prune()
    assert names_in(store.folder) == ["step-10", "step-100", "step-90"]

    store = reopened(store)
    training.save(store, 110, 1.5)
    store.prune(spare={store.folder / "step-90"})
    assert names_in(store.folder) == ["step-10", "step-100", "step-110", "step-90"]
    training.save(store, 120, 0.5)
    store.prune()
    assert names_in(store.folder) == ["step-110", "step-120"]


def flip_a_bit(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "model.safetensors").write_bytes(content)


def edit_header(folder, **fields):
    header = folder / "checkpoint.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | fields))


def name_a_file_outside(folder):
    files = json.loads((folder / "checkpoint.json").read_text())["files"]
    edit_header(folder, files={"../step-1/config.json": files["config.json"]})


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        name_a_file_outside,
        lambda folder: (folder / "training_state.safetensors").write_bytes(b""),
        lambda folder: (folder / "tokenizer.json").unlink(),
        lambda folder: (folder / "checkpoint.json").unlink(),
        lambda folder: (folder / "checkpoint.json").write_text("[]"),
        lambda folder: shutil.copytree(folder.with_name("step-1"), folder, dirs_exist_ok=True),
    ],
)
def test_a_damaged_checkpoint_is_skipped_and_never_deleted(store, damage, caplog):
    training = Training()
    training.save(store, 1)
    damage(training.save(store, 2).folder)

    store = reopened(store)
    assert store.newest().progress.step == 1
    assert "step-2" in caplog.text
    for step in (3, 4, 5):
        training.save(store, step)
    store.prune()
    assert names_in(store.folder) == ["step-2", "step-4", "step-5"]


def test_reaching_a_damaged_step_again_moves_it_aside(store):
    training = Training()
    flip_a_bit(training.save(store, 2).folder)
    training.save(reopened(store), 2)
    assert names_in(store.folder) == ["replaced-step-2", "step-2"]
    assert reopened(store).newest().progress.step == 2


def test_a_newer_format_is_refused_and_not_skipped(store):
    training = Training()
    training.save(store, 1)
    edit_header(training.save(store, 2).folder, format_version=2)
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade hivetrain"):
        reopened(store).newest()


@pytest.mark.parametrize("room", [100, 20_000, 70_000], ids=["config", "weights", "optimizer"])
def test_a_full_disk_leaves_the_last_checkpoint_and_no_litter(store, room):
    training = Training()
    training.train_and_save(store, 1)
    with pytest.raises(CheckpointError, match=r"cannot write .*step-2"), full_disk(room):
        training.save(store, 2)

    assert names_in(store.folder) == ["step-1"]
    assert reopened(store).newest().progress.step == 1
    assert training.save(store, 3) == reopened(store).newest()


def test_a_kill_in_mid_write_leaves_the_last_checkpoint(store, tmp_path, monkeypatch):
    training = Training()
    training.save(store, 1)
    killed = CheckpointStore(tmp_path / "as-a-kill-leaves-it", keep=2)
    with monkeypatch.context() as patch:
        patch.setattr(contents, "save_tensors", lambda *_: shutil.copytree(store.folder, killed.folder))
        training.save(store, 2)

    assert names_in(killed.folder) == [".partial", "step-1"]
    assert killed.newest().progress.step == 1
    training.save(killed, 2)
    assert names_in(killed.folder) == ["step-1", "step-2"]


def steps_in(store):
    return [checkpoint.progress.step for checkpoint in store.whole()]


@pytest.fixture
def elsewhere(tmp_path):
    return Training(seed=1).save(CheckpointStore(tmp_path / "elsewhere", keep=1), 2, commit_hash="other")


def test_an_adopted_checkpoint_is_a_copy_of_the_listed_files_made_once(store, elsewhere):
    (elsewhere.folder / "notes.txt").write_text("not the checkpoint's")
    adopted = store.adopt(elsewhere)
    assert store.adopt(elsewhere) == reopened(store).adopt(adopted) == adopted
    shutil.rmtree(elsewhere.folder)

    assert names_in(store.folder) == ["step-2"]
    assert names_in(adopted.folder) == sorted(elsewhere.file_names)
    assert reopened(store).newest() == store.newest() == adopted
    assert adopted.header == elsewhere.header


def test_adopting_keeps_another_checkpoint_of_that_step_aside(store, elsewhere):
    own = Training().save(store, 2)
    store.adopt(elsewhere)
    assert store.newest().header == elsewhere.header
    assert open_checkpoint(store.folder / "replaced-step-2").header == own.header


@pytest.mark.parametrize("change", [flip_a_bit, shutil.rmtree])
def test_a_source_that_has_changed_is_not_adopted(store, elsewhere, change):
    own = Training().save(store, 2)
    change(elsewhere.folder)
    with pytest.raises(CheckpointError, match="changed while it was copied"):
        store.adopt(elsewhere)
    assert (names_in(store.folder), reopened(store).newest()) == (["step-2"], own)


def test_adopting_onto_a_full_disk_leaves_no_litter(store, elsewhere):
    with pytest.raises(CheckpointError, match=r"cannot write .*step-2"), full_disk(20_000):
        store.adopt(elsewhere)
    assert names_in(store.folder) == []


def test_an_abandoned_history_is_not_loaded_pruned_or_counted_as_the_best(store):
    training = Training()
    *_, abandoned = [training.save(store, step, loss) for step, loss in [(1, 2.0), (2, 3.0), (10, 0.1)]]
    assert steps_in(store) == [10, 2, 1]
    store.set_aside(abandoned)
    assert steps_in(store) == steps_in(reopened(store)) == [2, 1]

    training.save(store, 3, 4.0)
    again = training.save(store, 10, 5.0, commit_hash="again")
    store.set_aside(abandoned)
    store.prune()
    assert store.newest() == again
    assert names_in(store.folder) == ["replaced-step-10", "step-1", "step-10", "step-3"]

    store.set_aside(again)
    assert open_checkpoint(store.folder / "replaced-step-10").header == abandoned.header
    assert open_checkpoint(store.folder / "replaced-step-10.2").header == again.header
    assert store.newest().progress.step == 3
