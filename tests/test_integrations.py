"""Alone in a run, on data whose order cannot matter, each loop must reach the weights that it does by itself."""

import pytest
import torch
import transformers

import hivetrain
from hivetrain.errors import ConfigError
from tests.support.jobs import SMALL_LLAMA
from tests.support.swarm import LOOPBACK

RUN = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none"}
ROW = torch.arange(8)


def trainer_of(folder, collaboration=None, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(vocab_size=8, **SMALL_LLAMA)
    )
    values = {"max_steps": 6, "learning_rate": 0.5, "optim": "sgd", "max_grad_norm": 0.5, "warmup_steps": 2}
    values |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 2, "save_steps": 3}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **values | changes)
    parts = {"model": model, "args": arguments, "train_dataset": [{"input_ids": ROW, "labels": ROW}] * 8}
    if collaboration is None:
        return transformers.Trainer(**parts)
    return hivetrain.CollaborativeTrainer(collaboration=collaboration, **parts)


def logged(trainer, key):
    return {line["step"]: line[key] for line in trainer.state.log_history if key in line}


@pytest.mark.parametrize("length", [{}, {"max_steps": -1, "num_train_epochs": 3}], ids=["steps", "epochs"])
def test_the_trainer_trains_logs_saves_and_resumes_as_it_does_alone(tmp_path, length):
    alone, peer, resumed = (trainer_of(tmp_path / str(n), run, **length) for n, run in enumerate([None, RUN, RUN]))
    alone.train()
    peer.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "1" / "checkpoint-3"))
    for trainer in (peer, resumed):
        torch.testing.assert_close(trainer.model.state_dict(), alone.model.state_dict())
        assert trainer.state.global_step == trainer.peer.global_step == 6
    assert logged(peer, "loss") == pytest.approx(logged(alone, "loss"))


def test_a_lone_trainers_checkpoint_goes_on_in_a_run_of_the_length_that_its_settings_give(tmp_path):
    alone, peer = trainer_of(tmp_path / "alone"), trainer_of(tmp_path / "peer", RUN | {"max_steps": "6"}, max_steps=4)
    alone.train()
    peer.train(resume_from_checkpoint=str(tmp_path / "alone" / "checkpoint-3"))
    torch.testing.assert_close(peer.model.state_dict(), alone.model.state_dict())
    assert logged(peer, "learning_rate") == pytest.approx(logged(alone, "learning_rate"))


def test_a_scaled_loss_is_unscaled_before_it_travels_also_with_offloaded_masters(tmp_path):
    alone, peer = trainer_of(tmp_path / "alone"), trainer_of(tmp_path / "peer", RUN | {"offload_optimizer": True})
    # Accelerate makes one only on a GPU.
    peer.accelerator.scaler = torch.amp.GradScaler("cpu")
    alone.train()
    peer.train()
    torch.testing.assert_close(peer.model.state_dict(), alone.model.state_dict())


def test_a_schedule_that_follows_a_metric_is_refused(tmp_path):
    trainer = trainer_of(tmp_path, RUN)
    trainer.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.create_optimizer())
    with pytest.raises(ConfigError, match="counts steps"):
        trainer.train()


def test_two_trainers_with_one_seed_take_different_batches(tmp_path):
    orders = []
    for _ in range(2):
        trainer, seen = trainer_of(tmp_path, RUN, max_steps=2), []
        trainer.train_dataset = [{"input_ids": ROW.roll(n), "labels": ROW.roll(n)} for n in range(64)]
        trainer.model.model.embed_tokens.register_forward_pre_hook(
            lambda _, ids, seen=seen: seen.extend(ids[0].tolist())
        )
        trainer.train()
        orders.append(seen)
    assert orders[0] != orders[1]


def fit(folder, run=None, interval="step", checkpoint=None, steps=6):
    import lightning

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.zeros(2))

        def training_step(self, batch):
            assert self.lr_schedulers().get_last_lr()[0] <= 0.1
            return (batch @ self.slope - 3).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": interval}
            ]

    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    options |= {"strategy": hivetrain.CollaborativeStrategy(**run)} if run else {"accumulate_grad_batches": 2}
    trainer, model = lightning.Trainer(max_steps=steps, gradient_clip_val=5, **options), Line()
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=2), ckpt_path=checkpoint)
    assert trainer.global_step == steps
    return model.slope


@pytest.mark.filterwarnings("ignore:.*(workers|Checkpoint directory|LeafSpec)")
def test_lightning_trains_saves_and_resumes_as_it_does_alone(tmp_path):
    run = RUN | {"target_batch_size": 4}
    wanted = fit(tmp_path / "alone")
    torch.testing.assert_close(fit(tmp_path / "peer", run), wanted)
    for folder, first_half in [(tmp_path / "in a run", run), (tmp_path / "by itself", None)]:
        fit(folder, first_half, steps=4)
        (checkpoint,) = folder.rglob("*.ckpt")
        torch.testing.assert_close(fit(folder, run, checkpoint=checkpoint), wanted)
    with pytest.raises(ConfigError, match='"interval": "step"'):
        fit(tmp_path, run, interval="epoch")


def test_settings_come_from_the_script_then_a_file_then_variables(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("max_steps: 1e3\nmin_peers: 2\n")
    monkeypatch.setenv("HIVETRAIN_MIN_PEERS", "3")
    monkeypatch.setenv("HIVETRAIN_DEVICE", "cpu")
    settings = hivetrain.read_settings(tmp_path / "run.yaml", run_id="a", max_steps=5, min_peers=1)
    assert settings == {"run_id": "a", "max_steps": "1e3", "min_peers": "3", "port_mapping": "false"}
