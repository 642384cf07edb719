"""What the graph of a backward pass says about stepping inside it, before any of it has run."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from .._torch import autograd, callers
from .._torch.tensors import storage_id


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
        backward = getattr(autograd.function_of(node), "backward", None)
        code = backward and getattr(inspect.unwrap(backward), "__code__", None)
        if code and "backward" in code.co_names:
            return autograd.function_of(node).__name__
    return None


def has_scaled_loss(nodes: Iterable[Any]) -> bool:
    """Whether a product in the graph is by a GradScaler's scale."""
    factors = {storage_id(each) for each in autograd.saved_factors(nodes) if _may_be_scale(each)}
    return bool(factors) and not factors.isdisjoint(map(storage_id, callers.loss_scales()))


def sparse_embeddings(nodes: Iterable[Any]) -> list[Any]:
    """The weights that will get sparse gradients."""
    sources = (node.next_functions[0][0] for node in autograd.sparse_lookups(nodes))
    return [source.variable for source in sources if hasattr(source, "variable")]


def _may_be_scale(factor: Any) -> bool:
    plain = type(factor) is torch.Tensor and not factor.requires_grad
    return plain and factor.dim() == 0 and factor.dtype == torch.float32
