"""Starts the ranks of one peer without torchrun."""

from tests.support.ports import free_port


def rank_environments(count, per_node=None):
    """The variables that torchrun sets for each rank."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    shared["LOCAL_WORLD_SIZE"] = per_node or count
    members = [shared | {"RANK": rank, "LOCAL_RANK": rank % (per_node or count)} for rank in range(count)]
    return [{name: str(value) for name, value in member.items()} for member in members]
