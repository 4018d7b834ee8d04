"""A replica's state on its way through a file, without a network."""

import errno
import math
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.replica.replica import Replica
from hivetrain.replica.state_tree import copy_to_cpu, flatten
from hivetrain.storage import scratch
from hivetrain.swarm.state_transfer.snapshot_file import require_fit, write_snapshot

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def build_replica(seed, steps, device="cpu", strategy="gradients"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(device, memory_format=torch.channels_last)
    replica = Replica(torch.optim.AdamW(model.parameters(), fused=True), model)
    replica.follow(RunSettings.parse({"run_id": "test", "target_batch_size": 8, "strategy": strategy}), trains=True)
    for _ in range(steps):
        replica.descend([torch.randn(master.shape) for master in replica.masters])
    if strategy != "gradients":
        replica.outer_state["momentum"] = [torch.randn(each.shape).to(each.device) for each in replica.strategy.shared]
    return replica


def state_of(replica):
    return flatten(copy_to_cpu(replica.snapshot()))[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("strategy", "own_steps"), [("gradients", 0), ("gradients", 1), ("slices", 1)])
def test_the_state_arrives_in_the_joiners_own_tensors_and_outlives_the_file(tmp_path, device, strategy, own_steps):
    donor, joiner = build_replica(0, 2, device, strategy), build_replica(1, own_steps, device, strategy)
    moments = [state["exp_avg"] for state in joiner.optimizer.state.values()]
    _, snapshot = write_snapshot(donor, tmp_path)
    assert not list(tmp_path.iterdir())
    joiner.load_snapshot(snapshot.tree())
    snapshot.close()
    assert all(old is new["exp_avg"] for old, new in zip(moments, joiner.optimizer.state.values(), strict=False))
    for _ in range(2 if strategy == "gradients" else 1):
        torch.testing.assert_close(state_of(joiner), state_of(donor), rtol=0, atol=0)
        gradients = [torch.randn(master.shape) for master in donor.masters]
        for replica in (donor, joiner):
            replica.descend(gradients)


def last(tensors):
    return tensors[-1].view(-1)[-1:]


FAULTS = {
    "a weight is NaN": lambda snapshot: last(snapshot["weights"]).fill_(math.nan),
    "a moment is infinite": lambda snapshot: last([snapshot["state"][3]["exp_avg_sq"]]).fill_(math.inf),
    "a moment is short": lambda snapshot: snapshot["state"][3].update(exp_avg=torch.zeros(1)),
    "a step count is missing": lambda snapshot: snapshot["state"][3].pop("step"),
    "a group is missing": lambda snapshot: snapshot["group_state"].pop(),
    "a weight is a number": lambda snapshot: snapshot["weights"].__setitem__(-1, 1.0),
    "a weight holds no numbers": lambda snapshot: snapshot["weights"].append(
        snapshot["weights"].pop().to(torch.uint8).view(torch.bits8)
    ),
    "a buffer is missing": lambda snapshot: snapshot["buffers"].pop(),
    "a local weight is NaN": lambda snapshot: snapshot.update(
        local_weights=[each * math.nan for each in snapshot["weights"]]
    ),
    "the outer state is short": lambda snapshot: snapshot.update(outer_state={"momentum": snapshot["weights"][1:]}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_snapshot_changes_nothing(tmp_path, fault):
    donor, joiner = build_replica(0, 2), build_replica(1, 1)
    FAULTS[fault](forged := copy_to_cpu(donor.snapshot()))
    donor.snapshot, before = lambda: forged, state_of(joiner)
    with pytest.raises(ProtocolError, match="cannot be used"):
        joiner.load_snapshot(write_snapshot(donor, tmp_path)[1].tree())
    torch.testing.assert_close(state_of(joiner), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "tensors",
    [
        (("a", "float32", (10**6,)),),
        (("a", "float32", (0,)),) * 1000,
        (("a", "float32", (0, 2**40, 2**40, 2**40)),),
        (("a", "qint8", (1,)),),
        (("a", "load", (1,)),),
    ],
)
def test_a_header_is_bounded_before_a_file_is_made(tmp_path, tensors):
    replica = build_replica(0, 1)
    header = write_snapshot(replica, tmp_path)[1].header
    require_fit(header, replica.blueprint())
    with pytest.raises(ProtocolError):
        require_fit(header.model_copy(update={"tensors": tensors}), replica.blueprint())


def test_a_snapshot_never_takes_the_last_of_the_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=12 * 10**9))
    scratch.open_scratch_file(tmp_path, 10 * 10**9).close()
    with pytest.raises(OSError, match=f"12,074 MB must be free, and 12,000 MB are, in {tmp_path}") as raised:
        scratch.open_scratch_file(tmp_path, 11 * 10**9)
    assert raised.value.errno == errno.ENOSPC


def test_a_peer_without_a_folder_uses_the_temporary_one_only_as_a_last_resort(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert scratch._default_folder() == tmp_path / "hivetrain"
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert scratch._default_folder() == Path(tempfile.gettempdir())


@pytest.mark.parametrize("strategy", ["gradients", "slices"])
def test_the_donors_local_weights_are_told_from_what_mirrors_share(tmp_path, strategy):
    _, snapshot = write_snapshot(build_replica(0, 1, strategy=strategy), tmp_path)
    local = [each.offset for each in snapshot.tree()["local_weights"] or ()]
    assert bool(local) == (strategy == "slices")
    assert [span.start for span in snapshot.spans if span.start in snapshot.local_span] == local


@pytest.mark.parametrize(
    "start",
    [
        lambda weights: dict.fromkeys("mv", torch.zeros_like(weights)),
        lambda weights: {"m": weights.detach(), "v": torch.zeros(()).expand(weights.shape)},
    ],
)
def test_optimizer_state_that_starts_in_shared_memory_arrives_whole(tmp_path, start):
    donor, joiner = build_replica(0, 0), build_replica(1, 0)
    for replica, make in ((donor, lambda weights: {key: torch.rand_like(weights) for key in "mv"}), (joiner, start)):
        replica.optimizer = torch.optim.SGD(replica.masters)
        replica.optimizer.state.update({master: make(master) for master in replica.masters})
    joiner.load_snapshot(write_snapshot(donor, tmp_path)[1].tree())
    torch.testing.assert_close(state_of(joiner), state_of(donor), rtol=0, atol=0)


def test_spooled_payloads_are_whole_and_aligned_as_codecs_expect(tmp_path):
    spool, payloads = scratch.Spool(tmp_path, 32), [memoryview(bytes([size]) * size) for size in (1, 13, 8, 3)]
    stored = [*spool.store(payloads[:2]), *spool.store(payloads[2:3]), *spool.store(payloads[3:])]
    spool.release()
    assert stored == payloads
    assert [torch.frombuffer(each, dtype=torch.uint8).data_ptr() % 8 for each in stored] == [0] * 4
