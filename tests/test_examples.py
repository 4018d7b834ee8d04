import ast
import contextlib
import math
import re
import subprocess
import sys

import pytest

from tests.support.swarm import ROOT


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


def test_every_message_on_the_troubleshooting_page_is_one_that_the_code_gives():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "hivetrain").rglob("*.py")]
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(value for value in constants if isinstance(value, str))
    rows = re.findall(r"^\| (`[^|]+) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for row in rows for message in re.findall("`([^`]+)`", row)]
    assert len(messages) > 40
    assert [message for message in messages if message not in texts] == []
