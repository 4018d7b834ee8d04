"""Learns which points lie inside a circle, in a plain PyTorch loop. docs/library.md says how to run it."""

import torch

import hivetrain

model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
settings = hivetrain.read_settings(run_id="circle", batch_size_per_step=64, target_batch_size=256, max_steps=100)
optimizer = hivetrain.CollaborativeOptimizer(torch.optim.AdamW(model.parameters(), lr=1e-2), model=model, **settings)
print(*(f"Others join with HIVETRAIN_INITIAL_PEERS={address}" for address in optimizer.addresses[:1]), flush=True)

while not optimizer.finished:
    points = torch.randn(64, 2)
    loss = torch.nn.functional.cross_entropy(model(points), (points.norm(dim=1) < 1).long())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"The chance that the centre is inside: {model(torch.zeros(2)).softmax(0)[1]:.6f}")
