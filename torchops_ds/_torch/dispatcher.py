"""Torch's table of ops: their schemas, their kernels, and who watches the calls."""

import functools
import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """Sees each op that is called, in eager code alone."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first op imports Dynamo, which takes a second


def parse_schema(schema: str) -> Any:
    return torch._C.parse_schema(schema)


def find_schema(qualified_name: str) -> Any | None:
    schemas = torch._C._jit_get_schemas_for_operator(qualified_name)
    return next((schema for schema in schemas if not schema.overload_name), None)


def has_kernel(qualified_name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)


def kernel_source(qualified_name: str, device: torch.device) -> str:
    """The file that registered the kernel which tensors on `device` reach; empty if unknown."""
    key = torch._C._dispatch_key_for_device(device.type)
    table = torch._C._dispatch_dump_table(qualified_name)
    match = re.search(rf"^{key}: registered at (.*?):\d+", table, re.MULTILINE)
    return match[1] if match else ""


def argument_defaults(op: Any) -> dict[str, Any]:
    """Every argument of an op, in order, with its default or else None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that the op's schema marks as mutated."""
    return [
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@functools.cache
def arguments_that_may_change(op: Any) -> list[tuple[int, str]]:
    """Those, and what an op writes to without saying so, as batch norm does."""
    info, names = torch._C._SchemaInfo(op._schema), argument_defaults(op)
    return [(place, name) for place, name in enumerate(names) if info.is_mutable(name)]


def below_inplace_or_view() -> Any:
    """A context in which ops bump no version counters."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def redispatch_below_inplace_or_view(op: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    with below_inplace_or_view():
        return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)


def is_intercepted() -> bool:
    """Whether a tracer or another dispatch mode sees each op that is called."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_traced() -> bool:
    """Whether that or a compiler does, so that no tensor's value may be read."""
    return torch.compiler.is_compiling() or is_intercepted()


def unintercepted() -> Any:
    """A context in which ops run on real tensors, unseen by such modes."""
    return torch.utils._python_dispatch._disable_current_modes()


def op_name(op: Any) -> str:
    """Such as "aten::add_", for any of its overloads."""
    return op._schema.name


def map_tensors(kind: type, function: Any, values: Any) -> Any:
    """The nested `values`, with `function` applied to each instance of `kind`."""
    return torch.utils._pytree.tree_map_only(kind, function, values)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Those among the nested `values`."""
    return [x for x in torch.utils._pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def call_without_torch_function(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a subclass without `__torch_function__` would do."""
    return torch._C._disabled_torch_function_impl(func, types, args, kwargs)
