"""Orthogonalizes sharded matrices: each goes whole to one rank, and comes back in shards."""

import heapq
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .iteration import Iteration
from .orthogonal import orthogonalize_


def cost(shape: Sequence[int], iteration: Iteration) -> int:
    """A number that is about in proportion to the work of a tensor's products."""
    sides = map(sorted, iteration.matrix_shapes(shape))
    return iteration.ns_steps * sum(short**2 * (long + 3 * short) for short, long in sides)


def deal(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """The indices that each rank takes. The costliest goes first, to the rank with least to do."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, rank = loads[0]
        hands[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return hands


def _shard(whole: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    length = -(-whole.size(dim) // ranks)
    return whole[(slice(None),) * dim + (slice(rank * length, (rank + 1) * length),)]


def _all_to_all(
    sent: list[list[Tensor]], received: list[list[Tensor]], like: Tensor, group: Any
) -> None:
    """Both have a list for each rank. They travel in the dtype and on the device of `like`."""
    sizes = [[sum(map(Tensor.numel, each)) for each in side] for side in (received, sent)]
    incoming, outgoing = (like.new_empty(sum(each)) for each in sizes)

    def places(buffer: Tensor, side: list[list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
        tensors = [tensor for each in side for tensor in each]
        runs = buffer.split([tensor.numel() for tensor in tensors]) if tensors else []
        return [(run.view(tensor.shape), tensor) for run, tensor in zip(runs, tensors, strict=True)]

    for place, tensor in places(outgoing, sent):
        place.copy_(tensor)
    dist.all_to_all_single(incoming, outgoing, sizes[0], sizes[1], group)
    for place, tensor in places(incoming, received):
        tensor.copy_(place)


def _by_owners(
    params: Sequence[Any], directions: Sequence[Tensor], iterations: Sequence[Iteration], axis: int
) -> None:
    mesh = params[0].device_mesh
    ranks, group = mesh.size(axis), mesh.get_group(axis)
    hands = deal([*map(cost, (param.shape for param in params), iterations)], ranks)
    own = hands[mesh.get_local_rank(axis)]
    # With FSDP2's CPU offload, the mesh is on another device than the shards.
    widest = max((each.dtype for each in directions), key=lambda dtype: dtype.itemsize)
    like = torch.empty(0, dtype=widest, device=mesh.device_type)
    wholes = [like.new_empty(params[i].shape, dtype=directions[i].dtype) for i in own]
    dims = [params[index].placements[axis].dim for index in own]
    theirs = [
        [_shard(whole, dim, rank, ranks) for whole, dim in zip(wholes, dims, strict=True)]
        for rank in range(ranks)
    ]
    ours = [[directions[index] for index in hand] for hand in hands]
    _all_to_all(ours, theirs, like, group)
    orthogonalize_(wholes, [iterations[index] for index in own])
    _all_to_all(theirs, ours, like, group)


def _on_every_rank(param: Any, direction: Tensor, iteration: Iteration) -> None:
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, placements = param.device_mesh, param.placements
    layout: dict[str, Any] = {"shape": param.shape, "stride": param.stride()}
    whole = DTensor.from_local(direction, mesh, placements, **layout).full_tensor()
    orthogonalize_([whole], [iteration])
    direction.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local())


def orthogonalize_shards_(
    params: Sequence[Any], directions: Sequence[Tensor], iterations: Sequence[Iteration]
) -> None:
    """`params` are DTensors that are split along the same axes of one mesh."""
    mesh, placements = params[0].device_mesh, enumerate(params[0].placements)
    axes = [axis for axis, each in placements if not each.is_replicate() and mesh.size(axis) > 1]
    whole: list[Any] = []
    cut: list[Any] = []
    for member in zip(params, directions, iterations, strict=True):
        (cut if _cuts_a_matrix(member[0], member[2], axes) else whole).append(member)
    orthogonalize_([each for _, each, _ in whole], [each for *_, each in whole])
    if cut:
        _orthogonalize_cut_ones(*zip(*cut, strict=True), axes=axes)


def _cuts_a_matrix(param: Any, iteration: Iteration, axes: Sequence[int]) -> bool:
    """FSDP2 cuts a stack of experts between them, so each rank has whole ones."""
    stacking = param.dim() - 2 if iteration.is_stacked else 0
    return any(param.placements[axis].dim >= stacking for axis in axes)


def _orthogonalize_cut_ones(
    params: Sequence[Any],
    directions: Sequence[Tensor],
    iterations: Sequence[Iteration],
    *,
    axes: Sequence[int],
) -> None:
    from torch.distributed.tensor import Shard

    if len(axes) == 1 and all(type(param.placements[axes[0]]) is Shard for param in params):
        _by_owners(params, directions, iterations, axes[0])
    else:
        for member in zip(params, directions, iterations, strict=True):
            _on_every_rank(*member)
