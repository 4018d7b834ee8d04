"""Real peers behind real bottlenecks."""

import time

from tests.support.swarm import build_model, state_hash, warnings_in

MBITS = 10
# 15.2 MB in fp32, which is over 12 s on that link, and so well beyond the silence after which a peer counts as dead.
HIDDEN = 7400


def test_heartbeats_pass_while_transfers_fill_a_slow_link(internet, swarm, caplog):
    """First the state comes down the link. Then a gradient goes up it, while the mean comes down."""
    server, home = internet.public_host(), internet.host_behind_nat(mbits=MBITS)
    with server.entered():
        listen = [f"/ip4/{server.ip}/tcp/0"]
        founder = swarm.add(build_model(0, HIDDEN), host_maddrs=listen, target_batch_size=8, compression="none")
    started = time.monotonic()
    with home.entered():
        member = swarm.add(build_model(1, HIDDEN), client_mode=True)
    joined = time.monotonic()
    assert state_hash(member.model, member.opt) == state_hash(founder.model, founder.opt)
    member.train(until=lambda trainer: trainer.opt.global_step == 1)

    assert min(joined - started, time.monotonic() - joined) > 12
    assert (member.opt.last_commit.alive_peers, member.opt.committed_samples) == (2, member.opt.last_commit.samples)
    # Dropping a member, losing the leader and starting a download again are each a warning.
    assert warnings_in(caplog) == []
