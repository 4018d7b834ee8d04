"""Alone in a run, on data in a fixed order, a module must reach the weights that it does by itself."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import hivetrain
from hivetrain.errors import ConfigError, MismatchError
from tests.support.faults import take_steps
from tests.support.swarm import LOOPBACK

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|Checkpoint directory|resuming|LeafSpec)")

RUN = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none", "target_batch_size": 4}
POINTS = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))


class Line(lightning.LightningModule):
    interval = "step"

    def __init__(self):
        super().__init__()
        self.slope, self.seen = torch.nn.Parameter(torch.zeros(2)), []

    def training_step(self, batch):
        assert self.lr_schedulers().get_last_lr()[0] <= 0.1
        self.seen.append(batch.tolist())
        return (batch @ self.slope - 3).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


def fit(folder, run=None, kind=Line, checkpoint=None, loader=None, **changes):
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"default_root_dir": folder, "max_steps": 6, "gradient_clip_val": 2}
    options |= {"strategy": hivetrain.CollaborativeStrategy(**run)} if run else {"accumulate_grad_batches": 2}
    trainer, model = lightning.Trainer(**options | changes), kind()
    trainer.fit(model, DataLoader(POINTS, batch_size=2) if loader is None else loader, ckpt_path=checkpoint)
    assert trainer.global_step == trainer.max_steps
    return model


def test_it_trains_saves_and_resumes_as_it_does_alone(tmp_path):
    def saved_by(run):
        fit(folder := tmp_path / ("peer" if run else "alone"), run, max_steps=3)
        return next(folder.rglob("*.ckpt"))

    plain = saved_by(None)
    wanted = fit(tmp_path / "resumed", checkpoint=plain).slope
    for checkpoint in (plain, saved_by(RUN)):
        torch.testing.assert_close(fit(tmp_path / "resumed", RUN, checkpoint=checkpoint).slope, wanted)


class Logs(Line):
    def training_step(self, batch):
        self.log("loss", loss := super().training_step(batch))
        return loss


def test_loggers_count_the_runs_steps(tmp_path):
    def logged(run):
        logger = CSVLogger(tmp_path)
        fit(tmp_path, run, Logs, logger=logger, log_every_n_steps=2)
        return np.loadtxt(logger.experiment.metrics_file_path, delimiter=",", skiprows=1)

    np.testing.assert_allclose(logged(RUN), logged(None), rtol=1e-5)


class ClipsLate(Line):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.log("gradient", self.slope.grad.norm())
        if self.global_step >= 2:
            self.clip_gradients(optimizer, gradient_clip_val, "norm")


class WarmsUp(Line):
    def training_step(self, batch):
        return (batch @ self.slope - 3).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_before_optimizer_step(self, optimizer):
        self.slope.grad[0] = 0

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.02 * (self.global_step + 1)
        optimizer.step(closure=optimizer_closure)


class OneCycle(Line):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.09, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_a_schedule_that_is_sized_by_epochs_is_followed_to_its_end(tmp_path):
    alone = fit(tmp_path, kind=OneCycle, max_steps=8)
    torch.testing.assert_close(fit(tmp_path, RUN, OneCycle, max_steps=-1, max_epochs=1).slope, alone.slope)


BY_VALUE = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"}
OBEYED = {
    "a clipping hook": lambda: {"kind": ClipsLate, "gradient_clip_val": 0.5},
    "clipping by value": lambda: BY_VALUE,
    "clipping by value in bf16": lambda: BY_VALUE | {"precision": "bf16-true"},
    "step hooks": lambda: {"kind": WarmsUp},
    "a scaler": lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16))},
    "a moving average": lambda: {"callbacks": callbacks.EMAWeightAveraging(decay=0.5)},
}


@pytest.mark.parametrize("case", OBEYED)
def test_it_obeys(tmp_path, case):
    alone, peer = (fit(tmp_path, run, **OBEYED[case]()).slope for run in (None, RUN))
    torch.testing.assert_close(
        peer, alone, atol=3e-3 if case in ("a scaler", "clipping by value in bf16") else 1e-6, rtol=0
    )


class DecaysLate(Line):
    def lr_scheduler_step(self, scheduler, metric):
        if self.global_step > 3:
            scheduler.step()


class StepsItsScheduler(Line):
    def on_train_epoch_end(self):
        self.lr_schedulers().step()


class ByEpoch(Line):
    interval = "epoch"


class ClipsEachBatch(Line):
    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class Clamps(Line):
    def on_train_batch_end(self, *_):
        self.slope.data.clamp_(-0.01, 0.01)


REFUSED = {
    "lr_scheduler_step": {"kind": DecaysLate},
    "remove scheduler.step": {"kind": StepsItsScheduler},
    "one device": {"devices": 2},
    '"interval": "step"': {"kind": ByEpoch},
    "clip_grad_norm_": {"kind": ClipsEachBatch},
    "slope was edited": {"kind": Clamps},
    "StochasticWeightAveraging": {"callbacks": callbacks.StochasticWeightAveraging(0.1)},
    "GradientAccumulationScheduler": {"callbacks": callbacks.GradientAccumulationScheduler({1: 4})},
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_refuses(tmp_path, message):
    with pytest.raises(ConfigError, match=message):
        fit(tmp_path, RUN, **REFUSED[message])


def test_two_founders_with_one_seed_shuffle_differently(tmp_path):
    def first_batches():
        loader = DataLoader(POINTS, batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(0))
        return fit(tmp_path, RUN, loader=loader).seen

    assert first_batches() != first_batches()


def test_a_joiner_clips_as_the_founder_does_and_starts_elsewhere_in_the_data(swarm, tmp_path):
    module = Line()
    (inner,), _ = module.configure_optimizers()
    inner.gradient_clipping = "by value (0.5)"
    inner.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(module.parameters(), 0.5))
    founder = swarm.enter_context(hivetrain.CollaborativeOptimizer(inner, model=module, max_steps=6, **RUN))
    joining = RUN | {"initial_peers": founder.addresses}
    with pytest.raises(MismatchError, match="gradient_clipping"):
        fit(tmp_path, joining)
    joiner = fit(tmp_path, joining, **BY_VALUE)
    founder.load_state_from_peers()
    assert founder.finished and torch.equal(joiner.slope, module.slope)
    assert joiner.seen[0] != POINTS[:2].tolist()


def test_a_slow_joiner_saves_at_the_step_after_one_that_it_passes(swarm, tmp_path):
    module = Line()
    (inner,), _ = module.configure_optimizers()
    settings = RUN | {"model": module, "target_batch_size": 2, "max_steps": 6, "max_grad_norm": 2}
    founder = swarm.enter_context(hivetrain.CollaborativeOptimizer(inner, **settings))

    class IsOvertaken(Line):
        def on_train_batch_start(self, *_):
            take_steps(founder, 6, lambda: module.slope.sum(), seen_by=self.trainer.strategy.peer)

    saver = callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_on_train_epoch_end=False)
    fit(tmp_path, RUN | {"target_batch_size": 2, "initial_peers": founder.addresses}, IsOvertaken, callbacks=saver)
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["step=6.ckpt"]
