"""A script for each rank of one peer. It checks ZeRO's gradients and memory against a single process, with no run."""

import gc
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hivetrain
from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine, Piece
from hivetrain.trainer.ranks.process_groups import ProcessGroups, find_rank_info
from hivetrain.trainer.shards.ownership import row_edges
from hivetrain.trainer.zero.rank import ZeroRank
from tests.support.jobs import SMALL_LLAMA, small_task

CPU = torch.device("cpu")
ANYWHERE = "/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


class Awkward(nn.Module):
    """It has tied, frozen and sometimes unused weights, fewer rows than ranks, and a layer that is never called."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 7), nn.Linear(7, 11)
        self.head.weight = self.embedding.weight
        self.frozen, self.branches = nn.Linear(7, 7).requires_grad_(False), nn.ModuleList(nn.Linear(7, 7) for _ in "ab")
        self.narrow, self.gain = nn.Linear(7, 2), nn.Parameter(torch.ones(1))

    def forward(self, tokens, branch):
        hidden = self.branches[branch](self.frozen(self.embedding(tokens)).tanh())
        return self.head(hidden) * (self.gain + (hidden @ self.narrow.weight.T).mean())


class AwkwardTask(hivetrain.Task):
    branch = 0

    def build_model(self):
        return Awkward()

    def batch(self, seeds):
        return torch.tensor([[seed % 11, seed % 7] for seed in seeds])

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[:, 0], AwkwardTask.branch), batch[:, 1])


def make_rank(groups, task, precision="fp32", **settings):
    arguments = TrainerArguments(initial_peers=[ANYWHERE], parallelism="deepspeed", **settings)
    return ZeroRank(groups, task, Hardware(CPU, precision), arguments), arguments


def own_rows(groups, tensor):
    rank, ranks, *_ = groups.rank_info
    return tensor[slice(*row_edges(tensor.shape, ranks)[rank : rank + 2])]


def check_gradients(groups, task, precision, **settings):
    """The weights change between micro-batches, and each rank has another number of samples."""
    rank, arguments = make_rank(groups, task, precision, **settings)
    whole = task.build_model(True)
    alone, shared = Engine(task, whole, Hardware(CPU, precision), arguments), task.shared_part(whole) is not None
    for turn, changes in enumerate([True, False, True]):
        AwkwardTask.branch = turn % 2
        torch.manual_seed(turn)
        for name, parameter in whole.named_parameters() if changes else ():
            if parameter.requires_grad or shared:
                parameter.data += 0.1 * torch.randn_like(parameter)
            rank.rows[name].data.copy_(own_rows(groups, parameter))
        pieces = [Piece(task.batch(range(turn, turn + 1 + 2 * each)), 0) for each in range(groups.rank_info.ranks)]
        computed = rank.compute(pieces[groups.rank_info.rank], changes)

        results, sums = [], {}
        for piece in pieces:
            results.append(result := alone.run(piece))
            for name, parameter in whole.named_parameters():
                if parameter.grad is not None:
                    sums[name] = sums.get(name, 0) + result.weight * parameter.grad
        total = sum(result.weight for result in results)
        assert computed.is_finite and computed.result.weight == total
        assert computed.result.loss == pytest.approx(sum(loss * weight for loss, weight in results) / total, rel=2e-3)
        assert {name for name, rows in rank.rows.items() if rows.grad is not None} == set(sums)
        for name, wanted in sums.items():
            tolerance = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2}[precision] * float(wanted.abs().max()) / total
            torch.testing.assert_close(rank.rows[name].grad, own_rows(groups, wanted) / total, atol=tolerance, rtol=0)
    return rank


def bytes_in_tensors():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def check_memory(groups, task, stage, most):
    """Count the copies of the model that a rank holds, at the end of the forward pass and after a step of AdamW."""
    before, held = bytes_in_tensors(), []
    rank, _ = make_rank(groups, task, zero_stage=stage)
    rank.engine.model.register_forward_hook(lambda *_: held.append(bytes_in_tensors()))
    rank.compute(Piece(task.batch([0]), 0), True)
    (weights := rank.target_of_orders()).optimizer.step()
    held.append(bytes_in_tensors())
    copies = [(each - before) / sum(4 * each.spec.size for each in weights.parameters) for each in held]
    assert all(each < limit for each, limit in zip(copies, most, strict=True)), copies
    return rank


def main(folder):
    groups = ProcessGroups(find_rank_info(), CPU)
    (folder := folder / str(groups.rank_info.rank)).mkdir()
    awkward = small_task(folder / "awkward", task="tests.support.zero_ranks:AwkwardTask", model=None)
    for stage, offload in itertools.product((2, 3), (False, True)):
        check_gradients(groups, awkward, "fp32", zero_stage=stage, offload_shards=offload)
    text = {"data": folder.parent / "text.txt", "sequence_length": 8}
    adapter = small_task(folder / "lora", model=str(folder.parent / "base"), lora_rank=2, base_precision="bf16", **text)
    for stage in (2, 3):
        # The first loss scale overflows, so every rank computes its piece again.
        assert check_gradients(groups, awkward, "fp16", zero_stage=stage).engine.scale < 2**16
        check_gradients(groups, adapter, "bf16", zero_stage=stage, gradient_checkpointing=True, offload_shards=True)

    # Its matrices are too large for ZeRO to keep them gathered. Of three ranks, each has a third of what is sharded.
    sizes = {"hidden_size": 336, "intermediate_size": 336, "num_hidden_layers": 4}
    wide = small_task(folder / "wide", model=SMALL_LLAMA | sizes, **text)
    # The first is kept, or it would be freed while the second is measured.
    _ = check_memory(groups, wide, 2, most=(1.1, 2.1)), check_memory(groups, wide, 3, most=(0.85, 1.5))

    rank, _ = make_rank(groups, awkward, zero_stage=2)
    AwkwardTask.branch = groups.rank_info.rank % 2
    with pytest.raises(ConfigError, match="used different parameters"):
        rank.compute(Piece(awkward.batch([0]), 0), True)
    groups.close()


if __name__ == "__main__":
    # The task is loaded by this module's name, so the script must use that copy of it.
    from tests.support import zero_ranks

    zero_ranks.main(Path(sys.argv[1]))
