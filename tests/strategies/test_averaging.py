import pytest
import torch

from hivetrain.compression import MAX_MAGNITUDE
from hivetrain.config.run import RunSettings
from hivetrain.strategies import codec_for
from hivetrain.strategies.averaging import defended_mean

COUNT = 8192 + 77
CODECS = [{"compression": name} for name in ("none", "bf16", "fp16", "int8", "int4", "ternary")] + [
    {"strategy": "sparse"}
]
each_codec = pytest.mark.parametrize("codec", CODECS, ids=lambda settings: next(iter(settings.values())))
each_rule = pytest.mark.parametrize("clipping", ["median", "centered"])


def gradients(batches, signal=0.3):
    """Means over batches of these sizes, of samples that share a direction."""
    draw = torch.Generator().manual_seed(0)
    shared = signal * torch.randn(COUNT, generator=draw)
    return [shared + torch.randn(COUNT, generator=draw) / size**0.5 for size in batches]


def average(values, weights=None, trust=None, **settings):
    run = RunSettings(run_id="x", **{"clip_factor": 3, **settings})
    codec, weights = codec_for(run), weights or [1] * len(values)
    payloads = [codec.encode(each) for each in values]
    mean = defended_mean(run, codec, payloads, weights, trust or [1] * len(values), COUNT)
    codec.check_mean(mean.payload, COUNT)
    codec.decode(mean.payload, result := torch.empty(COUNT))
    return result, mean.clipped


@each_codec
def test_a_payloads_norm_is_that_of_its_values(codec):
    coder = codec_for(RunSettings(run_id="x", **codec))
    for size in (1e-12, 1, MAX_MAGNITUDE / 10):
        coder.decode(payload := coder.encode(size * gradients([1])[0]), values := torch.empty(COUNT))
        assert coder.norm(payload, COUNT) == pytest.approx(float(values.double().norm()), rel=1e-4)


@each_rule
@pytest.mark.parametrize("batches", [[8] * 5, [256, 256, 256, 1], [1, 1, 1, 16]])
def test_honest_batches_of_any_size_are_left_alone_to_the_bit(clipping, batches):
    values = gradients(batches, signal=0.01)
    result, clipped = average(values, batches, clipping=clipping)
    assert clipped == () and torch.equal(result, average(values, batches, clipping="none")[0])


@each_rule
def test_many_local_steps_and_parts_without_gradients_are_left_alone(clipping):
    *slow, fast = gradients([1] * 4)
    assert average([*slow, 8 * fast], [1, 1, 1, 16], strategy="diloco", clipping=clipping)[1] == ()
    result, clipped = average([fast, *[0 * fast] * 3], clipping=clipping, compression="none")
    assert clipped == () and torch.allclose(result, fast / 4)
    assert average([*slow, *[0 * fast] * 4], clipping=clipping)[1] == ()


@each_codec
@each_rule
@pytest.mark.parametrize("size", [100, MAX_MAGNITUDE / 10])
def test_a_huge_part_moves_the_mean_no_further_than_a_few_honest_ones(codec, clipping, size):
    *honest, bad = gradients([4] * 5)
    result, clipped = average([*honest, size * bad], clipping=clipping, **codec)
    assert clipped == (4,) and result.norm() < 4 * average(honest, **codec)[0].norm()
    assert average([*honest, size * bad], clipping="none", **codec)[0].norm() > 10 * result.norm()


def test_centered_clipping_also_holds_back_a_flipped_sign_which_has_an_honest_norm():
    *honest, first, second = gradients([400] * 8, signal=1)
    truth, values = torch.stack(honest).mean(0), [*honest, -first, -second]
    (by_median, unnoticed), (centered, noticed) = (average(values, clipping=rule) for rule in ("median", "centered"))
    assert (unnoticed, noticed) == ((), (6, 7))
    assert (centered - truth).norm() < 0.3 * (by_median - truth).norm()


@pytest.mark.parametrize(("honest", "share"), [(3, 2 / 5), (1, 4 / 5)])
def test_no_claim_buys_more_than_the_cap(honest, share):
    ones = torch.ones(COUNT)
    result, _ = average([ones] * honest + [-ones], [1] * honest + [1e15], max_peer_weight=2, compression="none")
    assert float(result[0]) == pytest.approx(1 - 2 * share)


@pytest.mark.parametrize("strategy", ["gradients", "sparse"])
def test_a_distrusted_peer_all_but_drops_out(strategy):
    *honest, bad = gradients([4] * 4)
    alone = average(honest, strategy=strategy)[0]
    errors = [
        (average([*honest, -bad], trust=[1, 1, 1, own], strategy=strategy)[0] - alone).norm() for own in (0.01, 1)
    ]
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.parametrize("strategy", ["gradients", "diloco"])
def test_a_weightless_decoy_neither_spoils_the_mean_nor_shields_another(strategy):
    *honest, flipped, decoy = gradients([400] * 8, signal=1)
    values, weights = [*honest, -flipped, 1000 * decoy], [1] * 6 + [2, 5e-324]
    result, clipped = average(values, weights, clipping="centered", clip_factor=4, strategy=strategy)
    assert 6 in clipped and float(result @ honest[0]) > 0.8 * float(honest[0] @ honest[0])
