"""python -m benchmarks.cuda: the codec, the host transfer and the cost of `step()` on a GPU."""

import argparse
from typing import Any

import torch
from torch import nn

from benchmarks import codec
from hivetrain.optimizer import CollaborativeOptimizer

_LAYER_VALUES = 2000 * 2000


def _transfer_rates(size: int, device: torch.device) -> tuple[float, float]:
    """GB/s to the host and back, in pieces of one part."""
    there = torch.empty(size, dtype=torch.uint8, device=device).split(2**20)
    here = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda").split(2**20)
    pairs = list(zip(here, there, strict=True))
    down = codec.median_seconds(lambda: [host.copy_(part) for host, part in pairs], device, 5)
    up = codec.median_seconds(lambda: [part.copy_(host) for host, part in pairs], device, 5)
    return size / down / 1e9, size / up / 1e9


def _step_seconds(values: int, device: torch.device) -> dict[str, float]:
    """With ready-made gradients, so that only the optimizer's side is timed."""
    layers = max(1, values // _LAYER_VALUES)
    parameters = [nn.Parameter(torch.randn(_LAYER_VALUES, device=device)) for _ in range(layers)]
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    inner = torch.optim.AdamW(parameters, fused=True)

    def step(optimizer: torch.optim.Optimizer, **arguments: Any) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step(**arguments)

    seconds = {"AdamW alone": codec.median_seconds(lambda: step(inner), device, 5)}
    loopback = ["/ip4/127.0.0.1/tcp/0"]
    with CollaborativeOptimizer(inner, run_id="benchmark", target_batch_size=1000, host_maddrs=loopback) as opt:
        seconds["step() within a round"] = codec.median_seconds(lambda: step(opt, batch_size=1), device, 5)
        seconds["step() that ends one"] = codec.median_seconds(lambda: step(opt, batch_size=1000), device, 5)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[100, 1000], help="sizes; 1000 needs 24 GB")
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device here")
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, "torch", torch.__version__)
    for millions in arguments.millions:
        rates = codec.measure(None, str(device), millions * 10**6)
        down, up = _transfer_rates(millions * 10**6, device)
        print(f"\n{millions}M parameters")
        print(f"  int8, GB/s of fp32, transfer included: encode {rates['encode']:.1f}, decode {rates['decode']:.1f}")
        print(f"  encoded bytes, GB/s: to the host {down:.1f}, to the device {up:.1f}")
        for name, seconds in _step_seconds(millions * 10**6, device).items():
            print(f"  {name}: {seconds * 1000:.1f} ms")


if __name__ == "__main__":
    main()
