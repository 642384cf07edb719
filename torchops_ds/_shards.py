"""DTensor parameters: the ops get each rank's own shard, and norms are summed over the ranks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ._torch.tensors import dtensor_like, shard_of


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_sharded(param: torch.Tensor) -> bool:
    # By attribute, because importing DTensor would slow every other user's start.
    return hasattr(param, "placements")


def local(tensor: Any) -> torch.Tensor:
    return shard_of(tensor) if is_sharded(tensor) else tensor


def to_local(tensor: Any) -> torch.Tensor:
    """`local` for a step, which a compiler may be tracing."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def are_on_the_host(param: Any) -> bool:
    """Whether FSDP2 keeps a DTensor's shards on the host, and computes on another device."""
    return is_sharded(param) and param.is_cpu and param.device_mesh.device_type != "cpu"


def is_a_whole_share(param: Any) -> bool:
    """Whether this rank's shard is as long as the first rank's."""
    return len(local(param)) == -(-len(param) // Sharding(param).ranks())


def gathered(tensor: Any) -> torch.Tensor:
    """All of a DTensor. Its shards travel on the mesh's device, as NCCL takes no CPU tensors."""
    if not is_sharded(tensor):
        return tensor
    travelling = local(tensor).to(tensor.device_mesh.device_type)
    return dtensor_like(tensor, travelling).full_tensor().to(local(tensor).device)  # type: ignore[attr-defined]


def spread_like(param: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    return dtensor_like(param, part) if is_sharded(param) else part


def part_for(param: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """This rank's part of a value that belongs to `param`, if both are DTensors."""
    both = is_sharded(param) and is_sharded(value)
    return local_grad(param, value.detach()) if both else value.detach()


class Sharding:
    """Along which dimensions of which mesh a tensor is split. Others hold replicas."""

    def __init__(self, param: Any) -> None:
        self.mesh = param.device_mesh
        self.split = [not placement.is_replicate() for placement in param.placements]

    def matches(self, other: "Sharding") -> bool:
        return self.split == other.split and self.mesh == other.mesh

    def ranks(self) -> int:
        """How many shards a tensor has."""
        return math.prod(self.mesh.size(dim) for dim, split in enumerate(self.split) if split)

    def sum_over_shards(self, part: torch.Tensor) -> torch.Tensor:
        from torch.distributed.tensor import Partial, Replicate

        placements = [Partial() if split else Replicate() for split in self.split]
        return _reduce(part, self.mesh, placements)

    def sum_each_over_shards_(self, parts: Sequence[torch.Tensor]) -> None:
        """In place, with one all-reduce for all of them."""
        total = self.sum_over_shards(torch.cat([each.reshape(-1) for each in parts]))
        for part, summed in zip(parts, total.split([each.numel() for each in parts]), strict=True):
            part.copy_(summed.view(part.shape))


def _reduce(part: torch.Tensor, mesh: Any, placements: Sequence[Any]) -> torch.Tensor:
    """One all-reduce for each partial placement; the others are left as they are."""
    from torch.distributed.tensor import DTensor, Replicate

    partial = [placement if placement.is_partial() else Replicate() for placement in placements]
    total = DTensor.from_local(part, mesh, partial, run_check=False).full_tensor()
    return total.to(part.device)  # with CPU offload, the mesh is on another device


def local_grad(param: Any, grad: Any) -> torch.Tensor:
    """The part of `grad` that belongs to this rank's shard of `param`."""
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return grad.to_local()


def local_grads(params: Sequence[Any]) -> list[torch.Tensor]:
    """The gradient of each, or this rank's part of it. Tensor parallelism leaves those of
    replicated parameters partial; they travel together, so their number adds no collectives."""
    grads, waiting = [], []
    for index, param in enumerate(params):
        if not is_sharded(param):
            grads.append(param.grad)
        elif _lacks_only_reduction(param, param.grad):
            waiting.append(index)
            grads.append(param.grad.to_local())
        else:
            grads.append(local_grad(param, param.grad))
    # No dict of buckets: Dynamo in torch 2.11 cannot hash what tells them apart.
    while waiting:
        first = params[waiting[0]].grad
        bucket = [index for index in waiting if _reduce_alike(params[index].grad, first)]
        waiting = [index for index in waiting if not _reduce_alike(params[index].grad, first)]
        flat = torch.cat([grads[index].flatten() for index in bucket])
        total = _reduce(flat, first.device_mesh, first.placements)
        parts = total.split([grads[index].numel() for index in bucket])
        for index, part in zip(bucket, parts, strict=True):
            grads[index] = part.view(grads[index].shape)
    return grads


def _lacks_only_reduction(param: Any, grad: Any) -> bool:
    pairs = zip(param.placements, grad.placements, strict=True)
    return grad.placements != param.placements and all(
        [ours == theirs or (ours.is_replicate() and theirs.is_partial()) for ours, theirs in pairs]
    )


def _reduce_alike(grad: Any, other: Any) -> bool:
    is_alike = grad.dtype == other.dtype and grad.placements == other.placements
    return is_alike and grad.device_mesh == other.device_mesh and grad.device == other.device


def split_like(param: Any, whole: torch.Tensor) -> torch.Tensor:
    """A tensor that every rank holds, as a DTensor if `param` is one. No rank waits for another."""
    if is_sharded(whole) or not is_sharded(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = param.device_mesh, param.placements
    return distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)


def split_where_it_is(param: Any, whole: torch.Tensor) -> torch.Tensor:
    """`split_like`, with the shard back on the device of `whole`: the mesh's may have no room."""
    split = split_like(param, whole)
    return split if split is whole else spread_like(param, local(split).to(whole.device))


def first_position(param: Any) -> int:
    """Where this shard starts in the parameter's random sequence.

    Shards get disjoint ranges and replicas the same one. For a split along dimension 0 it is the
    shard's place in the whole tensor, so the bits do not depend on the world size.
    """
    if not is_sharded(param):
        return 0
    mesh, largest_shard, shard_number = param.device_mesh, list(param.shape), 0
    for mesh_dim, placement in enumerate(param.placements):
        if not placement.is_replicate():
            parts = mesh.size(mesh_dim)
            largest_shard[placement.dim] = -(-largest_shard[placement.dim] // parts)
            shard_number = shard_number * parts + mesh.get_local_rank(mesh_dim)
    return shard_number * math.prod(largest_shard)


def place_of_shard(param: Any, summed_dims: Sequence[int], device: torch.device) -> Any:
    """The index of this rank's part in the whole parameter's sums over these dimensions."""
    if not is_sharded(param):
        return ...
    indices = _indices_of_shard(param.device_mesh, param.placements, param.shape, device)
    summed = torch.zeros([1] * param.dim(), dtype=torch.int64, device=device)
    return tuple(summed if dim in summed_dims else each for dim, each in enumerate(indices))


@functools.lru_cache(maxsize=1024)
def _indices_of_shard(mesh: Any, placements: Any, shape: torch.Size, device: torch.device) -> Any:
    """For each dimension, which of the whole tensor's indices this rank has. They broadcast."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    found = []
    for dim, size in enumerate(shape):
        whole = torch.arange(size).view([size if d == dim else 1 for d in range(len(shape))])
        along = [each if getattr(each, "dim", None) == dim else Replicate() for each in placements]
        found.append(
            distribute_tensor(whole, mesh, along, src_data_rank=None).to_local().to(device)
        )
    return tuple(found)
