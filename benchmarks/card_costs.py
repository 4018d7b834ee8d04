"""python -m benchmarks.card_costs: what a round asks of a CUDA card under each strategy, with no network.

Memory can be counted on any card. Launches and the host's waits are counted only on the simulated one.
"""

import argparse
import gc
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks.cost_rows import STRATEGIES
from benchmarks.costs import parameters_of
from benchmarks.job import MAX_GRAD_NORM
from benchmarks.offline import commit_of, seal
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.strategies import codec_for, partition_for, placement
from hivetrain.strategies.averaging import defended_mean
from hivetrain.strategies.base import MicroBatch
from tests.support.simulated_cuda import is_simulated

_PEERS = 8


def _counted(work: Callable[[], object]) -> str:
    if not is_simulated():
        work()
        return ""
    from tests.support.simulated_cuda.api import counts

    before = counts()
    work()
    return ", ".join(f"{now - then:,}" for now, then in zip(counts(), before, strict=True))


def measure(strategy: str, blocks: int) -> list[str]:
    """Of the second round: the parts, the peak bytes a parameter, and the counts to seal, reduce one part and apply."""
    # The last measurement's replica is in a cycle, and must not be freed in the middle of this one.
    gc.collect()
    at_start = torch.cuda.memory_allocated()
    options = {"run_id": "cost", "strategy": strategy, "max_grad_norm": MAX_GRAD_NORM, **STRATEGIES[strategy]}
    settings = RunSettings.parse(options)
    replica = Replica(torch.optim.AdamW(parameters_of(blocks, "cuda"), fused=True))
    replica.follow(settings, trains=True)
    shapes = [tuple(each.shape) for each in replica.masters]
    codec, partition = codec_for(settings), partition_for(settings, shapes)
    parts = partition.parts(part_values := partition.part_values(_PEERS, alone=False))
    payloads: list[memoryview] = []

    def micro_batch() -> None:
        gradients = [torch.randn_like(master) for master in replica.masters]
        replica.work.add(gradients, MicroBatch(1, 1, None), 0, settings)

    def encode() -> None:
        payloads[:] = seal(replica, settings, parts, part_values)

    def reduce() -> None:
        ones = [1.0] * _PEERS
        defended_mean(settings, codec, payloads[:1] * _PEERS, ones, ones, len(parts[0]), torch.device("cuda"))

    def apply() -> None:
        update = commit_of(replica, settings, part_values, payloads)
        replica.apply(update, parts, replica.strategy.make_room(holds_work=False), leads=True, final=False)

    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        micro_batch()
        counts = [_counted(work) for work in (encode, reduce, apply)]
    peak = (torch.cuda.max_memory_allocated() - at_start) / sum(map(torch.numel, replica.masters))
    return [str(len(parts)), f"{peak:.1f}", *counts]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card_costs", description=__doc__)
    parser.add_argument("--blocks", type=int, default=16, help="transformer blocks of 12.6M parameters")
    parser.add_argument("strategies", nargs="*", metavar="STRATEGY", help=f"any of {', '.join(STRATEGIES)}")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device here")
    print(f"Card: {torch.cuda.get_device_name()}. Counts are launches, then the host's waits.\n")
    print("| Strategy | Room on the card | Parts | Peak bytes a parameter | Seal | Reduce a part | Apply |")
    print("|---" * 7 + "|")
    for strategy in arguments.strategies or STRATEGIES:
        for room, share in (("short", 0), ("ample", 1)):
            with mock.patch.multiple(
                placement, LARGEST_CARD_SHARE=share, LARGEST_CARD_SHARE_WITH_MEAN=share, LEAST_SHARE_TO_MOVE=0
            ):
                print("| " + " | ".join([strategy, room, *measure(strategy, arguments.blocks)]) + " |", flush=True)


if __name__ == "__main__":
    main()
