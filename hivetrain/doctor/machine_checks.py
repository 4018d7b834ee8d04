"""The checks that need no run. Each imports what it checks, so that a failed import becomes a finding."""

import importlib
import importlib.metadata
import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hivetrain import __version__
from hivetrain.doctor.findings import Finding, describe_error, pass_on_interrupt, size
from hivetrain.errors import HivetrainError

if TYPE_CHECKING:
    from hivetrain.trainer.device import Hardware

# By package: a module that shows whether it works. Each needs those before it.
_IMPORTS = {
    "numpy": "numpy",
    "torch": "torch",
    "hivemind": "hivetrain.transport.libp2p",
    "transformers": "transformers.modeling_utils",
}
_REINSTALL = "in a clone of hivetrain, run: pip install -c constraints.txt ."
# A reducer holds a few streams for each member.
_ENOUGH_OPEN_FILES, _FEWEST_OPEN_FILES = 4096, 256
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_platform() -> Finding:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    text = f"{platform.system()} on {platform.machine()}, {cores} cores, Python {platform.python_version()}"
    if sys.platform != "linux":
        return Finding("warn", f"{text}; only Linux is tested, so use the Docker image if anything below fails")
    return Finding("ok", text)


def check_versions() -> Finding:
    for package, module in _IMPORTS.items():
        try:
            importlib.import_module(module)
        except HivetrainError:
            raise
        except Exception as error:  # noqa: BLE001
            pass_on_interrupt(error)
            return Finding("FAIL", f"{package} cannot be imported ({describe_error(error)}); {_REINSTALL}")
    if unmet := list(_unmet_requirements()):
        return Finding("warn", f"{', '.join(unmet)}; {_REINSTALL}")
    versions = (f"{package} {importlib.metadata.version(package)}" for package in _IMPORTS)
    return Finding("ok", ", ".join([f"hivetrain {__version__}", *versions]))


def imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception as error:  # noqa: BLE001
        pass_on_interrupt(error)
        return False
    return True


def _unmet_requirements() -> Iterator[str]:
    from packaging.requirements import Requirement

    try:
        declared = importlib.metadata.requires("hivetrain") or []
    except importlib.metadata.PackageNotFoundError:
        # hivetrain is running from a checkout, and is not installed.
        return
    for wanted in map(Requirement, declared):
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
            try:
                found = importlib.metadata.version(wanted.name)
            except importlib.metadata.PackageNotFoundError:
                yield f"{wanted.name} is missing"
                continue
            if not wanted.specifier.contains(found, prereleases=True):
                yield f"{wanted.name} is {found} and should be {wanted.specifier}"


def check_file_limit() -> Finding:
    """Every command has raised its soft limit by now, as far as the hard one allows."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY or limit >= _ENOUGH_OPEN_FILES:
        return Finding("ok", "no limit on open files" if limit < 0 else f"{limit:,} open files")
    return Finding(
        "FAIL" if limit < _FEWEST_OPEN_FILES else "warn",
        f"{limit:,} open files are too few for a large run; raise the hard limit to 16384: "
        "nofile in /etc/security/limits.conf, LimitNOFILE under systemd, or --ulimit nofile under Docker",
    )


def check_disk(folder: Path, cache_bytes: float) -> Finding:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if not os.access(existing, os.W_OK):
        return Finding("FAIL", f"cannot write in {existing}; choose another --output_dir")
    if free < cache_bytes:
        return Finding(
            "warn",
            f"{size(free)} free in {folder}, and a run's data may take {size(cache_bytes)}; "
            "make room, or lower --cache_gb",
        )
    return Finding("ok", f"{size(free)} free in {folder}")


def check_device(hardware: "Hardware", was_chosen: bool) -> Finding:
    import torch

    # Run a kernel, since only that reveals a GPU that this build of torch does not support.
    with hardware.autocast():
        ones = torch.ones(8, 8, device=hardware.device)
        (ones @ ones).sum().item()
    if hardware.device.type == "cpu" and not was_chosen and Path("/dev/nvidiactl").exists():
        fix = (
            "update the NVIDIA driver, and check CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else "install its CUDA build"
        )
        return Finding("warn", f"{hardware}, since torch cannot use the NVIDIA card that is here; {fix}")
    return Finding("ok", str(hardware))


def free_ram() -> int:
    """Return the free RAM plus what this process holds, since a trainer would run in its place."""
    import psutil

    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in map(Path, _CGROUP_LIMITS):
        # A container sees all of its host's memory, and is killed at its own limit.
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)
