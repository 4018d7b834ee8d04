import json
import random
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

import hivetrain
from hivetrain.audit.log import AuditError, LogAudit
from hivetrain.audit.run import open_as_written, run_audit
from hivetrain.checkpoints.header import Progress, digest_file
from hivetrain.config.admin import AuditArguments
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.commit import Entry, Head
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.transport.libp2p.key_file import read_identity
from tests.support.strangers import identity
from tests.support.swarm import LOOPBACK, adamw, build_model

pytestmark = pytest.mark.timeout(240)


@pytest.fixture
def folder(organiser):
    flags = ["--max_steps=24", "--save_checkpoint_step_interval=8", "--validators=coordinator", "--eval_interval=0"]
    coordinator = organiser.coordinator(*flags)
    assert (organiser.trainer("trainer").wait(), coordinator.wait()) == (0, 0)
    return organiser.folder


@pytest.fixture
def audit(capsys):
    def run(folder, **options):
        run_audit(AuditArguments(output_dir=folder, **options))
        return capsys.readouterr().out

    return run


def open_log(folder):
    return closing(CommitLog(Head(step=0, hash=bytes(32)), {}, folder / "state" / "commits.log"))


def flip(path, offset, bits=1):
    content = bytearray(path.read_bytes())
    content[offset] ^= bits
    path.write_bytes(content)


def test_a_sound_run_passes_and_any_change_to_it_fails(folder, audit, tmp_path):
    """In one test, since the run is most of its time."""
    accidents = any_byte_of_the_log, any_byte_of_a_header, any_other_file
    forgeries = a_log_with_a_new_start, a_checkpoint_made_to_fit, a_lying_leader
    for check in (a_sound_run_passes, *accidents, *forgeries):
        check(shutil.copytree(folder, tmp_path / check.__name__, symlinks=True), audit)


def a_sound_run_passes(folder, audit):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    report = audit(folder)
    assert "24 commits" in report and "24 kept updates" in report and "passed, up to step 24" in report
    assert all(f"Checkpoint {step} is what the updates since step {step - 8} lead to" in report for step in (8, 16, 24))
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    (folder / "state" / "updates" / "3.bin").unlink()
    assert "Checkpoint 8 matches its hashes, and cannot be replayed without the update of step 3" in audit(folder)
    shutil.rmtree(folder / "state" / "updates")
    assert audit(folder).endswith("the newest checkpoint's weights were not replayed\n")
    assert not (folder / "state" / "updates").exists()
    with pytest.raises(AuditError, match="founded by"):
        audit(folder, founder=identity("other").peer_id)


def any_byte_of_the_log(folder, audit):
    path, run = folder / "state" / "commits.log", StateDir(folder / "state").read_run()
    with open_log(folder) as log:
        ends = list(log._offsets)
        assert any(entry.commit.ratings for entry in log.entries_after(0))
    draw = random.Random(0)
    # Every byte up to the end of the first commit, and a sample of the rest.
    for offset in (*range(ends[1]), *draw.sample(range(ends[1], ends[-1]), 150)):
        flip(path, offset, bits := draw.randrange(1, 256))
        step = sum(end <= offset for end in ends)
        with path.open("rb") as file, pytest.raises(AuditError, match=f"failed at step {step}:"):
            list(LogAudit(file, [run.manifest], AccessList(run.founder, run.manifest.genesis)).entries())
        flip(path, offset, bits)
    path.write_bytes(path.read_bytes()[: ends[20]])
    with pytest.raises(AuditError, match="step 21: the log ends before it"):
        audit(folder)


def any_byte_of_a_header(folder, audit):
    path = folder / "checkpoints" / "step-8" / "checkpoint.json"
    for offset in range(path.stat().st_size):
        flip(path, offset)
        with pytest.raises(AuditError, match="failed at step 8:"):
            open_as_written(path.parent, 8)
        flip(path, offset)
    header = json.loads(path.read_text())
    # The log allows this, since a rollback takes no position back.
    header["progress"]["positions"] = {peer: at + 1 for peer, at in header["progress"]["positions"].items()}
    path.write_text(json.dumps(header, indent=2) + "\n")
    with pytest.raises(AuditError, match=r"step 8: .* not as it was written"):
        audit(folder)
    del header["progress_checksum"]
    path.write_text(json.dumps(header, indent=2) + "\n")
    assert "passed, up to step 24" in audit(folder)


def any_other_file(folder, audit):
    files = {"state/updates/13.bin": 13} | {f"checkpoints/step-8/{p.name}": 8 for p in folder.glob("*/step-8/*")}
    files |= {f"files/{path.name}": 0 for pattern in ("*.shard", "index-*") for path in folder.glob(f"files/{pattern}")}
    for name, step in files.items():
        flip(folder / name, -1)
        with pytest.raises(AuditError, match=f"failed at step {step}:"):
            audit(folder)
        flip(folder / name, -1)
    (folder / "checkpoints" / "step-16" / "modeling.py").touch()
    with pytest.raises(AuditError, match=r"step 16: .* does not list"):
        audit(folder)


def a_log_with_a_new_start(folder, audit):
    with open_log(folder) as log:
        last, accounts = log.entry_at(24), log.accounts_at(23)
        log.restart(log.head_at(23), {"Qm": (sum(each.samples for each in accounts.values()), 0)})
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(AuditError, match="nothing in it is signed"):
        audit(folder)
    with open_log(folder) as log:
        log.restart(log.base, accounts)
        log.append(last)
    report = audit(folder)
    assert "covers nothing up to step 23" in report and f" {last.commit.samples} " in report


def rewrite_header(checkpoint, change):
    header = json.loads((checkpoint / "checkpoint.json").read_text())
    change(header)
    header["progress_checksum"] = Progress(**header["progress"]).checksum
    (checkpoint / "checkpoint.json").write_text(json.dumps(header, indent=2) + "\n")


def a_checkpoint_made_to_fit(folder, audit):
    weights = load_file(path := folder / "checkpoints" / "step-16" / "model.safetensors")
    weights["lm_head.weight"][0] += 0.01
    save_file({name: tensor.clone() for name, tensor in weights.items()}, path, metadata={"format": "pt"})
    rewrite_header(path.parent, lambda header: header["files"].update({path.name: digest_file(path).model_dump()}))
    with pytest.raises(AuditError, match="step 16: the checkpoint's weights"):
        audit(folder)
    for change in (lambda progress: progress["contributors"].update(Qm=1), lambda progress: progress.update(loss=1.5)):
        original = (header := folder / "checkpoints" / "step-8" / "checkpoint.json").read_text()
        rewrite_header(header.parent, lambda fields, change=change: change(fields["progress"]))
        with pytest.raises(AuditError, match=r"step 8: .* (credit|loss)"):
            audit(folder)
        header.write_text(original)


def a_lying_leader(folder, audit):
    """Even with the founder's key, a commit must follow from the reports and the shares."""
    shutil.rmtree(folder / "checkpoints")
    founder = read_identity(folder / "identity.key")
    with open_log(folder) as log:
        rated = next(entry.commit for entry in log.entries_after(1) if entry.commit.ratings)
    flattering = rated.ratings[0].model_copy(
        update={"after": rated.ratings[0].after.model_copy(update={"verified": 9})}
    )
    for signer, changes, fault in [
        (founder, {"ratings": (flattering,)}, "do not follow from the validators' reports"),
        (founder, {"shares": rated.shares * 2}, "a second time"),
        (identity("other"), {}, "may not lead"),
    ]:
        with open_log(folder) as log:
            log.cut(rated.step - 1, set_aside=False)
            log.append(Entry(commit := rated.model_copy(update=changes), signer.sign(commit)))
        with pytest.raises(AuditError, match=f"step {rated.step}: .*{fault}"):
            audit(folder)


def test_a_run_of_ones_own_model_with_local_steps_is_replayed_without_its_code(swarm, audit, tmp_path):
    def build():
        return torch.nn.Sequential(*build_model(0, hidden=16), torch.nn.BatchNorm1d(256))

    settings = {"strategy": "diloco", "outer_momentum": 0.5, "max_steps": 4, "save_checkpoint_step_interval": 2}
    options = {"run_id": "test", "output_dir": tmp_path, "host_maddrs": LOOPBACK, "target_batch_size": 16}
    with hivetrain.Coordinator(adamw(model := build()), model=model, **options, **settings) as coordinator:
        swarm.add(build(), initial_peers=coordinator.addresses, target_batch_size=None).train()
        assert coordinator.wait(60)
    assert audit(tmp_path).count("is what the updates since") == 2
