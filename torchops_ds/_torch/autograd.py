"""What the nodes of a backward graph have saved."""

import functools
import sys
from typing import Any

import torch


def function_of(node: Any) -> Any:
    """The `torch.autograd.Function` that made a node, if one did."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return node._forward_cls if is_custom else None


@functools.cache
def _node_types() -> tuple[Any, Any]:
    """Those of a product and of an embedding's lookup. Their names are no promise."""
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        weight = torch.ones(1, 1, requires_grad=True)
        lookup = torch.embedding(weight, torch.zeros(1, dtype=torch.int64))
        return type((weight * weight).grad_fn), type(lookup.grad_fn)


def saved_factors(nodes: Any) -> list[Any]:
    """What each product has saved of its second operand. No unpack hook runs."""
    product = _node_types()[0]
    return [node._raw_saved_other.data for node in nodes if type(node) is product]


def sparse_lookups(nodes: Any) -> list[Any]:
    lookup = _node_types()[1]
    return [node for node in nodes if type(node) is lookup and node._saved_sparse]


def is_autograd_compiled() -> bool:
    if "torch._dynamo" not in sys.modules:  # then nothing is, and importing it takes a second
        return False
    from torch._dynamo import compiled_autograd

    return compiled_autograd.compiled_autograd_enabled
