"""The routes, the port and the guards, over real connections."""

import socket
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.dashboard import JOIN, line_of, peer_id
from hivetrain.config.dashboard import DashboardSettings
from hivetrain.dashboard import Dashboard
from hivetrain.dashboard.recorder import Source
from hivetrain.errors import ConfigError
from hivetrain.loggers import Generations
from tests.dashboard.staging import NAME
from tests.support.swarm import wait_until, warnings_in


def test_the_api_searches_sorts_and_pages(stage):
    run = stage(steps=200, peers=30).start()
    summary = run.get("run")
    assert (summary["step"], summary["trainers"], summary["held_out_step"]) == (200, 30, 200)
    assert summary["total_bytes_saved"] == 600 * 10**9
    page = run.get("peers", search="TEER-2", reverse=True, offset=1, limit=2)
    assert (page["total"], page["matching"], [peer["rank"] for peer in page["peers"]]) == (30, 11, [29, 28])
    assert run.get("peers", search=peer_id(3)[-8:])["peers"][0]["verified_share"] == 0.5
    for key in ("name", "verified_share", "samples_per_second", "last_seen", "state"):
        assert len(run.get("peers", sort=key)["peers"]) == 30
    run.commit({peer_id(3): 1, peer_id(4): 3})
    wait_until(lambda: run.get(f"peers/{peer_id(3)}")["history"]["share"] == [0.25])
    assert run.get("history", first=190, points=5000)["step"] == list(range(190, 201))


def test_bad_requests_get_one_line_and_nothing_can_be_changed(stage):
    run = stage().start()
    for path, status, words in [
        ("api/v1/history?points=0", 400, "points: it should be greater than or equal to 2"),
        ("api/v1/events?kind=party", 400, "kind: it should be 'start'"),
        ("api/v1/peers/nobody", 404, "no such peer"),
        ("api/v1/final", 404, "has not finished"),
        ("static/missing.js", 404, "Not Found"),
    ]:
        response = run.request(path)
        assert response.status_code == status and words in response.json()["error"]
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert run.request("api/v1/run", "POST").status_code == 405


def test_names_stay_text_in_labels_and_tokens_reach_nothing(stage, tmp_path):
    run, token = stage(peers=3), "hivetrain1_secret"
    run.change_peer(0, name=NAME)
    run.change_peer(1, name=token)
    run.change_peer(2, state="banned", reason=f"shared {token}")
    run.start().wait_for("ban")
    text = run.request("metrics").text
    metrics = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert [each.labels["name"] for each in metrics["hivetrain_peer_info"]] == [NAME, "<token>"]
    assert (metrics["hivetrain_loss"][0].value, metrics["hivetrain_held_out_loss"]) == (2.3, [])
    assert {each.labels["state"] for each in metrics["hivetrain_peers"] if each.value} == {"training", "banned"}
    answers = [text, *(str(run.get(route)) for route in ("run", "peers", f"peers/{peer_id(1)}", "events"))]
    run.close()
    assert "secret" not in str(answers + [path.read_bytes() for path in (tmp_path / "dashboard").iterdir()])


def test_prometheus_has_the_last_value_of_every_score(stage):
    run = stage(steps=2)
    run.dashboard.add_scores(1, {"loss": 3.0, NAME: 0.25})
    run.dashboard.add_scores(2, {"loss": -0.5})
    metrics = {family.name: family.samples for family in text_string_to_metric_families(run.request("metrics").text)}
    scores = {each.labels["name"]: each.value for each in metrics["hivetrain_held_out_score"]}
    assert (scores, metrics["hivetrain_held_out_loss"][0].value) == ({"loss": -0.5, NAME: 0.25}, -0.5)


def test_a_join_secret_reaches_nothing_wherever_it_was_pasted(stage, tmp_path):
    run, address = stage(peers=2), "/p2p/QmRun/secret/k3y-Z_9"
    run.change_peer(0, name=address)
    run.change_peer(1, state="banned", reason=f"shared {address} online")
    run.start(replace(JOIN, command=f"{address} --invite TOKEN")).wait_for("ban")
    assert run.get("run")["join"]["command"] == "/p2p/QmRun/secret/SECRET --invite TOKEN"
    run.dashboard.show_generations(Generations(1, [(address, address)]))
    answers = [run.request("metrics").text]
    run.publish(phase="finished")
    answers += [run.get(route) for route in ("run", "peers", "events", "generations", "final")]
    run.close()
    assert "k3y" not in str(answers + [path.read_bytes() for path in (tmp_path / "dashboard").iterdir()])


def test_the_last_steps_count_for_their_peers_though_the_coordinator_stops_at_once(stage, monkeypatch):
    monkeypatch.setattr("hivetrain.dashboard.recorder._LEAST_PAUSE", 60)
    run = stage(peers=1)
    with run.dashboard.following(Source("Leader", run.log, lambda: run.run, lambda: True, lambda: True), JOIN):
        wait_until(lambda: run.get("run")["leader"])
        run.commit({peer_id(0): 3})
    assert run.get(f"peers/{peer_id(0)}")["history"]["samples"] == [3]


def test_health_follows_the_leader(stage):
    run = stage(steps=3)
    assert (run.request("healthz").status_code, run.get("history")["step"]) == (503, [1, 2, 3])
    assert run.start().request("healthz").json() == {"ok": True, "phase": "computing", "step": 3}
    run.run = None
    wait_until(lambda: run.request("healthz").status_code == 503)
    assert run.get("run")["phase"] == "no_leader"


def test_on_loopback_it_answers_to_no_strange_name(stage):
    run = stage()
    hosts = {"localhost:9000": 200, "[::1]:1": 200, "127.0.0.1": 200, "rebound.example": 403, "[": 403}
    assert {host: run.request("", headers={"Host": host}).status_code for host in hosts} == hosts


def test_a_silent_visitor_is_dropped(stage, monkeypatch):
    monkeypatch.setattr("hivetrain.dashboard.connections.SILENT_SECONDS", 0.01)
    with socket.create_connection(("127.0.0.1", urlsplit(stage().url).port), timeout=30) as visitor:
        assert visitor.recv(1) == b""


def test_only_the_default_port_gives_way(stage, unused_port, monkeypatch):
    monkeypatch.setattr("hivetrain.dashboard.server.DEFAULT_PORT", unused_port)
    monkeypatch.setattr("hivetrain.dashboard.server._USUAL_PORTS", 1)
    assert urlsplit(stage(port=None).url).port != unused_port
    with pytest.raises(ConfigError, match=f"--dashboard_port {unused_port} is taken; choose another"):
        stage(port=unused_port)


@pytest.mark.parametrize("host", ["localhost:8484", "http://localhost", "two words", "127.0.0.256"])
def test_a_bad_host_is_refused(host):
    with pytest.raises(ConfigError, match="is not an IP address or a host name"):
        DashboardSettings.parse({"dashboard_host": host})


def test_a_dashboard_that_is_off_does_nothing(tmp_path):
    with Dashboard(DashboardSettings(dashboard=False), tmp_path / "dashboard", "run") as dashboard:
        dashboard.add_step(line_of(1, 1))
        dashboard.saved(1)
    assert dashboard.url is None and not list(tmp_path.iterdir())


def test_its_failures_are_one_warning_each_and_it_goes_on(stage, caplog):
    run = stage(peers=1).start()
    sound, run.run = run.run, "no overview"
    wait_until(lambda: warnings_in(caplog))
    run.dashboard.add_step(None)
    run.dashboard.add_step(None)
    run.run = sound.model_copy(update={"step": 5})
    wait_until(lambda: run.get("run")["step"] == 5)
    assert caplog.text.count("training goes on") == 2


def test_a_push_that_a_restart_repeats_is_told_once(stage):
    for steps in ([5], [5, 6]):
        with stage().start() as run:
            for step in steps:
                run.dashboard.pushed(step, f"https://hub.example/step-{step}")
            wait_until(lambda run=run, steps=steps: [event["step"] for event in run.events("push")] == steps)


def test_a_checkpoint_that_is_deleted_from_the_hub_loses_its_link_for_good(stage):
    def links(run):
        return [event.get("url") for event in run.events("push")]

    with stage().start() as run:
        for step in (5, 6):
            run.dashboard.pushed(step, f"https://hub.example/step-{step}")
        wait_until(lambda: len(links(run)) == 2)
        run.dashboard.deleted_from_hub("https://hub.example/step-5")
        wait_until(lambda: links(run) == [None, "https://hub.example/step-6"])
    with stage().start() as run:
        wait_until(lambda: links(run) == [None, "https://hub.example/step-6"])
