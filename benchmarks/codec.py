"""The int8 and sparse codecs' speed and error, part by part as a round uses it."""

import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.trial import Report, TrialPeer
from hivetrain.compression import Codec, SparseCodec, get_codec


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int = 15) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _block_scaled(count: int, device: str) -> torch.Tensor:
    """Normal values, of which each run of 4,096 is scaled by u**4, u uniform on 0 to 1."""
    torch.manual_seed(0)
    runs = count // 4096
    return (torch.randn(runs, 4096, device=device) * torch.rand(runs, 1, device=device) ** 4).view(-1)


def _rates(codec: Codec, values: torch.Tensor) -> tuple[Report, list[memoryview], torch.Tensor]:
    decoded = torch.empty_like(values)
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
    return report, payloads, decoded


def measure(trial: TrialPeer | None, device: str, count: int = 2**24) -> Report:
    """int8's rates, in GB/s of fp32."""
    report, _, decoded = _rates(get_codec("int8"), values := _block_scaled(count, device))
    return {**report, "error": ((decoded - values).norm() / values.norm()).item()}


def measure_sparse(trial: TrialPeer | None, device: str, count: int = 2**24) -> Report:
    """The same for k 128, beside `torch.topk` alone, and a payload's bits for each kept value."""
    values, codec = _block_scaled(count, device), SparseCodec(top_k=128, mean_top_k=1024)
    report, payloads, _ = _rates(codec, values)
    seconds = median_seconds(lambda: values.view(-1, 4096).abs().topk(128, sorted=False), values.device, repeats=3)
    return {**report, "topk": values.nbytes / seconds / 1e9, "bits": 8 * sum(map(len, payloads)) / (count / 32)}
