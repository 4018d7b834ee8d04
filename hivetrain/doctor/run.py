"""`hivetrain doctor`: runs each check that the earlier ones allow.

Whatever needs torch, hivemind or transformers is imported inside a check, since any of them may be what is broken.
"""

import logging
import os
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from hivetrain.config.doctor import DoctorArguments
from hivetrain.doctor import machine_checks
from hivetrain.doctor.findings import Finding, Report, one_line, size
from hivetrain.errors import ConfigError, HivetrainError
from hivetrain.trainer.workspace import Workspace, open_workspace

if TYPE_CHECKING:
    from hivetrain.doctor.network_checks import Visit
    from hivetrain.plan.forecast import Speed
    from hivetrain.swarm import Peer
    from hivetrain.tasks.base import LoadedTask
    from hivetrain.trainer.device import Hardware

_NOT_ADMITTED = "the run has not admitted this peer"


def run_doctor(arguments: DoctorArguments) -> None:
    """Raises HivetrainError at the end if any check has failed."""
    # The trial's downloads may be long, so their progress is shown whatever the log's level.
    logging.getLogger("hivetrain.display").setLevel(logging.INFO)
    report = Report()
    with ExitStack() as stack:
        outlook = _Examination(arguments, report, stack).carry_out()
    print("", *map(one_line, outlook), sep="\n", flush=True)
    if failed := report.failed:
        raise HivetrainError(f"{len(failed)} of the checks failed ({', '.join(failed)}); each line above has its fix")


class _Examination:
    def __init__(self, arguments: DoctorArguments, report: Report, stack: ExitStack) -> None:
        self._arguments, self._report, self._stack = arguments, report, stack
        # Whether the user has said which key the trainer will have, and this peer has it.
        self._has_chosen_key = bool(arguments.output_dir or arguments.identity_path)

    def carry_out(self) -> list[str]:
        """Returns the closing lines."""
        self._installation()
        hardware, workspace = self._device(), self._folder()
        self._chain()
        report, has_address = self._report, self._arguments.initial_peers is not None
        peer = self._daemon(workspace)
        if peer is not None and has_address and (visit := self._visit(peer)) is not None:
            task = self._task(visit, workspace)
            self._hub(task)
            return self._outlook(visit, self._trial(visit, task, hardware))
        why = "the run was not reached" if has_address else "needs --initial_peers"
        report.skip(why, "run", "clock", "reachability", "bandwidth")
        self._hub(None)
        with report.checking("memory"):
            report.skip(f"{size(machine_checks.free_ram())} of RAM is free; for a model's needs, give a run", "memory")
        if has_address:
            return ["What this machine would contribute is not known until the run is reached."]
        return ["To learn what this machine would contribute to a run, pass its address as --initial_peers."]

    def _installation(self) -> None:
        for name, check in (
            ("platform", machine_checks.check_platform),
            ("versions", machine_checks.check_versions),
            ("file limit", machine_checks.check_file_limit),
        ):
            with self._report.checking(name):
                self._report.add(name, check())

    def _is_installed(self, name: str, module: str) -> bool:
        """Skip a check whose module cannot be imported, so that one broken package is reported only once."""
        if self._report.verdicts["versions"] == "FAIL" and not machine_checks.imports(module):
            self._report.skip("needs the installation mended", name)
            return False
        return True

    def _device(self) -> "Hardware | None":
        if self._is_installed("device", "hivetrain.trainer.device"):
            with self._report.checking("device"):
                from hivetrain.trainer.device import pick_hardware
                from hivetrain.trainer.zero.refusals import require_usable_settings

                require_usable_settings(self._arguments)
                hardware = pick_hardware(self._arguments)
                self._report.add("device", machine_checks.check_device(hardware, self._arguments.device != "auto"))
                return hardware
        return None

    def _folder(self) -> Workspace:
        """Open the trainer's own folder, so that the run sees its identity and it can reuse what is downloaded now."""
        arguments, report = self._arguments, self._report
        workspace, folder = None, arguments.output_dir or Path(os.environ.get("XDG_STATE_HOME") or "~").expanduser()
        with report.checking("folder"):
            if arguments.initial_peers is not None or arguments.netuid is not None:
                workspace = self._stack.enter_context(open_workspace(arguments))
                folder = workspace.folder
            report.add("folder", machine_checks.check_disk(folder, arguments.cache_gb * 1e9))
        if workspace is not None:
            return workspace
        self._has_chosen_key = arguments.identity_path is not None
        scratch = Path(self._stack.enter_context(TemporaryDirectory(prefix="hivetrain-")))
        return self._stack.enter_context(open_workspace(arguments.model_copy(update={"output_dir": scratch})))

    def _chain(self) -> None:
        arguments = self._arguments
        if arguments.netuid is not None and self._is_installed("chain", "hivetrain.subnet.joining"):
            with self._report.checking("chain"):
                from hivetrain.subnet.chain import read_subnet
                from hivetrain.subnet.joining import settings_from
                from hivetrain.subnet.wallet import load_hotkey

                hotkey, subnet = load_hotkey(arguments), read_subnet(arguments)
                found = settings_from(subnet, arguments, hotkey)
                self._arguments = arguments.model_copy(update=found.model_dump(include={"initial_peers", "founder"}))
                uid = subnet.neurons[hotkey.ss58_address].uid
                self._report.add("chain", Finding("ok", f"the hotkey has uid {uid} in subnet {arguments.netuid}"))

    def _daemon(self, workspace: Workspace) -> "Peer | None":
        arguments, report = self._arguments, self._report
        if not self._is_installed("p2pd", "hivetrain.swarm.peer.peer"):
            return None
        with report.checking("p2pd"):
            from hivetrain.swarm import Peer

            # Only the admission check may use the invitation, and nothing here should wait for a lost leader.
            own = {"invite": None, "leader_timeout": arguments.join_timeout}
            key = {"identity_path": arguments.identity_path or workspace.identity}
            settings = arguments.peer_settings().model_copy(update=own | key)
            try:
                peer = self._stack.enter_context(Peer(settings, offers_relay=arguments.auxiliary))
            except ConfigError as error:
                # The port or the key is taken. A visitor that needs neither can do most of the other checks.
                report.add("p2pd", Finding("FAIL", str(error)))
                self._has_chosen_key = False
                visitor = settings.model_copy(update={"client_mode": True, "identity_path": None})
                return self._stack.enter_context(Peer(visitor))
            peer.use_peer_cache(workspace.peer_cache)
            report.add("p2pd", Finding("ok", f"listens on {', '.join(peer.listen_maddrs) or 'no port'}"))
            return peer
        return None

    def _visit(self, peer: "Peer") -> "Visit | None":
        report, visit = self._report, None
        with report.checking("run"):
            from hivetrain.doctor.network_checks import Visit

            visit = Visit(peer, self._arguments)
            report.add("run", visit.check_run())
        if visit is None:
            return None
        report.add("clock", visit.check_clock())
        with report.checking("admission"):
            report.add("admission", visit.check_admission(may_enrol=self._has_chosen_key))
        if visit.is_admitted or visit.overview:
            with report.checking("progress"):
                report.add("progress", visit.check_progress())
        if visit.is_admitted:
            with report.checking("reachability"):
                report.add("reachability", visit.check_reachability())
            # A peer may decline to be probed, and still be trained with.
            with report.checking("bandwidth", "warn"):
                report.add("bandwidth", visit.check_bandwidth())
        report.skip(_NOT_ADMITTED, "progress", "reachability", "bandwidth")
        return visit

    def _task(self, visit: "Visit", workspace: Workspace) -> "LoadedTask | None":
        arguments, report = self._arguments, self._report
        if arguments.auxiliary:
            report.skip("an auxiliary peer trains nothing", "task", "hub", "memory", "speed")
        elif not visit.run.manifest.job:
            report.skip("the run trains its founder's own loop; join it with their script", "task")
        elif not visit.is_admitted or not arguments.trial_seconds:
            report.skip("--trial_seconds is 0" if visit.is_admitted else _NOT_ADMITTED, "task")
        elif self._is_installed("task", "hivetrain.doctor.task_checks"):
            with report.checking("task"):
                from hivetrain.tasks.fetch import FetchedFiles, fetch_task

                files = FetchedFiles(visit.peer, workspace.files, arguments)
                self._stack.enter_context(closing(files.cache))
                task = fetch_task(visit.peer, files, arguments.task, arguments.rewards)
                report.add("task", Finding("ok", f"{task.job.task} loads here"))
                return task
        return None

    def _hub(self, task: "LoadedTask | None") -> None:
        if "hub" not in self._report.verdicts and self._is_installed("hub", "hivetrain.doctor.hub_checks"):
            with self._report.checking("hub"):
                from hivetrain.doctor.hub_checks import check_hub

                self._report.add("hub", check_hub(task, self._arguments.use_hub_login))

    def _trial(self, visit: "Visit", task: "LoadedTask | None", hardware: "Hardware | None") -> "Speed | None":
        arguments, report, settings = self._arguments, self._report, visit.peer.run_settings()
        trial = None
        if hardware and not arguments.auxiliary and self._is_installed("memory", "hivetrain.doctor.task_checks"):
            with report.checking("memory"):
                from hivetrain.doctor.task_checks import Room, Trial, check_speed

                room, activations = Room(visit.run.manifest, hardware, arguments), None
                if task is not None and room.fits and "hub" not in report.failed:
                    with report.checking("speed"):
                        built = Trial(task, hardware, arguments)
                        room.make_room_for(built.model)
                        if room.fits:
                            activations, trial = built.fit_into(room.spare), built
                report.add("memory", room.check(activations))
        if trial is not None:
            with report.checking("speed"):
                speed, overview = trial.measure(settings), visit.overview
                step = overview.seconds_per_step if overview and overview.trainers else None
                report.add("speed", check_speed(speed, settings, step))
                return speed
        report.skip("needs the device", "memory")
        report.skip("needs the run's task, its data, and room for its model", "speed")
        return None

    def _outlook(self, visit: "Visit", speed: "Speed | None") -> list[str]:
        if visit.overview is None:
            self._report.skip("needs the run's progress", "traffic")
        else:
            with self._report.checking("traffic", "warn"):
                from hivetrain.doctor.outlook import Outlook

                settings, blueprint = visit.peer.run_settings(), visit.run.manifest.blueprint
                outlook = Outlook(
                    settings, blueprint, visit.overview, self._arguments, visit.link, speed, visit.reduces
                )
                self._report.add("traffic", outlook.check_traffic())
                return outlook.summary()
        return ["What this machine would contribute is not known until the run tells its progress."]
