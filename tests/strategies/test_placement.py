"""A strategy's result does not depend on where it keeps its copies, or on how it cuts them into blocks."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.offline import commit_of, seal
from hivetrain.compression import get_codec, memory
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.strategies import averaging, codec_for, partition_for, pieces, placement
from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm.allreduce import mean_device

SHAPES = [(192, 128), (77,), (64, 256), (5, 3, 7), (0, 64), ()]
PART_VALUES = 8192
STRATEGIES = {
    "gradients": {"strategy": "gradients", "max_grad_norm": 1},
    "diloco": {"strategy": "diloco", "compression": "int4", "outer_momentum": 0.5},
    "streaming": {"strategy": "diloco", "fragments": 3, "outer_momentum": 0.5},
    "sparse": {"strategy": "sparse"},
    "slices": {"strategy": "slices", "slice_fraction": 0.3},
}
every_strategy = pytest.mark.parametrize("options", STRATEGIES.values(), ids=STRATEGIES)


def trained(options, device, rounds=4):
    """One of two peers, each of which takes another micro-batch while its round is under way."""
    settings, random = RunSettings.parse({"run_id": "test", **options}), torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=random) for shape in SHAPES]
    replicas = [Replica(torch.optim.SGD([each.to(device, copy=True).requires_grad_() for each in weights], 0.5))]
    replicas.append(Replica(torch.optim.SGD([each.clone().requires_grad_() for each in weights], 0.5)))
    codec, parts = codec_for(settings), partition_for(settings, SHAPES).parts(PART_VALUES)

    def micro_batch(replica, held_weight):
        gradients = [torch.randn(master.shape, generator=random).to(master.device) for master in replica.masters]
        replica.strategy.work.add(gradients, MicroBatch(1, 1, None), held_weight, settings)

    for replica in replicas:
        replica.follow(settings, trains=True)
        micro_batch(replica, 0)
    for _ in range(rounds):
        sent = [seal(replica, settings, parts, PART_VALUES, name) for replica, name in zip(replicas, "AB", strict=True)]
        means = [codec.mean(inputs, [1, 1], len(part)) for *inputs, part in zip(*sent, parts, strict=True)]
        update = commit_of(replicas[0], settings, PART_VALUES, means, "AB")
        for replica in replicas:
            micro_batch(replica, 0)
            replica.apply(update, parts, replica.strategy.make_room(), leads=True, final=False)
    return replicas[0]


def state_of(replica):
    tensors = [*replica.masters, *replica.strategy.shared, *replica.outer_state.get("momentum", [])]
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


@every_strategy
def test_small_blocks_give_the_bits_that_whole_tensors_give(options, monkeypatch):
    whole = state_of(trained(options, "cpu"))
    monkeypatch.setattr(pieces, "CPU_BLOCK_VALUES", 1000)
    assert torch.equal(state_of(trained(options, "cpu")), whole)


@pytest.mark.cuda
@every_strategy
def test_a_card_that_is_short_of_room_keeps_its_copies_on_the_host_and_takes_the_same_steps(options, monkeypatch):
    monkeypatch.setattr(memory, "BATCH_VALUES", 2 * PART_VALUES)
    ample = trained(options, "cuda")
    monkeypatch.setattr(placement, "LARGEST_CARD_SHARE", 0)
    monkeypatch.setattr(placement, "LARGEST_CARD_SHARE_WITH_MEAN", 0)
    monkeypatch.setattr(placement, "LEAST_SHARE_TO_MOVE", 0)
    short = trained(options, "cuda")
    assert ample.strategy.shared[0].is_cuda
    assert short.strategy.shared[0].is_cuda == (options["strategy"] == "gradients")
    if options["strategy"] == "gradients":
        assert ample.work.accumulator.flat.is_cuda and short.work.accumulator.flat.is_cpu
    # The two processors may round a value differently, and so now and then choose another code.
    assert (state_of(short) - state_of(ample)).norm() < 1e-3 * state_of(ample).norm()
    short.load_training_state(short.training_state())
    assert all(each.device == short.strategy.shared[0].device for each in short.outer_state.get("momentum", []))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("room", "frozen", "has_stepped", "on_host"),
    [(22, 0, False, True), (30, 0, True, False), (1100, 250, False, False)],
)
def test_the_mean_leaves_only_a_card_that_it_would_help_to_fill(room, frozen, has_stepped, on_host, monkeypatch):
    values, before = 2**16, torch.cuda.memory_allocated()
    held = torch.zeros(frozen * values, device="cuda")
    weight = torch.zeros(values, device="cuda", requires_grad=True)
    replica = Replica(torch.optim.AdamW([weight]))
    if has_stepped:
        replica.descend([torch.ones_like(weight)])
    allocated = torch.cuda.memory_allocated
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: allocated(device) - before)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=room * values))
    replica.follow(RunSettings(run_id="test"), trains=True)
    assert held.is_cuda and replica.work.accumulator.flat.is_cpu == on_host


@pytest.mark.cuda
def test_with_an_offloaded_optimizer_nothing_leaves_the_card_between_local_steps():
    weight = torch.zeros(100, device="cuda", requires_grad=True)
    replica = Replica(torch.optim.SGD([weight], 1), offload=True)
    replica.follow(settings := RunSettings(run_id="test", strategy="diloco", local_batch_size=3), trains=True)
    for held_weight in range(3):
        assert not weight.any()
        replica.work.add([torch.full_like(weight, held_weight)], MicroBatch(1, 1, None), held_weight, settings)
        assert replica.work._accumulator.flat.is_cuda and replica.masters[0].is_cpu
    assert weight.tolist() == [-1] * 100


@pytest.mark.cuda
@pytest.mark.parametrize("clipping", ["extreme", "median", "centered"])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_reducer_clips_on_its_card_as_on_the_cpu_which_it_uses_if_the_card_is_full(clipping, has_room, monkeypatch):
    settings, codec, count = RunSettings(run_id="test", clipping=clipping), get_codec("int8"), 5000
    payloads = [codec.encode(torch.randn(count) * scale) for scale in (1, 1, 1e4, 1)]
    work, devices = (settings, codec, payloads, [1.0] * 4, [1.0] * 4, count), []

    def watched(*arguments):
        devices.append(arguments[len(work)].type if arguments[len(work) :] else "cpu")
        if devices[-1] == "cuda" and not has_room:
            torch.empty(2**42, device="cuda")
        return averaging.defended_mean(*arguments)

    monkeypatch.setattr(mean_device, "defended_mean", watched)
    ours, expected = mean_device.MeanDevice(torch.device("cuda")).mean(*work), averaging.defended_mean(*work)
    assert devices == (["cuda"] if has_room else ["cuda", "cpu"])
    assert ours.clipped == expected.clipped == (2,)
    codec.decode_parts([ours.payload, expected.payload], [count, count], means := torch.empty(2 * count))
    assert (means[:count] - means[count:]).norm() < 0.01 * means[count:].norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize(
    ("options", "trains"), [({}, True), ({}, False), ({"strategy": "diloco", "local_batch_size": 2}, True)]
)
def test_the_gradients_memory_is_used_again_unless_the_optimizer_has_kept_one(options, trains, keeps, device):
    settings = RunSettings.parse({"run_id": "test", "compression": "none", **options})
    weight = torch.zeros(100, device=device, requires_grad=True)
    optimizer, addresses, kept = torch.optim.SGD([weight], 1), set(), []

    def before_step(*_):
        addresses.add(weight.grad.data_ptr())
        kept.append(weight.grad if keeps else weight.grad.clone())

    optimizer.register_step_pre_hook(before_step)
    replica = Replica(optimizer)
    replica.follow(settings, trains)
    for value in (1.0, 2.0, 3.0):
        gradient = torch.full_like(weight, value)
        for held_weight in range(2 * trains):
            replica.strategy.work.add([gradient], MicroBatch(1, 1, None), held_weight, settings)
        update = commit_of(replica, settings, PART_VALUES, [codec_for(settings).encode(gradient)])
        replica.apply(update, [range(100)], replica.strategy.make_room(holds_work=False), leads=True, final=False)
    assert [each.unique().tolist() for each in kept] == [[1], [2], [3]]
    assert len(addresses) == (3 if keeps else 1)
