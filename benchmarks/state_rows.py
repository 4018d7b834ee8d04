"""Rows on moving the whole state: the memory and time of a donor, a joiner, and a coordinator's checkpoints."""

import contextlib
import ctypes
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.ours import join
from benchmarks.rows import Bench, Line
from benchmarks.trial import Report, TrialPeer
from hivetrain.checkpoints.header import Progress
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.coordinator.saved_model import SavedModel
from hivetrain.replica.replica import Replica
from hivetrain.swarm.state_transfer import catch_up

MILLIONS = 50
MIRRORED_MILLIONS, DONORS, DONOR_MBITS, JOINER_MBITS = 10, 4, 25.0, 250.0
# The bytes a parameter that a new process has to gain: AdamW's two moments, and a trainer's mean gradient.
_MOMENTS, _ACCUMULATOR = 8, 4
_SAMPLE_SECONDS = 0.001


def _anonymous_bytes() -> int:
    """The resident memory that no file backs, and that the kernel therefore cannot take back."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


@contextlib.contextmanager
def _measuring(report: Report, name: str, parameters: int, gained: int = 0) -> Iterator[None]:
    """Report the block's seconds, and its peak in bytes a parameter above the start and what it is meant to gain."""
    # Memory that the allocator has kept would hide a copy.
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [_anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(_anonymous_bytes())

    (sampler := threading.Thread(target=sample)).start()
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - started
        done.set()
        sampler.join()
    report[name] = ((max(*samples, _anonymous_bytes()) - samples[0]) / parameters - gained, seconds)


def transfer(trial: TrialPeer, millions: int) -> Report:
    """Peer 0 takes a step and donates. Peer 1 joins, and then downloads the state again, as it does after a fault."""
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(millions)))
    inner, report = torch.optim.AdamW(model.parameters(), fused=True), Report()
    settings = {"target_batch_size": 4, "batch_size_per_step": 4}
    with contextlib.ExitStack() as stack:
        if not trial.rank:
            optimizer = stack.enter_context(join(trial, inner, **settings))
            model(torch.randn(4, 1000)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        trial.barrier.wait()
        with _measuring(report, "join", millions * 10**6, (_MOMENTS + _ACCUMULATOR) * trial.rank):
            if trial.rank:
                optimizer = stack.enter_context(join(trial, inner, **settings))
            trial.barrier.wait()
        with _measuring(report, "again", millions * 10**6):
            optimizer.load_state_from_peers()
            trial.barrier.wait()
    return report


def download(trial: TrialPeer, millions: int, repeats: int) -> Report:
    """The last peer downloads the state of an idle run, in turn from one member and from all of them at once."""
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(millions)))
    inner, report = torch.optim.AdamW(model.parameters(), fused=True), Report(alone=[], mirrored=[])
    with join(trial, inner, target_batch_size=4, batch_size_per_step=4) as optimizer:
        trial.barrier.wait()
        # One step gives the optimizer its state, which is two thirds of a snapshot.
        if not trial.rank:
            model(torch.randn(4, 1000)).square().mean().backward()
            optimizer.step()
        while not optimizer.global_step:
            optimizer._manager.apply_next(1)
        trial.barrier.wait()
        if trial.rank == trial.peers - 1:
            for name, least in (("alone", 10**15), ("mirrored", 0)) * repeats:
                catch_up._LEAST_VALUES_FOR_MIRRORS, started = least, time.perf_counter()
                optimizer.load_state_from_peers()
                report[name].append(time.perf_counter() - started)
        trial.barrier.wait()
    return report


def _llama(millions: int) -> SavedModel:
    """Each layer has a million parameters, and so has each of the two embeddings."""
    sizes = {"hidden_size": 256, "intermediate_size": 960, "num_attention_heads": 4, "vocab_size": 3906}
    model = LlamaForCausalLM(LlamaConfig.from_dict({"num_hidden_layers": millions - 2, **sizes}))
    return SavedModel(model, Replica(torch.optim.AdamW(model.parameters(), fused=True), model), None, None)


def checkpoints(trial: TrialPeer, millions: int) -> Report:
    """Save a checkpoint, load it over the live state as a rollback does, and load it afresh as a restart does."""
    saved, restarted, report = _llama(millions), _llama(millions), Report()
    saved.replica.descend([torch.randn_like(master) for master in saved.replica.masters])
    parameters = sum(master.numel() for master in saved.replica.masters)
    progress = Progress(run_id="benchmark", step=1, commit_hash="00" * 32, loss=None, contributors={})
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        store = CheckpointStore(Path(folder), keep=1)
        with _measuring(report, "save", parameters):
            checkpoint = store.save(saved.model, None, saved.replica.training_state(), progress)
        with _measuring(report, "rollback", parameters):
            saved.load(checkpoint)
        with _measuring(report, "restart", parameters, _MOMENTS):
            restarted.load(checkpoint)
    return report


def state_memory(bench: Bench) -> Iterator[Line]:
    donor, joiner = bench.trial("state_rows:transfer", 2, millions=MILLIONS)
    (coordinator,) = bench.trial("state_rows:checkpoints", 1, millions=MILLIONS)
    for who, (extra, seconds) in {
        "A donor": donor["join"],
        "A joiner": joiner["join"],
        "A member that downloads the state again": joiner["again"],
        "A coordinator that saves a checkpoint": coordinator["save"],
        "A coordinator that rolls back": coordinator["rollback"],
        "A coordinator that restarts": coordinator["restart"],
    }.items():
        ours = f"{extra:.2f} bytes a parameter beyond its state, in {seconds:.2f} s"
        yield f"{who}, {MILLIONS}M parameters", ours, "the state, 12 bytes a parameter", f"{extra / 12:.0%}"


def mirrors(bench: Bench) -> Iterator[Line]:
    # The leader is never a mirror, so it has the joiner's fast link, and sends no part of the state.
    links = [JOINER_MBITS, *[DONOR_MBITS] * DONORS, JOINER_MBITS]
    work = {"links": links, "millions": MIRRORED_MILLIONS, "repeats": bench.repeats}
    report = bench.trial("state_rows:download", len(links), **work)[-1]
    alone, mirrored = median(report["alone"]), median(report["mirrored"])
    yield (
        f"Links: a joiner at {JOINER_MBITS:.0f} Mbit/s downloads {12 * MIRRORED_MILLIONS} MB of state "
        f"from {DONORS} members at {DONOR_MBITS:.0f} Mbit/s each",
        f"{mirrored:.1f} s",
        f"from one of them {alone:.1f} s",
        f"{alone / mirrored:.2f}x as fast",
    )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {"state_memory": state_memory, "mirrors": mirrors}
SHAPED_ROWS = {"mirrors"}
