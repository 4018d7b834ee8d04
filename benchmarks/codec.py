"""The int8 codec's speed and error, part by part as a round uses it."""

import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.crew import Report, Seat
from hivetrain.compression import get_codec


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int = 15) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(seat: Seat | None, device: str, count: int = 2**24) -> Report:
    """Rates in GB/s of fp32, on normal values of which each run of 4,096 is scaled by u**4, u uniform on 0 to 1."""
    torch.manual_seed(0)
    runs = count // 4096
    values = (torch.randn(runs, 4096, device=device) * torch.rand(runs, 1, device=device) ** 4).view(-1)
    decoded, codec = torch.empty_like(values), get_codec("int8")
    payloads = [codec.encode(part) for part in values.split(codec.part_values)]

    def decode() -> None:
        for payload, part in zip(payloads, decoded.split(codec.part_values), strict=True):
            codec.decode(payload, part)

    works: dict[str, Callable[[], object]] = {
        "copy": lambda: decoded.copy_(values),
        "encode": lambda: [codec.encode(part) for part in values.split(codec.part_values)],
        "decode": decode,
    }
    report = {name: values.nbytes / median_seconds(work, values.device) / 1e9 for name, work in works.items()}
    return {**report, "error": ((decoded - values).norm() / values.norm()).item()}
