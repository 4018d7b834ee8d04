"""Real peers step as a few lines of plain arithmetic say that they should."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks.offline import commit_of, seal
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.strategies.base import MicroBatch
from tests.support.swarm import assert_identical, wait_until

# Two tiles, then a vector that fills part of a third chunk.
ROWS, COLUMNS, BIASES = 64, 128, 1000
VALUES = ROWS * COLUMNS + BIASES
RATE, BATCH = 0.1, 8
# Each peer's local steps in a round.
STEPS = (3, 1)
FRACTIONS = [steps / sum(STEPS) for steps in STEPS]


def noise(*seed):
    return torch.randn(VALUES, generator=torch.Generator().manual_seed(hash(seed) % 2**31))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def start(swarm, **settings):
    """A step moves a peer's weights a tenth of the way to a target that depends on the peer and its position."""
    for index in range(len(STEPS)):
        matrix, biases = noise(-1).split([ROWS * COLUMNS, BIASES])
        model = nn.ParameterList([matrix.view(ROWS, COLUMNS).clone(), biases.clone()])

        def loss(model, inputs, index=index):
            target = noise(index, swarm.trainers[index].opt.position // BATCH)
            return (torch.cat([parameter.flatten() for parameter in model]) - target).square().sum() / 2

        run = {"target_batch_size": BATCH * sum(STEPS), "compression": "none", **settings} if index == 0 else {}
        swarm.add(model, lambda model: torch.optim.SGD(model.parameters(), lr=RATE), loss=loss, **run)


def real_round(swarm):
    step = swarm.trainers[0].opt.global_step + 1
    for trainer, steps in zip(swarm.trainers, STEPS, strict=True):
        for _ in range(steps):
            trainer.micro_batch()
    for trainer in swarm.trainers:
        trainer.catch_up(step)
    assert_identical(swarm.trainers)
    return flat(swarm.trainers[0].opt._replica.strategy.shared)


def after_local_steps(weights, peer, round_index):
    for step in range(STEPS[peer]):
        weights = weights - RATE * (weights - noise(peer, round_index * STEPS[peer] + step))
    return weights


def weighted(vectors):
    return sum(fraction * vector for fraction, vector in zip(FRACTIONS, vectors, strict=True))


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_diloco_is_nesterov_on_the_mean_progress(swarm):
    start(swarm, strategy="diloco", outer_learning_rate=0.7, outer_momentum=0.9)
    shared, momentum = noise(-1), 0
    for index in range(3):
        mean = weighted([shared - after_local_steps(shared, peer, index) for peer in (0, 1)])
        momentum = 0.9 * momentum + mean
        shared = shared - 0.7 * (mean + 0.9 * momentum)
        assert_near(real_round(swarm), shared)
        assert_near(flat(swarm.trainers[1].model), shared)


def test_streaming_takes_the_fragments_in_turn_and_ends_with_them_all(swarm):
    start(swarm, strategy="diloco", fragments=3, outer_learning_rate=0.7, outer_momentum=0.5, max_steps=5)
    shared, momentum, local = noise(-1), torch.zeros(VALUES), [noise(-1), noise(-1)]
    for index in range(5):
        turn = torch.arange(VALUES).chunk(3)[index % 3] if index < 4 else torch.arange(VALUES)
        local = [after_local_steps(local[peer], peer, index) for peer in (0, 1)]
        mean = weighted([shared[turn] - weights[turn] for weights in local])
        momentum[turn] = 0.5 * momentum[turn] + mean
        shared[turn] -= 0.7 * (mean + 0.5 * momentum[turn])
        local[0][turn] = local[1][turn] = shared[turn]
        assert_near(real_round(swarm), shared)
        assert_near(flat(swarm.trainers[1].model), local[1])
        assert sum(part.size for part in swarm.trainers[0].opt.last_commit.parts) <= 4 * len(turn) + 8


def test_slices_average_fresh_positions_of_every_tensor_and_everything_in_a_dense_round(swarm):
    start(swarm, strategy="slices", slice_fraction=0.1, dense_interval=3)
    shared, local, seen = noise(-1), [noise(-1), noise(-1)], []
    for index in range(4):
        before, shared = shared, real_round(swarm)
        seen.append(picked := shared != before)
        local = [after_local_steps(local[peer], peer, index) for peer in (0, 1)]
        local[0][picked] = local[1][picked] = weighted(local)[picked]
        assert_near(shared[picked], local[0][picked])
        for trainer, weights in zip(swarm.trainers, local, strict=True):
            assert_near(flat(trainer.model), weights)
    counts = [[int(each.sum()) for each in picked.split([ROWS * COLUMNS, BIASES])] for picked in seen]
    assert counts == [[820, 100], [820, 100], [8192, 1000], [820, 100]]
    assert (seen[0] & seen[1]).sum() < 200
    # Values alone travel.
    assert [part.size for part in swarm.trainers[0].opt.last_commit.parts] == [4 * 920]


def chunks():
    matrix = torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS)
    return [matrix[:, :64].flatten(), matrix[:, 64:].flatten(), torch.arange(ROWS * COLUMNS, VALUES)]


def largest_in_four_levels(error, k):
    message = torch.zeros(VALUES)
    for chunk in chunks():
        # Magnitudes are compared without their last 12 bits, and the later wins a tie.
        kept = chunk[(error[chunk].abs().view(torch.int32) >> 12).argsort(stable=True)[-k:]]
        large = error[kept].abs() > error[kept].abs().mean()
        for level in range(4):
            members = kept[2 * (error[kept] > 0) + large == level]
            message[members] = error[members].mean().bfloat16().float()
    return message


@pytest.mark.parametrize("lookahead", [0, 0.5])
def test_sparse_feeds_back_its_error_and_divides_by_the_senders(swarm, lookahead):
    start(swarm, strategy="sparse", top_k=64, error_lookahead=lookahead)
    shared, errors = noise(-1), [torch.zeros(VALUES), torch.zeros(VALUES)]
    for index in range(3):
        messages = []
        for peer in (0, 1):
            begun = shared - lookahead * errors[peer]
            errors[peer] = 0.95 * errors[peer] + begun - after_local_steps(begun, peer, index)
            messages.append(largest_in_four_levels(errors[peer], 64))
            errors[peer] -= messages[peer]
        mean = (weighted(messages) / weighted([message != 0 for message in messages])).nan_to_num()
        # Peers with three quarters and a quarter of the samples count as 1.6 peers.
        mean *= 1.6 ** (-1 / 3)
        before, shared = shared, real_round(swarm)
        # The reducer rounds the mean to 64 levels.
        torch.testing.assert_close(before - shared, mean, rtol=0, atol=mean.abs().max() / 60)
        assert torch.equal(before != shared, mean != 0)


def error_of(trainer):
    error = torch.empty(VALUES)
    error[torch.cat(chunks())] = trainer.opt._replica.strategy.work.error
    return error


def test_sparse_keeps_the_entries_of_a_part_that_does_not_list_the_peer(swarm):
    start(swarm, strategy="sparse", top_k=64)
    reducer_service = [trainer.manager.allreduce.reducer_service for trainer in swarm.trainers]
    for each in reducer_service:
        each._is_sound = lambda peer, *_: peer == swarm.trainers[0].opt.peer_id
    real_round(swarm)
    listed, left_out = (noise(-1) - after_local_steps(noise(-1), peer, 0) for peer in (0, 1))
    assert_near(error_of(swarm.trainers[0]), listed - largest_in_four_levels(listed, 64))
    assert_near(error_of(swarm.trainers[1]), left_out)


def test_sparse_keeps_the_entries_that_the_reducer_has_no_room_for(swarm, monkeypatch):
    monkeypatch.setattr("hivetrain.config.strategy._MEAN_TOP_K_FACTOR", 1)
    start(swarm, strategy="sparse", top_k=64)
    moved = real_round(swarm) != noise(-1)
    assert moved.sum() == 3 * 64
    progress = noise(-1) - after_local_steps(noise(-1), 1, 0)
    assert_near(error_of(swarm.trainers[1]), progress - moved * largest_in_four_levels(progress, 64))


def test_a_share_of_the_steps_taken_during_an_exchange_joins_the_next_round(swarm):
    start(swarm, strategy="diloco", overlap=True, outer_learning_rate=1, outer_momentum=0)
    founder, member = swarm.trainers
    rounds = member.manager.allreduce
    encoded, held = rounds._encoded, []
    rounds._encoded = lambda *part: held.append(part)
    for trainer in (founder, founder, founder, member):
        trainer.micro_batch()
    wait_until(lambda: held and founder.manager.training.accumulator.sealed_round)
    founder.micro_batch()
    member.manager.peer.runtime.loop.call_soon_threadsafe(encoded, *held[0])
    founder.catch_up(1)
    sealed = [after_local_steps(noise(-1), peer, 0) for peer in (0, 1)]
    assert_near(flat(founder.model), weighted(sealed) - 0.6 * RATE * (sealed[0] - noise(0, 3)))


@pytest.mark.parametrize("seals_first", [False, True])
def test_late_progress_is_shrunk_alike_whether_the_commit_or_the_next_seal_comes_first(seals_first):
    settings = RunSettings(run_id="test", strategy="diloco", compression="none", overlap=True)
    replica = Replica(torch.optim.SGD([nn.Parameter(torch.zeros(VALUES))], lr=1), None, None)
    replica.follow(settings, trains=True)
    parts, head = [range(VALUES)], replica.head

    def step_and_seal(parent, before_sealing=lambda: None):
        replica.work.add([torch.ones(VALUES)], MicroBatch(1, 1, None), 0, settings)
        before_sealing()
        return seal(
            SimpleNamespace(head=head.model_copy(update={"step": parent}), work=replica.work), settings, parts, VALUES
        )

    def apply(payloads):
        replica.apply(commit_of(replica, settings, VALUES, payloads, "AB"), parts, [], leads=True, final=False)

    apply(step_and_seal(0))
    on_time = step_and_seal(1)
    late = step_and_seal(2) if seals_first else step_and_seal(2, lambda: apply(on_time))
    assert [torch.frombuffer(bytearray(each[0]), dtype=torch.float32)[0] for each in (on_time, late)] == pytest.approx(
        [1, 0.6]
    )


def test_a_local_step_is_clipped_and_may_span_micro_batches(swarm):
    start(swarm, strategy="diloco", local_batch_size=2 * BATCH, max_grad_norm=5)
    founder = swarm.trainers[0]
    founder.micro_batch()
    assert torch.equal(flat(founder.model), noise(-1))
    founder.micro_batch()
    gradient = noise(-1) - (noise(0, 0) + noise(0, 1)) / 2
    assert_near(flat(founder.model), noise(-1) - RATE * 5 * gradient / gradient.norm())
