import json
import signal

import pytest

from tests.support.commands import SMALL_RUN, Command

pytestmark = pytest.mark.timeout(240)


def test_the_demo_trains_and_shows_its_checkpoint_and_a_sample(tmp_path):
    with Command("demo", *SMALL_RUN, "--peers=2", "--max_steps=30", "--compression=FLOAT16", cwd=tmp_path) as demo:
        assert demo.wait() == 0, demo.output
        assert demo.survivors() == []
    checkpoint = tmp_path / demo.expect(r"Checkpoint: (runs/\S+/checkpoints/step-30)\n")[1]
    steps = [json.loads(line) for line in (checkpoint.parents[1] / "metrics.jsonl").read_text().splitlines()]
    assert (len(steps), steps[0]["alive_peers"]) == (30, 2)
    assert float(demo.expect(r"Held-out loss: (\S+)")[1]) < float(demo.expect(r"step 1, .*loss (\S+),")[1]) - 1
    demo.expect(r"wrote:\n\n    The .")


@pytest.mark.parametrize(
    ("stop", "moment", "status"), [(signal.SIGINT, "step 1,", 130), (signal.SIGKILL, "--initial_peers", -9)]
)
def test_a_stopped_demo_leaves_no_process(tmp_path, stop, moment, status):
    with Command("demo", *SMALL_RUN, "--peers=1", "--max_steps=none", cwd=tmp_path) as demo:
        demo.expect(moment)
        assert len(demo.family()) >= 3  # the demo, the coordinator and its daemon
        demo.process.send_signal(stop)
        assert demo.wait() == status
        assert demo.survivors(timeout=60 if stop == signal.SIGKILL else 0) == []


def test_a_trainers_failure_ends_the_demo_with_its_cause(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('a script in the working folder was imported')")
    with Command("demo", *SMALL_RUN, "--peers=1", "--device=cuda:99", cwd=tmp_path) as demo:
        assert demo.wait() == 2
        assert demo.output.splitlines()[-1].startswith("error: trainer-1: --device cuda:99")
        assert demo.survivors() == []
