"""What the graph of a backward pass says about stepping inside it, before any of it has run."""

import gc
import inspect
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import _torch_internals as internals

_without_scalers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def nodes_behind(roots: Any) -> set[Any]:
    """`roots` are as `torch.autograd.backward` takes them."""
    single = isinstance(roots, torch.Tensor | torch.autograd.graph.GradientEdge)
    edges = [roots] if single else roots
    found = {getattr(edge, "grad_fn", None) or getattr(edge, "node", None) for edge in edges}
    waiting = [node for node in found if node is not None]
    found.add(None)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node not in found:
                found.add(node)
                waiting.append(node)
    return found - {None}


def reentrant_function(nodes: Iterable[Any]) -> str | None:
    """The name of one that runs a backward pass of its own, over parameters that no graph shows."""
    for node in {type(node): node for node in nodes}.values():
        backward = getattr(internals.function_of(node), "backward", None)
        code = backward and getattr(inspect.unwrap(backward), "__code__", None)
        if code and "backward" in code.co_names:
            return internals.function_of(node).__name__
    return None


def has_scaled_loss(optimizer: Any, nodes: Iterable[Any]) -> bool:
    """Whether a product in the graph is by a GradScaler's scale."""
    if optimizer in _without_scalers:
        return False
    products = (node for node in nodes if type(node).__name__ == "MulBackward0")
    factors = [factor for factor in map(internals.saved_factor, products) if _may_be_scale(factor)]
    if not factors:
        return False
    if _is_any_a_scale(factors):
        return True
    _without_scalers.add(optimizer)  # the search takes too long for every step
    return False


def _may_be_scale(factor: Any) -> bool:
    plain = type(factor) is torch.Tensor and not factor.requires_grad
    return plain and factor.dim() == 0 and factor.dtype == torch.float32


def _is_any_a_scale(factors: Sequence[torch.Tensor]) -> bool:
    """Nothing leads from a scale to its scaler, which meets the optimizer only after backward."""
    scalers = (each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler))
    scales = (scale for scale in map(internals.loss_scale_of, scalers) if scale is not None)
    return not {*map(internals.storage_id, scales)}.isdisjoint(map(internals.storage_id, factors))
