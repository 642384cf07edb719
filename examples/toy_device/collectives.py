"""The back end "toyccl" of torch.distributed. It takes only toy tensors, and hands them to gloo."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

_CPU, _POINT_TO_POINT = torch.device("cpu"), ("send", "recv_", "recv_any_source_")
_library = torch.library.Library("c10d", "IMPL")


def _for_cpu_tensors(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Another group around the same back end."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    kind = dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(_CPU, kind, group._get_backend(torch.device("toy")))
    twin._set_default_backend(kind)
    return twin


def _run(name: str, *arguments: Any) -> Any:
    op, originals = getattr(torch.ops.c10d, name).default, {}

    def mapped(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            raise ValueError(f"toyccl: {name}: expected toy tensors, got one on the CPU")
        originals[id(view := torch.ops.toy.mapped(tensor))] = tensor
        return view

    given = list(tree_map_only(torch.Tensor, mapped, arguments))
    place = [each.name for each in op._schema.arguments].index("process_group")
    given[place] = _for_cpu_tensors(dist.ProcessGroup.unbox(given[place])).boxed()
    result = op(*given)
    if name in _POINT_TO_POINT:  # two ranks that wait here may be waiting for each other
        return result
    *outputs, work = result if isinstance(result, tuple) else [result]
    dist.Work.unbox(work).wait()
    outputs = tree_map_only(torch.Tensor, lambda view: originals[id(view)], outputs)
    future: Any = torch.futures.Future()
    future.set_result(tree_leaves(outputs))  # DDP reads the result there
    done = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (*outputs, done) if outputs else done


def register() -> None:
    dist.Backend.register_backend("toyccl", dist.ProcessGroupGloo, devices=["toy"])
    every = {schema.name for schema in torch._C._jit_get_all_schemas()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding torch's, which call the back end
        for name in (each.removeprefix("c10d::") for each in every if each.startswith("c10d::")):
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "PrivateUse1"):
                _library.impl(name, functools.partial(_run, name), "PrivateUse1")
