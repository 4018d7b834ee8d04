import asyncio
import json
import re
import subprocess
import sys
import types

import pytest

from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.doctor import machine_checks
from hivetrain.doctor.findings import Finding, Report
from hivetrain.doctor.hub_checks import check_hub
from hivetrain.doctor.outlook import Outlook
from hivetrain.doctor.run import run_doctor
from hivetrain.errors import HivetrainError
from hivetrain.plan.forecast import Speed
from hivetrain.protocol.manifest import Blueprint, TensorSpec
from hivetrain.protocol.messages import Chunk, End
from hivetrain.protocol.overview import Overview, PeerView
from hivetrain.protocol.probe import MOST_BYTES, Probe, ProbeLimit
from hivetrain.swarm.peer.link_probe import Link, measure_link
from hivetrain.swarm.peer.peer import Peer
from hivetrain.tasks.job import JOB_VERSION, Job
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import RefusedError
from tests.support.commands import LOOPBACK
from tests.support.fake_hub import REPO, FakeHub, Reply, client_constants
from tests.support.swarm import ROOT

STRANGER = "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


class Findings(dict):
    """Each check's verdict and text, by its name."""

    def __init__(self, output):
        lines = re.findall(r"^(ok|warn|FAIL|skip) +(\w+(?: limit)?) +(.*)$", output, re.MULTILINE)
        super().__init__({name: Finding(verdict, text) for verdict, name, text in lines})
        assert len(self) == len(lines), "a check was reported twice"
        self.ending = output.partition("\n\n")[2]

    def that(self, verdict):
        return {name for name, finding in self.items() if finding.verdict == verdict}


@pytest.fixture
def doctor(capsys, monkeypatch):
    """In this process, and with a short probe."""
    monkeypatch.setattr("hivetrain.swarm.peer.link_probe._BURST_SECONDS", 0.02)

    def examine(address=None, **flags):
        usual = {"host_maddrs": "/ip4/127.0.0.1/tcp/0", "port_mapping": False, "device": "cpu", "cache_gb": 0.001}
        arguments = DoctorArguments.parse({**usual, "trial_seconds": 0.05, "initial_peers": address, **flags})
        has_failed = False
        try:
            run_doctor(arguments)
        except HivetrainError:
            has_failed = True
        print(output := capsys.readouterr().out, file=sys.stderr)
        findings = Findings(output)
        assert has_failed == bool(findings.that("FAIL")) and findings.ending
        assert "--log_level debug" not in output
        return findings

    return examine


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as server:
        for name, value in client_constants(server.url).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield server


def test_with_no_address_the_machine_is_checked(doctor, hub):
    found = doctor()
    assert found.that("ok") >= {"platform", "versions", "device", "folder", "p2pd", "hub"}
    assert found.that("skip") == {"run", "clock", "reachability", "bandwidth", "memory"}
    assert "--initial_peers" in found.ending


def test_one_failure_does_not_stop_the_rest(doctor, unused_port):
    taken = f"/ip4/127.0.0.1/tcp/{unused_port}"
    found = doctor(f"{taken}/p2p/{STRANGER}", host_maddrs=taken, device="cuda:99", join_timeout=0.5)
    assert found.that("FAIL") == {"device", "p2pd", "run"}
    assert "change host_maddrs" in found["p2pd"].text and "cannot join through" in found["run"].text
    assert found["hub"].verdict == "warn" and "HF_ENDPOINT" in found["hub"].text


def test_a_broken_installation_is_one_finding_and_so_is_a_low_file_limit():
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512)); sys.modules['torch'] = None; "
        "import hivetrain.cli; sys.exit(hivetrain.cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "doctor", f"--initial_peers=/ip4/127.0.0.1/tcp/1/p2p/{STRANGER}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = Findings(result.stdout)
    assert (result.returncode, found.that("FAIL")) == (1, {"versions"}), result
    assert re.fullmatch(r"torch cannot be imported \(.*\); .* pip install .*", found["versions"].text)
    assert found["file limit"].verdict == "warn" and {"p2pd", "device", "run"} <= found.that("skip")
    assert result.stderr.count("\n") == 1


def test_a_live_run_is_measured_and_not_joined(organiser, doctor, monkeypatch):
    coordinator = organiser.coordinator("--target_batch_size=64", clock_offset=-300)
    idle = doctor(organiser.address)
    assert not idle.that("FAIL") and "as its only trainer" in idle.ending
    assert idle["clock"].verdict == "warn" and "s ahead of the run's" in idle["clock"].text

    trainer = organiser.trainer("trainer")
    coordinator.expect(r"step 3,")
    command = organiser.command(
        "doctor", f"--initial_peers={organiser.address}", LOOPBACK, "--trial_seconds=0.05", "--max_hours=2"
    )
    assert command.wait() == 0
    found = Findings(command.output)
    assert found.that("ok") >= {"run", "admission", "reachability", "bandwidth", "task", "memory"}
    assert "with 1 trainer" in found["progress"].text and found["hub"].verdict == "skip"
    assert re.search(r"% of the run's work: .* tokens\) a day\.\n.* a day: .* of --max_hours", found.ending)

    monkeypatch.setattr("hivetrain.doctor.task_checks.free_ram", lambda: 10**6)
    crowded = doctor(organiser.address, output_dir=organiser.root / "trainer")
    assert crowded.that("FAIL") == {"folder", "memory"} and crowded["speed"].verdict == "skip"

    status = organiser.command("status", f"--initial_peers={organiser.address}", "--json")
    assert status.wait() == 0
    peers = json.loads(status.output[status.output.index("{") :])["peers"]
    assert [peer["peer"] for peer in peers if peer["role"] == "trainer"] == [trainer.peer_id]


def test_an_invitation_is_bound_only_to_the_folder_that_the_trainer_will_have(organiser, doctor):
    organiser.coordinator("--admission=invite")
    invite = organiser.command("invite", "--name=guest", f"--output_dir={organiser.folder}")
    token = invite.expect(r"(hivetrain1_\w+)\s")[1]

    stranger = doctor(organiser.address)
    assert stranger.that("FAIL") == {"admission"} and "--invite" in stranger["admission"].text
    assert stranger["bandwidth"].verdict == "skip" and stranger["memory"].verdict == "ok"

    unbound = doctor(organiser.address, invite=token)
    assert unbound["admission"].verdict == "warn" and unbound["traffic"].verdict == "ok"

    bound = doctor(organiser.address, invite=token, output_dir=organiser.root / "guest")
    assert bound.that("ok") >= {"admission", "bandwidth", "speed"} and token not in str(bound)
    organiser.trainer("guest")


def test_a_base_model_that_the_run_needs_must_be_on_the_hub(hub):
    base = {"name": REPO, "revision": "0" * 40}
    task = types.SimpleNamespace(job=Job.parse({"version": JOB_VERSION, "lora_rank": 2, "pretrained": base}))
    hub.exists = hub.public = True
    assert check_hub(task, use_login=False).verdict == "ok"
    hub.faults["info"].append(Reply(403))
    with pytest.raises(HivetrainError, match="--use_hub_login"):
        check_hub(task, use_login=False)


def test_a_run_of_someones_own_loop_is_checked_without_a_task(swarm, doctor):
    founder = swarm.add(run_id="own")
    founder.train(until=lambda trainer: trainer.opt.global_step >= 2)
    found = doctor(founder.opt.addresses, client_mode=True, max_upload_mbps=8)
    assert not found.that("FAIL") and found.that("skip") == {"task", "speed"}
    assert "client mode" in found["reachability"].text and "before activations" in found["memory"].text
    assert float(found["bandwidth"].text.split()[0]) > 0
    assert "was not timed" in found.ending and "a day" in found.ending


def test_behind_nat_a_trainer_is_warned_and_an_auxiliary_peer_fails(internet, swarm, doctor):
    address = swarm.add_on(internet.public_host()).opt.addresses[0]
    with internet.host_behind_nat().entered():
        found = doctor(address, host_maddrs="/ip4/0.0.0.0/tcp/0")
        auxiliary = doctor(address, host_maddrs="/ip4/0.0.0.0/tcp/0", auxiliary=True)
    assert found["reachability"].verdict == "warn" and "forward a port" in found["reachability"].text
    assert auxiliary.that("FAIL") == {"reachability"}


@pytest.fixture
def visit(swarm):
    def visitor(**settings):
        addresses = swarm.add(**settings).opt.addresses
        peer = swarm.enter_context(Peer(PeerSettings(initial_peers=addresses, client_mode=True)))
        peer.find_run(enters=False)
        return peer, peer.run.leaders[0]

    return visitor


def test_a_closed_run_answers_no_strangers_probe(visit):
    peer, leader = visit(allowed_peers=[STRANGER])
    with pytest.raises(RefusedError, match="only listed peers"):
        peer.runtime.run(measure_link(peer.node, leader))


def test_probes_come_one_at_a_time_and_are_bounded_and_rationed(visit):
    peer, leader = visit()

    async def ping():
        async with ask(peer.node, leader, Probe()) as stream:
            await stream.expect(End)
            stream.send(End())

    async def overdo():
        async with ask(peer.node, leader, Probe(down=1)) as stream:
            await stream.expect(Chunk, 1)
            await stream.expect(End)
            with pytest.raises(RefusedError, match="another peer's link"):
                await ping()
            stream.send(Probe(down=MOST_BYTES))
            with pytest.raises(RefusedError, match="more than a measurement needs"):
                await stream.expect(Chunk, MOST_BYTES)
        while True:
            try:
                await ping()
            except RefusedError as error:
                if "another peer's link" not in str(error):
                    return str(error)

    assert "probed enough for now; try again in" in peer.runtime.run(asyncio.wait_for(overdo(), 60))


def test_new_identities_do_not_get_round_the_ration():
    limit = ProbeLimit()
    assert [limit.take("one", now) for now in range(5)] == [0, 0, 0, 0, 596]
    assert sum(not limit.take(f"other{number}", 10) for number in range(100)) == 16
    assert limit.take("one", 600) == 0


def outlook(link, speed, **flags):
    """Of a run of 10 million values, whose three trainers do 300 samples a second between them."""
    settings = RunSettings(run_id="a", target_batch_size=6000)
    weights = TensorSpec(name="w", shape=(10**7,), dtype="float32", trained=True)
    blueprint = Blueprint(parameters=(weights,), buffers=(), optimizer="AdamW", optimizer_attributes={}, groups=())
    peers = tuple(PeerView(peer=name, state="training", reachable=True) for name in "abc")
    overview = Overview.model_construct(
        leader="a", peers=peers, step=0, last_step=None, samples_per_second=300, seconds_per_step=20
    )
    return Outlook(settings, blueprint, overview, DoctorArguments.parse(flags), link, speed, reduces=False)


def test_a_fourth_like_peer_does_a_quarter_of_the_work_and_moves_one_update_a_step():
    fast = outlook(Link(1000, 1000, 0.001), Speed(100, 1.0))
    assert fast.pace == pytest.approx((15, 100, 0.25), rel=0.1)
    assert fast.check_traffic().verdict == "ok"
    gigabytes = float(re.search(r"send about (\d+) GB", fast.summary()[1])[1])
    assert gigabytes == pytest.approx(0.01 * 86400 / 15, rel=0.1)

    capped = outlook(Link(1000, 1000, 0.001), Speed(100, 1.0), max_upload_mbps=2)
    assert capped.pace.samples_per_second < fast.pace.samples_per_second / 2
    assert capped.check_traffic().verdict == "warn" and "raise --max_upload_mbps" in capped.check_traffic().text


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(machine_checks, "_CGROUP_LIMITS", [limit, tmp_path / "missing"])
    assert machine_checks.free_ram() == 1000
    limit.write_text("max\n")
    assert machine_checks.free_ram() > 1000


def test_other_peoples_text_stays_on_its_line_and_keeps_the_fix(capsys):
    with Report().checking("run"):
        raise HivetrainError("\x1b[2J\nok    forged hivetrain1_secret " + "x" * 2000 + "; the fix")
    (line,) = capsys.readouterr().out.splitlines()
    assert line.isprintable() and "secret" not in line and len(line) < 700 and line.endswith("; the fix")
