"""A peer under DeepSpeed, over gloo. A single process must reach the same gradients and weights."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from hivetrain.checkpoints.weights import load_weights
from hivetrain.config.addresses import secret_of, with_secret
from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.doctor import DoctorArguments
from hivetrain.doctor.run import run_doctor
from hivetrain.errors import ConfigError, HivetrainError
from hivetrain.trainer.run import run_trainer
from hivetrain.trainer.zero.refusals import require_partitionable
from tests.support import zero_ranks
from tests.support.commands import LOOPBACK, SMALL_RUN
from tests.support.jobs import SMALL_LLAMA, save_small_gpt2, small_task
from tests.support.ports import free_port
from tests.support.ranks import rank_environments
from tests.support.replay import batches_of, commits_in

# Documents of many lengths give the ranks different weights, and odd sizes give them uneven shards.
MODEL = SMALL_LLAMA | {"vocab_size": 257, "intermediate_size": 33, "num_hidden_layers": 2}
EXACT = {"optimizer": "sgd", "momentum": 0.5, "weight_decay": 0.01, "learning_rate": 0.05, "warmup_steps": 0}
EXACT |= {"schedule": "constant", "split_text": "lines", "packing": False}


@pytest.fixture
def environments(tmp_path):
    """Gives those of some ranks that have no compiler, and checks that they leave their home empty."""
    (home := tmp_path / "home").mkdir()
    bare = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "CC": "false", "CXX": "false"}
    # Or each rank would spend two seconds importing torch's compiler, for an optimizer of DeepSpeed's that is not used.
    bare["TORCHDYNAMO_DISABLE"] = "1"
    yield lambda count: [each | bare for each in rank_environments(count)]
    assert not list(home.iterdir())


def save_base(folder):
    """A pretrained model without dropout."""
    path = save_small_gpt2(folder) / "config.json"
    path.write_text(json.dumps({k: 0.0 if "pdrop" in k else v for k, v in json.loads(path.read_text()).items()}))
    return folder


def found(organiser, *flags, **job):
    (text := organiser.root / "text.txt").write_text("".join(f"{n} bees{' buzz' * (n % 4)}\n" for n in range(500)))
    job = EXACT | job
    values = [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}" for key, value in job.items()]
    coordinator = organiser.coordinator("--compression=none", "--max_staleness=0", *values, *flags)
    return coordinator, small_task(organiser.root / "replay", data=text, **job)


def start_ranks(organiser, environments, *flags, name="ranks"):
    flags = "--parallelism=deepspeed", *flags
    return [organiser.trainer(name, *flags, wait=False, environment=each) for each in environments]


def order(organiser, *words):
    assert organiser.command(*words, f"--output_dir={organiser.folder}").wait() == 0


def assert_one_process_agrees(organiser, task, local_batch=None):
    model, saved, commits = task.build_model(True), task.build_model(True), commits_in(organiser.folder)
    optimizer = task.build_optimizer(model)
    for commit in commits:
        batches = list(batches_of(task, commit, local_batch))
        for step in [[batch] for batch in batches] if local_batch else [batches]:
            losses = [task.loss(model, batch) for batch in step]
            (sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses)).backward()
            optimizer.step()
            optimizer.zero_grad()
    load_weights(saved, organiser.folder / "checkpoints" / f"step-{len(commits)}")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=2e-5, rtol=1e-4)


def test_three_ranks_shard_awkward_models_and_get_one_processes_gradients(organiser, environments):
    save_base(organiser.root / "base")
    ranks = [organiser.command(zero_ranks.__file__, organiser.root, environment=each) for each in environments(3)]
    assert [rank.wait(100) for rank in ranks] == [0, 0, 0]


def test_both_stages_join_a_plain_peer_late_and_roll_back(organiser, environments):
    saving = "--max_steps=100000", "--save_checkpoint_step_interval=1", "--keep_checkpoints=1000", "--eval_samples=1"
    coordinator, task = found(organiser, *saving, "--target_batch_size=32", model=MODEL, tie_embeddings=True)
    plain = organiser.trainer("plain", "--batch_size_per_step=2")
    coordinator.expect("step 1,")
    order(organiser, "set", "--pause")
    peers = [
        start_ranks(organiser, environments(2), "--zero_stage=2", "--offload_shards", name="second"),
        start_ranks(organiser, environments(2), "--offload_optimizer", name="third"),
    ]
    joined = max(int(ranks[0].expect(r"Joined at step (\d+) ")[1]) for ranks in peers)
    order(organiser, "set", "--resume")
    coordinator.expect(f"step {joined + 2},")
    order(organiser, "set", "--pause")
    kept = int(coordinator.expect(r"Saved \S+step-(\d+)\n")[1])
    order(organiser, "rollback", f"--step={kept}")
    for ranks in peers:
        ranks[0].expect(rf"(?s)rolled back.*Loaded the run's state at step {kept} ")
    order(organiser, "set", "--resume", f"--max_steps={kept + 3}")
    assert {command.wait() for command in (*peers[0], *peers[1], plain, coordinator)} == {0}
    assert len({share.peer for commit in commits_in(organiser.folder)[kept:] for share in commit.shares}) == 3
    assert_one_process_agrees(organiser, task)


def test_it_takes_local_steps_on_an_adapter(organiser, environments):
    base = save_base(organiser.root / "base")
    outer = "--strategy=diloco", "--outer_learning_rate=1", "--outer_momentum=0", "--eval_samples=1"
    coordinator, task = found(organiser, *outer, "--max_steps=2", model=str(base), lora_rank=1, learning_rate=0.5)
    ranks = start_ranks(organiser, environments(2), "--offload_shards")
    assert {command.wait() for command in (*ranks, coordinator)} == {0}
    assert "warning" not in ranks[0].output.lower()
    assert_one_process_agrees(organiser, task, local_batch=8)


def test_it_restarts_from_its_local_state_at_another_stage_then_leads_and_saves_the_model(organiser, environments):
    flags = "--strategy=sparse", "--optimizer=muon", "--standbys=all", "--max_steps=100000"
    coordinator = organiser.coordinator(*flags)
    ranks = start_ranks(organiser, environments(2), "--zero_stage=2")
    coordinator.expect("step 2,")
    ranks[0].process.terminate()
    assert [rank.wait() for rank in ranks] == [143, 0]
    order(organiser, "set", "--pause")
    listen = f"/ip4/127.0.0.1/tcp/{free_port()}"
    ranks = start_ranks(organiser, environments(2), f"--host_maddrs={listen}")
    peer = ranks[0].expect(r"(?s)Going on with the inner optimizer and error buffer.*Joined at .* as (\w+)\n")[1]
    coordinator.kill()
    ranks[0].expect("leads the run now")
    address = with_secret(f"{listen}/p2p/{peer}", secret_of([organiser.address]))
    order(organiser, "set", f"--initial_peers={address}", "--resume", f"--max_steps={len(organiser.metrics()) + 3}")
    assert [rank.wait() for rank in ranks] == [0, 0]
    task = small_task(organiser.root / "replay", data=organiser.root / "text.txt")
    load_weights(model := task.build_model(False), Path(ranks[0].expect(r"send the organiser the model in (\S+)")[1]))
    assert task.held_out_loss(model) < task.held_out_loss(task.build_model(True)) - 0.05


def test_plain_commands_import_neither_it_nor_bittensor(organiser):
    """Saving a model would, by way of accelerate."""
    (script := organiser.root / "watched.py").write_text(
        "import sys, hivetrain.cli\n"
        "sys.exit(hivetrain.cli.main(sys.argv[1:]) or any(map(sys.modules.get, ('deepspeed', 'bittensor'))))"
    )
    flags = *SMALL_RUN, "--max_steps=1", f"--data={organiser.root / 'text.txt'}", f"--output_dir={organiser.folder}"
    coordinator = organiser.command(script, "coordinator", *flags)
    joining = coordinator.expect(r"--initial_peers \S+(?=\s)")[0].split()
    trainer = organiser.command(script, "trainer", *joining, LOOPBACK, "--device=cpu")
    assert (trainer.wait(), coordinator.wait()) == (0, 0)
    assert (organiser.folder / "checkpoints" / "step-1" / "model.safetensors").exists()


def test_settings_that_cannot_work_are_refused_before_any_connection(monkeypatch):
    for name, value in rank_environments(2)[0].items():
        monkeypatch.setenv(name, value)
    settings = {"initial_peers": [zero_ranks.ANYWHERE], "parallelism": "deepspeed"}
    with pytest.raises(ConfigError, match="leave --compile out"):
        run_trainer(TrainerArguments(**settings, compile=True))
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ConfigError, match=r"needs the deepspeed package: .*\[deepspeed\]"):
        run_trainer(TrainerArguments(**settings))


def test_doctor_says_that_it_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    settings = {"host_maddrs": "/ip4/127.0.0.1/tcp/0", "port_mapping": False, "parallelism": "deepspeed"}
    with pytest.raises(HivetrainError):
        run_doctor(DoctorArguments.parse(settings))
    assert re.search(r"FAIL +device .* needs the deepspeed package", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("layer", "device", "reason"),
    [
        (nn.ParameterDict({"scale": torch.tensor(1.0)}), "cpu", "0.scale, which has no rows"),
        (nn.Linear(2, 2, dtype=torch.bfloat16), "cpu", "0.weight, which is trained in bfloat16"),
        (nn.Embedding(2, 2, sparse=True), "cpu", "0.weight, which has sparse gradients"),
        (nn.Linear(2, 2), "mps", "over mps"),
    ],
)
def test_what_it_cannot_shard_is_named(layer, device, reason):
    with pytest.raises(ConfigError, match=reason):
        require_partitionable(nn.Sequential(layer), torch.device(device))
