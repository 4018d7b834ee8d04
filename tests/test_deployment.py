"""Runs what the deployment files hold, outside a container, with their paths moved into a temporary folder."""

import configparser
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys

import psutil
import pytest
import yaml

from hivetrain.cli.commands import _COMMANDS
from hivetrain.config.addresses import with_secret
from hivetrain.config.sources import parse_arguments
from tests.support.jobs import SMALL_LLAMA
from tests.support.ports import free_port
from tests.support.swarm import ROOT, wait_until

SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
SUPERVISOR = ROOT / "deploy" / "supervise.py"


def test_the_image_copies_only_what_is_let_into_the_build_and_does_not_run_as_root():
    dockerfile = (ROOT / "Dockerfile").read_text()
    copied = {path for line in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.M) for path in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / path).exists() for path in copied)
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == ["10001"]
    (installed,) = re.findall(r"^COPY deploy/supervise.py (\S+)", dockerfile, re.M)
    assert all(service["entrypoint"] == ["python", installed] for service in SERVICES.values())

    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(re.search(r"^ARG EXTRAS=(\S+)", dockerfile, re.M)[1].split(",")) <= set(setup["options.extras_require"])


@pytest.mark.parametrize("service", SERVICES)
def test_compose_passes_on_only_variables_that_its_command_reads(service):
    fields = _COMMANDS[service.removeprefix("gpu-")][0].model_fields
    names = [name for name in SERVICES[service]["environment"] if name.startswith("HIVETRAIN_")]
    assert all(name.removeprefix("HIVETRAIN_").lower() in fields for name in names)


@pytest.mark.parametrize("service", SERVICES)
def test_compose_passes_on_the_tokens_and_keys_that_a_service_needs(service):
    needed = {"HF_TOKEN", "WANDB_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"}
    needed |= {"HIVETRAIN_HUB_REPO" if service == "coordinator" else "HIVETRAIN_INVITE"}
    # Compose takes a variable that has no value from the shell.
    assert needed <= {name for name, value in SERVICES[service]["environment"].items() if value is None}


@pytest.mark.parametrize("unit", ["hivetrain-coordinator.service", "hivetrain-trainer@.service"])
def test_a_units_command_parses_with_the_variables_that_the_manual_gives(unit, monkeypatch, tmp_path):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(ROOT / "deploy" / unit)
    service = parser["Service"]
    _, name, *flags = shlex.split(service["ExecStart"].replace("%S", str(tmp_path)).replace("%i", "main"))
    manual = (ROOT / "docs" / "deployment.md").read_text()
    lines = re.search(rf"{service['EnvironmentFile'].replace('%i', 'main')} <<'END'\n(.*?)END", manual, re.S)[1]
    for line in lines.splitlines():
        line = line.replace("PEER_ID", "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N")
        line = line.replace("/secret/SECRET", with_secret("", bytes(16)))
        monkeypatch.setenv(*line.replace("/etc/hivetrain", str(ROOT / "configs")).split("=", 1))
    arguments = parse_arguments(_COMMANDS[name][0], flags)
    assert arguments.output_dir.is_relative_to(tmp_path / service["StateDirectory"].replace("%i", "main"))
    assert (service["RestartPreventExitStatus"], service["KillMode"]) == ("2", "mixed")


@pytest.fixture
def supervise(tmp_path):
    """Starts the supervisor. Its output goes to `log`, and it is killed at the end with all that it started."""
    with contextlib.ExitStack() as stack:

        def kill(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in [process, *psutil.Process(process.pid).children()] if process.poll() is None else ():
                    each.kill()
            process.wait()
            print(process.log.read_text())

        def start(*words):
            with (log := tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log").open("w") as file:
                pipes = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file, "text": True}
                command, variables = [sys.executable, SUPERVISOR, *words], os.environ | {"PYTHONUNBUFFERED": "1"}
                process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=variables, **pipes))
            process.log = log
            stack.callback(kill, process)
            return process

        yield start


def stand_in(folder, body):
    """`python -m hivetrain` finds this first, since it is in the working folder."""
    (folder / "hivetrain.py").write_text(f"import json, os, pathlib, signal, sys\n{body}\n")


@pytest.mark.parametrize("status", [0, 2])
def test_a_killed_command_is_started_again_but_not_one_that_finished_or_had_bad_input(supervise, tmp_path, status):
    stand_in(tmp_path, f"if os.path.exists('ran'): sys.exit({status})\nopen('ran', 'w')\nos.kill(os.getpid(), 9)")
    process = supervise("trainer")
    assert process.wait() == status
    assert re.findall(r"status (\d+); starting it again", process.log.read_text()) == ["137"]


def test_a_stop_reaches_the_command_and_is_final(supervise, tmp_path):
    stand_in(
        tmp_path,
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\npathlib.Path('ready').touch()\n"
        "signal.sigwait([signal.SIGTERM])\nsys.exit(1)",
    )
    process = supervise("trainer")
    wait_until((tmp_path / "ready").exists)
    process.terminate()
    assert process.wait() == 1 and not process.log.read_text()


@pytest.mark.timeout(300)
def test_composes_trainer_finds_its_coordinator_and_the_notebook_joins_them(supervise, organiser, tmp_path):
    """The supervisors run stand-ins, and what those are asked to run is started warm, which is far cheaper."""
    import nbclient
    import nbformat

    run_port, dashboard_port = str(free_port()), str(free_port())
    moves = {
        "${CONFIG:-tiny.yaml}": "job.yaml",
        "/meeting/": f"{tmp_path}/",
        "/state/": f"{tmp_path}/",
        "/dns4/coordinator": "/dns4/localhost",
        "0.0.0.0": "127.0.0.1",
        "31337": run_port,
        "8484": dashboard_port,
    }

    def here(words):
        return [re.sub("|".join(map(re.escape, moves)), lambda found: moves[found[0]], word) for word in words]

    job = {"run_id": "small", "model": SMALL_LLAMA, "data": "text.txt", "sequence_length": 16, "warmup_steps": 1}
    job |= {"batch_size_per_step": 4, "target_batch_size": 16, "max_steps": 3, "min_peers": 2}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    (tmp_path / "coordinator").write_text("StaleId")
    health = [sys.executable, *here(SERVICES["coordinator"]["healthcheck"]["test"][2:])]
    assert subprocess.run(health, capture_output=True).returncode == 1

    def start(service):
        supervisor = supervise(*here(SERVICES[service]["command"]))
        wait_until(lambda: "\n" in supervisor.log.read_text().partition("asked: ")[2])
        words = json.loads(supervisor.log.read_text().partition("asked: ")[2])
        return supervisor, organiser.command(*words, cwd=tmp_path)

    stand_in(tmp_path, "print('asked:', json.dumps(sys.argv[1:]))\nfor line in sys.stdin: print(line, end='')")
    announcer, coordinator = start("coordinator")
    assert not (tmp_path / "coordinator").exists()
    line = coordinator.expect(r"(.*--initial_peers.*)\n")[1]
    print(line, file=announcer.stdin, flush=True)
    wait_until(lambda: subprocess.run(health).returncode == 0)
    _, trainer = start("trainer")

    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source = cells["settings"].source.replace('ADDRESS = ""', f"ADDRESS = {line!r}")
    variables = {"IPYTHONDIR": str(tmp_path), "HIVETRAIN_TRIAL_SECONDS": "0.05"}
    (content := tmp_path / "content").mkdir()
    nbclient.NotebookClient(notebook, timeout=200).execute(env=os.environ | variables, cwd=content)
    shown = {name: "".join(output.text for output in cells[name].outputs) for name in ("check", "train")}
    assert "This machine would contribute" in shown["check"] and "You contributed" in shown["train"]

    assert (trainer.wait(), coordinator.wait()) == (0, 0)
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 3
    announcer.stdin.close()
    assert announcer.wait() == 0
    late = supervise(*here(SERVICES["trainer"]["command"]))
    assert late.wait() == 0 and "The run has finished" in late.log.read_text()
