"""Tensors that go to a file and back a piece at a time."""

import math
import tempfile

import pytest
import torch

from hivetrain.replica import stored_tensors
from hivetrain.replica.stored_tensors import StoredTensor, TensorFile, copy_into, has_nan, in_memory, is_finite

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TENSORS = {
    "plain": lambda: torch.randn(7, 9),
    "transposed": lambda: torch.randn(9, 1, 7).permute(2, 1, 0),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "gaps": lambda: torch.randn(60)[::2],
    "bf16": lambda: torch.randn(25).bfloat16(),
    "complex": lambda: torch.randn(25, dtype=torch.complex64).conj(),
    "bool": lambda: torch.randn(25) > 0,
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.zeros(0, 3),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(stored_tensors, "PIECE_VALUES", 8)


def stored(tensor):
    file = TensorFile(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    file.write_tensors(3, [tensor])
    return StoredTensor(file, 3, tensor.dtype, tuple(tensor.shape))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_comes_back_whatever_its_layout_and_no_piece_is_large(kind, device, monkeypatch):
    sizes, write, read_into = [0], TensorFile.write, TensorFile.read_into
    monkeypatch.setattr(TensorFile, "write", lambda *call: (sizes.append(call[2].nbytes), write(*call)))
    monkeypatch.setattr(TensorFile, "read_into", lambda *call: (sizes.append(call[2].nbytes), read_into(*call)))
    tensor = TENSORS[kind]()
    on_disk = stored(tensor.to(device))
    assert torch.equal(in_memory({"a": (on_disk,)}, device)["a"][0].cpu(), tensor)
    assert torch.equal(copy_into(torch.zeros_like(tensor, device=device), on_disk).cpu(), tensor)
    assert is_finite(on_disk) and is_finite(tensor.to(device))
    assert max(sizes) <= 8 * tensor.itemsize


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float8_e5m2, torch.complex64])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_bad_value_is_found_wherever_it_is(dtype, value, monkeypatch):
    monkeypatch.setattr(stored_tensors, "PIECE_VALUES", 70)
    for place in (0, 33, 69, 70, 99):
        tensor = torch.randn(100).index_fill_(0, torch.tensor(place), value).to(dtype)
        for each in (tensor, stored(tensor)):
            assert not is_finite(each)
            assert has_nan(each) == math.isnan(value)


def test_a_short_or_closed_file_is_an_error_and_not_zeros():
    on_disk = stored(torch.ones(4))
    with pytest.raises(OSError, match="ends too early"):
        in_memory(StoredTensor(on_disk.file, 4, torch.float32, (4,)))
    on_disk.file.close()
    with pytest.raises(OSError, match="closed"):
        in_memory(on_disk)
