"""Three ranks over gloo hold one replica in shards. Beside them, a whole replica gets the same gradients.

Each test runs this file as the ranks' script.
"""

import dataclasses
import os
import sys

import pytest
import torch
from torch_optimizer import Lamb

from benchmarks.offline import commit_of, seal
from hivetrain.config.run import RunSettings
from hivetrain.errors import LostRankError, ProtocolError
from hivetrain.protocol.commit import PartRecord, Update
from hivetrain.replica.fingerprint import distance
from hivetrain.replica.replica import Replica, disagreement
from hivetrain.replica.state_tree import copy_to_cpu, flatten
from hivetrain.replica.weights import Weights
from hivetrain.strategies import codec_for, partition_for
from hivetrain.strategies.base import MicroBatch, UnsendableError
from hivetrain.strategies.shards import WHOLE
from hivetrain.trainer.ranks import orders as orders_module
from hivetrain.trainer.ranks.orders import Orders
from hivetrain.trainer.ranks.process_groups import ProcessGroups, find_rank_info
from hivetrain.trainer.shards.rank_shards import RankShards
from hivetrain.trainer.shards.replica import ShardedReplica
from tests.support.ranks import rank_environments
from tests.support.simulated_cuda import is_simulated

RANKS, PART_VALUES = 3, 8192
DEVICE = "cpu"
# Shards of these end between tiles, inside one or inside the same one, and some have no rows at all.
SHAPES = [(192, 128), (77,), (448, 64), (64, 256), (5, 3, 7), (0, 64), (1, 9), (2,), (128, 192)]
RUNS = {
    "gradients": {"max_grad_norm": 1, "overlap": True},
    "diloco": {"strategy": "diloco", "compression": "int4", "outer_momentum": 0.5},
    "streaming": {"strategy": "diloco", "fragments": 3, "outer_momentum": 0.5},
    "sparse": {"strategy": "sparse", "outer_momentum": 0.5, "local_batch_size": 2},
    "slices": {"strategy": "slices", "slice_fraction": 0.3},
}


def noise(seed):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).to(DEVICE) for shape in SHAPES]


def rows_of(shards, tensors):
    spans = (shards.own_values(each.shape) for each in tensors)
    return [
        each.flatten()[span.start : span.stop].view(shards.own_shape(each.shape)).clone()
        for each, span in zip(tensors, spans, strict=True)
    ]


def set_gradients(weights, seed, scale=1.0):
    gradients = noise(seed) if weights.shards is WHOLE else rows_of(weights.shards, noise(seed))
    for parameter, gradient in zip(weights.workings, gradients, strict=True):
        parameter.grad = gradient * (scale if getattr(weights.shards, "index", 0) == 1 else 1)


def optimizer_of(kind, tensors):
    parameters = [torch.nn.Parameter(each) for each in tensors]
    # Powers of two make every product exact, so that no kernel's rounding depends on where a shard ends.
    return torch.optim.SGD(parameters, 0.5, momentum=0.5) if kind == "sgd" else Lamb(parameters, 0.1)


class Pair:
    """The two replicas take part in the same rounds, with another peer whose work is noise."""

    def __init__(self, sharded, orders, kind, **options):
        self.settings = RunSettings.parse({"run_id": "test", **options})
        self.sharded, self.whole, self.orders = sharded, Replica(optimizer_of(kind, noise(0))), orders
        self.both, self.seed = (self.sharded, self.whole), 0
        for replica in self.both:
            replica.follow(self.settings, trains=True)

    def micro_batches(self, count=2, scale=1.0):
        for held_weight in range(count):
            self.seed += 1
            self.orders.call(set_gradients, self.sharded, self.seed, scale)
            set_gradients(self.whole, self.seed)
            for replica in self.both:
                gradients = [parameter.grad for parameter in replica.workings]
                replica.work.add(gradients, MicroBatch(1, 1, None), held_weight, self.settings)

    def seal(self, dense=False):
        parts = partition_for(self.settings, SHAPES).for_round(dense).parts(PART_VALUES)
        return parts, [seal(replica, self.settings, parts, PART_VALUES, dense=dense) for replica in self.both]

    def play_round(self, dense=False, is_exact=True):
        parts, (ours, theirs) = self.seal(dense)
        assert not is_exact or list(map(bytes, ours)) == list(map(bytes, theirs))
        codec = codec_for(self.settings.in_dense_rounds if dense else self.settings)
        others = [codec.encode(torch.randn(len(part))) for part in parts]
        means = [codec.mean(inputs, [1, 1], len(part)) for *inputs, part in zip(theirs, others, parts, strict=True)]
        update = commit_of(self.whole, self.settings, PART_VALUES, means, "AB", dense)
        # The first part lacks this peer's work, which an error buffer takes back.
        records = (PartRecord(hash=bytes(32), absent=(0,)), *update.entry.commit.parts[1:])
        commit = update.entry.commit.model_copy(update={"parts": records})
        update = Update(dataclasses.replace(update.entry, commit=commit), update.payloads)
        for replica in self.both:
            replica.look_ahead(True)
        self.micro_batches()
        for replica in self.both:
            replica.apply(update, parts, replica.strategy.make_room(), leads=True, final=False)

    def compare(self, tolerance=0.0):
        exports = [Replica.snapshot, Replica.training_state]
        for export in exports + [lambda replica: replica.private_state()] * self.settings.steps_locally:
            (ours, our_tensors), (theirs, their_tensors) = (flatten(copy_to_cpu(export(each))) for each in self.both)
            assert ours == theirs
            torch.testing.assert_close(our_tensors, their_tensors, rtol=tolerance, atol=tolerance)
        ours, theirs = (replica.fingerprint(bytes(32)) for replica in self.both)
        assert (ours.structure, ours.sketches.keys()) == (theirs.structure, theirs.sketches.keys())
        assert max(distance(ours.sketches[kind], theirs.sketches[kind]) for kind in ours.sketches) < 1e-6 + tolerance
        assert self.sharded.blueprint() == self.whole.blueprint()


def check_rounds(sharded, orders, run):
    pair = Pair(sharded, orders, "sgd", **RUNS[run])
    pair.micro_batches()
    for _ in range(3):
        pair.play_round()
    # A round that makes no step.
    pair.seal()
    pair.micro_batches()
    pair.play_round()
    pair.play_round(dense=pair.settings.flushes_densely)
    pair.play_round()
    pair.compare()

    saved = copy_to_cpu(pair.whole.snapshot())
    private = copy_to_cpu(pair.whole.private_state()) if pair.settings.steps_locally else None
    pair.play_round()
    for replica in pair.both:
        replica.load_snapshot(copy_to_cpu(saved))
        if private:
            replica.load_optimizer_state(copy_to_cpu(private)["optimizer"])
            replica.restore_progress(private["unsent"], 1, has_sent=False)
    pair.compare()
    pair.micro_batches()
    pair.play_round()
    pair.compare()


def check_norms(sharded, orders, run):
    pair = Pair(sharded, orders, "lamb", **RUNS[run] | {"max_grad_norm": 1})
    pair.micro_batches()
    for _ in range(3):
        pair.play_round(is_exact=False)
    pair.compare(tolerance=1e-5)


def fail_on_one_rank(weights, waits_for_it):
    if weights.shards.index == 1:
        raise KeyError("on one rank")
    if waits_for_it:
        weights.shards.everywhere(True)


def check_faults(sharded, orders, run):
    pair = Pair(sharded, orders, "sgd", **RUNS[run])
    pair.micro_batches()
    pair.play_round()
    for wrong in ({"weights": noise(0)[::-1]}, {"weights": [each / 0 * 0 for each in noise(0)]}):
        with pytest.raises(ProtocolError):
            sharded.load_snapshot(pair.whole.snapshot() | wrong)
    with pytest.raises(ValueError, match="wrong shape"):
        sharded.load_optimizer_state({0: {"momentum_buffer": torch.zeros(193, 128)}})
    with pytest.raises(KeyError, match="on one rank"):
        orders.call(fail_on_one_rank, sharded, False)
    pair.compare()

    pair.micro_batches(scale=1e30)
    with pytest.raises(UnsendableError):
        pair.seal()
    assert sharded.has_finite_weights() and sharded.reset_nonfinite_weights()
    pair.micro_batches()
    pair.seal()
    with pytest.raises(LostRankError):
        orders.call(fail_on_one_rank, sharded, True)


def spoil_last_rank(weights):
    if weights.shards.channel.rank == RANKS - 1:
        weights.masters[0].data[0, 0] += 1


def check_copies(sharded, orders, run):
    pair = Pair(sharded, orders, "sgd", **RUNS[run])
    pair.compare()
    orders.call(spoil_last_rank, sharded)
    assert disagreement(*(replica.fingerprint(bytes(32)) for replica in pair.both)) == "weights"


def be_a_rank(check, run, device):
    global DEVICE
    DEVICE = device
    orders_module._SECONDS_AFTER_FAILING = 5
    groups = ProcessGroups(find_rank_info(), torch.device("cpu"))
    shards, orders = RankShards(groups.state, 1 if check == "check_copies" else RANKS), Orders(groups)
    optimizer = optimizer_of("lamb" if check == "check_norms" else "sgd", rows_of(shards, noise(0)))
    shards.shapes = dict(zip(optimizer.param_groups[0]["params"], SHAPES, strict=True))
    if groups.rank_info.rank:
        try:
            orders.obey(Weights(optimizer, shards=shards))
        except (LostRankError, KeyError):
            os._exit(1)
    else:
        globals()[check](ShardedReplica(optimizer, None, None, False, shards, orders), orders, run)
        print("checked", flush=True)
    os._exit(0)


def run_ranks(organiser, check, run, device="cpu"):
    words = __file__, check.__name__, run, device
    first, *_ = (organiser.command(*words, environment=each) for each in rank_environments(RANKS))
    assert first.wait() == 0 and "checked" in first.output


@pytest.mark.parametrize("run", RUNS)
def test_shards_send_the_bytes_and_reach_the_bits_of_a_whole_replica(organiser, run):
    run_ranks(organiser, check_rounds, run)


@pytest.mark.cuda
@pytest.mark.skipif(not is_simulated(), reason="a forked process may be unable to use a real card")
@pytest.mark.parametrize("run", ["gradients", "sparse"])
def test_they_do_so_on_cards_too(organiser, run):
    run_ranks(organiser, check_rounds, run, "cuda")


def test_a_fault_in_any_copy_of_the_shards_fails_the_fingerprint(organiser):
    run_ranks(organiser, check_copies, "gradients")


@pytest.mark.parametrize("run", ["gradients", "diloco"])
def test_clipping_and_lamb_take_the_norms_of_whole_tensors(organiser, run):
    run_ranks(organiser, check_norms, run)


def test_a_fault_on_one_rank_reaches_rank_0_and_leaves_none_waiting(organiser):
    run_ranks(organiser, check_faults, "diloco")


if __name__ == "__main__":
    # Orders travel by their module's name.
    from tests.trainer import test_shards

    test_shards.be_a_rank(*sys.argv[1:])
