"""A peer of several ranks, over gloo. Each run is done again on one machine, which must reach the same weights."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.checkpoints.weights import load_weights
from hivetrain.replica.stored_tensors import in_memory
from tests.support.commands import LOOPBACK
from tests.support.jobs import SMALL_LLAMA, small_task
from tests.support.organiser import next_step
from tests.support.ports import free_port
from tests.support.ranks import rank_environments
from tests.support.replay import batches_of, commits_in, descend
from tests.support.swarm import ROOT

STEPS, RATE = 5, 0.5
# Documents of many lengths give the ranks different weights, and odd sizes give them uneven shards.
JOB = {
    "model": SMALL_LLAMA | {"vocab_size": 257, "intermediate_size": 33, "num_hidden_layers": 2},
    "tie_embeddings": True,
    "split_text": "lines",
    "packing": False,
}
EXACT = ["--optimizer=sgd", "--momentum=0", "--weight_decay=0", "--schedule=constant", "--warmup_steps=0"]
EXACT += [f"--learning_rate={RATE}", "--compression=none", "--max_staleness=0", f"--max_steps={STEPS}"]


def found(organiser, *flags, **job):
    (organiser.root / "text.txt").write_text("".join(f"{n} bees{' buzz' * (n % 4)}\n" for n in range(500)))
    job = JOB | job
    values = [f"--{key}={json.dumps(v) if isinstance(v, dict) else v}" for key, v in job.items() if v is not None]
    task = small_task(organiser.root / "replay", data=organiser.root / "text.txt", **job)
    return organiser.coordinator(*EXACT, *values, *flags), task


def start_ranks(organiser, count, *flags, per_node=None):
    environments = rank_environments(count, per_node)
    return [organiser.trainer("ranks", *flags, wait=False, environment=each) for each in environments]


def assert_same_weights(organiser, task, contributors, local_batch=None):
    model, saved = task.build_model(True), task.build_model(True)
    for commit in commits_in(organiser.folder):
        batches = list(batches_of(task, commit, local_batch))
        for step in [[batch] for batch in batches] if local_batch else [batches]:
            descend(task, model, step, RATE)
    load_weights(saved, organiser.folder / "checkpoints" / f"step-{STEPS}")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=2e-5, rtol=1e-4)
    assert len(organiser.progress(STEPS).contributors) == contributors


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (2, ["--offload_optimizer"]),
        (2, ["--parallelism=fsdp", "--gradient_checkpointing", "--offload_optimizer"]),
        (2, ["--parallelism=fsdp", "--offload_shards"]),
        (4, ["--parallelism=hsdp"]),
    ],
    ids=["ddp", "fsdp", "offloaded", "hybrid"],
)
def test_ranks_beside_an_ordinary_peer(organiser, count, flags):
    coordinator, task = found(organiser, "--min_peers=2", "--target_batch_size=96")
    ranks = start_ranks(organiser, count, *flags, per_node=2)
    ordinary = organiser.trainer("ordinary", "--batch_size_per_step=1")
    assert {command.wait() for command in (*ranks, ordinary, coordinator)} == {0}
    assert "warning" not in ranks[0].output.replace("warning: Dropped a micro-batch that took", "")
    assert_same_weights(organiser, task, contributors=2)


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_ranks_take_local_steps_as_one(organiser, parallelism):
    coordinator, task = found(organiser, "--strategy=diloco", "--outer_learning_rate=1", "--outer_momentum=0")
    assert {
        command.wait() for command in (*start_ranks(organiser, 2, f"--parallelism={parallelism}"), coordinator)
    } == {0}
    assert_same_weights(organiser, task, contributors=1, local_batch=8)


@pytest.mark.parametrize(("count", "parallelism"), [(3, "fsdp"), (4, "hsdp")])
def test_shards_take_the_coordinators_steps_under_muon(organiser, count, parallelism):
    coordinator, _ = found(organiser, "--optimizer=muon", "--momentum=0.9", "--learning_rate=0.01")
    ranks = start_ranks(organiser, count, f"--parallelism={parallelism}", "--shard_ranks=2", "--offload_optimizer")
    assert {command.wait() for command in (*ranks, coordinator)} == {0}
    # The last step has a fingerprint, and a peer that fails it says so.
    assert "warning" not in ranks[0].output and "The run ended at step 5" in ranks[0].output


def test_a_frozen_base_reaches_every_shard(organiser, pretrained):
    config = json.loads((pretrained / "config.json").read_text()) | {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    (pretrained / "config.json").write_text(json.dumps({k: float(v) if "pdrop" in k else v for k, v in config.items()}))
    coordinator, task = found(organiser, model=str(pretrained), tie_embeddings=None, lora_rank=1)
    assert {command.wait() for command in (*start_ranks(organiser, 2, "--parallelism=fsdp"), coordinator)} == {0}
    assert_same_weights(organiser, task, contributors=1)


def test_shards_join_late_from_a_checkpoint_lead_serve_a_joiner_and_keep_the_final_model(organiser):
    flags = "--standbys=all", "--max_steps=100000", "--save_checkpoint_step_interval=5", "--keep_checkpoints=1000"
    coordinator, task = found(organiser, *flags, "--optimizer=adamw", "--learning_rate=0.001")
    first = organiser.trainer("first")
    coordinator.expect("step 7,")
    steer = "set", f"--output_dir={organiser.folder}"
    assert organiser.command(*steer, "--pause").wait() == 0
    first.kill()
    ranks = start_ranks(organiser, 2, "--parallelism=fsdp", f"--resume_from={organiser.folder}/checkpoints/step-5")
    ranks[0].expect("Caught up from the checkpoint of step 5")
    peer = ranks[0].expect(r"Joined at step \d+ as (\w+)\n")[1]
    # A joiner asks a member before the leader, and checks what it gets against the leader's fingerprint.
    joiner = organiser.trainer("joiner")
    assert f"from {peer}" in joiner.output and "warning" not in joiner.output
    joiner.kill()
    end = len(organiser.metrics()) + 40
    assert organiser.command(*steer, "--resume", f"--max_steps={end}").wait() == 0
    coordinator.kill()
    assert {rank.wait() for rank in ranks} == {0}
    checkpoint = open_checkpoint(Path(ranks[0].expect(r"send the organiser the model in (\S+)")[1]))
    state = in_memory(load_contents(checkpoint, model := task.build_model(False)))["optimizer"]["state"]
    assert {float(each["step"]) for each in state.values()} == {end}
    assert sum(each["exp_avg"].numel() for each in state.values()) == model.num_parameters()
    load_weights(earlier := task.build_model(False), organiser.folder / "checkpoints" / "step-5")
    assert task.held_out_loss(model) < task.held_out_loss(earlier) - 0.2


@pytest.mark.parametrize("signalled", [{0, 1}, {1}, {0}], ids=["every rank", "another node", "rank 0"])
def test_shards_stop_together_and_one_process_goes_on_with_their_local_state(organiser, signalled):
    coordinator = organiser.coordinator("--strategy=sparse", "--max_steps=100000")
    ranks = start_ranks(organiser, 2, "--parallelism=fsdp")
    next_step(coordinator)
    for rank in signalled:
        ranks[rank].process.terminate()
    assert [rank.wait() for rank in ranks] == [143, 143 if 1 in signalled else 0]
    assert "warning" not in ranks[0].output and "error" not in ranks[1].output
    assert "Going on with the inner optimizer and error buffer" in organiser.trainer("ranks").output


@pytest.mark.parametrize(("victim", "parallelism"), [(0, "ddp"), (1, "fsdp")])
def test_when_a_rank_dies_the_other_says_so_and_the_run_goes_on(organiser, victim, parallelism):
    coordinator = organiser.coordinator("--store_checkpoints=false")
    ranks = start_ranks(organiser, 2, f"--parallelism={parallelism}")
    coordinator.expect("step 2,")
    ranks.pop(victim).kill()
    assert ranks[0].wait() == 1 and "another rank of this peer has stopped" in ranks[0].output.splitlines()[-1]
    organiser.trainer("ordinary")
    coordinator.expect_next(r"step \d+,")


@pytest.mark.timeout(240)
def test_torchrun_makes_one_peer(organiser):
    coordinator, task = found(organiser)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    command += [f"--master_port={free_port()}", ROOT / "trainer.py", f"--initial_peers={organiser.address}", LOOPBACK]
    with psutil.Popen([*command, "--device=cpu"], stderr=subprocess.PIPE, text=True) as torchrun:
        try:
            errors = torchrun.communicate()[1]
        finally:
            if torchrun.poll() is None:
                torchrun.send_signal(signal.SIGTERM)
    assert (torchrun.returncode, errors.count("Joined at step 0")) == (0, 1), errors
    assert coordinator.wait() == 0
    assert_same_weights(organiser, task, contributors=1)


def test_sharding_without_ranks_is_refused(organiser):
    organiser.address = "/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
    trainer = organiser.trainer("alone", "--parallelism=fsdp", wait=False)
    assert trainer.wait() == 2 and "start with torchrun" in trainer.output
