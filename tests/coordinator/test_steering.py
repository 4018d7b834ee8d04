"""`hivetrain set` and `hivetrain status`, and a volunteer's limits, as users meet them."""

import csv
import json
import re
import signal

import pytest

from hivetrain.checkpoints.card import model_card
from tests.support.organiser import next_step

NAME = "=1+1 <b>*bee*</b> | [x](y)"


def say(organiser, *words, status=0):
    command = organiser.command(*words)
    assert command.wait() == status, command.output
    return command.output


def test_orders_steer_a_run_through_a_restart_and_a_rollback_and_pass_the_audit(organiser):
    here, flags = f"--output_dir={organiser.folder}", ["--max_steps=100000", "--schedule=constant", "--csv"]
    coordinator = organiser.coordinator(*flags)
    assert "waiting for trainers" in say(organiser, "status", organiser.folder)
    trainer = organiser.trainer("bee", f"--name={NAME}", "--csv", "--tensorboard")
    coordinator.expect(r"step 3,")
    first = int(re.search(r"from step (\d+)", say(organiser, "set", here, "--learning_rate=0.005"))[1])
    resting = int(re.search(r"waits at step (\d+)", say(organiser, "set", here, "--pause"))[1])
    trainer.expect("By the organiser's order: paused")
    coordinator.expect(rf"step {resting},")
    run = json.loads(say(organiser, "status", f"--initial_peers={organiser.address}", "--json"))
    assert (run["phase"], run["step"], run["order"]["learning_rate"]) == ("paused", resting, 0.005)
    assert (run["peers"][0]["name"], run["peers"][0]["samples"]) == (NAME, run["total_samples"])
    rates = [line["learning_rate"] for line in organiser.metrics()[first - 2 : first]]
    assert rates == pytest.approx([0.02, 0.005])

    say(organiser, "rollback", here, "--step=0")
    coordinator.process.terminate()
    coordinator.wait()
    assert "no coordinator is running" in say(organiser, "status", organiser.folder, status=1)
    assert "started again" in say(organiser, "set", here, "--max_steps=5", "--target_batch_size=8", "--resume")
    coordinator = organiser.coordinator(*flags)
    assert coordinator.wait() == trainer.wait() == 0
    lines = organiser.metrics()
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.0025] + [0.005] * 4)
    assert all(line["samples"] < 16 and line["bytes_saved"] > 0 and line["computing_seconds"] >= 0 for line in lines)
    assert "from step 1: target_batch_size 8, max_steps 5, resumed" in say(organiser, "audit", organiser.folder)

    assert len((organiser.folder / "metrics.csv").read_text().splitlines()) == 1 + 5
    with (organiser.root / "bee" / "trainer-metrics.csv").open() as file:
        *_, last = rows = list(csv.DictReader(file))
    assert len(rows) <= 5 and float(last["tokens_per_second"]) > 0 and 0 < float(last["computing_share"]) <= 1
    assert list((organiser.root / "bee" / "tensorboard" / "trainer").iterdir())
    card = model_card(organiser.progress(5), [])
    assert "bee" in card and not any(markup in card for markup in ("<b>", "*bee*", "[x]", "</b> |"))
    assert f",'{NAME}," in say(organiser, "scores", organiser.folder, "--format=csv")

    assert "has made 5 steps" in say(organiser, "set", here, "--max_steps=4", status=2)
    # A flag that has changed since outranks the order.
    coordinator = organiser.coordinator(*flags, "--max_steps=7")
    organiser.trainer("bee")
    assert coordinator.wait() == 0 and organiser.metrics()[-1]["step"] == 7
    assert organiser.metrics()[-1]["learning_rate"] == pytest.approx(0.005)


def test_a_volunteer_leaves_by_the_clock_or_by_ctrl_c_and_is_told_what_they_gave(organiser):
    coordinator = organiser.coordinator("--admission=invite", "--standbys=none")
    token = re.search(r"hivetrain1_\w+", say(organiser, "invite", f"--output_dir={organiser.folder}", "--name=a"))[0]
    status = ["status", f"--initial_peers={organiser.address}"]
    assert "this run is closed" in say(organiser, *status, status=1)
    assert "waiting for trainers" in say(organiser, *status, f"--invite={token}")

    log = organiser.root / "logs" / "bee.log"
    trainer = organiser.trainer("bee", f"--invite={token}", f"--log_file={log}", "--log_file_mb=0.001")
    next_step(coordinator)
    assert "training" in say(organiser, *status, f"--identity_path={organiser.root / 'bee' / 'trainer.key'}")
    trainer.process.send_signal(signal.SIGINT)
    assert trainer.wait() == 130
    given = int(trainer.expect(r"You contributed ([\d,]+) samples \([\d,]+ tokens\) to ")[1].replace(",", ""))
    assert given == json.loads(say(organiser, *status, f"--invite={token}", "--json"))["total_samples"] > 0
    assert "Stopped by SIGINT" in log.read_text()

    say(organiser, "set", f"--output_dir={organiser.folder}", "--pause")
    trainer = organiser.trainer("bee", "--max_hours=0.001")
    assert trainer.wait() == 0
    trainer.expect(rf"--max_hours is up\n.*With earlier visits, you have given {given:,} samples")
