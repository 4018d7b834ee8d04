"""Chooses the library that shards a peer's model."""

from hivetrain.trainer.shards.rank import ShardedRank


def sharded_rank_class(parallelism: str) -> type[ShardedRank]:
    if parallelism == "deepspeed":
        from hivetrain.trainer.zero.rank import ZeroRank

        return ZeroRank
    # FSDP takes a second to import.
    from hivetrain.trainer.shards.fsdp import FsdpRank

    return FsdpRank
