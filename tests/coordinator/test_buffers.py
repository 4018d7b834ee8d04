"""A batch norm net through each front door. Its checkpoints and its joiners must score as on one machine."""

import copy
import json
import zlib

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hivetrain
from hivetrain.audit.run import run_audit
from hivetrain.config.admin import AuditArguments
from hivetrain.tasks import load_task, prepare_job
from tests.support.batch_norm import NAME, blobs, build_net, loss_on, scores
from tests.support.jobs import small_settings
from tests.support.replay import batches_of, commits_in
from tests.support.swarm import LOOPBACK, Trainer, one_round
from tests.trainer.test_ranks import start_ranks

pytestmark = pytest.mark.timeout(240)

RUN = {"run_id": "test", "host_maddrs": LOOPBACK}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def batch_at(peer, start, stop):
    return blobs([zlib.crc32(f"{peer}/{index}".encode()) for index in range(start, stop)])


class Classifier(Trainer):
    def backward(self):
        start = self.opt.position
        loss = loss_on(self.model, batch_at(self.opt.peer_id, start, start + self.batch_size))
        loss.backward()
        return loss


def from_checkpoint(folder):
    model = build_net(seed=99)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


def one_machine(commits):
    """Takes each step's samples as one batch."""
    model = build_net()
    optimizer = sgd(model)
    for commit in commits:
        batches = [batch_at(share.peer, *each) for share in commit.shares for each in share.positions]
        optimizer.zero_grad()
        loss_on(model, [torch.cat(column) for column in zip(*batches, strict=True)]).backward()
        optimizer.step()
    return model


def test_the_best_checkpoint_and_a_joiner_score_as_one_machine_does(swarm, every_strategy, tmp_path, capsys):
    settings = {"target_batch_size": 96, "max_steps": 60, "save_checkpoint_step_interval": 20, **swarm.run_settings}
    model, joining = build_net(), {"target_batch_size": None}
    swarm.run_settings = {}
    with hivetrain.Coordinator(sgd(model), model=model, output_dir=tmp_path, evaluate=scores, **RUN, **settings) as run:
        joining["initial_peers"] = run.addresses
        peers = [Classifier(**vars(swarm.add(build_net(), sgd, batch_size=size, **joining))) for size in (48, 24, 24)]
        for _ in range(59):
            one_round(peers)
        joined = scores(copy.deepcopy(swarm.add(build_net(seed=1), sgd, **joining).model))
        one_round(peers)
        assert run.wait(60)
    wanted, best = scores(one_machine(commits_in(tmp_path))), scores(from_checkpoint(tmp_path / "best"))
    print(every_strategy, wanted, best, joined)
    assert (tmp_path / "best").resolve().name == "step-60"
    assert best == scores(peers[0].model)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"] == best["loss"]
    assert min(best["accuracy"], joined["accuracy"]) > wanted["accuracy"] - 0.02 > 0.9
    if every_strategy == "gradients":
        assert best["loss"] == pytest.approx(wanted["loss"], rel=0.1)
    run_audit(AuditArguments(output_dir=tmp_path))
    assert capsys.readouterr().out.count("is what the updates since") == 3


def test_a_coordinator_that_restarts_replays_the_buffers_from_its_stored_updates(swarm, tmp_path):
    def coordinate(model):
        settings = {"target_batch_size": 8, "store_checkpoints": False}
        return hivetrain.Coordinator(sgd(model), model=model, output_dir=tmp_path, **RUN, **settings)

    with coordinate(build_net()) as run:
        peer = Classifier(**vars(swarm.add(build_net(), sgd, initial_peers=run.addresses, target_batch_size=None)))
        peer.train(until=lambda _: peer.opt.global_step == 3)
        peer.opt.close()
    with coordinate(model := build_net(seed=1)):
        torch.testing.assert_close(model.state_dict(), peer.model.state_dict(), rtol=0, atol=0)
    assert model[0].num_batches_tracked == 3


class Labelled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_net()

    def forward(self, inputs, labels):
        return {"loss": loss_on(self.net, (inputs, labels))}


def train_with_transformers(model, batch, folder, run):
    values = {"max_steps": 4, "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, save_strategy="no", per_device_train_batch_size=len(batch[0]), **values
    )
    rows = [{"inputs": inputs, "labels": label} for inputs, label in zip(*batch, strict=True)]
    parts = {"model": model, "args": arguments, "train_dataset": rows, "optimizers": (sgd(model), None)}
    (hivetrain.CollaborativeTrainer(collaboration=run, **parts) if run else transformers.Trainer(**parts)).train()


def train_with_lightning(model, batch, folder, run):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model.net

        def training_step(self, batch):
            return loss_on(self.net, batch)

        def configure_optimizers(self):
            return sgd(self)

    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    strategy = hivetrain.CollaborativeStrategy(**run) if run else "auto"
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch), batch_size=len(batch[0]))
    lightning.Trainer(max_steps=4, strategy=strategy, default_root_dir=folder, **options).fit(Module(), loader)


@pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec)")
@pytest.mark.parametrize("train", [train_with_transformers, train_with_lightning])
def test_a_checkpoint_has_the_statistics_that_another_librarys_loop_reaches_alone(tmp_path, train):
    alone, model, batch, folder = Labelled(), Labelled(), blobs(range(16)), tmp_path / "run"
    train(alone, batch, tmp_path, None)
    settings = {"target_batch_size": 16, "max_steps": 4, "compression": "none"}
    with hivetrain.Coordinator(sgd(model), model=model, output_dir=folder, **RUN, **settings) as run:
        train(Labelled(), batch, tmp_path, RUN | {"initial_peers": run.addresses})
        assert run.wait(60)
    torch.testing.assert_close(load_file(folder / "checkpoints" / "step-4" / "model.safetensors"), alone.state_dict())


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_the_commands_give_a_checkpoint_the_statistics_of_every_ranks_samples(organiser, parallelism):
    """The first layer's follow the inputs alone, so they can be worked out from the commits."""
    task = load_task(*prepare_job(small_settings(task=NAME, model=None), organiser.root / "replay"), NAME)
    flags = [f"--task={NAME}", "--run_id=own", "--target_batch_size=16", "--batch_size_per_step=8", "--max_steps=4"]
    coordinator = organiser.command(
        "coordinator", *flags, "--max_staleness=0", f"--output_dir={organiser.folder}", f"--host_maddrs={LOOPBACK[0]}"
    )
    organiser.address = coordinator.expect(r"--initial_peers (\S+)\s")[1]
    ranks = start_ranks(organiser, 2, f"--task={NAME}", f"--parallelism={parallelism}")
    assert [each.wait() for each in (*ranks, coordinator)] == [0, 0, 0]
    wanted = build_net()[0]
    for commit in commits_in(organiser.folder):
        pieces = list(batches_of(task, commit, 8))
        for pair in zip(pieces[::2], pieces[1::2], strict=True):
            copies = [copy.deepcopy(wanted) for _ in pair]
            for norm, ((inputs, _), _) in zip(copies, pair, strict=True):
                norm(inputs)
            for own, first, second in zip(wanted.buffers(), *(norm.buffers() for norm in copies), strict=True):
                own.copy_((first + second) / 2)
    saved = from_checkpoint(organiser.folder / "checkpoints" / "step-4")[0]
    torch.testing.assert_close(dict(saved.named_buffers()), dict(wanted.named_buffers()))
    assert saved.num_batches_tracked >= 4
