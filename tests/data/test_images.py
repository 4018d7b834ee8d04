import gzip

import pytest
import torch

from hivetrain.errors import ConfigError
from tests.support.images import striped, write_idx
from tests.support.jobs import small_task


def image_task(folder, **changes):
    return small_task(
        folder / "run", **{"task": "image_classification", "model": None, "data": folder / "idx"} | changes
    )


def test_accuracy_is_measured_on_the_test_files(tmp_path):
    write_idx(tmp_path / "idx")
    task = image_task(tmp_path)
    model, (images, labels) = task.build_model(True), map(torch.from_numpy, striped(200, 1))
    right = (model(images).argmax(1) == labels).float().mean().item()
    assert task.evaluate(model, None)["accuracy"] == pytest.approx(right)
    assert torch.equal(task.batch(range(9))[0][4:], task.batch(range(4, 9))[0])


def test_without_test_files_a_twentieth_is_held_out(tmp_path):
    write_idx(tmp_path / "idx", ["train"])
    task = image_task(tmp_path)
    ((held_out, _),) = task._images.held_out(None, 100)
    assert (
        len(held_out) == 10
        and len(torch.cat([held_out, task.batch(range(3000))[0].unique(dim=0)]).unique(dim=0)) == 200
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "has no train-labels-idx1-ubyte"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "cut short"),
        (lambda path: path.write_bytes(gzip.decompress(path.read_bytes())[:-1]), "not a whole IDX file"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a whole IDX file"),
    ],
)
def test_a_spoilt_file_is_named(tmp_path, spoil, message):
    spoil(write_idx(tmp_path / "idx") / "train-labels-idx1-ubyte.gz")
    with pytest.raises(ConfigError, match=message) as caught:
        image_task(tmp_path)
    assert "train-labels" in str(caught.value)


def test_a_misspelt_size_is_named(tmp_path):
    write_idx(tmp_path / "idx")
    with pytest.raises(ConfigError, match="did you mean hidden_sizes"):
        image_task(tmp_path, model={"hidden_size": [8]})
