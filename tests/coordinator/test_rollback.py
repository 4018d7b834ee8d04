"""Going back, by order or after divergence, and going on from a checkpoint that lies elsewhere."""

import math
import re

import pytest

from hivetrain.config.arguments import CacheSettings
from hivetrain.config.peer import PeerSettings
from hivetrain.coordinator.divergence import Divergences
from hivetrain.errors import SyncError
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.replica.replica import Replica
from hivetrain.swarm.peer.peer import Peer
from hivetrain.tasks.fetch import FetchedFiles, fetch_task
from tests.support.checkpoints import names_in
from tests.support.fake_hub import REPO, FakeHub
from tests.support.organiser import next_step

SAVING = ["--save_checkpoint_step_interval=10", "--keep_checkpoints=1000"]


def roll_back(organiser, step, *flags):
    command = organiser.command("rollback", f"--step={step}", f"--output_dir={organiser.folder}", *flags)
    return command.wait(), command.output


def stop(coordinator):
    coordinator.process.terminate()
    coordinator.wait()


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_the_organiser_rolls_a_run_back_and_the_trainer_follows(organiser, running):
    coordinator, trainer = organiser.coordinator(*SAVING), organiser.trainer("trainer")
    coordinator.expect("step 25,")
    if not running:
        stop(coordinator)
    before, abandoned = organiser.metrics(), organiser.progress(20)

    status, output = roll_back(organiser, 13)
    assert (status, output.count("\n")) == (2, 1)
    assert "no checkpoint of step 13; choose one of 0, 10, 20" in output
    assert roll_back(organiser, 10)[0] == 0
    if not running:
        coordinator = organiser.coordinator(*SAVING)
    trainer.expect("state again, because the run was rolled back")
    while next_step(coordinator) < 21:
        pass
    stop(coordinator)

    after = organiser.metrics()
    assert after[:10] == before[:10]
    assert after[10]["loss"] != before[10]["loss"]
    assert organiser.progress(20).commit_hash != abandoned.commit_hash
    assert organiser.progress(20).contributors == {trainer.peer_id: sum(line["samples"] for line in after[:20])}
    assert "replaced-step-20" in names_in(organiser.folder / "checkpoints")


def test_only_the_founders_key_can_order_a_rollback(organiser):
    coordinator = organiser.coordinator(*SAVING)
    organiser.trainer("trainer")
    coordinator.expect("step 12,")
    status, output = roll_back(
        organiser, 10, f"--initial_peers={organiser.address}", f"--identity_path={organiser.root}/trainer/trainer.key"
    )
    assert status == 2
    assert "the run was founded by" in output
    assert "Rolling back" not in coordinator.output


@pytest.mark.parametrize("decay", [1e3, 1e35], ids=["gradients overflow", "weights overflow"])
def test_a_run_that_diverges_is_rolled_back_until_that_is_hopeless(organiser, decay):
    # Each step multiplies the weights by about the decay.
    reckless = ["--optimizer=sgd", "--learning_rate=1", f"--weight_decay={decay}", "--max_grad_norm=1"]
    coordinator = organiser.coordinator("--save_checkpoint_step_interval=2", *reckless)
    trainer = organiser.trainer("trainer")
    assert coordinator.wait() == 1
    tries = re.findall(r"diverged at step (\d+); rolling back to step (\d+)", coordinator.output)
    assert len(tries) == 6
    assert all(int(target) < int(diverged) for diverged, target in tries)
    assert "lower --learning_rate" in coordinator.output.splitlines()[-1]
    assert "rolled back" in trainer.output
    assert all(math.isfinite(line["loss"]) for line in organiser.metrics())


def test_a_trainer_that_alone_yields_nan_cannot_cause_a_rollback(organiser, swarm):
    coordinator = organiser.coordinator(*SAVING)
    peer = swarm.enter_context(Peer(PeerSettings(initial_peers=[organiser.address], client_mode=True)))
    peer.find_run()
    task = fetch_task(peer, FetchedFiles(peer, organiser.root / "files", CacheSettings()))
    model = task.build_model(initial_weights=False)
    inner = task.build_optimizer(model)
    with CollaborativeOptimizer.from_peer(peer, Replica(inner, model)) as opt:

        def micro_batch(poison):
            (task.loss(model, task.batch(range(opt.position, opt.position + 16)))[0] * poison).backward()
            opt.step(batch_size=16)

        micro_batch(1)
        for _ in range(5):
            micro_batch(math.nan)
        coordinator.expect("are not finite, though this coordinator's are")
        micro_batch(1)
        assert opt.global_step == 2
    assert "rolling back" not in coordinator.output


def test_each_checkpoint_gets_two_tries_and_progress_clears_the_count():
    divergences = Divergences(checkpoint_interval=10)
    assert [divergences.target(35, [30, 20, 10, 0]) for _ in range(3)] == [30, 30, 20]
    assert [divergences.target(55, [50, 0]) for _ in range(6)] == [50] * 6
    with pytest.raises(SyncError, match="after 6 rollbacks"):
        divergences.target(55, [50, 0])


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_a_new_folder_goes_on_from_a_checkpoint_and_a_trainer_can_start_from_one(organiser, source):
    with FakeHub() as hub:
        first = organiser.coordinator("--max_steps=20", "--schedule=constant", f"--hub_repo={REPO}", hub_url=hub.url)
        trainer = organiser.trainer("trainer")
        assert (first.wait(), trainer.wait()) == (0, 0)
        resume = f"--resume_from={organiser.folder if source == 'folder' else f'hf://{REPO}@step-20'}"
        second = organiser.coordinator("--max_steps=30", "--schedule=constant", resume, name="moved", hub_url=hub.url)
        again = organiser.trainer("trainer", resume, hub_url=hub.url)
        assert (second.wait(), again.wait()) == (0, 0)

    assert "Caught up from the checkpoint of step 20" in again.output
    earlier, later = organiser.metrics(), organiser.metrics("moved")
    assert [line["step"] for line in later] == list(range(21, 31))
    assert later[0]["loss"] < earlier[0]["loss"] / 2
    samples = sum(line["samples"] for line in earlier + later)
    progress = organiser.progress(30, "moved")
    assert progress.contributors == {trainer.peer_id: samples}
