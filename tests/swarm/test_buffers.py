"""Real peers whose models have buffers. The oracle is the same module in plain PyTorch."""

import copy
import math

import pytest
import torch
from torch import nn

import hivetrain
from hivetrain.errors import ConfigError, MismatchError
from tests.support.swarm import LOOPBACK, STRATEGIES, WIDTH, adamw, build_model, one_round, samples_of, wait_until

OVERLAPPING = {"overlap": {"overlap": True}, "fragments": {"strategy": "diloco", "fragments": 2}}


class Watcher(nn.Module):
    """Has buffers of every kind. They follow the inputs alone, so the oracle need not follow the weights."""

    def __init__(self, codebook=8):
        super().__init__()
        self.norm, self.net = nn.BatchNorm1d(WIDTH), build_model(0, hidden=4)
        self.register_buffer("mask", torch.full((64, 64), -math.inf).triu(1))
        self.register_buffer("rotations", torch.polar(torch.ones(4), torch.arange(4.0)))
        self.register_buffer("codebook", torch.zeros(codebook, WIDTH))
        self.register_buffer("coarse", torch.zeros(WIDTH, dtype=torch.bfloat16))
        self.register_buffer("fine", torch.zeros((), dtype=torch.float64))
        self.register_buffer("least", torch.full((2,), math.inf))
        self.register_buffer("tokens", torch.tensor(2**40))
        self.register_buffer("signs", torch.zeros(WIDTH, dtype=torch.bool))
        self.register_buffer("last_row", torch.zeros(WIDTH))

    def forward(self, inputs):
        self.codebook.data.lerp_(inputs.mean(0), 0.25)
        self.coarse = 0.5 * self.coarse + inputs.mean(0).bfloat16()
        self.fine += inputs.double().mean() / 3
        self.least[0] = self.least[0].minimum(inputs.min())
        self.tokens += len(inputs)
        self.signs, self.last_row = inputs[0] > 0, inputs[0]
        return self.net(self.norm(inputs))


def buffers_of(model):
    return dict(model.named_buffers())


def shared_buffers(trainer):
    return dict(zip(buffers_of(trainer.model), trainer.opt._replica.buffers.values, strict=True))


def assert_exact(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def after(model, share, size):
    """The buffers of a copy of `model` that has seen the share's samples."""
    model = copy.deepcopy(model)
    for start, stop in share.positions:
        for first in range(start, stop, size):
            model(samples_of(share.peer, first, first + size))
    return buffers_of(model)


def mean_by_samples(model, shares, sizes):
    each = [after(model, share, sizes[share.peer]) for share in shares]
    samples = [share.samples for share in shares]
    mean = dict(each[samples.index(max(samples))])
    for name, value in mean.items():
        if value.is_floating_point():
            total = sum(count * own[name].double() for count, own in zip(samples, each, strict=True))
            mean[name] = (total / sum(samples)).to(value.dtype)
    return mean


@pytest.mark.parametrize("settings", (STRATEGIES | OVERLAPPING).values(), ids=STRATEGIES | OVERLAPPING)
def test_a_lone_peer_has_exactly_the_buffers_of_plain_pytorch(swarm, settings):
    peer, oracle, history = swarm.add(Watcher(), batch_size=4, target_batch_size=8, **settings), Watcher(), {}
    for start in range(0, 48, 4):
        peer.micro_batch()
        oracle(samples_of(peer.opt.peer_id, start, start + 4))
        assert_exact(buffers_of(peer.model), buffers_of(oracle))
        history[start + 4] = copy.deepcopy(buffers_of(oracle))
    (share,) = peer.opt.last_commit.shares
    assert_exact(shared_buffers(peer), history[share.positions[-1][1]])


def test_the_run_has_the_mean_by_samples_and_so_has_a_joiner(swarm, every_strategy, fingerprint_every_step):
    rows = 2500
    peers = [swarm.add(Watcher(rows), batch_size=size, target_batch_size=24) for size in (16, 4, 4)]
    sizes = {peer.opt.peer_id: peer.batch_size for peer in peers}
    for _ in range(2):
        before = copy.deepcopy(peers[0].model)
        commit = one_round(peers)
        assert len(commit.shares) == 3
        torch.testing.assert_close(buffers_of(peers[0].model), mean_by_samples(before, commit.shares, sizes))
    for peer in [*peers, swarm.add(Watcher(rows))]:
        assert_exact(buffers_of(peer.model), buffers_of(peers[0].model))
        assert peer.manager.in_sync and not peer.manager.resyncs
    assert sum(part.size for part in commit.parts) > 4 * rows * WIDTH > 500 * len(commit.to_bytes())


def test_only_buffers_that_have_changed_travel(swarm):
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), *build_model(0, hidden=4))
    model.register_buffer("mask", torch.full((512, 512), -math.inf).triu(1))
    peer = swarm.add(model, target_batch_size=8, compression="none")
    update_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert [part.size for part in one_round([peer]).parts] == [update_bytes, 2 * 4 * WIDTH, 8]
    model.eval()
    assert [part.size for part in one_round([peer]).parts] == [update_bytes]


def test_a_buffer_that_views_a_batch_is_replaced_and_the_batch_is_left_alone(swarm):
    peers = [swarm.add(Watcher(), target_batch_size=16) for _ in range(2)]
    batch = torch.randn(8, WIDTH)
    kept = batch.clone()
    peers[0].model(batch).sum().backward()
    peers[0].opt.step()
    one_round(peers[1:], peers)
    assert torch.equal(batch, kept) and not torch.equal(peers[0].model.last_row, batch[0])


def test_a_seal_does_not_see_the_forward_pass_in_flight(swarm):
    first, second = (swarm.add(Watcher(), target_batch_size=16) for _ in range(2))
    first.micro_batch()
    first.backward()
    commit = one_round([second])
    sizes = dict.fromkeys(commit.contributors, 8)
    torch.testing.assert_close(shared_buffers(second), mean_by_samples(Watcher(), commit.shares, sizes))


def test_work_that_is_pending_at_a_commit_is_kept_and_a_variance_stays_positive(swarm):
    first, second = (swarm.add(Watcher(), target_batch_size=16) for _ in range(2))
    variance = first.model.norm.running_var
    first.backward()
    variance[:2] = torch.tensor([100.0, 100.0])
    first.opt.step()
    variance[:2] = torch.tensor([0.5, 110.0])
    one_round([second], [first])
    mean = shared_buffers(first)["norm.running_var"]
    assert variance[0] == 0.5 and variance[1] == pytest.approx(mean[1] + 10)
    assert torch.equal(variance[2:], mean[2:])


def test_values_that_are_not_finite_stay_out_of_the_run_and_are_mended(swarm):
    sound, broken = (swarm.add(Watcher(), target_batch_size=16) for _ in range(2))
    broken.model.norm.running_mean[:2] = torch.tensor([math.nan, math.inf])
    (share,) = (share for share in one_round([sound, broken]).shares if share.peer == sound.opt.peer_id)
    assert torch.equal(broken.model.norm.running_mean[:2], after(Watcher(), share, 8)["norm.running_mean"][:2])
    assert_exact(buffers_of(broken.model), buffers_of(sound.model))


def test_a_peer_cannot_move_a_defended_runs_buffers_beyond_the_others(swarm):
    *honest, liar = peers = [swarm.add(Watcher(), target_batch_size=24, clipping="centered") for _ in range(3)]
    liar.model.norm.running_var.fill_(-5)
    liar.model.norm.running_mean.fill_(1e30)
    liar.model.mask.fill_(7)
    shares = [share for share in one_round(peers).shares if share.peer != liar.opt.peer_id]
    shared = shared_buffers(honest[0])
    for name in ("norm.running_var", "norm.running_mean", "mask"):
        low, high = torch.stack([after(Watcher(), share, 8)[name] for share in shares]).aminmax(dim=0)
        assert ((low <= shared[name]) & (shared[name] <= high)).all()


def test_a_reducer_refuses_a_malformed_part_of_the_buffers(swarm):
    sound, broken = (swarm.add(Watcher(), target_batch_size=16, client_mode=bool(n)) for n in range(2))
    buffers = broken.opt._replica.buffers
    seal = buffers.seal
    buffers.seal = lambda *arguments: (payload[:-1] for payload in seal(*arguments))
    commit = one_round([sound, broken])
    assert commit.parts[1].refused == (commit.contributors.index(broken.opt.peer_id),)
    (share,) = (share for share in commit.shares if share.peer == sound.opt.peer_id)
    assert_exact(shared_buffers(broken), after(Watcher(), share, 8))


def test_an_async_upload_brings_its_buffers(swarm):
    def build():
        # An async upload is made again if another buffer starts to change, as this minimum would for some samples.
        (model := Watcher()).least.fill_(-100)
        return model

    founder, other, slow = peers = [swarm.add(build(), target_batch_size=16) for _ in range(3)]
    one_round([founder, other], peers)
    leader, before = founder.manager.leader_service._leader, copy.deepcopy(slow.model)
    member = leader.member_table.members[slow.opt.peer_id]
    member.as_contributor.until = member.as_reducer.until = math.inf
    assert slow.opt.peer_id not in one_round([slow, founder, other]).contributors
    wait_until(lambda: leader._async_uploads.usable(0))
    later = copy.deepcopy(founder.model)
    commit = one_round([founder], peers)
    own, async_upload = commit.shares
    assert async_upload.peer == slow.opt.peer_id and not any(part.absent for part in commit.parts)
    wanted = (after(later, own, 8)["codebook"] + after(before, async_upload, 8)["codebook"]) / 2
    for peer in peers:
        torch.testing.assert_close(peer.model.codebook, wanted)


def test_a_peer_in_bf16_shares_the_same_bits(swarm, fingerprint_every_step):
    def build():
        return nn.Sequential(nn.BatchNorm1d(WIDTH), *build_model(0, hidden=4))

    peers = [swarm.add(build(), target_batch_size=16), swarm.add(build().bfloat16())]
    one_round(peers)
    assert_exact(shared_buffers(peers[1]), buffers_of(peers[0].model))
    assert_exact(peers[1].model[0].running_var, peers[0].model[0].running_var.bfloat16())
    assert_exact(peers[1].opt.state_dict()["hivetrain"]["buffers"][1], peers[0].model[0].running_var)


def test_a_replica_with_other_buffers_fails_the_fingerprint(swarm, fingerprint_every_step):
    founder, member = (swarm.add(Watcher(), target_batch_size=8) for _ in range(2))
    shared_buffers(member)["mask"][1, 0] = 1e-30
    one_round([founder], [member])
    wait_until(lambda: not member.manager.in_sync)
    assert member.manager.inbox.sync.reason.what == "buffers"


def test_a_state_saved_in_mid_round_holds_the_runs_buffers(swarm):
    peer = swarm.add(Watcher(), target_batch_size=16)
    for _ in range(3):
        peer.micro_batch()
    model = Watcher()
    resumed = swarm.add(model, initial_peers=None, target_batch_size=16)
    model.load_state_dict(peer.model.state_dict())
    resumed.opt.load_state_dict(peer.opt.state_dict())
    assert_exact(shared_buffers(resumed), shared_buffers(peer))
    assert (shared_buffers(resumed)["tokens"], model.tokens) == (2**40 + 16, 2**40 + 24)


def test_a_joiner_replays_the_buffers_from_a_bucket(store, swarm):
    leader = swarm.add(Watcher(), target_batch_size=8, bucket=store.url())
    leader.manager.inbox.updates.history_budget = 0
    one_round([leader])
    swarm.add(Watcher(), bucket=store.url()).opt.close()
    for _ in range(2):
        one_round([leader])
    wait_until(lambda: leader.manager.history.bucket.holds(leader.opt._replica.head))
    joiner = swarm.add(Watcher(), bucket=store.url())
    assert len(store.seen("PUT", "/state/")) == 1 and store.seen("GET", "/history/")
    assert_exact(buffers_of(joiner.model), buffers_of(leader.model))


def test_a_buffer_that_changes_its_shape_is_refused_by_name(swarm):
    peer = swarm.add(Watcher())
    peer.model.rotations = torch.zeros(5)
    with pytest.raises(ConfigError, match=r"buffer rotations has shape \[5\], and had shape \[4\]"):
        peer.micro_batch()


def test_peers_must_agree_on_whether_the_optimizer_sees_the_buffers(swarm):
    run = {"run_id": "test", "host_maddrs": LOOPBACK}
    with pytest.raises(MismatchError, match=r"buffer mask that is missing here \(pass model="):
        hivetrain.CollaborativeOptimizer(adamw(Watcher()), initial_peers=swarm.add(Watcher()).opt.addresses, **run)
    with (
        hivetrain.CollaborativeOptimizer(adamw(Watcher()), target_batch_size=8, **run) as founder,
        pytest.raises(MismatchError, match="founder may have left out model="),
    ):
        swarm.add(Watcher(), initial_peers=founder.addresses)
