"""Learns which points lie inside a circle, with Lightning. docs/library.md says how to run it."""

import lightning
import torch

import hivetrain


class Circle(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))

    def training_step(self, points: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(points), (points.norm(dim=1) < 1).long())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


model = Circle()
peer = hivetrain.CollaborativeCallback(**hivetrain.read_settings(run_id="circle", target_batch_size=256))
trainer = lightning.Trainer(max_steps=100, default_root_dir="runs/circle", callbacks=[peer])
trainer.fit(model, torch.utils.data.DataLoader(list(torch.randn(4096, 2)), batch_size=64, shuffle=True))  # type: ignore[arg-type]

print(f"The chance that the centre is inside: {model.net(torch.zeros(2)).softmax(0)[1]:.6f}")
