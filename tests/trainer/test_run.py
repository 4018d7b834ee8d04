import json
import signal
from contextlib import ExitStack

import pytest

from tests.support.commands import LOOPBACK, SMALL_RUN, Command


@pytest.mark.timeout(240)
def test_volunteers_need_only_the_address(tmp_path):
    """One trainer is stopped and started again on its folder; a second, with nothing kept, completes the run."""
    (tmp_path / "text.txt").write_text("Bees dance to tell the hive where the flowers are.\n" * 100)
    with ExitStack() as stack:

        def start(*words):
            return stack.enter_context(Command(*words, cwd=tmp_path))

        coordinator = start("coordinator", *SMALL_RUN, "--max_steps=30", "--min_peers=2", "--data=text.txt")
        address = coordinator.expect(r"trainer(?:\.py)? --initial_peers (\S+)")[1]
        (tmp_path / "text.txt").unlink()
        trainer = ["trainer", "--initial_peers", address, LOOPBACK, "--device=cpu"]

        stopped = start(*trainer, "--output_dir=kept")
        peer_id = stopped.expect(r"Joined at step 0 as (\w+)")[1]
        stopped.process.send_signal(signal.SIGTERM)
        assert stopped.wait() == 128 + signal.SIGTERM
        assert stopped.survivors() == []

        restarted = start(*trainer, "--output_dir=kept")
        restarted.expect(f"Joined at step 0 as {peer_id}")
        other = start(*trainer, "--batch_size_per_step=3", "--client_mode")
        for command in (restarted, other, coordinator):
            assert command.wait() == 0, command.output
            assert command.survivors() == []

    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == list(range(1, 31))
    assert steps[-1]["loss"] < steps[0]["loss"] / 2
    own = [int(each.expect(r"ended at step 30, with (\d+) samples")[1]) for each in (restarted, other)]
    assert sum(own) == sum(step["samples"] for step in steps)
    assert min(own) > 0


def test_trainers_of_every_precision_stay_one_replica_and_say_what_memory_they_took(organiser):
    coordinator = organiser.coordinator("--max_steps=30", "--min_peers=3", "--target_batch_size=48")
    kinds = {"fp16": "--gradient_checkpointing", "bf16": "--offload_optimizer", "fp32": "--find_batch_size"}
    trainers = [organiser.trainer(name, f"--precision={name}", flag, wait=False) for name, flag in kinds.items()]
    assert {command.wait() for command in (*trainers, coordinator)} == {0}
    assert len(organiser.progress(30).contributors) == 3
    for trainer, name in zip(trainers, kinds, strict=True):
        assert (
            f"cpu in {name}" in trainer.output
            and "state again" not in trainer.output
            and "finite" not in trainer.output
        )
        assert 0.1 < float(trainer.expect(r"Peak memory: ([\d.]+) GB of RAM")[1]) < 10
    assert organiser.metrics()[-1]["eval_loss"] < 2.5
