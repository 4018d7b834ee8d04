"""What the fork server of warm.py runs first: the commands' imports, behind a wall clock that a child can shift."""

import asyncio
import errno
import functools
import gc
import importlib.util
import os
import runpy
import sys
import time

from tests.support.fake_hub import TOKEN, client_constants
from tests.support.keys import rsa_that_starts_with

_true_time = time.time
_clock_offset = 0.0
# Before hivemind is imported, since it keeps the function.
time.time = lambda: _true_time() + _clock_offset

_PRELOADED = (
    "hivetrain.baseline",
    "hivetrain.cli",
    "hivetrain.coordinator.lifecycle",
    "hivetrain.dashboard.app",
    "hivetrain.dashboard.connections",
    "hivetrain.trainer.run",
    "hivetrain.validator.run",
    "netaddr",
    "tests.support.remote_peer",
    "tests.support.warm",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
)


def _preload():
    for name in _PRELOADED:
        importlib.import_module(name)
    # With a card, bitsandbytes would start CUDA, which a forked child cannot use.
    if importlib.util.find_spec("peft") and not sys.modules["torch"].cuda.device_count():
        importlib.import_module("hivetrain.tasks.lora").require_peft("the tests")
        importlib.import_module("peft")
    # These are built on first use, which each child would otherwise pay for.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    for name in ("CoordinatorArguments", "TrainerArguments", "JobSettings", "RunSettings", "PeerSettings"):
        getattr(sys.modules["hivetrain.config.arguments"], name).model_rebuild()


os.environ.setdefault("HIVEMIND_LOGLEVEL", "WARNING")
gc.disable()
_preload()
# Or each child's first collection would copy every page.
gc.freeze()
gc.enable()


def _once_the_leader_is_lost(run):
    async def stalled(download):
        while download._run.election.role == "following":
            await asyncio.sleep(0.05)
        return await run(download)

    return stalled


def _refuse_new_files(folder, event, arguments):
    if event == "open" and str(arguments[0]).startswith(folder) and arguments[2] & os.O_CREAT:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_command(
    words,
    log_path,
    key,
    lean_daemons,
    clock_offset=0,
    host=None,
    hub_url=None,
    stall_downloads=False,
    seconds_to_push=None,
    full_folder=None,
    environment=(),
    dataset_hub=None,
    cwd=None,
):
    global _clock_offset
    _clock_offset = clock_offset
    os.environ.update(environment)
    sys.modules["hivetrain.transport.libp2p.key_file"].rsa = rsa_that_starts_with(key)
    sys.modules["tests.support.daemons"].use_lean_daemons(lean_daemons)
    if host is not None:
        host.enter()
    if hub_url is not None:
        vars(importlib.import_module("huggingface_hub.constants")).update(client_constants(hub_url))
        os.environ["HF_TOKEN"] = TOKEN
    if dataset_hub is not None:
        from tests.support.dataset_hub import point_clients_at

        point_clients_at(dataset_hub, log_path.with_suffix(".cache"), setattr)
    if cwd is not None:
        os.chdir(cwd)
    if seconds_to_push is not None:
        importlib.import_module("hivetrain.checkpoints.uploader")._BASE_EXIT_SECONDS = seconds_to_push
    if full_folder is not None:
        sys.addaudithook(functools.partial(_refuse_new_files, str(full_folder)))
    if stall_downloads:
        download = sys.modules["hivetrain.swarm.state_transfer.snapshot_download"].SnapshotDownload
        download.run = _once_the_leader_is_lost(download.run)
    with open(log_path, "a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if words[0].endswith(".py"):
        # Or every child would draw the fork server's random numbers, and copies would agree without training together.
        sys.modules["torch"].seed()
        sys.argv = words
        return runpy.run_path(words[0], run_name="__main__")
    if words[0] == "remote_peer":
        return sys.modules["tests.support.remote_peer"].main(*words[1:])
    sys.exit(sys.modules["hivetrain.cli"].main(words))
