"""A strategy, a codec and an outer optimizer of your own. docs/extending.md explains each.

python examples/own_strategy.py            founds a run, and prints its address
python examples/own_strategy.py ADDRESS    joins it, from a second terminal
"""

import sys
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

import hivetrain


@hivetrain.register("fedprox")
class FedProx(hivetrain.LocalSteps):
    """DiLoCo, except that every local step is also pulled toward the shared weights."""

    mu = 0.5

    def local_step(self, gradients: Sequence[Tensor | None]) -> None:
        pulled = [
            None if gradient is None else gradient.to(local.device) + self.mu * (local - shared.to(local.device))
            for gradient, local, shared in zip(gradients, self.local, self.shared, strict=True)
        ]
        super().local_step(pulled)


@hivetrain.register("sign")
class SignCodec(hivetrain.Codec):
    """Sends the values' mean magnitude in fp32, and then one bit for each value's sign."""

    def encoded_size(self, count: int) -> int:
        return 4 + (count + 7) // 8

    def encode(self, values: Tensor) -> memoryview:
        array = values.cpu().numpy()
        return memoryview(bytearray(np.abs(array).mean().tobytes() + np.packbits(array > 0).tobytes()))

    def decode(self, payload: memoryview, out: Tensor) -> None:
        magnitude = np.frombuffer(payload[:4], np.float32)
        is_positive = np.unpackbits(np.frombuffer(payload[4:], np.uint8), count=len(out))
        out.copy_(torch.from_numpy(np.where(is_positive, magnitude, -magnitude)))


@hivetrain.register("heavy_ball")
class HeavyBall(hivetrain.OuterOptimizer):
    """SGD with ordinary momentum."""

    def step(
        self, weights: Tensor, mean: Tensor, state: Mapping[str, Tensor], learning_rate: float, momentum: float
    ) -> None:
        weights -= learning_rate * state["velocity"].mul_(momentum).add_(mean)


def main() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    with hivetrain.CollaborativeOptimizer(
        torch.optim.AdamW(model.parameters(), lr=1e-2),
        run_id="own-strategy",
        initial_peers=sys.argv[1:] or None,
        host_maddrs=["/ip4/127.0.0.1/tcp/0"],
        model=model,
        batch_size_per_step=32,
        target_batch_size=512,
        min_peers=2,
        max_steps=100,
        strategy="fedprox",
        compression="sign",
        outer_optimizer="heavy_ball",
        outer_learning_rate=1.0,
        outer_momentum=0.5,
    ) as opt:
        print(opt.addresses[0], flush=True)
        while not opt.finished:
            x = torch.rand(32, 1) * 6 - 3
            loss = (model(x) - x.sin()).square().mean()
            loss.backward()
            opt.step(loss=loss)
            opt.zero_grad()
    print(f"sin(1) is about {model(torch.ones(1)).item():.6f}")


if __name__ == "__main__":
    main()
