"""Keeps the metrics and checkpoints of plain_pytorch.py's run, which peers then join with that script.

Add hub_repo="owner/name" to push each checkpoint to the Hub.
"""

import torch

import hivetrain

model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
held_out = torch.randn(2000, 2)


def evaluate(model: torch.nn.Module) -> dict[str, float]:
    logits, inside = model(held_out), (held_out.norm(dim=1) < 1).long()
    accuracy = (logits.argmax(1) == inside).float().mean()
    return {"loss": torch.nn.functional.cross_entropy(logits, inside).item(), "accuracy": accuracy.item()}


settings = hivetrain.read_settings(run_id="circle", target_batch_size=256, max_steps=100, eval_interval=20)
with hivetrain.Coordinator(optimizer, model=model, output_dir="runs/circle", evaluate=evaluate, **settings) as run:
    print(f"Others join with HIVETRAIN_INITIAL_PEERS={run.addresses[0]}", flush=True)
    run.wait()

print(f"The chance that the centre is inside: {model(torch.zeros(2)).softmax(0)[1]:.6f}")
