"""Two ranks of Lightning or `Trainer` must be one peer, whose steps are one process's on the same samples."""

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, DistributedSampler

import hivetrain
from hivetrain.config.admin import RollbackArguments
from hivetrain.coordinator.rollback_command import run_rollback
from hivetrain.errors import ConfigError, LostRankError
from hivetrain.integrations.ranks.deepspeed import prepare_config
from hivetrain.integrations.seeding import reseed_loader
from tests.support import lightning_ranks, trainer_ranks
from tests.support.forked_ranks import forked_ranks
from tests.support.lightning_ranks import CLIP, POINTS, RUN, Net
from tests.support.swarm import wait_until

KINDS = ["ddp", "fsdp", "fsdp2", "zero2", "zero3"]


@pytest.fixture(scope="module")
def start(warm, tmp_path_factory):
    with forked_ranks(warm, tmp_path_factory.mktemp("ranks")) as start:
        yield start


def step_alone(steps):
    """Return the net after one step on each list of samples."""
    net = Net()
    (optimizer,), (schedule,) = net.configure_optimizers()
    for samples in steps:
        net.loss(list(samples)).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        schedule["scheduler"].step()
    return net


def joined(reports, batches):
    """Return the samples of all ranks, in lists of so many batches each."""
    starts = range(0, len(reports[0]["seen"]), batches)
    return [[n for report in reports for batch in report["seen"][at : at + batches] for n in batch] for at in starts]


def assert_computes_as(net, reports, tolerance=1e-5):
    for report in reports:
        torch.testing.assert_close(torch.tensor(report["outputs"]), net(POINTS).detach(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_lightning_trains_saves_and_resumes_as_one_process(start, tmp_path, kind):
    # In fp16, DeepSpeed scales the loss, and keeps masters of its own.
    precision, tolerance = ("16-mixed", 5e-3) if kind == "zero2" else ("32-true", 1e-5)
    with start(lightning_ranks.train_save_and_resume, kind=kind, folder=tmp_path, precision=precision) as ranks:
        first, resumed = zip(*ranks.results(), strict=True)
    assert_computes_as(step_alone(joined(first, 4)), first, tolerance)
    assert_computes_as(step_alone(joined(first, 4) + joined(resumed, 4)), resumed, tolerance)
    for report in resumed:
        assert report["rates"] == [0.05] * 4 + [0.025] * 4
        assert report["batches"] == 1.5 * 20


def test_lightning_joins_a_one_device_peer_late_and_follows_a_rollback(start, tmp_path):
    def parts_of(net):
        (optimizer,), (schedule,) = net.configure_optimizers()
        # The callback records how a module clips.
        optimizer.gradient_clipping = "left to max_grad_norm"
        return {"optimizer": optimizer, "model": net, "scheduler": schedule["scheduler"]}

    def contribute(size):
        net.loss(list(range(alone.position, alone.position + size))).backward()
        alone.step(batch_size=size)

    settings = RUN | {"target_batch_size": 8, "max_steps": 7, "max_grad_norm": CLIP, "output_dir": tmp_path / "run"}
    settings |= {"save_checkpoint_step_interval": 2, "dashboard": False}
    with (
        hivetrain.Coordinator(**parts_of(Net()), **settings) as run,
        hivetrain.CollaborativeOptimizer(**parts_of(net := Net()), **RUN, initial_peers=run.addresses) as alone,
    ):
        # This thread decides when this peer computes.
        alone._manager.training.ignore_quotas()
        while alone.global_step < 3:
            contribute(8)
        with start(lightning_ranks.join, kind="zero3", folder=tmp_path, addresses=run.addresses, pause_at=5) as ranks:
            peer_id = ranks.receive(0)
            wait_until((tmp_path / "run" / "checkpoints" / "step-2").exists)
            run_rollback(RollbackArguments(output_dir=tmp_path / "run", step=2))
            alone.load_state_from_peers()
            contribute(2)
            ranks.resume(0)
            reports = ranks.results()
        commits = [entry.commit for entry in alone._manager.log.entries_after(2)]
        samples = {alone.peer_id: range(len(POINTS)), peer_id: [n for batch in joined(reports, 1) for n in batch]}
    assert [len(commit.shares) for commit in commits] == [2, 1, 1, 1, 1]
    assert len(set(samples[peer_id])) == len(samples[peer_id])
    steps = [
        [n for share in commit.shares for first, stop in share.positions for n in samples[share.peer][first:stop]]
        for commit in commits
    ]
    assert_computes_as(step_alone([range(8), range(8, 16), *steps]), reports)


def test_every_rank_refuses_what_a_sharded_model_cannot_obey(start, tmp_path):
    cases = {
        "first.bias was edited": ("fsdp2", lightning_ranks.Clamps),
        "remove clip_grad_norm_": ("fsdp2", lightning_ranks.ClipsEachBatch),
        "configure_gradient_clipping": ("fsdp", lightning_ranks.ClipsTheStep),
        "a step hook": ("fsdp", lightning_ranks.HooksTheStep),
    }
    with start(lightning_ranks.collect_errors, cases=list(cases.values()), folder=tmp_path) as ranks:
        for errors in ranks.results():
            for words, error in zip(cases, errors, strict=True):
                assert words in error


def test_when_a_rank_fails_the_peer_leaves_the_run(start, tmp_path):
    with start(lightning_ranks.fail, folder=tmp_path) as ranks:
        (lost, children), (cause, _) = ranks.receive(0), ranks.receive(1)
    assert (type(lost), type(cause), children) == (LostRankError, ZeroDivisionError, [])


def logged(history, key):
    return {line["step"]: line[key] for line in history if key in line}


def saved_weights(folder):
    (file,) = folder.glob("*.safetensors")
    weights = safetensors.torch.load_file(file)
    # A sharded model's file holds a tied weight twice.
    weights.pop("lm_head.weight", None)
    return weights


@pytest.mark.parametrize(
    ("method", "kind", "changes"),
    [
        ("Trainer", "ddp", {"average_tokens_across_devices": False}),
        *(("Trainer", kind, {}) for kind in KINDS[1:]),
        ("SFTTrainer", "ddp", {}),
        ("DPOTrainer", "fsdp2", {}),
        ("DPOTrainer", "zero3", {}),
    ],
)
def test_a_trainer_trains_logs_saves_and_resumes_as_one_process(start, tmp_path, method, kind, changes):
    job = {"method": method, "resumes": method == "Trainer"}
    with start(trainer_ranks.train, kind=kind, folder=tmp_path / "peer", **job, **changes) as ranks:
        alone = trainer_ranks.train(None, method, "alone", tmp_path / "alone", resumes=False)
        histories = ranks.results()
    for name in ("checkpoint-2", "final"):
        torch.testing.assert_close(saved_weights(tmp_path / "peer" / name), saved_weights(tmp_path / "alone" / name))
    for history in histories:
        for key in ("loss", "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen"):
            assert logged(history, key) == pytest.approx(logged(alone, key), rel=1e-4) != {}


def test_a_trainer_joins_late_with_samples_of_its_own_on_each_rank(start, tmp_path):
    host = trainer_ranks.trainer_of("Trainer", "alone", tmp_path)
    settings = RUN | {"model": host.model, "target_batch_size": 8, "max_steps": 4, "max_grad_norm": 0.5}
    with hivetrain.CollaborativeOptimizer(host.create_optimizer(), **settings) as run:
        host.model(trainer_ranks.TOKENS[:8], labels=trainer_ranks.TOKENS[:8]).loss.backward()
        run.step(batch_size=8)
        run._manager.training.ignore_quotas()
        with start(trainer_ranks.join, kind="fsdp2", folder=tmp_path, addresses=run.addresses) as ranks:
            first, second = ranks.results()
        run.load_state_from_peers()
        assert run.finished
    assert sorted(first + second) == sorted(trainer_ranks.TOKENS.tolist())
    for name, weights in saved_weights(tmp_path / "final").items():
        assert torch.equal(weights, host.model.get_parameter(name))


def test_a_trainer_does_not_resume_without_an_optimizer_state_that_it_cannot_read(tmp_path):
    trainer_ranks.trainer_of("Trainer", "alone", tmp_path, max_steps=2).train()
    (folder := tmp_path / "checkpoint-2").joinpath("optimizer.pt").rename(folder / "optimizer.bin")
    with pytest.raises(ConfigError, match="sharded optimizer state"):
        trainer_ranks.trainer_of("Trainer", "ddp", tmp_path).train(str(folder))


ZERO_REFUSALS = {
    'remove "optimizer"': {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}},
    "only with ZeRO": {},
    "nvme": {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}},
    "mics_shard_size": {"zero_optimization": {"stage": 3, "mics_shard_size": 2}},
}


@pytest.mark.parametrize("message", ZERO_REFUSALS)
def test_a_deepspeed_config_is_refused_by_name(message):
    with pytest.raises(ConfigError, match=message):
        prepare_config(ZERO_REFUSALS[message])


def test_two_peers_divide_the_data_among_their_ranks_differently():
    def samples(seed, rank):
        loader = DataLoader(range(32), sampler=DistributedSampler(range(32), num_replicas=2, rank=rank))
        reseed_loader(loader, seed)
        return list(loader.sampler)

    assert sorted(samples(1, 0) + samples(1, 1)) == list(range(32))
    assert samples(1, 0) != samples(2, 0)
