import signal

import psutil
import pytest
import torch

from hivetrain.checkpoints.weights import load_weights
from tests.support.commands import SMALL_RUN
from tests.support.jobs import small_task
from tests.support.replay import descend

SGD = ["--optimizer=sgd", "--momentum=0", "--weight_decay=0", "--schedule=constant", "--warmup_steps=0"]


def baseline(organiser, *flags, command="trainer", name="run"):
    own = [f"--output_dir={organiser.root / name}", f"--data={organiser.root / 'text.txt'}"]
    return organiser.command(command, "--baseline", *SMALL_RUN, *own, "--device=cpu", *flags)


def weights(organiser, step, name="run"):
    return (organiser.root / name / "baseline" / "checkpoints" / f"step-{step}" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("command", "strategy", "step_samples"), [("trainer", "gradients", 16), ("demo", "diloco", 4)])
def test_it_is_plain_training_on_the_same_config(organiser, command, strategy, step_samples):
    task = small_task(organiser.root / "again", data=organiser.root / "text.txt")
    flags = [*SGD, "--max_tokens=1000", f"--strategy={strategy}", "--max_grad_norm=none", "--hub_repo=never/pushed"]
    assert baseline(organiser, *flags, command=command).wait() == 0
    model, saved = task.build_model(True), task.build_model(False)
    for position in range(0, 64, step_samples):
        descend(task, model, [task.batch(range(position, position + step_samples))], 0.02)
    load_weights(saved, organiser.folder / "baseline" / "best")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())
    lines = organiser.metrics("run/baseline")
    assert [line["tokens"] for line in lines] == [256, 512, 768, 1024]
    assert lines[-1]["eval_loss"] == pytest.approx(task.held_out_loss(model), rel=1e-5)


def test_it_opens_no_socket_and_a_stop_changes_nothing(organiser):
    flags = ["--schedule=constant", "--eval_interval=0"]
    stopped = baseline(organiser, *flags, command="coordinator")
    stopped.expect("step 3,")
    assert not stopped.process.children() and not psutil.Process(stopped.process.pid).net_connections("inet")
    stopped.process.send_signal(signal.SIGINT)
    assert stopped.wait() == 130
    last = len(organiser.metrics("run/baseline")) + 3
    runs = [baseline(organiser, *flags, f"--max_steps={last}", name=name) for name in ("run", "unbroken")]
    assert [run.wait() for run in runs] == [0, 0]
    assert weights(organiser, last) == weights(organiser, last, "unbroken")
