"""A Lightning module, and what each of its ranks runs in the tests of a peer of several devices."""

import os

import lightning
import psutil
import torch
from lightning.pytorch import strategies
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import hivetrain
import hivetrain.integrations.lightning_callback
from hivetrain.errors import ConfigError
from tests.support.swarm import LOOPBACK

RUN = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none", "max_staleness": 0}
POINTS = torch.randn(96, 5, generator=torch.Generator().manual_seed(0))
# About the norm of a step's gradient. If every step were clipped, a wrong scale would not show.
CLIP = 1.5

STRATEGIES = {
    "ddp": lambda: "ddp_find_unused_parameters_true",
    "fsdp": lambda: strategies.FSDPStrategy(auto_wrap_policy={nn.Sequential}),
    "fsdp2": lambda: strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    "zero2": lambda: strategies.DeepSpeedStrategy(
        stage=2, initial_scale_power=8, reduce_bucket_size=64, allgather_bucket_size=64
    ),
    "zero3": lambda: strategies.DeepSpeedStrategy(stage=3, reduce_bucket_size=64, allgather_bucket_size=64),
}


class Net(lightning.LightningModule):
    """No size is a multiple of the ranks. It has a buffer, and layers that are tied, frozen and unused."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5).requires_grad_(False))
        self.first, self.second, self.unused = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(1, 7)
        self.second.weight = self.first.weight
        self.register_buffer("batches", torch.zeros(1))
        self.seen, self.rates = [], []

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (self.body, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, points):
        return self.second(self.first(self.body(points.to(next(self.parameters())))).tanh())

    def loss(self, indices):
        return (self(POINTS[indices]).float() - 3 * POINTS[indices].roll(1, 1)).square().mean()

    def training_step(self, indices):
        self.seen.append(indices.tolist())
        self.rates.append(self.lr_schedulers().get_last_lr()[0])
        self.batches += 1 + self.global_rank
        return self.loss(indices)

    def validation_step(self, indices):
        self.loss(indices)

    def configure_optimizers(self):
        # With this `eps`, a step depends on the gradient's scale.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1, eps=0.1, weight_decay=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


def fit(net, kind, folder, run, loader=None, checkpoint=None, callbacks=(), **changes):
    """Returns the trainer."""
    options = {"accelerator": "cpu", "devices": 2, "strategy": STRATEGIES[kind](), "logger": False}
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    options |= {"default_root_dir": folder, "gradient_clip_val": CLIP, "max_epochs": -1, "val_check_interval": 4}
    trainer = lightning.Trainer(
        callbacks=[hivetrain.CollaborativeCallback(**RUN | run), *callbacks], **options | changes
    )
    loader = DataLoader(range(len(POINTS)), batch_size=2, shuffle=True) if loader is None else loader
    trainer.fit(net, loader, DataLoader(range(2)), ckpt_path=checkpoint)
    return trainer


def report(net, trainer):
    # FSDP1 gathers the weights in a wrapper of its own.
    model = trainer.strategy.model if isinstance(trainer.strategy, strategies.FSDPStrategy) else net
    with torch.no_grad():
        outputs = model(POINTS).float().tolist()
    return {"seen": net.seen, "rates": net.rates, "batches": float(net.batches), "outputs": outputs}


def train_save_and_resume(pause, kind, folder, **changes):
    """Rank 0's batches have 3 samples and rank 1's have 1. A step has two micro-batches, each of two batches."""
    rank, reports = int(os.environ["RANK"]), []
    for seed, (steps, checkpoint) in enumerate([(3, None), (5, folder / "3.ckpt")]):
        loader = DataLoader(range(len(POINTS))[rank::2], batch_size=3 - 2 * rank, shuffle=True)
        options = {"max_steps": steps, "accumulate_grad_batches": 2, "use_distributed_sampler": False} | changes
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", auto_insert_metric_name=False, every_n_train_steps=steps
        )
        options |= {"callbacks": [saver], "enable_checkpointing": True}
        trainer = fit(net := Net(seed), kind, folder, {"target_batch_size": 16}, loader, checkpoint, **options)
        reports.append(report(net, trainer))
    return reports


class PausesOnce(lightning.Callback):
    def __init__(self, pause, step):
        self._pause, self._step = pause, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero and trainer.global_step == self._step:
            self._step = None
            self._pause(trainer.strategy.peer.peer_id)


def join(pause, kind, folder, addresses, pause_at):
    trainer = fit(
        net := Net(seed=1), kind, folder, {"initial_peers": addresses}, callbacks=[PausesOnce(pause, pause_at)]
    )
    return report(net, trainer)


class Fails(Net):
    def on_train_batch_start(self, *_):
        if self.global_step == 1 and self.global_rank == 1:
            raise ZeroDivisionError


class Clamps(Net):
    def on_train_batch_end(self, *_):
        if self.global_rank == 1:
            self.first.bias.data.mul_(0.5)


class ClipsTheStep(Net):
    def configure_gradient_clipping(self, *_, **__):
        raise AssertionError("it is refused first")


class HooksTheStep(Net):
    def configure_optimizers(self):
        optimizers, schedules = super().configure_optimizers()
        optimizers[0].register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(self.parameters(), 0.1))
        return optimizers, schedules


class ClipsEachBatch(Net):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


def collect_errors(pause, cases, folder):
    """Fit each kind of net in turn, and return the refusals that this rank has had."""
    errors = []
    for kind, net in cases:
        try:
            fit(net(), kind, folder, {"target_batch_size": 16}, max_steps=4)
        except ConfigError as error:
            errors.append(str(error))
    return errors


def fail(pause, folder):
    try:
        fit(Fails(), "ddp", folder, {"target_batch_size": 4}, max_steps=4)
    except Exception as error:  # noqa: BLE001 - the process lives on, as a notebook's would
        pause((error, [each.name() for each in psutil.Process().children()]))
