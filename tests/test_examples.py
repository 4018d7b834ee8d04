import ast
import contextlib
import difflib
import json
import math
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.swarm import LOOPBACK, ROOT

EXAMPLES = ROOT / "examples"
INTEGRATIONS = ["with_trainer.py", "with_trl.py", "with_lightning.py"]


def test_the_quickstart_trains_one_model_in_two_processes():
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, ROOT / "examples" / "quickstart.py", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        founder = start()
        joiner = start(founder.stdout.readline().strip())
        answers = [process.stdout.read().split()[-1] for process in (founder, joiner)]
        assert (founder.wait(), joiner.wait()) == (0, 0)
    assert answers[0] == answers[1]
    assert float(answers[0]) == pytest.approx(math.sin(1), abs=0.15)


def code_of(path):
    if path.suffix == ".py":
        return path.read_text().splitlines()
    cells = json.loads(path.read_text())["cells"]
    return [line.rstrip("\n") for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]


@pytest.mark.parametrize("name", ["plain_pytorch.py", "notebook.ipynb", *INTEGRATIONS])
def test_joining_a_run_changes_at_most_five_lines(name):
    before, after = (list(filter(None, code_of(folder / name))) for folder in (EXAMPLES / "alone", EXAMPLES))
    edits = [edit for edit in difflib.SequenceMatcher(None, before, after).get_opcodes() if edit[0] != "equal"]
    assert 0 < sum(max(old_end - old, new_end - new) for _, old, old_end, new, new_end in edits) <= 5
    assert "hivetrain" not in "".join(before)


@pytest.fixture
def start(warm, tmp_path):
    with contextlib.ExitStack() as stack:

        def start_example(name, **settings):
            variables = {
                f"HIVETRAIN_{key.upper()}": value for key, value in {"host_maddrs": LOOPBACK[0], **settings}.items()
            }
            (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
            return stack.enter_context(warm(EXAMPLES / name, cwd=folder, environment=variables))

        yield start_example


def address_from(example):
    return example.expect(r"HIVETRAIN_INITIAL_PEERS=(\S+)\s")[1]


def chance_from(example):
    assert example.wait(200) == 0
    return float(example.expect(r"The chance that .*: ([\d.]+)\n")[1])


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", INTEGRATIONS)
def test_two_copies_of_an_example_train_one_model(start, name):
    founder = start(name, min_peers="2")
    joiner = start(name, initial_peers=address_from(founder))
    assert chance_from(founder) == chance_from(joiner) > 0.9


@pytest.mark.timeout(300)
def test_a_notebook_in_a_real_kernel_and_a_plain_loop_train_under_an_own_coordinator(start, tmp_path):
    import nbclient
    import nbformat

    coordinator = start("own_coordinator.py", min_peers="2")
    plain = start("plain_pytorch.py", initial_peers=(address := address_from(coordinator)))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    variables = {"HIVETRAIN_INITIAL_PEERS": address, "HIVETRAIN_HOST_MADDRS": LOOPBACK[0], "IPYTHONDIR": str(tmp_path)}
    nbclient.NotebookClient(notebook, timeout=200).execute(env=os.environ | variables)
    in_the_notebook = float(notebook.cells[-1].outputs[0].text.split()[-1])
    assert in_the_notebook == chance_from(plain) == chance_from(coordinator) > 0.9
    last_line = (tmp_path / "0" / "runs" / "circle" / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last_line)["eval_accuracy"] > 0.9


def test_every_message_on_the_troubleshooting_page_is_one_that_the_code_gives():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "hivetrain").rglob("*.py")]
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(value for value in constants if isinstance(value, str))
    rows = re.findall(r"^\| (`[^|]+) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for row in rows for message in re.findall("`([^`]+)`", row)]
    assert len(messages) > 40
    assert [message for message in messages if message not in texts] == []


@pytest.mark.timeout(300)
def test_three_experts_rank_each_other(tmp_path):
    flags = ["--max_steps=3", "--batch_size_per_step=2", "--eval_samples=2", "--device=cpu"]
    command = [sys.executable, ROOT / "examples" / "three_experts.py", *flags]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as example:
        try:
            table = example.communicate()[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(example.pid, signal.SIGKILL)
    assert example.returncode == 0
    # In three steps, either may be gone before the other has met it.
    assert re.search(r"\n(bert|xlm) \w{4}( +[01]\.\d{3}){1,2} *\n", table) and " gpt2 " in table, table
    assert len(list(tmp_path.glob("runs/*/*/best/model.safetensors"))) == 3
