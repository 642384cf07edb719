"""Keeps a model's weights on the host, with FSDP2 to bring each block to the device in its turn."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _shards
from .._checks import refuse, shape_text
from .._torch.dispatcher import map_tensors
from .._torch.tensors import is_view

_OWNER = "offload_weights"
_SMALLEST_CAP, _ALIGNMENT = 256 << 20, 64

Model = TypeVar("Model", bound=nn.Module)
Block = nn.Module | type[nn.Module] | str


def offload_weights(
    model: Model,
    device: torch.device | str | int | None = None,
    *,
    blocks: Iterable[Block] | Block | None = None,
) -> Model:
    """Keep all weights on the host, and bring each block to the device only while it computes.

    It shards the model in place with `fully_shard`, so build the optimizer afterwards. The
    gradients and the state then lie on the host too. If there is no process group, it starts one::

        model = offload_weights(model.bfloat16())
        optimizer = FusedAdamW(model.parameters(), state_dtype=torch.int8, extra_weight_bits=8)

    Args:
        model: on the CPU. What is in no block, such as its embedding, comes for each whole pass.
        device: where it computes. None is the current accelerator.
        blocks: modules, their classes, or the names of those. None takes the classes that the model
            lists in `_no_split_modules`, or else the members of its repeating containers.
    """
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if not isinstance(model, nn.Module):
        refuse(_OWNER, "model", "a torch.nn.Module", type(model).__name__)
    _expect_shardable(model)
    units, target = _without_shared_weights(model, _blocks(model, blocks)), _device(device)
    if not units:
        expected = "one with repeated blocks, or blocks=[...] with its modules or their classes"
        refuse(_OWNER, "model", expected, f"{type(model).__name__}, in which we found none")
    if target.type != "cpu":
        torch.accelerator.set_device_index(target)
    if not dist.is_initialized():
        _start_a_group(target)
    options: dict[str, Any] = {"mesh": init_device_mesh(target.type, (dist.get_world_size(),))}
    # FSDP2 would pin each weight and gradient apart, and torch rounds each up to a power of two.
    options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=False)
    for module in list[nn.Module]([*units, model]):
        module.register_forward_hook(_without_views)
        fsdp.fully_shard(module, reshard_after_forward=True, **options)
    if hasattr(model, "generate"):
        fsdp.register_fsdp_forward_method(model, "generate")
    if target.type != "cpu":
        pin_shards(model)
    return model


def _without_views(module: nn.Module, arguments: Any, output: Any) -> Any:
    """An edit in place of a view, as of a Linear's output, would drop FSDP2's hook on it."""

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.requires_grad and is_view(tensor) else tensor

    is_plain = isinstance(output, torch.Tensor) or type(output) in (tuple, list)
    return map_tensors(torch.Tensor, apart, output) if is_plain else output


def _device(given: torch.device | str | int | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device((accelerator or "cpu") if given is None else given)
    if device.type == "cpu":
        return device
    if accelerator is None or device.type != accelerator.type:
        refuse(_OWNER, "device", f"the CPU or this machine's accelerator ({accelerator})", device)
    if device.index is not None:
        return device
    # Under torchrun, a rank that has yet to join a group has yet to choose its device.
    chosen = None if dist.is_initialized() else os.environ.get("LOCAL_RANK")
    return torch.device(device.type, int(chosen or torch.accelerator.current_device_index()))


def _start_a_group(device: torch.device) -> None:
    """With gloo for the CPU, so that torch's own functions can reduce the shards there."""
    backends = {"cpu": "gloo", device.type: dist.get_default_backend_for_device(device)}
    backend = ",".join(f"{kind}:{name}" for kind, name in backends.items())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _expect_shardable(model: nn.Module) -> None:
    """FSDP2 would raise halfway through the model."""
    for name, param in model.named_parameters():
        if _shards.is_sharded(param) or nn.parameter.is_lazy(param):
            refuse(_OWNER, name, "a plain tensor with a shape", type(param).__name__)
        if param.dim() == 0 or not param.is_contiguous():
            expected = "a contiguous tensor with a dimension, as FSDP2 takes (reshape it)"
            got = f"shape {shape_text(param.shape)} with strides {shape_text(param.stride())}"
            refuse(_OWNER, name, expected, got)


def _blocks(model: nn.Module, given: Any) -> list[nn.Module]:
    """Inner ones first, as `fully_shard` wants them."""
    if given is None:
        modules = model.modules()
        declared = {
            name for each in modules for name in getattr(each, "_no_split_modules", None) or ()
        }
        return [*_matching(model, declared)] or [*_repeated(model)]
    wanted = [given] if isinstance(given, str | type) or not isinstance(given, Iterable) else given
    for each in (wanted := list(wanted)):
        if next(_matching(model, [each]), None) is None:
            got = type(each).__name__ if isinstance(each, nn.Module) else repr(each)
            refuse(_OWNER, "blocks", "modules within the model, or their classes", got)
    return [*_matching(model, wanted)]


def _matching(module: nn.Module, wanted: Iterable[Any]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _matching(child, wanted)
        if any(each in (child, type(child), type(child).__name__) for each in wanted):
            yield child


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_a_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    repeats = is_a_container and len({*map(type, children)}) < len(children)
    for child in children:
        if repeats and isinstance(child, nn.ModuleList | nn.ModuleDict):  # it is never called
            yield from (each for each in child.children() if hasattr(each, "forward"))
        else:
            yield from [child] if repeats else _repeated(child)


def _without_shared_weights(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """A weight that is also used outside a block must be there for the whole pass."""

    def owners(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(
            id(p) for _, p in module.named_parameters(remove_duplicate=False)
        )

    every, is_called = owners(model), lambda block: type(block).forward is not nn.Module.forward
    return [
        block
        for block in dict.fromkeys(blocks)
        if is_called(block) and all(every[key] == count for key, count in owners(block).items())
    ]


@torch.no_grad()
def pin_shards(model: nn.Module) -> None:
    """Move the shards that lie on the host into a few pinned buffers, which waste next to nothing.

    From pinned memory, the next block is copied while this one computes.
    """
    # FSDP2 pads a shorter shard anew, and so would move it out again.
    shards = [
        _shards.local(param)
        for param in model.parameters()
        if _shards.are_on_the_host(param) and _shards.is_a_whole_share(param)
    ]
    shards = sorted((x for x in shards if x.nbytes and not x.is_pinned()), key=lambda x: -x.nbytes)
    left = sum(shard.nbytes for shard in shards)
    # While a buffer fills, its weights are there twice.
    cap, free_parts = max(left // 16, _SMALLEST_CAP), list[Any]()
    for shard in shards:
        size = shard.nbytes
        index = next((i for i, part in enumerate(free_parts) if part.nbytes() >= size), -1)
        if index < 0:
            room = max(1 << (size - 1).bit_length(), 1 << min(left, cap).bit_length() - 1)
            try:
                buffer = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # the copies then block, and the results are the same
                break
            free_parts.append(buffer.untyped_storage())
        part, old = free_parts[index], shard.untyped_storage()
        # A storage of its own, so that saving one weight saves no others.
        shard.data = shard.new_empty(0).set_(part[:size], 0, shard.shape, ()).copy_(shard)
        free_parts[index] = part[min(size + -size % _ALIGNMENT, part.nbytes()) :]
        left -= size
        with contextlib.suppress(RuntimeError):  # FSDP2 holds it until it sees the new one
            old.resize_(0)
    model.to(dtype=None)  # which makes it look
