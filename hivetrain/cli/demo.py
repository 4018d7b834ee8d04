"""`hivetrain demo`: a coordinator and a few trainers, each a process of its own, as on separate machines."""

import re
import tempfile
import textwrap
import time
from pathlib import Path

from hivetrain.cli.processes import Exit, Line, Processes
from hivetrain.cli.terminal import printable
from hivetrain.config.arguments import LOOPBACK, CacheSettings, CoordinatorArguments, DemoArguments
from hivetrain.config.bucket import BucketSettings
from hivetrain.config.hardware import HardwareSettings
from hivetrain.errors import ConfigError, HivetrainError

_COORDINATOR = "coordinator"
_JOIN_LINE = re.compile(r"trainer(?:\.py)? --initial_peers (\S+)")
_STEP_LINE = re.compile(r"\S+ step (\d+)[,/]")
_PROBLEM_LINE = re.compile(r"\S+ (warning|error): ")
_SECONDS_BETWEEN_STEP_LINES = 2.0
_SECONDS_FOR_TRAINERS_TO_FINISH = 30.0


def run_demo(arguments: DemoArguments) -> None:
    output_dir = arguments.output_dir or new_folder()
    if arguments.chooses_strategy:
        from hivetrain.plan.auto import with_chosen_strategy

        here = {"output_dir": output_dir, "expected_peers": arguments.expected_peers or arguments.peers}
        arguments = with_chosen_strategy(arguments.model_copy(update=here))
    print(
        f"Starting a coordinator and {arguments.peers} trainer{'s' * (arguments.peers > 1)} in {output_dir}", flush=True
    )
    settings = arguments.model_dump(mode="json", include=set(CoordinatorArguments.model_fields))
    with Processes() as processes:
        processes.start(
            _COORDINATOR, "coordinator", settings | {"output_dir": output_dir, "min_peers": arguments.peers}
        )
        _supervise(processes, arguments, output_dir)
    if arguments.store_checkpoints:
        _show_result(arguments, output_dir)


def new_folder() -> Path:
    # In a folder that was used before, the demo would resume a finished run and have nothing to show.
    Path("runs").mkdir(exist_ok=True)
    return Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M%S-"), dir="runs")).name)


def _supervise(processes: Processes, arguments: DemoArguments, output_dir: Path) -> None:
    """Start the trainers once there is an address, and return when everyone has finished."""
    output = _Output(arguments)
    trainers: list[str] = []
    running = {_COORDINATOR}
    while running:
        match processes.next_event(None if _COORDINATOR in running else _SECONDS_FOR_TRAINERS_TO_FINISH):
            case Line(name, text):
                output.add(name, text)
                if not trainers and (join_line := _JOIN_LINE.search(text)):
                    trainers = _start_trainers(processes, arguments, output_dir, join_line[1])
                    running.update(trainers)
            case Exit(name, 0):
                running.remove(name)
            case Exit(name, status):
                raise output.failure(name, status)
            case None:
                raise HivetrainError(f"the run ended and {min(running)} did not; run again with --log_level debug")


def _start_trainers(processes: Processes, arguments: DemoArguments, output_dir: Path, address: str) -> list[str]:
    names = [f"trainer-{number}" for number in range(1, arguments.peers + 1)]
    groups = BucketSettings.model_fields | CacheSettings.model_fields | HardwareSettings.model_fields
    shared = arguments.model_dump(
        include={"task", "rewards", "log_level", "join_timeout", "leader_timeout", "tensorboard", "csv", *groups}
    )
    shared |= {"initial_peers": address, "host_maddrs": LOOPBACK, "port_mapping": False}
    for name in names:
        processes.start(name, "trainer", shared | {"output_dir": output_dir / name, "name": name})
    return names


class _Output:
    """Shows the coordinator's lines, with its steps thinned to a readable rate, and the trainers' problems."""

    def __init__(self, arguments: DemoArguments) -> None:
        self._last_step = arguments.run_settings().expected_steps
        self._shows_all = arguments.log_level == "debug"
        self._next_step_line = 0.0
        self._errors: dict[str, str] = {}

    def add(self, name: str, text: str) -> None:
        if text.startswith("error: "):
            self._errors[name] = text.removeprefix("error: ")
        elif self._shows_all or self._is_worth_showing(name, text):
            print(printable(text if name == _COORDINATOR else f"{name}: {text}"), flush=True)

    def failure(self, name: str, status: int) -> HivetrainError:
        if name in self._errors:
            return (ConfigError if status == 2 else HivetrainError)(f"{name}: {self._errors[name]}")
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return HivetrainError(f"{name} {how}; if memory ran out, lower --peers, or else try --log_level debug")

    def _is_worth_showing(self, name: str, text: str) -> bool:
        if name != _COORDINATOR:
            # A line without a time did not come through the log, so it is a crash or a library's warning.
            return bool(_PROBLEM_LINE.match(text)) or not re.match(r"\d\d:\d\d:\d\d |You contributed ", text)
        step_line = _STEP_LINE.match(text)
        if step_line is None or int(step_line[1]) == self._last_step:
            return True
        if time.monotonic() < self._next_step_line:
            return False
        self._next_step_line = time.monotonic() + _SECONDS_BETWEEN_STEP_LINES
        return True


def _show_result(arguments: DemoArguments, output_dir: Path) -> None:
    """Open the checkpoint, so that what is shown is what was saved."""
    from hivetrain.checkpoints.store import CheckpointStore
    from hivetrain.checkpoints.weights import load_weights
    from hivetrain.coordinator.folder import RunFolder
    from hivetrain.tasks import load_task, prepare_job
    from hivetrain.tasks.causal_lm import CausalLM

    folder = RunFolder(output_dir, arguments.run_id)
    if (checkpoint := CheckpointStore(folder.checkpoints_dir, arguments.keep_checkpoints).newest()) is None:
        raise HivetrainError(f"the run left no checkpoint in {output_dir}; see the coordinator's lines above")
    task = load_task(*prepare_job(arguments.job_settings(), folder.files_dir), arguments.task, arguments.rewards)
    load_weights(model := task.build_model(initial_weights=False), checkpoint.folder)
    scores = task.evaluate(model, arguments.eval_samples)
    lines = [f"Held-out {name.replace('_', ' ')}: {score:.3f}" for name, score in scores.items()]
    print(printable("\n".join(["", *lines, f"Checkpoint: {checkpoint.folder}"])), flush=True)
    for prompt, completion in task.sample_generations(model)[:1]:
        print(f"The model's answer to a held-out prompt:\n\n{textwrap.indent(printable(prompt + completion), '    ')}")
    if isinstance(task, CausalLM):
        print(f"Sample that the model wrote:\n\n{textwrap.indent(printable(task.sample(model)), '    ')}", flush=True)
