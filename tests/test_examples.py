import contextlib
import math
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
