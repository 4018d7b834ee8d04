"""The leader's and the trainers' sides of the deal, with messages that are late and trainers that fail."""

import random
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hivetrain.data.order import Order
from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Share, Statement
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.leader.dealer import Dealer
from hivetrain.protocol.messages import Deal, HeldSamples
from hivetrain.protocol.ranges import Ranges
from hivetrain.swarm.dealt_samples import DealtSamples

SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@given(SPANS, SPANS, st.integers(0, 40))
def test_ranges_are_sets(first, second, count):
    one, other = ({index for span in spans for index in range(*span)} for spans in (first, second))
    a, b = Ranges(first), Ranges(second)
    assert [set(each) for each in (a | b, a - b, a & b)] == [one | other, one - other, one & other]
    assert (a.covers(b), len(a), list(a.lowest(count))) == (one >= other, len(one), sorted(one)[:count])
    assert a == Ranges((index, index + 1) for index in one)


def statement(peer, samples, round_number=1):
    share = Share(
        peer=peer, samples=len(samples), weight=1, loss=None, positions=samples.spans, dealt=True, base_step=0
    )
    return Statement(parent=bytes(32), round=round_number, share=share, touched=b"", parts_hash=bytes(32))


class Trainer:
    def __init__(self, size):
        self.size, self.dealt, self.finished, self.mail = size, DealtSamples(), Ranges(), deque()
        self.dealt.expect_batches(size, 0, 64)


class Run:
    def __init__(self, epoch, epochs=None):
        self.epoch, self.end, self.now, self.step = epoch, epochs and epochs * epoch, 0.0, 0
        self.progress, self.trainers, self.steps, self.joined = DataProgress(), {}, [], 0
        self.lead()

    def lead(self):
        self.dealer = Dealer(self.progress, self.epoch, self.step)
        self.dealer.last_sample = self.end or float("inf")
        for trainer in self.trainers.values():
            trainer.mail.clear()
            trainer.dealt.lost_leader()
        for name in self.trainers:
            self.report(name)

    def join(self, size=4):
        self.joined += 1
        self.trainers[name := f"p{self.joined}".replace("0", "o")] = Trainer(size)
        self.report(name)
        return name

    def leave(self, name):
        del self.trainers[name]
        self.dealer.left(name)

    def send(self, messages):
        for name, message in messages:
            if isinstance(message, Deal):
                self.trainers[name].mail.append(message)

    def report(self, name):
        trainer = self.trainers[name]
        self.send(self.dealer.reported(name, trainer.dealt.report(trainer.finished), True, self.now))

    def read_mail(self, name):
        trainer = self.trainers[name]
        while trainer.mail:
            trainer.dealt.receive(deal := trainer.mail.popleft())
            trainer.finished = Ranges() if deal.recalls else trainer.finished
            self.report(name)

    def compute(self, name, fails=lambda batch: False):
        trainer = self.trainers[name]
        if fails(batch := trainer.dealt.next_batch(trainer.size)):
            trainer.dealt.fail(batch)
        else:
            trainer.dealt.finish(batch)
            trainer.finished |= batch
        self.report(name)

    def round(self, is_lost=lambda: False):
        statements = []
        for name, trainer in self.trainers.items():
            # A plan follows every earlier deal on its stream.
            self.read_mail(name)
            if trainer.finished:
                statements.append(statement(name, trainer.finished, self.step + 1))
                self.dealer.statement_received(statements[-1])
                trainer.finished = Ranges()
        if taken := [each for each in statements if not is_lost()]:
            self.progress, self.step = self.dealer.commit(taken), self.step + 1
            self.steps.append([each.share for each in taken])
        self.send(self.dealer.recall_idle(3, 120, self.now))
        self.dealer.keep_pending([])
        self.send(self.dealer.deal_to_waiting())

    def until_the_end(self, turn):
        for _ in range(20_000):
            if self.progress.samples == self.end:
                return Counter(index for shares in self.steps for share in shares for index in share.indices())
            self.now += 1
            turn()
        raise AssertionError("the run does not end")


@pytest.mark.parametrize("epoch", [3, 200])
@pytest.mark.parametrize("seed", range(20))
def test_every_sample_is_committed_once_whatever_happens(seed, epoch):
    run, chance = Run(epoch, epochs=3), random.Random(seed)

    def turn():
        if not run.trainers or (len(run.trainers) < 6 and chance.random() < 0.05):
            run.join(chance.choice([1, 4, 7]))
        name, event = chance.choice(list(run.trainers)), chance.random()
        if event < 0.02:
            run.leave(name)
        elif event < 0.03:
            run.lead()
        elif event < 0.06:
            run.trainers[name].finished = Ranges()
            run.report(name)
        elif event < 0.2:
            run.round(is_lost=lambda: chance.random() < 0.1)
        else:
            (run.read_mail if event < 0.5 else run.compute)(name)

    assert run.until_the_end(turn) == Counter(range(3 * epoch))
    assert run.progress.used == ((0, 3 * epoch),)


def test_a_trainer_that_hangs_holds_up_neither_an_epoch_nor_the_end():
    run = Run(100, epochs=4)
    _, working = run.join(), run.join()
    assert run.until_the_end(lambda: (run.compute(working), run.round())) == Counter(range(400))
    epochs = [{index // 100 for share in shares for index in share.indices()} for shares in run.steps]
    assert max(step for step, found in enumerate(epochs) if 0 in found) < min(
        step for step, found in enumerate(epochs) if 2 in found
    )


def test_a_broken_card_makes_the_run_skip_nothing():
    run = Run(100, epochs=1)
    broken, sound = run.join(), run.join()
    counts = run.until_the_end(lambda: (run.compute(broken, bool), run.compute(sound), run.round()))
    assert counts == Counter(range(100))


@pytest.mark.parametrize("trainers", [1, 2])
def test_a_sample_that_fails_everywhere_is_skipped_with_at_most_its_batch(trainers):
    run = Run(100, epochs=1)
    names = [run.join() for _ in range(trainers)]
    counts = run.until_the_end(lambda: ([run.compute(name, lambda batch: 17 in batch) for name in names], run.round()))
    assert 17 not in counts and set(counts.values()) == {1} and sum(index < 100 for index in counts) >= 96


def test_work_survives_a_change_of_leader():
    run = Run(1000)
    names = [run.join() for _ in range(3)]
    for _ in range(2):
        run.round()
        for name in names:
            run.compute(name)
    run.lead()
    run.round()
    assert [share.samples for share in run.steps[-1]] == [4, 4, 4]


def test_a_trainer_cannot_name_or_hold_samples_beyond_its_deal():
    dealer = Dealer(DataProgress(used=((0, 10),)), 10**6, 0)
    dealer.most_held = 64
    ((_, deal),) = dealer.reported("a", HeldSamples(serial=0, held=(), unfinished=0, wanted=2**50), True, 0)
    assert deal.samples == ((10, 74),)
    for held in ((0, 4),), ((70, 80),), ((100, 2**50),):
        ((_, answer),) = dealer.reported("b", HeldSamples(serial=0, held=held, unfinished=0, wanted=0), True, 0)
        assert answer.recalls
        dealer.left("b")
    with pytest.raises(ProtocolError, match="not dealt"):
        dealer.statement_received(statement("a", Ranges([(70, 80)])))
    dealer.statement_received(statement("a", Ranges([(10, 20)])))
    with pytest.raises(ProtocolError, match="not dealt"):
        dealer.statement_received(statement("a", Ranges([(10, 20)]), 2))


def test_a_thousand_peers_on_a_trillion_tokens_keep_to_a_few_shards_and_kilobytes():
    order = Order([2**25 // 2048] * 30_000, seed=0)
    run, chance = Run(order.samples), random.Random(0)
    for _ in range(1000):
        run.join()
    for _ in range(3):
        for name in chance.sample(list(run.trainers), 50):
            run.leave(name)
            run.join()
        run.round(is_lost=lambda: chance.random() < 0.02)
        for name in run.trainers:
            run.compute(name)
    assert order.samples * 2048 > 10**12 and len(run.progress.to_bytes()) < 16_000
    shards = {}
    for share in (share for shares in run.steps for share in shares):
        shards.setdefault(share.peer, set()).update(order.shards_for(share.positions[0][0]))
    assert sum(map(len, shards.values())) < 5 * len(shards)
