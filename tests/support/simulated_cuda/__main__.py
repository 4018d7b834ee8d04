"""python -m tests.support.simulated_cuda [--if_no_card] SCRIPT | -m MODULE | -c CODE ..."""

import os
import sys
from pathlib import Path

from tests.support.simulated_cuda import LIBRARY_VARIABLE, is_simulated
from tests.support.simulated_cuda.build import build_library

HERE = Path(__file__).resolve().parent


def _has_card():
    import torch

    return torch.cuda.is_available()


def main(words):
    if not words:
        sys.exit(f"usage: {__doc__}")
    if words[0] == "--if_no_card":
        words, simulates = words[1:], not _has_card()
    else:
        simulates = not is_simulated()
    if simulates:
        os.environ[LIBRARY_VARIABLE] = str(build_library())
        paths = [HERE / "startup", HERE.parents[2], os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.execv(sys.executable, [sys.executable, *words])


main(sys.argv[1:])
