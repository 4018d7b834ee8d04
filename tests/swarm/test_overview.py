"""What a run says of itself, and how a volunteer's limits show in it."""

import time

from tests.support.swarm import build_model, one_round, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_member_sees_who_gave_what_and_names_outlast_their_peers_and_the_leader(swarm):
    founder = swarm.add(target_batch_size=24, max_steps=10, name="first")
    stayer, leaver = swarm.add(batch_size=4), swarm.add(batch_size=12, name=MARKUP)
    commits = [one_round([founder, stayer, leaver]) for _ in range(2)]
    assert [commit.names for commit in commits] == [{founder.opt.peer_id: "first", leaver.opt.peer_id: MARKUP}, {}]
    assert MARKUP not in leaver.opt._repr_html_() and "&lt;img src=x" in leaver.opt._repr_html_()
    leaver.opt.close()
    stayer.micro_batch()
    wait_until(lambda: (run := stayer.manager.overview()).trainers == 2 and run.round_samples == 4)

    run = stayer.manager.overview()
    assert (run.phase, run.step, run.last_step, run.total_samples) == ("computing", 2, 10, 48)
    assert [(peer.name, peer.samples, peer.state) for peer in run.peers] == [
        (MARKUP, 24, "left"),
        ("first", 16, "training"),
        ("", 8, "training"),
    ]
    assert run.seconds_left == 8 * run.seconds_per_step and run.loss == commits[-1].loss

    founder.opt.close()
    wait_until(lambda: stayer.leads)
    assert [peer.name for peer in stayer.manager.overview().peers] == [MARKUP, "first", ""]


def test_a_capped_peer_sends_no_faster_and_reduces_nothing(swarm):
    small = [build_model(seed, hidden=256) for seed in range(3)]
    founder, other = swarm.add(small[0], target_batch_size=24), swarm.add(small[1])
    capped = swarm.add(small[2], max_upload_mbps=4)
    assert capped.opt.peer_id not in [donor.peer for donor in founder.manager.leader_service._handshake._donors("Qm")]
    traffic = capped.manager.peer.node.traffic
    started, before = time.monotonic(), traffic.sent
    commit = one_round([founder, other, capped])

    sent, update_bytes = traffic.sent - before, capped.manager.format.update_bytes
    assert len(commit.shares) == 3 and update_bytes < sent < 1.1 * update_bytes
    # Only a bound from below, which no slow machine can break. A twentieth of a second may go at once.
    assert time.monotonic() - started + 0.05 > 8 * sent / 4e6
