"""With overlap, late gradients are computed a step ahead, and nothing else sees those weights."""

import copy
import threading

import pytest
import torch

from tests.support.swarm import assert_identical, loss_of, one_round, samples_of, wait_until

RATE = 0.5


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=RATE)


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


class Held:
    """Two peers have taken one step, and their second round is under way until `release`."""

    def __init__(self, swarm):
        self.founder = swarm.add(optimizer=sgd, overlap=True, compression="none", target_batch_size=24, max_steps=3)
        self.member = swarm.add(optimizer=sgd)
        self.start = flat(self.founder.model.parameters())
        one_round([self.founder, self.founder, self.member], swarm.trainers)
        self.first = flat(self.founder.model.parameters())
        may_end = threading.Event()
        self.release = may_end.set
        swarm.callback(self.release)
        self.member.manager.peer.runtime.reducer.submit(may_end.wait)
        for trainer in (self.founder, self.founder, self.member):
            trainer.micro_batch()
        wait_until(lambda: all(each.manager.inbox.awaited_step == 2 for each in swarm.trainers))
        # This one began before the round did.
        self.member.micro_batch()


@pytest.fixture
def held(swarm):
    return Held(swarm)


def test_a_late_gradient_is_computed_a_step_ahead_and_applied_to_the_real_weights(swarm, held):
    founder, member = swarm.trainers
    assert torch.equal(flat(member.model.parameters()), held.first + (held.first - held.start))
    ahead, position = copy.deepcopy(member.model), member.opt.position
    expected = flat(
        torch.autograd.grad(
            loss_of(ahead, samples_of(member.opt.peer_id, position, position + 8)), list(ahead.parameters())
        )
    )
    before = member.opt._replica.work.accumulator.flat.clone()
    member.micro_batch()
    torch.testing.assert_close(member.opt._replica.work.accumulator.flat, (before + expected) / 2)
    held.release()
    for trainer in swarm.trainers:
        trainer.catch_up(2)
    assert_identical(swarm.trainers)
    one_round([founder], swarm.trainers)
    assert_identical(swarm.trainers)
    assert not any(trainer.opt._replica.strategy.is_ahead for trainer in swarm.trainers)


def test_snapshots_fingerprints_and_saved_states_have_the_real_weights_and_so_has_a_closed_model(held):
    ours, leaders = held.member.opt._replica, held.founder.opt._replica
    leaders.look_ahead(False)
    assert ours.strategy.is_ahead and ours.fingerprint(bytes(32)) == leaders.fingerprint(bytes(32))
    assert torch.equal(flat(ours.snapshot()["weights"]), held.first)
    state = copy.deepcopy(held.member.opt.state_dict())
    assert torch.equal(flat(state["hivetrain"]["shared_weights"]), held.first)
    held.release()
    held.member.opt.close()
    assert torch.equal(flat(held.member.model.parameters()), held.first)
