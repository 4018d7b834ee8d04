"""Moves a state between rank 0 and the shards a piece at a time, so that no rank ever holds all of it.

To rank 0 a sharded tensor is a stored one, whose "file" is the other ranks. Snapshots, checkpoints and the local state
are therefore the same as any other peer's. To the other ranks, a state that is being loaded is stored on rank 0.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hivetrain.compression import CPU
from hivetrain.replica.model_buffers import bytes_of
from hivetrain.replica.state_tree import flatten, unflatten
from hivetrain.replica.stored_tensors import AnyTensor, StoredTensor, on_device
from hivetrain.replica.weights import Weights
from hivetrain.strategies.layout import ANY_PARENT, Shape
from hivetrain.strategies.sparse import ERROR_BUFFER
from hivetrain.trainer.ranks.orders import Orders
from hivetrain.trainer.shards.ownership import Ownership
from hivetrain.trainer.shards.rank_shards import RankShards


def shards_of(weights: Weights) -> RankShards:
    assert isinstance(weights.shards, RankShards)
    return weights.shards


def gathered(orders: Orders, weights: Weights, export: Callable[[Weights], Any]) -> Any:
    """Return the whole of what `export` gives on each rank. It can be read until the next step or export."""
    skeleton, shapes = orders.call(_export, weights, export)

    def read(name: str, ownership: Ownership, span: range) -> torch.Tensor:
        return orders.call(_gather, weights, name, ownership, span)

    tensors = dict(shards_of(weights).exported)
    for name, shape in shapes.items():
        reader = _Reader(functools.partial(read, name, _ownership(weights, name, shape)), tensors[name].itemsize)
        tensors[name] = StoredTensor(reader, 0, tensors[name].dtype, shape)
    return unflatten(skeleton, tensors)


def scatter(orders: Orders, weights: Weights, load: Callable[..., Any], *arguments: Any) -> Any:
    """Call `load(weights, *arguments)` on each rank in turn, with its own rows of every tensor in the arguments."""
    shards = shards_of(weights)
    skeleton, tensors = flatten(arguments)
    listing = {
        name: _Listed(each.dtype, tuple(each.shape)) if each.shape else on_device(each, CPU)
        for name, each in tensors.items()
    }
    names = list(tensors)
    ownership = functools.cache(lambda name: _ownership(weights, name, tuple(tensors[name].shape)))

    def read(shard: int, number: int, own: range) -> torch.Tensor:
        spans = ownership(name := names[number]).spans_of(shard, own)
        return torch.cat([_values(tensors[name], span).clone() for span in spans])

    with orders.giving(_load_from_rank0, load, skeleton, listing):
        for rank in range(1, shards.channel.ranks):
            while request := shards.channel.swap([], [rank])[0].view(torch.int64).tolist():
                number, start, stop = request
                shards.channel.swap([(rank, read(rank % shards.count, number, range(start, stop)))], [])
        return load(weights, *_own_rows(weights, skeleton, listing, functools.partial(read, 0)))


class _Listed(NamedTuple):
    dtype: torch.dtype
    shape: Shape


@dataclass(frozen=True)
class _Reader:
    read: Callable[[range], torch.Tensor]
    itemsize: int

    def read_piece(self, offset: int, size: int) -> torch.Tensor:
        return bytes_of(self.read(range(offset // self.itemsize, (offset + size) // self.itemsize)))


def _is_in_round_order(name: str) -> bool:
    """Every other tensor is cut by rows."""
    return name.rpartition(".")[2] == ERROR_BUFFER


def _ownership(weights: Weights, name: str, shape: Shape) -> Ownership:
    shards = shards_of(weights)
    if not _is_in_round_order(name):
        return Ownership.of_rows(shape, shards.count)
    layout = shards.layout(weights.settings, weights.shapes)
    if shape != (layout.total,):
        raise ValueError("the error buffer has the wrong size")
    return layout.ownership(ANY_PARENT, dense=True)


def _values(tensor: AnyTensor, span: range) -> torch.Tensor:
    if isinstance(tensor, StoredTensor):
        return tensor.piece(span.start, len(span))
    return tensor.detach().reshape(-1)[span.start : span.stop].cpu()


def _export(weights: Weights, export: Callable[[Weights], Any]) -> tuple[Any, dict[str, Shape]]:
    """Return the skeleton, and the whole shape of each sharded tensor. Single numbers are the same on every rank."""
    shards = shards_of(weights)
    skeleton, shards.exported = flatten(export(weights))
    own = {name: tensor.shape for name, tensor in shards.exported.items() if tensor.shape}
    rows = shards.total(torch.tensor([shape[0] for shape in own.values()], dtype=torch.float64)).tolist()
    return skeleton, {name: (int(count), *own[name][1:]) for name, count in zip(own, rows, strict=True)}


def _gather(weights: Weights, name: str, ownership: Ownership, span: range) -> torch.Tensor:
    shards = shards_of(weights)
    spans = [range(*edges) for edges in ownership.held_before([span.start, span.stop]).tolist()]
    own = _values(shards.exported[name], spans[shards.index])
    if shards.channel.rank:
        shards.swap([(0, own)] if shards.channel.rank < shards.count and len(own) else [], [])
        return own
    senders = [shard for shard in range(1, shards.count) if spans[shard]]
    held = {shard: each.view(own.dtype) for shard, each in zip(senders, shards.swap([], senders), strict=True)}
    return ownership.join(span, held | {0: own})


def _load_from_rank0(
    weights: Weights, load: Callable[..., Any], skeleton: Any, listing: dict[str, _Listed | torch.Tensor]
) -> None:
    channel = shards_of(weights).channel

    def read(number: int, own: range) -> torch.Tensor:
        return channel.swap([(0, torch.tensor([number, own.start, own.stop]))], [0])[0]

    try:
        load(weights, *_own_rows(weights, skeleton, listing, read))
    finally:
        # An empty request lets rank 0 go on to the next rank.
        channel.swap([(0, torch.empty(0, dtype=torch.int64))], [])


def _own_rows(
    weights: Weights,
    skeleton: Any,
    listing: dict[str, _Listed | torch.Tensor],
    read: Callable[[int, range], torch.Tensor],
) -> Any:
    shards, tensors = shards_of(weights), dict[str, AnyTensor]()
    for number, (name, listed) in enumerate(listing.items()):
        if isinstance(listed, torch.Tensor):
            tensors[name] = listed
            continue
        shape = shards.own_shape(listed.shape)
        if _is_in_round_order(name):
            shape = (int(_ownership(weights, name, listed.shape).held_before(listed.shape)[shards.index, 0]),)
        reader = _Reader(functools.partial(read, number), listed.dtype.itemsize)
        tensors[name] = StoredTensor(reader, 0, listed.dtype, shape)
    return unflatten(skeleton, tensors)
