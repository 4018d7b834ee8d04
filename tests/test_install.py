"""An installation that cannot work says why in one line, and names the way out."""

import json
import subprocess
import sys

import pytest

from tests.support.swarm import ROOT

# Imports what is slow once, and then breaks the installation in a fork for each case.
PROBE = """
import json, os, signal, sys, tempfile, types, torch, google.protobuf.runtime_version
import hivetrain, hivetrain.cli

def windows():
    sys.platform, sys.modules["fcntl"] = "win32", None
    del signal.SIGHUP

def protobuf_refusing_newer_code():
    google.protobuf.__version__, google.protobuf.runtime_version.MAJOR = "5.0.0", 0

def protobuf_without_a_version_check():
    google.protobuf.__version__, sys.modules["google.protobuf.runtime_version"] = "4.25.0", None
    del google.protobuf.runtime_version

def no_hivemind():
    sys.modules["hivemind"] = None

def no_dependency_of_hivemind():
    sys.modules["uvloop"] = None

def interrupted():
    def find_spec(name, *_):
        if name == "hivemind":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as interrupt:
                raise ImportError("initialization failed") from interrupt
    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))

def library():
    try:
        from hivetrain import CollaborativeOptimizer
    except hivetrain.HivetrainError as error:
        print("error:", error, file=sys.stderr)
        return 1

ADDRESS = "--initial_peers=/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
USES = {
    "library": library,
    "trainer": lambda: hivetrain.cli.main(["trainer", ADDRESS]),
    "monitor": lambda: hivetrain.cli.main(
        ["coordinator", "--monitor_only", "--run_id=a", ADDRESS, "--output_dir", sys.argv[1]]
    ),
    "demo": lambda: hivetrain.cli.main(["demo", "--output_dir", sys.argv[1]]),
}
for line in sys.stdin:
    fault, use = line.split()
    with tempfile.TemporaryFile("w+") as errors:
        if not (child := os.fork()):
            os.dup2(errors.fileno(), 2)
            signal.alarm(60)
            globals()[fault]()
            os._exit(USES[use]() or 0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        print(json.dumps([status, errors.read()]), flush=True)
"""


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    command = [sys.executable, "-c", PROBE, tmp_path_factory.mktemp("run")]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(fault, use):
            print(fault, use, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


@pytest.mark.parametrize(
    ("fault", "use", "cause", "way_out"),
    [
        *(("windows", use, "native Windows", "WSL2") for use in ("library", "trainer", "monitor", "demo")),
        ("protobuf_refusing_newer_code", "library", "protobuf 5.0.0", "protobuf>=5.29"),
        ("protobuf_without_a_version_check", "monitor", "protobuf 4.25.0", "protobuf>=5.29"),
        ("no_hivemind", "trainer", "hivemind cannot be imported", "pip install -c constraints.txt"),
        ("no_dependency_of_hivemind", "library", "uvloop", "pip install -c constraints.txt"),
    ],
)
def test_the_cause_and_the_way_out_are_one_line(probe, fault, use, cause, way_out):
    status, errors = probe(fault, use)
    assert (status, errors.count("\n")) == (1, 1), errors
    assert errors.startswith("error: ") and cause in errors and way_out in errors


def test_an_interrupted_import_is_not_taken_for_a_broken_installation(probe):
    status, errors = probe("interrupted", "monitor")
    assert status == 130 and "error" not in errors
