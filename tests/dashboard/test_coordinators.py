"""The dashboards of real coordinators."""

import json
import socket
import threading
from urllib.parse import urlsplit

import pytest

from hivetrain.config.addresses import hiding_secrets, read_peer_id
from tests.coordinator.test_library import coordinate, held_out_loss, take_part
from tests.dashboard.staging import NAME, Client
from tests.support.fake_hub import REPO, FakeHub, Stall
from tests.support.swarm import wait_until

ANY_PORT = "--dashboard_port=0"


def client_of(coordinator):
    return Client(coordinator.expect(r"The dashboard is at (http://127\.0\.0\.1:\d+/)\n")[1])


def say(organiser, *words):
    assert organiser.command(*words, f"--output_dir={organiser.folder}").wait() == 0


def test_a_run_is_shown_through_a_push_a_rollback_a_kill_and_a_ban(organiser):
    with FakeHub() as hub:
        hub.faults["commit"].append(stall := Stall())
        flags = [ANY_PORT, "--max_steps=100000", "--save_checkpoint_step_interval=4", "--keep_checkpoints=1000"]
        coordinator = organiser.coordinator(*flags, f"--hub_repo={REPO}", hub_url=hub.url)
        page = client_of(coordinator)
        assert (
            page.get("run")["join"]["command"]
            == f"hivetrain trainer --initial_peers {hiding_secrets(organiser.address)}"
        )
        trainer = organiser.trainer("bee", f"--name={NAME}")
        coordinator.expect("step 6,")
        say(organiser, "set", "--pause")
        page.wait_for("pause")
        assert stall.reached.wait(30) and page.events("checkpoint") and not page.events("push")
        stall.release.set()
        assert page.wait_for("push")["url"] == f"{hub.url}/{REPO}/tree/step-4" and hub.at("step-4")

        say(organiser, "rollback", "--step=4")
        assert page.wait_for("rollback")["text"].endswith("to step 4, on the organiser's order")
        wait_until(lambda: page.get("history")["step"] == [1, 2, 3, 4])
        history, lines = page.get("history"), organiser.metrics()
        assert history["loss"] == pytest.approx([line["loss"] for line in lines], rel=1e-5)
        wait_until(lambda: "rollback" in (organiser.folder / "dashboard" / "events.jsonl").read_text())
        coordinator.kill()

    page = client_of(organiser.coordinator(*flags))
    page.wait_for("start", 2)
    wait_until(lambda: page.get("run")["trainers"])
    assert page.get("history")["loss"] == history["loss"]
    peer = page.get(f"peers/{trainer.peer_id}")
    assert (peer["name"], peer["history"]["samples"]) == (NAME, [line["samples"] for line in lines])
    say(organiser, "ban", f"--peer={trainer.peer_id}", "--reason=a test")
    assert page.wait_for("ban")["text"] == "was banned: a test"
    wait_until(lambda: "onerror" not in str([page.get("peers"), page.events()]))
    told = [event["kind"] for event in page.events() if event["kind"] not in ("checkpoint", "push")]
    assert told == ["start", "join", "pause", "rollback", "start", "ban"]
    given = int(trainer.expect(r"You contributed (\d[\d,]*) samples")[1].replace(",", ""))
    trainer.expect(f"dropped {given - peer['samples']:,} of your samples, so it credits you with {peer['samples']:,} ")


def test_a_standby_shows_the_run_and_its_own_takeover_and_a_monitor_charts_an_old_folder(organiser):
    coordinator = organiser.coordinator(organiser.name_the_standby(), "--dashboard=false")
    standby = organiser.standby(ANY_PORT)
    page = client_of(standby)
    wait_until(lambda: page.get("run")["phase"] == "waiting")
    assert page.get("run")["leader"] == read_peer_id(organiser.address) and "dashboard" not in coordinator.output

    (folder := organiser.root / "watch").mkdir()
    (folder / "metrics.jsonl").write_text(json.dumps({"step": 7, "loss": 1.5, "samples": 8, "alive_peers": 2}) + "\n")
    flags = ["--run_id=small", f"--initial_peers={organiser.address}", "--host_maddrs=/ip4/127.0.0.1/tcp/0", ANY_PORT]
    monitor = client_of(organiser.command("coordinator", "--monitor_only", f"--output_dir={folder}", *flags))
    run = monitor.get("run")
    assert (run["phase"], run["step"], run["trainers"], monitor.get("history")["loss"]) == ("watching", 7, 2, [1.5])
    assert "hivetrain_loss 1.5" in monitor.request("metrics").text

    coordinator.process.terminate()
    assert page.wait_for("failover")["peer"] == standby.peer_id


def test_the_library_serves_it_and_leaves_nothing_running(tmp_path):
    before = set(threading.enumerate())
    with coordinate(tmp_path, evaluate=held_out_loss, eval_interval=1, max_steps=1000, dashboard_port=0)[0] as run:
        take_part(run, until=3)
        page = Client(run.dashboard_url)
        wait_until(lambda: page.get("history")["held_out"]["step"])
        assert page.request("static/main.js").ok
    wait_until(lambda: set(threading.enumerate()) <= before)
    socket.create_server(("127.0.0.1", urlsplit(page.url).port)).close()
