"""Learns which points lie inside a circle, in a plain PyTorch loop. docs/library.md says how to run it."""

import torch

model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(100):
    points = torch.randn(64, 2)
    loss = torch.nn.functional.cross_entropy(model(points), (points.norm(dim=1) < 1).long())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"The chance that the centre is inside: {model(torch.zeros(2)).softmax(0)[1]:.6f}")
