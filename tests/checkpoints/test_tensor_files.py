"""Files that are written and read a piece at a time are ordinary safetensors files."""

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from hivetrain.checkpoints import tensor_files
from hivetrain.checkpoints.tensor_files import open_tensors, save_tensors
from hivetrain.errors import CheckpointError
from hivetrain.replica.stored_tensors import in_memory


def bytes_of(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8).tolist() if tensor.numel() else []


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert bytes_of(found[name]) == bytes_of(tensor)


@pytest.fixture
def tensors():
    typed = {name: torch.randint(2, (3, 8)).byte().view(dtype) for name, dtype in tensor_files._DTYPES.items()}
    return typed | {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "matrix": torch.randn(3, 5)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_library_reads_what_is_saved_even_if_it_was_tied_or_strided(tmp_path, tensors, device):
    tensors["matrix"] = tensors["matrix"].to(device)
    tensors |= {"tied": tensors["matrix"], "transposed": tensors["matrix"].T}
    save_tensors(tensors, path := tmp_path / "file", {"version": "1"})
    assert_same(load_file(path), tensors)
    assert path.stat().st_mode & 0o777 == 0o600
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"version": "1"}


def test_what_the_library_saved_is_read_even_after_it_is_pruned(tmp_path, tensors):
    save_file(tensors, path := tmp_path / "file", {"version": "1"})
    stored, metadata = open_tensors(path)
    path.unlink()
    assert_same(in_memory(stored), tensors)
    assert metadata == {"version": "1"}


def test_a_short_file_and_an_unknown_dtype_are_refused(tmp_path, tensors):
    save_tensors(tensors, path := tmp_path / "file")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SafetensorError):
        open_tensors(path)
    with pytest.raises(CheckpointError, match="wide cannot be saved"):
        save_tensors({"wide": torch.zeros(1, dtype=torch.complex128)}, path)
