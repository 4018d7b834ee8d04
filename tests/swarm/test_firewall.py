"""A member whose firewall lets it reach only the leader."""

from hivetrain.errors import NetworkError
from tests.support.swarm import assert_identical


def test_it_is_told_and_no_healthy_reducer_is_backed_off(swarm, caplog, monkeypatch):
    leader = swarm.add(target_batch_size=64, max_steps=12, min_peers=4)
    swarm.add(), swarm.add()
    node = swarm.add(client_mode=True).manager.peer.node
    dial = node.open

    async def only_to_the_leader(contact, *rest):
        if contact.peer != leader.opt.peer_id:
            raise NetworkError("filtered")
        return await dial(contact, *rest)

    monkeypatch.setattr(node, "open", only_to_the_leader)
    swarm.train()
    assert_identical(swarm.trainers)
    assert "which others can" in caplog.text and "will not reduce" not in caplog.text
