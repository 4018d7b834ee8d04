"""An organiser's commands for a run with strangers in it, as they are typed."""

import csv
import io
import json
import signal
from contextlib import closing

import pytest

from hivetrain.checkpoints.card import model_card
from hivetrain.cli import main
from hivetrain.transport.libp2p.key_file import KeyFile
from tests.support.commands import LOOPBACK
from tests.support.swarm import wait_until

pytestmark = pytest.mark.timeout(400)

NAME = '=HYPERLINK("x"), <b>|'


@pytest.fixture
def hivetrain(organiser):
    def run(*words, status=0):
        command = organiser.command(*words)
        assert command.wait() == status, command.output
        return command.output

    return run


def test_a_run_by_invitation_from_its_first_token_to_its_audit(organiser, hivetrain):
    folder = f"--output_dir={organiser.folder}"
    defences = ["--validators=coordinator", "--reducers=trusted", "--clipping=centered", "--wandb_project=p"]
    coordinator = organiser.coordinator("--admission=invite", *defences, wait=False)
    organiser.address = coordinator.expect(r"--initial_peers (\S+) --invite TOKEN\n")[1]

    def invite(name):
        return hivetrain("invite", folder, f"--name={name}").split()[-1]

    def scores():
        return {row["name"]: row for row in json.loads(hivetrain("scores", organiser.folder, "--format=json"))["peers"]}

    tokens = [invite(NAME), invite("second")]
    first = organiser.trainer("first", environment={"HIVETRAIN_INVITE": tokens[0]})
    second = organiser.trainer("second", f"--invite={tokens[1]}", "--log_level=debug")
    log = organiser.folder / "state" / "commits.log"
    wait_until(lambda: log.read_bytes().count(b"verified") > 40, 120)
    hivetrain("ban", folder, f"--peer={second.peer_id}", "--reason=a test")
    second.expect("\nerror: this peer is banned from the run: a test")

    # The guest stands in while the coordinator is stopped, and the restart names no admission.
    coordinator.process.send_signal(signal.SIGTERM)
    assert coordinator.wait() == 128 + signal.SIGTERM
    first.expect("This peer leads the run now")
    before = scores()
    assert (before["second"]["banned"], before["second"]["weight"], before[NAME]["weight"]) == (True, 0, 1)
    assert 0 < before[NAME]["verified"] <= before[NAME]["samples"] and before[NAME]["score"] > 0.8
    tokens.append(invite("late"))
    restarted = organiser.coordinator(*defences, wait=False)
    first.expect("Handing the run back")
    restarted.expect("--invite TOKEN")
    assert "banned from the run: a test" in organiser.trainer("second", wait=False).expect("error: .*")[0]
    watching = ["--monitor_only", "--run_id=small", "--refresh_period=0.3", f"--initial_peers={organiser.address}"]
    watching += [LOOPBACK, f"--output_dir={organiser.root / 'monitor'}"]
    assert "the run is by invitation" in hivetrain("coordinator", *watching, status=1)
    monitor = organiser.command("coordinator", *watching, f"--invite={invite('monitor')}")
    late = organiser.trainer("late", f"--invite={tokens[2]}")
    monitor.expect(r"step \d+, ")
    monitor.kill()
    hivetrain("invite", folder, "--name=late", "--revoke")
    assert late.wait() == 1 and "invitation was revoked" in late.output
    shown = hivetrain("invite", folder, "--show")
    assert [line.split()[-5] for line in shown.splitlines()[1:]] == ["used", "banned", "revoked", "used"]
    assert NAME in hivetrain("scores", folder, f"--initial_peers={organiser.address}")
    restarted.process.send_signal(signal.SIGTERM)
    assert restarted.wait() == 128 + signal.SIGTERM

    after = scores()
    assert before[NAME]["verified"] < after[NAME]["verified"] <= after[NAME]["samples"]
    assert after["second"]["samples"] == before["second"]["samples"]
    rows = list(csv.DictReader(io.StringIO(hivetrain("scores", organiser.folder, "--format=csv"))))
    assert rows[0]["name"] == f"'{NAME}" and sum(float(row["weight"]) for row in rows) == pytest.approx(1)
    assert f"{after[NAME]['verified']:,}" in hivetrain("audit", organiser.folder)
    progress = organiser.progress(organiser.metrics()[-1]["step"])
    assert f"| {progress.records[first.peer_id].verified:,} |" in model_card(progress, [])

    outputs = "".join(each.output for each in (coordinator, restarted, first, second, late)).encode()
    stored = [path.read_bytes() for path in organiser.root.rglob("*") if path.is_file()]
    assert list(organiser.folder.glob("wandb/*")) and "warning: Rejected" not in coordinator.output
    assert not any(token[11:].encode() in content for token in tokens for content in (outputs, *stored))


def test_a_validator_of_its_own_and_commands_without_the_founders_key(organiser, hivetrain):
    (organiser.root / "validator").mkdir()
    with closing(KeyFile(other_key := organiser.root / "validator" / "trainer.key")) as key:
        validator_id = key.identity.peer_id
    coordinator = organiser.coordinator(f"--validators={validator_id}")
    assert "This run is private" in coordinator.output
    joining = ["validator", f"--initial_peers={organiser.address}", LOOPBACK, "--device=cpu"]
    assert f"--validators {validator_id},Qm" in hivetrain(*joining, status=2)
    validator = organiser.command(*joining, f"--output_dir={other_key.parent}", "--log_level=debug")
    validator.expect("Validating 'small' from step 0")
    trainer = organiser.trainer("trainer")
    validator.expect(rf"(?s)({trainer.peer_id}: passed.*){{4}}")
    (row,) = json.loads(hivetrain("scores", f"--initial_peers={organiser.address}", "--format=json"))["peers"]
    assert (row["peer"], row["failed"], row["weight"]) == (trainer.peer_id, 0, 1)

    folder = f"--output_dir={organiser.folder}"
    assert "restart its coordinator with --admission invite" in hivetrain("invite", folder, "--name=x", status=2)
    orders = [("ban", f"--peer={trainer.peer_id}"), ("invite", "--name=x"), ("rollback", "--step=0")]
    for live in ([f"--initial_peers={organiser.address}"], []):
        for order in orders[:1] if live else orders:
            assert "the run was founded by" in hivetrain(
                *order, folder, f"--identity_path={other_key}", *live, status=2
            )
        coordinator.kill()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["invite"], "--name is missing"),
        (["invite", "--name=a\nb"], "control character"),
        (["invite", "--name=a", "--expires_in=7"], "not a length of time"),
        (["invite", "--name=a"], "holds no run"),
        (["ban", "--peer=bob"], "not a peer id"),
        (["scores", "a", "--output_dir=b"], "RUN_DIR repeats --output_dir"),
        (["audit", "nowhere"], "nowhere holds no run"),
        (["trainer", "hivetrain1_secret"], "'<token>' follows no flag; put one before it, such as --invite"),
        (["trainer", "--invitehivetrain1_secret"], "unknown flag --invite<token>"),
        (["trainer", "--initial_peers=hivetrain1_secret"], "'<token>' is not a libp2p address"),
        (["demo", "--admission=invite"], "leave out admission"),
    ],
)
def test_a_mistake_is_one_line(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert message in (error := capsys.readouterr().err) and error.count("\n") == 1
    assert list(tmp_path.iterdir()) == []
