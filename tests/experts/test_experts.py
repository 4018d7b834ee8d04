"""Experts on real daemons: in this process where a test looks inside, and as commands elsewhere."""

import asyncio
import contextlib
import copy
import json
import re
import threading
from types import SimpleNamespace

import pytest
import torch
from hivemind.moe.client.expert import RemoteExpert
from hivemind.moe.client.remote_expert_worker import RemoteExpertWorker
from hivemind.moe.expert_uid import ExpertInfo
from hivemind.p2p import P2P, P2PHandlerError, PeerID

import hivetrain
from hivetrain.config.expert import ExpertArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.errors import HivetrainError, MismatchError, ProtocolError, SyncError
from hivetrain.experts.expert import open_expert
from hivetrain.experts.rankings import moved_toward, open_announcements
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.libp2p.expert_rpc import call_expert, uid_of
from tests.support.commands import LOOPBACK as LOOPBACK_FLAG
from tests.support.images import striped, write_idx
from tests.support.jobs import SMALL_BERT, SMALL_GPT2, SMALL_XLM, TEXT
from tests.support.swarm import LOOPBACK, ROOT, wait_until

GPT2 = {"task": "causal_lm", "model": SMALL_GPT2 | {"n_embd": 32}, "sequence_length": 8}


class Experts(contextlib.ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.all = root, []
        root.mkdir(exist_ok=True)
        (root / "text.txt").write_text(TEXT)
        self.images = {"task": "image_classification", "model": {"hidden_sizes": [16]}, "data": write_idx(root / "idx")}
        self.text = GPT2 | {"data": root / "text.txt"}

    def add(self, kind, **settings):
        own = {"run_id": "test", "width": 12, "learning_rate": 0.01, "host_maddrs": LOOPBACK, "seed": len(self.all)}
        own |= {"output_dir": self.root / str(len(self.all)), "eval_samples": 32, "device": "cpu"}
        own |= {"initial_peers": self.all[0].peer.addresses if self.all else None}
        self.all.append(self.enter_context(open_expert(ExpertArguments.parse(own | kind | settings))))
        return self.all[-1]


@pytest.fixture
def experts(tmp_path, monkeypatch):
    monkeypatch.setattr("hivetrain.experts.directory._REFRESH_SECONDS", 0.3)
    with Experts(tmp_path) as experts:
        yield experts


def meet(expert, count):
    wait_until(lambda: len(expert.caller.usable(expert.directory.others)) == count)


def call(caller, callee, direction, *tensors):
    peer, contact = caller.peer, callee.peer.node.contact
    return peer.runtime.run(call_expert(peer.node, contact, direction, tensors, 1 << 24, 30))


def weights_of(expert):
    return torch.nn.utils.parameters_to_vector(expert.learner.trunk.parameters()).detach().clone()


def test_an_expert_serves_no_caller_that_lacks_the_secret(experts):
    served, images = experts.add(experts.images, serve_only=True, image_shape="6x5"), torch.zeros(1, 6, 5)
    with Peer(PeerSettings(client_mode=True)) as stranger, pytest.raises(ProtocolError, match="does not admit"):
        call(SimpleNamespace(peer=stranger), served, "forward", images)


def test_gradients_through_a_stock_remote_expert_equal_the_local_ones(experts):
    settings = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "learning_rate": 1, "max_grad_norm": 1e9}
    served = experts.add(experts.images, serve_only=True, image_shape="6x5", admission="open", **settings)
    twin, images = copy.deepcopy(served.learner.trunk), torch.from_numpy(striped(5, 0)[0]).float()
    p2p = RemoteExpertWorker.run_coroutine(P2P.create(served.peer.addresses, host_maddrs=LOOPBACK, nat_port_map=False))
    experts.callback(lambda: RemoteExpertWorker.run_coroutine(p2p.shutdown()))
    peer = served.peer.peer_id
    remote = RemoteExpert(ExpertInfo(uid_of(peer), PeerID.from_base58(peer)), p2p)

    here, there = images.clone().requires_grad_(), images.clone().requires_grad_()
    twin(here).square().sum().backward()
    remote(there).square().sum().backward()
    assert here.grad.any() and torch.equal(here.grad, there.grad)
    for before, after in zip(twin.parameters(), served.learner.trunk.parameters(), strict=True):
        torch.testing.assert_close(after, before if before.grad is None else before - before.grad)

    with pytest.raises(P2PHandlerError, match=r"inputs must be float32 of shape \[samples, 6, 5\]"):
        remote(torch.zeros(2, 3))
    wait_until(lambda: served.peer.runtime.run(served.directory._records._dht.get(uid_of(peer))))


def test_a_bad_call_gets_a_clear_error_and_the_server_lives(experts):
    served = experts.add(experts.text, serve_only=True, max_call_samples=16)
    caller, tokens, before = experts.add(experts.text), torch.ones(2, 8, dtype=torch.int64), weights_of(served)
    cases = {
        r"at most 8\], not int64 of shape \[2, 9\]": ("forward", torch.ones(2, 9, dtype=torch.int64)),
        "must be int64": ("forward", tokens.float()),
        "1 to 16 samples, not 17": ("forward", torch.ones(17, 8, dtype=torch.int64)),
        r"shape \[500000, 8\] is too large": ("forward", torch.ones(500_000, 8, dtype=torch.int64)),
        "uncompressed, and float32 or int64": ("forward", tokens.double()),
        "a call may have 7,168 bytes": ("forward", *[torch.ones(128, 8, dtype=torch.int64)] * 20),
        "takes 2 tensors, not 1": ("backward", tokens),
        r"gradients must be float32 of shape \[2, 8, 12\]": ("backward", tokens, torch.ones(2, 8, 13)),
        "gradients must be finite": ("backward", tokens, torch.full((2, 8, 12), float("nan"))),
    }
    for message, wrong in cases.items():
        with pytest.raises(ProtocolError, match=message):
            call(caller, served, *wrong)
    assert torch.equal(weights_of(served), before)
    assert call(caller, served, "forward", tokens + 10**6).shape == (2, 8, 12)

    before = weights_of(caller)
    call(served, caller, "backward", tokens, torch.ones(2, 8, 12))
    assert torch.equal(weights_of(caller), before), "a peer with data applies callers' gradients only if it is asked to"


def test_a_serve_only_peer_improves_from_its_callers_gradients(experts):
    caller = experts.add(experts.images, width=4)
    served = experts.add(experts.images, serve_only=True, data=None, width=4)
    images, labels = map(torch.from_numpy, striped(200, 7))

    def unexplained_share_of_its_variance():
        hidden = call(caller, served, "forward", images.float())
        return float(sum(hidden[labels == label].var(0).sum() for label in range(3)) / 3 / hidden.var(0).sum())

    before = unexplained_share_of_its_variance()
    meet(caller, 1)
    for _ in range(40):
        caller.step()
    assert served.learner.step > 30 and unexplained_share_of_its_variance() < before / 2


def test_the_gate_ranks_the_trained_expert_first_and_status_shows_it(experts, organiser):
    # Faint stripes, which a few random features miss.
    kind = experts.images | {"width": 4, "data": write_idx(experts.root / "faint", contrast=50)}
    trained = experts.add(kind, name="trained")
    for _ in range(100):
        trained.step()
    for _ in range(2):
        experts.add(kind, serve_only=True, learn_from_callers=False)
    learner = experts.add(kind, save_checkpoint_step_interval=80)
    meet(learner, 3)
    last = [learner.step() for _ in range(80)][-1]
    assert last.experts == 3 and all([last.local_loss, last.remote_loss, last.distillation_loss])
    ranking = learner.checkpointer.ranking
    assert sum(ranking.values()) == pytest.approx(1) and max(ranking, key=ranking.get) == trained.peer.peer_id

    wait_until(lambda: (seen := trained.directory.others.get(learner.peer.peer_id)) and seen.ranking)
    status = organiser.command("status", f"--initial_peers={trained.peer.addresses[0]}")
    assert status.wait() == 0
    status.expect(rf"\n +1  0\.\d+  trained +feed-forward +100  {trained.peer.peer_id}\n")
    status.expect(rf"\n{learner.peer.peer_id[-4:]} +{ranking[trained.peer.peer_id]:.3f} ")


def test_an_expert_that_has_left_keeps_its_ranking_in_status_after_its_record_expires(experts, organiser, monkeypatch):
    monkeypatch.setattr("hivetrain.experts.directory._LIFETIME_SECONDS", 5)
    teacher = experts.add(experts.images, name="teacher")
    with Experts(experts.root / "others") as others:
        learner = others.add(experts.images, name="gone", initial_peers=teacher.peer.addresses)
        meet(learner, 1)
        learner.step()
        learner.save_and_stop_serving()
    wait_until(lambda: [each for each in teacher.directory.others.values() if each.ranking])
    wait_until(lambda: not teacher.directory.others)
    organiser.command("status", f"--initial_peers={teacher.peer.addresses[0]}").expect(r"\ngone \w{4} +1\.000")


def test_slow_and_rubbish_and_too_far_seeing_experts_are_left_out_of_the_batch(experts, caplog):
    caller = experts.add(experts.text, call_timeout=3)
    good, slow, rubbish = (experts.add(experts.text, serve_only=True, learn_from_callers=False) for _ in range(3))
    masked = experts.add(experts.text, task="masked_lm", model=SMALL_BERT, call_timeout=30)
    meet(masked, 4)
    assert masked.step().experts == 4
    rubbish.learner.trunk.projection.weight.data.fill_(float("inf"))
    experts.callback((released := threading.Event()).set)
    slow.peer.runtime.state.submit(released.wait)
    wait_until(lambda: len(caller.directory.others) == 4)

    assert caller.step().experts == 1 and caller.learner.ranking == {good.peer.peer_id: 1}
    assert re.search(rf"without {slow.peer.peer_id} for a while: no answer in 3 s", caplog.text)
    assert re.search(rf"without {rubbish.peer.peer_id} for a while: its hidden states must be finite", caplog.text)
    assert slow.peer.peer_id not in caller.caller.usable(caller.directory.others)


def test_killing_an_expert_in_mid_call_does_not_stop_the_caller(experts, organiser):
    caller = experts.add(experts.text, call_timeout=100)
    flags = [f"--initial_peers={caller.peer.addresses[0]}", f"--output_dir={experts.root / 'victim'}", LOOPBACK_FLAG]
    flags += ["--run_id=test", f"--model={json.dumps(SMALL_XLM | {'causal': True})}", "--sequence_length=8"]
    victim = organiser.command("expert", "--serve_only", *flags)
    meet(caller, 1)
    assert caller.step().experts == 1

    victim.process.suspend()
    stepping = threading.Thread(target=lambda: steps.append(caller.step()))
    steps, loop = [], caller.peer.runtime.loop
    stepping.start()
    wait_until(lambda: any(task.get_coro().__qualname__ == "ExpertClient._call" for task in asyncio.all_tasks(loop)))
    victim.kill()
    stepping.join(60)
    assert [losses.experts for losses in (*steps, caller.step())] == [0, 0] and caller.learner.step == 3


def test_ruined_weights_go_back_to_the_checkpoint_and_their_ranking_is_never_published(experts):
    expert = experts.add(experts.images, save_checkpoint_step_interval=3, keep_checkpoints=1)
    first = experts.add(experts.images, serve_only=True)
    meet(expert, 1)
    for _ in range(3):
        expert.step()
    saved = weights_of(expert)
    experts.add(experts.images, serve_only=True)
    meet(expert, 2)
    expert.step()
    assert len(expert.learner.ranking) == 2 and expert._announcement().ranking == {first.peer.peer_id: 1}

    for _ in range(5):
        expert.learner.model.head.bias.data.fill_(float("nan"))
        assert expert.step() is None
    assert torch.equal(weights_of(expert), saved) and expert.learner.ranking == {first.peer.peer_id: 1}
    lines = (experts.root / "0" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3] and "eval_accuracy" in lines[-1]

    # A worse checkpoint does not displace the best.
    expert.learner.model.head.bias.data[0] = 100
    for _ in range(3):
        expert.step()
    best = hivetrain.ImageClassifier.from_pretrained(experts.root / "0" / "best")
    assert best.head.bias[0] < 1 and (experts.root / "0" / "checkpoints" / "step-6").exists()
    with pytest.raises(SyncError, match="lower --learning_rate"):
        for _ in range(6):
            expert.learner.model.head.bias.data.fill_(float("nan"))
            expert.step()


def test_a_run_by_invitation_admits_resumes_and_bans(organiser):
    def expert(name, *flags):
        config = ROOT / "configs" / "experts" / f"{name}.yaml"
        own = [f"--output_dir={organiser.root / name}", f"--data={organiser.root / 'text.txt'}", "--eval_samples=2"]
        return organiser.command("expert", f"--config={config}", "--batch_size_per_step=2", LOOPBACK_FLAG, *own, *flags)

    founder, here = expert("gpt2", "--admission=invite", "--serve_only"), f"--output_dir={organiser.root / 'gpt2'}"
    join = "--initial_peers=" + founder.expect(r"--initial_peers (\S+) --invite TOKEN")[1]
    stranger, trainer = expert("xlm", join), organiser.command("trainer", join, LOOPBACK_FLAG)
    assert (stranger.wait(), trainer.wait()) == (1, 2)
    assert "by invitation" in stranger.output and "hivetrain expert" in trainer.output

    token = organiser.command("invite", here, "--name=guest").expect(r"hivetrain1_\w+\n")[0].strip()
    guest = expert("bert", join, f"--invite={token}", "--min_experts=1", "--max_steps=2", "--csv")
    assert guest.wait() == 0
    guest.expect(r"step 2, local loss \S+ remote loss \S+ distillation loss \S+ 1 expert\n")
    assert "distillation_loss" in (organiser.root / "bert" / "expert-metrics.csv").read_text()
    guest = expert("bert", join, "--min_experts=9")
    peer = guest.expect(r"Serving from step 2 as (\w+)")[1]
    assert organiser.command("ban", here, f"--peer={peer}").wait() == 0
    assert guest.wait() == 1 and "banned" in guest.output
    founder.process.terminate()
    assert founder.wait() == 143 and "Leaving at step 1" in founder.output


def test_a_peer_that_the_run_does_not_admit_is_not_served_and_one_that_does_not_fit_is_told(experts):
    served = experts.add(experts.text, serve_only=True)
    with pytest.raises(MismatchError, match="--sequence_length 8"):
        experts.add(experts.text, sequence_length=9, output_dir=experts.root / "long")
    with pytest.raises(MismatchError, match="experts read text"):
        experts.add(experts.images, output_dir=experts.root / "images")
    banned = experts.add(experts.text)
    access = served.peer.access
    access.access_list._add_ruling(access.access_list.ruling(banned.peer.peer_id, True, "no"))
    # The larger call is still being sent when the expert decides to refuse it.
    for samples in (1, 100_000):
        with pytest.raises(HivetrainError, match="does not admit"):
            call(banned, served, "forward", torch.ones(samples, 8, dtype=torch.int64))

    signed = banned.peer.node.identity.sign(banned._announcement())
    selfish = banned._announcement().model_copy(update={"ranking": {banned.peer.peer_id: 1.0}})
    forged = signed.model_copy(update={"key": served.peer.node.identity.public.der})
    genesis = served.peer.run.manifest.genesis
    assert open_announcements([signed], genesis)
    assert not open_announcements([forged, banned.peer.node.identity.sign(selfish)], genesis)


def test_a_ranking_moves_by_three_hundredths_a_step():
    assert moved_toward(moved_toward({}, {"a": 0.5, "b": 0.5}), {"c": 1.0}) == pytest.approx(
        {"a": 0.485, "b": 0.485, "c": 0.03}
    )


def test_the_run_outlasts_its_founder_who_can_come_back_to_close_it(experts):
    def start(name, **settings):
        stack = experts.enter_context(contextlib.ExitStack())
        experts.enter_context, kept = stack.enter_context, experts.enter_context
        expert = experts.add(experts.images, output_dir=experts.root / name, **settings)
        experts.enter_context, expert.stop = kept, stack.close
        return expert

    founder, listed, other = start("founder"), start("listed"), start("other", max_steps=1)
    meet(other, 2)
    other.step()
    other.save_and_stop_serving()
    other.stop()
    founder.stop()
    with pytest.raises(MismatchError, match="optimizer is 'sgd' here"):
        start("other", optimizer="sgd")
    other = start("other", max_steps=1, serve_only=True, learn_from_callers=False, weight_decay=0.5)
    assert other.learner.step == 1 and not other.finished
    assert other.learner._optimizer.param_groups[0]["weight_decay"] == 0.5

    start("founder", initial_peers=None, admission="listed", allowed_peers=[listed.peer.peer_id])
    wait_until(lambda: not listed.peer.access.admits(other.peer.peer_id), 60)
