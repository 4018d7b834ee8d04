"""How fast a peer computes: as the organiser states it, as timed on this machine, or else as estimated."""

import dataclasses
import os
import statistics
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from hivetrain.config.hardware import HardwareSettings
from hivetrain.config.plan import PlanArguments
from hivetrain.errors import ConfigError
from hivetrain.plan.forecast import CPU_VALUE_SECONDS, GPU_VALUE_SECONDS, Speed, trainer_memory
from hivetrain.plan.workload import Workload
from hivetrain.trainer.device import Hardware, pick_hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.prefetch import build_pieces

# A model that is too large to time on a CPU will be trained on cards. This is a guess at a mid-range one.
_ASSUMED_TFLOPS = 20.0
_SLOWEST_GPU_FLOPS = 1e12
# A card's micro-batch is in bf16, and Muon's products are in TF32 at best.
_TF32_SLOWDOWN = 2
# A micro-batch is timed by default if it takes no more operations than this, which is about a second's work.
_CHEAP_FLOPS = {"cpu": 5e10, "mps": 2e12, "cuda": 2e13}
_FEWEST_TIMINGS, _TIMING_SECONDS = 3, 0.5


class FoundSpeed(NamedTuple):
    speed: Speed
    source: Literal["given", "measured", "estimated"]
    # Where the figure came from, in words to print after it.
    basis: str


def find_speed(arguments: PlanArguments, workload: Workload) -> FoundSpeed:
    """A peer's micro-batch is those of all its cards."""
    found = _find_speed_of_a_card(arguments, workload)
    return found._replace(speed=dataclasses.replace(found.speed, batch_size=found.speed.batch_size * arguments.cards))


def _find_speed_of_a_card(arguments: PlanArguments, workload: Workload) -> FoundSpeed:
    if arguments.samples_per_second is not None:
        seconds = arguments.cards * arguments.batch_size_per_step / arguments.samples_per_second
        return FoundSpeed(_speed_of(workload, seconds), "given", "as given")
    if tflops := arguments.tflops or (not arguments.measure and arguments.expected_tflops):
        seconds = arguments.cards * workload.flops / (tflops * 1e12)
        return FoundSpeed(_speed_of(workload, seconds), "given", f"from the given {tflops:g} TFLOP/s")
    if arguments.measure is not False:
        settings = arguments.hardware_settings()
        hardware = pick_hardware(settings)
        needed, memory = _bytes_to_time(arguments, workload), _memory_of(hardware.device)
        if arguments.measure and needed > memory:
            raise ConfigError(
                f"timing this model takes about {needed / 1e9:.1f} GB and {hardware.device} has {memory / 1e9:.1f} GB; "
                "lower --batch_size_per_step, or pass --samples_per_second or --tflops in place of --measure"
            )
        is_cheap = workload.flops <= _CHEAP_FLOPS[hardware.device.type] and 2 * needed <= memory
        if (arguments.measure or is_cheap) and (speed := _measure(workload, hardware, settings)) is not None:
            return FoundSpeed(speed, "measured", f"measured here on {hardware}")
        if arguments.measure:
            raise ConfigError(f"{hardware.device} ran out of memory; lower --batch_size_per_step, or drop --measure")
    basis = f"estimated for a GPU of {_ASSUMED_TFLOPS:g} TFLOP/s; see --expected_tflops"
    return FoundSpeed(_speed_of(workload, workload.flops / (_ASSUMED_TFLOPS * 1e12)), "estimated", basis)


def _speed_of(workload: Workload, seconds: float) -> Speed:
    is_gpu = workload.flops / seconds >= _SLOWEST_GPU_FLOPS
    muon_seconds = seconds * workload.muon_flops / workload.flops * (_TF32_SLOWDOWN if is_gpu else 1)
    value_seconds = GPU_VALUE_SECONDS if is_gpu else CPU_VALUE_SECONDS
    return Speed(workload.task.job.batch_size_per_step, seconds, value_seconds, muon_seconds)


def _bytes_to_time(arguments: PlanArguments, workload: Workload) -> int:
    memory = trainer_memory(arguments.run_settings(), workload.shapes, workload.frozen_bytes, arguments.optimizer)
    return memory.model + workload.activation_bytes


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _measure(workload: Workload, hardware: Hardware, settings: HardwareSettings) -> Speed | None:
    """Time the trainer's own engine on random weights. Returns None if memory runs out."""
    task, size = workload.task, workload.task.job.batch_size_per_step
    model = task.architecture().train().to(hardware.device)
    engine, pieces = Engine(task, model, hardware, settings), build_pieces(task, range(size))
    if engine.backward(pieces) is None:
        return None
    batch_seconds = _time(lambda: engine.backward(pieces), hardware.device)
    optimizer = task.build_optimizer(model)
    optimizer.step()
    step_seconds = unit_seconds = _time(optimizer.step, hardware.device)
    if workload.muon_flops:
        # Encoding is reckoned in steps that only pass over the values, as AdamW's does.
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        unit_seconds = _time(optimizer.step, hardware.device)
    return Speed(size, batch_seconds, unit_seconds / workload.trained_values, max(0.0, step_seconds - unit_seconds))


def _time(work: Callable[[], object], device: torch.device) -> float:
    durations: list[float] = []
    while len(durations) < _FEWEST_TIMINGS or sum(durations) < _TIMING_SECONDS:
        started = time.perf_counter()
        work()
        getattr(torch, device.type).synchronize()
        durations.append(time.perf_counter() - started)
    return statistics.median(durations)
