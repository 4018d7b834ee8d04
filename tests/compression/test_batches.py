"""A card works on many parts at once. The oracle is the CPU, which takes one part at a time."""

import pytest
import torch

from hivetrain.compression import BatchCoder, SparseCodec, get_codec, memory
from tests.support.simulated_cuda import is_simulated

CODECS = {name: get_codec(name) for name in ("none", "bf16", "fp16", "int8", "int4", "ternary")} | {
    "sparse": SparseCodec(64, 256)
}
every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def parts_of(values, part_values):
    return [range(start, min(start + part_values, values)) for start in range(0, values, part_values)]


def normal(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def decoded(codec, payload, count):
    codec.decode(payload, out := torch.empty(count))
    return out


@every_codec
@every_device
@pytest.mark.parametrize("counts", [[8192, 4096, 77], [4096, 4096], [100, 4097, 1]])
def test_parts_that_are_encoded_together_have_the_bytes_that_each_has_alone(codec, device, counts):
    values = normal(sum(counts)).to(device)
    payloads = codec.encode_parts(values, counts)
    assert list(map(bytes, payloads)) == [bytes(codec.encode(part)) for part in values.split(counts)]
    codec.decode_parts(payloads, counts, out := torch.empty_like(values))
    assert torch.equal(out.cpu(), torch.cat([decoded(codec, *each) for each in zip(payloads, counts, strict=True)]))


@every_codec
@every_device
def test_an_update_of_several_batches_comes_back_in_order(codec, device, monkeypatch):
    monkeypatch.setattr(memory, "BATCH_VALUES", 3 * 4096)
    values, parts = normal(30_000).to(device), parts_of(30_000, 4096)
    payloads = list(BatchCoder(codec, parts).encode_all(values, values.device))
    expected = torch.cat([decoded(codec, payload, len(part)) for payload, part in zip(payloads, parts, strict=True)])
    batches = [each.cpu().clone() for _, each in BatchCoder(codec, parts).decode_all(payloads, values.device)]
    assert len(batches) == (8 if device == "cpu" else 3)
    assert torch.equal(torch.cat(batches), expected)


@pytest.mark.cuda
@every_codec
def test_a_card_takes_the_norms_and_the_mean_that_the_cpu_takes(codec):
    count, weights = 20_001, [1, 2, 5]
    payloads = [codec.encode(normal(count, seed)) for seed in range(3)]
    on_cpu, on_card = (codec.load(payloads, count, torch.device(device)) for device in ("cpu", "cuda"))
    assert on_card.norms() == pytest.approx(on_cpu.norms(), rel=1e-5)
    assert max(on_cpu.norms()) <= on_cpu.norm_bound()
    codec.check_mean(mean := on_card.mean(weights), count)
    ours, expected = decoded(codec, mean, count), decoded(codec, on_cpu.mean(weights), count)
    # A value that lies between two codes may round either way.
    assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.cuda
@pytest.mark.skipif(not is_simulated(), reason="only the simulated card counts")
@every_codec
def test_the_host_waits_once_to_encode_many_parts_and_never_to_decode_them(codec):
    from tests.support.simulated_cuda.api import counts

    values, parts = normal(40 * 4096).cuda(), parts_of(40 * 4096, 4096)
    launches, waits = counts()
    payloads = list(BatchCoder(codec, parts).encode_all(values, values.device))
    assert counts()[0] - launches < 60 and counts()[1] - waits == 1
    assert len(list(BatchCoder(codec, parts).decode_all(payloads, values.device))) == 1
    assert counts()[1] - waits == 1
