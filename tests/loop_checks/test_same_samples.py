import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

import hivetrain
from hivetrain.errors import ConfigError
from hivetrain.loop_checks.first_samples import FirstSamples
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.sample_hashes import SampleHashes
from tests.support.swarm import LOOPBACK, wait_until

POINTS = torch.randn(4096, 4, generator=torch.Generator().manual_seed(0))


class Loop:
    """Its batches depend on `first` alone, as those of a seeded script do."""

    def __init__(self, swarm, founder=None, first=0, size=8, gives_model=True, target=10**6, **settings):
        self.model, self.batches = nn.Linear(4, 1), itertools.cycle(POINTS.roll(-first, 0).split(size))
        settings |= {"initial_peers": founder.opt.addresses} if founder else {"target_batch_size": target}
        settings |= {"run_id": "own", "host_maddrs": LOOPBACK, "model": self.model if gives_model else None}
        inner = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.opt = swarm.enter_context(hivetrain.CollaborativeOptimizer(inner, batch_size_per_step=size, **settings))

    def train(self, micro_batches=4):
        for batch in itertools.islice(self.batches, micro_batches):
            (self.model(batch) - 1).square().mean().backward()
            self.opt.step()

    def train_until_answered(self):
        wait_until(lambda: self.train(1) or self.opt._checks._same_samples._answered_by)


def test_a_late_joiner_that_repeats_the_leaders_samples_is_refused_whatever_its_batch_size(swarm):
    founder = Loop(swarm, target=32)
    founder.train(12)
    with pytest.raises(ConfigError, match="same samples as the leader"):
        Loop(swarm, founder, size=5).train_until_answered()


def test_it_is_the_joiner_that_is_refused_even_if_it_drew_them_first(swarm):
    founder = Loop(swarm)
    joiner = Loop(swarm, founder)
    joiner.train()
    wait_until(lambda: joiner.opt._checks._same_samples._question[1].done())
    founder.train(8)
    with pytest.raises(ConfigError, match="same samples as the leader"):
        joiner.train_until_answered()


def test_another_members_word_is_only_a_warning_and_a_restart_is_nothing(swarm, caplog, tmp_path):
    founder = Loop(swarm)
    founder.train()
    for _ in range(2):
        first = Loop(swarm, founder, first=100, identity_path=tmp_path / "key")
        first.train_until_answered()
        first.opt.close()
    assert "same samples" not in caplog.text
    Loop(swarm, founder, first=100).train_until_answered()
    assert f"same samples as {first.opt.peer_id}" in caplog.text


def test_without_the_model_equal_gradients_give_a_warning(swarm, caplog):
    founder = Loop(swarm, gives_model=False)
    founder.train()
    Loop(swarm, founder, gives_model=False).train_until_answered()
    assert f"same samples as {founder.opt.peer_id}" in caplog.text


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)


def hashes_of(batches, model=None):
    model = model or Parts()
    first = FirstSamples(model, list(model.parameters()))
    for batch in itertools.cycle(batches):
        with torch.no_grad():
            model.layer(POINTS[-64:])
        model.layer(input=batch).sum().backward()
        first.add_micro_batch(b"salt")
        if first.hashes is not None:
            assert not model.layer._forward_pre_hooks
            return first.hashes


def test_hashes_follow_the_samples_and_not_the_weights_or_an_evaluation():
    assert hashes_of(POINTS.split(8)) == hashes_of(POINTS.split(8)) != hashes_of(POINTS[1:].split(8))


@pytest.mark.parametrize("batches", [[POINTS], [torch.ones(8, 4)], POINTS[:12].split(2), POINTS[:96].split(32)])
def test_constant_inputs_and_tiny_data_sets_are_not_compared(batches):
    assert hashes_of(batches) == ()


def test_a_warm_up_or_a_beginning_that_all_batches_share_is_not_taken_for_the_same_samples():
    warm_up, lengths = POINTS[-64:], [20, 21, 22, 23, 24]
    assert hashes_of([warm_up, *POINTS.split(8)]) != hashes_of([warm_up, *POINTS[1:].split(8)])
    assert hashes_of([POINTS[:n] for n in lengths]) != hashes_of([POINTS[:n] for n in lengths[1:]])


def test_a_model_can_be_copied_pickled_and_compiled_while_its_inputs_are_watched():
    model = Parts()
    first = FirstSamples(model, list(model.parameters()))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.layer(POINTS[:8])
    torch.compile(lambda batch: model.layer(batch), fullgraph=True, backend="eager")(POINTS[:8]).sum().backward()
    first.add_micro_batch(b"salt")
    assert not first.saw_inputs


def test_the_leader_keeps_a_bounded_number_of_hashes():
    known = SampleHashes("leader")
    for index in range(MAX_MEMBERS + 1):
        known.compare("p" + str(index).replace("0", "z"), (index.to_bytes(32),))
    assert known.compare("new", ((1).to_bytes(32),)).same_as is not None
    assert known.compare("new", ((0).to_bytes(32),)).same_as is None
