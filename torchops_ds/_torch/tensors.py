"""What torch knows of a tensor, and does not say in public."""

import sys
from collections.abc import Sequence
from typing import Any

import torch


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each change in place, other than one made through `.data`."""
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors that share a storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def example_values(numbers: Sequence[Any]) -> list[Any] | None:
    """The values that symbolic numbers have in the call being traced; None if data decides one."""
    symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
    values = [number.node.hint if isinstance(number, symbolic) else number for number in numbers]
    return None if None in values else values


def share_as_part_of(part: Any, whole: Any, offset: int) -> None:
    """Let torch.multiprocessing send a slice of a CUDA storage, which it would take for a whole."""
    size = part.nbytes()

    def share() -> tuple[Any, ...]:
        device, handle, _, start, *counters = whole._share_cuda_()
        return (device, handle, size, start + offset, *counters)

    part._share_cuda_ = share


def shard_of(dtensor: Any) -> torch.Tensor:
    """This rank's shard itself, where `to_local` may give an alias."""
    return dtensor._local_tensor


def dtensor_like(
    param: Any, local: torch.Tensor, shape: tuple[int, int] | None = None
) -> torch.Tensor:
    """A DTensor sharded like `param`. `from_local` would move `local` to the mesh's device."""
    from torch.distributed.tensor import DTensor

    spec = param._spec
    described = spec.tensor_meta._replace(dtype=local.dtype)
    if shape is not None:
        described = described._replace(shape=torch.Size(shape), stride=(shape[1], 1))
    return DTensor(local, type(spec)(spec.mesh, spec.placements, described), requires_grad=False)


def is_flattened_by_fsdp1(param: torch.Tensor) -> bool:
    """Such a parameter is one rank's piece of a tensor, and looks like a whole one."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    if not hasattr(fsdp, "FullyShardedDataParallel"):
        return False
    return isinstance(param, fsdp.FlatParameter) or fsdp._common_utils._is_fsdp_flattened(param)


def empty_subclass(kind: type, like: torch.Tensor, dtype: torch.dtype, device: Any) -> Any:
    """A tensor of that class with the layout of `like` and no memory. Its ops go to Python."""
    layout = like.shape, like.stride(), like.storage_offset()
    return torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=dtype, device=device)  # type: ignore[arg-type]


def forbid_data_pointer(tensor: torch.Tensor, message: str) -> None:
    """Any code that asks for the address of its memory raises this, where it would get null."""
    storage = torch.Tensor.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def is_view(tensor: torch.Tensor) -> bool:
    """For autograd."""
    return tensor._is_view()


def drop_gathered_weights() -> None:
    """Call it before shards are changed outside a step.

    After a forward pass that no backward follows, FSDP2 keeps the root's weights gathered, and
    would go on using those.
    """
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    states = sys.modules.get("torch.distributed._composable_state")
    for module in list(states._module_state_mapping) if fsdp and states else ():
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
