"""Fit a curve together.

python examples/quickstart.py            founds a run, and prints its address
python examples/quickstart.py ADDRESS    joins it, from a second terminal
"""

import sys

import torch

import hivetrain

model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))

with hivetrain.CollaborativeOptimizer(
    torch.optim.AdamW(model.parameters(), lr=1e-2),
    run_id="quickstart",
    initial_peers=sys.argv[1:] or None,
    host_maddrs=["/ip4/127.0.0.1/tcp/0"],
    model=model,
    batch_size_per_step=32,
    target_batch_size=256,
    min_peers=2,
    max_steps=200,
) as opt:
    print(opt.addresses[0], flush=True)
    while not opt.finished:
        x = torch.rand(32, 1) * 6 - 3
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        opt.step(loss=loss)
        opt.zero_grad()

print(f"sin(1) is about {model(torch.ones(1)).item():.6f}")
