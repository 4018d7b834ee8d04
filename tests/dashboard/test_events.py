"""Which events follow from which overviews, and how they are kept."""

import pytest

from benchmarks.dashboard import overview_of
from hivetrain.dashboard import events
from hivetrain.dashboard.event_detector import SECONDS_TO_COME_BACK, EventDetector, Memory
from hivetrain.dashboard.events import Event, EventLog
from hivetrain.dashboard.storage import Storage
from hivetrain.protocol.commit import Term
from hivetrain.protocol.orders import Order
from hivetrain.protocol.overview import PeerView


def look(detector, states, now=0.0, step=0, **changes):
    peers = tuple(PeerView(peer=peer, state=state, last_seen=0) for peer, state in states.items())
    return [
        (each.kind, each.peer or each.text) for each in detector.read(overview_of(step, 0, peers=peers, **changes), now)
    ]


def test_peers_join_leave_and_are_banned():
    run = EventDetector(Memory())
    assert look(run, {"Leader": "serving", "a": "joining", "b": "training"}) == [("join", "a"), ("join", "b")]
    assert look(run, {"a": "slow", "b": "idle"}) == []
    assert look(run, {"a": "banned"}) == [("ban", "a"), ("leave", "b")]
    assert look(run, {"a": "training"}) == [("unban", "a"), ("join", "a")]
    assert look(run, {"a": "training"}, phase="finished") == [("finish", "The run finished")]
    assert look(run, {"a": "left"}, phase="finished") == []


@pytest.mark.parametrize("leader", ["Leader", "Standby"])
def test_a_new_term_tells_only_of_those_that_do_not_come_back(leader):
    order = Order(genesis="", serial=1, max_steps=9)
    look(run := EventDetector(Memory()), {"a": "training", "b": "training", "c": "banned"}, order=order)
    run = EventDetector(Memory.model_validate_json(run.memory.model_dump_json()))
    later = {"step": 5, "order": order, "leader": leader, "term": Term(number=1)}
    assert look(run, {"a": "left", "b": "left", "c": "banned"}, **later) == [("failover", leader)] * (
        leader != "Leader"
    )
    states = {"a": "training", "b": "left", "c": "banned"}
    assert look(run, states, 1.0, **later) == []
    assert look(run, states, SECONDS_TO_COME_BACK, **later) == [("leave", "b")]


def test_a_first_look_at_a_run_under_way_is_no_news():
    assert look(EventDetector(Memory()), {"a": "training", "b": "banned"}, step=7, term=Term(rollbacks=1)) == []


def test_orders_pauses_and_rollbacks():
    look(run := EventDetector(Memory()), {})
    order = Order(genesis="", serial=1, max_steps=9, paused=True)
    assert look(run, {}, order=order) == [
        ("order", "The organiser set max_steps 9"),
        ("pause", "The organiser paused the run"),
    ]
    resumed = {"order": order.followed_by({"paused": False}, 0), "term": Term(rollbacks=1)}
    assert [kind for kind, _ in look(run, {}, **resumed)] == ["rollback", "resume"]
    assert look(run, {}, **resumed) == []


def opened(folder):
    (log := EventLog(Storage(folder))).load()
    return log


def add(log, kind, times=1):
    for _ in range(times):
        log.add(Event(time=0, step=0, kind=kind, text="something"))
        log.save()


def test_churn_neither_grows_the_file_nor_pushes_out_a_rollback(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "KEPT_OF_A_KIND", 3)
    add(log := opened(tmp_path), "rollback")
    add(log, "join", 30)
    assert len((tmp_path / "events.jsonl").read_text().splitlines()) <= 9
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write('{"id": 32, "ti')
    add(opened(tmp_path), "ban")
    assert [event.id for event in opened(tmp_path).newest(None)] == [32, 31, 30, 29, 1]
    assert [event.id for event in opened(tmp_path).newest(2, ["join"], before=31)] == [30, 29]


def test_events_wait_in_memory_for_a_folder_that_cannot_be_written(tmp_path, caplog):
    (folder := tmp_path / "dashboard").touch()
    add(log := opened(folder), "join", 2)
    assert caplog.text.count("Cannot write") == 1
    folder.unlink()
    add(log, "leave")
    assert len(opened(folder).newest(None)) == 3


def test_a_later_format_is_left_alone(tmp_path, caplog):
    (tmp_path / "format.json").write_text('{"format_version": 2}')
    add(log := opened(tmp_path), "join")
    assert "later hivetrain" in caplog.text and len(log.newest(None)) == 1 == len(list(tmp_path.iterdir()))
