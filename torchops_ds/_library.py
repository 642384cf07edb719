"""Defines our ops in the `deepspeed` namespace, which DeepSpeed and vendors use too.

See Note [Schemas are defined from Python] in csrc/ops/entries/ops.h.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ._torch import compiler, dispatcher

NAMESPACE = "deepspeed"
NATIVE, PORTABLE, VENDORS = "native", "portable", "a vendor's"

# A fragment, because DeepSpeed claims the namespace itself.
_library = torch.library.Library(NAMESPACE, "FRAGMENT")

op_names: list[str] = []
"""Every op of this package, in the order of definition."""

_IMPLICIT, _EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"

# Ops for which another package has one kernel for all devices, as `m.def(schema, &kernel)` and
# `torch.library.custom_op` make. A portable kernel would take its device away from it.
_served_elsewhere: set[str] = set()


def qualified(name: str) -> str:
    return f"{NAMESPACE}::{name}"


def overload(name: str) -> Any:
    return getattr(torch.ops.deepspeed, name).default


def define(schemas: Sequence[str], uncapturable: Collection[str] = ()) -> list[str]:
    """Define each op, or adopt an equal definition that another package made first.

    Returns the names of the ops. Inductor keeps those in `uncapturable` out of CUDA graphs.
    """
    parsed = {schema: dispatcher.parse_schema(qualified(schema)) for schema in schemas}
    earlier = {schema: dispatcher.find_schema(ours.name) for schema, ours in parsed.items()}
    for schema, theirs in earlier.items():
        if theirs is not None and theirs != parsed[schema]:
            raise ImportError(
                f"torchops_ds cannot define torch.ops.{theirs.name.replace('::', '.')}: another "
                f"package has defined it with a different schema.\n  expected: {parsed[schema]}\n"
                f"  found:    {theirs}\nUse only one of the two packages in a process."
            )
    names = [schema.partition("(")[0] for schema in schemas]
    for name, schema in zip(names, schemas, strict=True):
        if earlier[schema] is None:
            tags = [torch.Tag.cudagraph_unsafe] if name in uncapturable else []
            _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        op_names.append(name)
        if has_kernel(name, _IMPLICIT) or has_kernel(name, _EXPLICIT):
            _served_elsewhere.add(name)
        # Nothing here is differentiable, and parameters arrive with grad mode on.
        register(name, "Autograd", torch.library.fallthrough_kernel)
        register(name, "ADInplaceOrView", _version_bumper(overload(name)), with_keyset=True)
    return names


def has_kernel(name: str, key: str) -> bool:
    return dispatcher.has_kernel(qualified(name), key)


def kind_of_kernel(name: str, device: torch.device) -> str:
    """Whose kernel tensors on `device` reach."""
    source = dispatcher.kernel_source(qualified(name), device)
    if source.endswith("registration/kernels.h"):
        return NATIVE
    # A fake tensor's graph may be for any device.
    return PORTABLE if source == __file__ or device.type == "meta" else VENDORS


class KernelKinds:
    """Remembers `kind_of_kernel` for one optimizer, as asking takes longer than a small step."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], str] = {}

    @compiler.run_while_tracing
    def of(self, name: str, device_type: str) -> str:
        if (name, device_type) not in self._known:
            self._known[name, device_type] = kind_of_kernel(name, torch.device(device_type))
        return self._known[name, device_type]


def register(name: str, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    """Register `kernel`, unless another package has one for this op and dispatch key."""
    if name in _served_elsewhere and key in ("CUDA", "PrivateUse1", _EXPLICIT):
        return
    if not has_kernel(name, key):
        _library.impl(name, kernel, key, with_keyset=with_keyset)


def register_on_every_device(name: str, kernel: Callable[..., Any]) -> None:
    """Where it has none yet. The composite key serves MPS, XPU and whatever else there is."""
    for key in ("CPU", "CUDA", "PrivateUse1", _EXPLICIT):
        register(name, key, kernel)


def register_fake(name: str, kernel: Callable[..., Any]) -> None:
    if compiler.INDUCTOR_MISPLACES_VIEWS:
        kernel = functools.partial(_guard_views, name, kernel)
    # Torch traces through an implicit kernel, and refuses a fake beside it.
    if not has_kernel(name, "Meta") and not has_kernel(name, _IMPLICIT):
        torch.library.register_fake(qualified(name), kernel, lib=_library)


def _guard_views(name: str, fake: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inductor calls the fake kernel as it lowers a graph: our one chance to stop a wrong one."""
    if compiler.inductor_is_copying_an_offset_input():
        raise ValueError(
            f"{name}: Inductor in torch {torch.__version__} computes wrong values when inputs of "
            "the graph that an op writes are views of one buffer. Pass the buffer and slice it "
            "inside the graph, give each tensor its own memory, or use torch 2.13 or later."
        )
    return fake(*args, **kwargs)


def _version_bumper(op: Any) -> Callable[..., Any]:
    """Torch bumps no version for a custom op, so autograd would miss a step before backward."""
    written = dispatcher.written_arguments(op)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = dispatcher.redispatch_below_inplace_or_view(op, keys, args, kwargs)
        for position, name in written:
            tensors = args[position] if position < len(args) else kwargs.get(name)
            if tensors is not None:
                torch.autograd.graph.increment_version(tensors)
        return result

    return kernel
