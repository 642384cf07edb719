"""What the graph of a backward pass says about stepping inside it, before any of it has run."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from .._torch import autograd, optimizers
from .._torch.tensors import storage_id


def root_nodes(roots: Any) -> list[Any]:
    """`roots` are as `torch.autograd.backward` takes them."""
    single = isinstance(roots, torch.Tensor | torch.autograd.graph.GradientEdge)
    edges = [roots] if single else roots
    nodes = (getattr(edge, "grad_fn", None) or getattr(edge, "node", None) for edge in edges)
    return [node for node in nodes if node is not None]


def nodes_behind(roots: list[Any]) -> list[Any]:
    found, seen = [*dict.fromkeys(roots)], {None, *roots}
    for node in found:  # which grows on the way
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return found


def saved_aliases(nodes: list[Any]) -> tuple[dict[int, list[Any]], list[Any]]:
    """By storage, the nodes that have saved a tensor with no gradient; and the nodes whose saved
    tensors a hook hides, as activation checkpointing does.

    If such a tensor is an alias of a weight, its node may run after that weight's gradient is done.
    """
    readers: dict[int, list[Any]] = {}
    unpacking = set()
    for node, value in autograd.saved_values(nodes):
        if not isinstance(value, torch.Tensor):
            unpacking.add(node)
        for each in value if type(value) is tuple else (value,):  # save_on_cpu makes pairs
            is_plain = type(each) is torch.Tensor and each.layout == torch.strided
            if is_plain and not each.requires_grad:
                readers.setdefault(storage_id(each), []).append(node)
    return readers, list(unpacking)


def leads_to(node: Any, param: torch.Tensor) -> bool:
    """Whether the node gives the parameter a gradient directly, as a compiled graph's does."""
    return any(getattr(earlier, "variable", None) is param for earlier, _ in node.next_functions)


def reentrant_function(nodes: Iterable[Any]) -> str | None:
    """The name of one that runs a backward pass of its own, over parameters that no graph shows."""
    for node in {type(node): node for node in nodes}.values():
        backward = getattr(autograd.function_of(node), "backward", None)
        code = backward and getattr(inspect.unwrap(backward), "__code__", None)
        if code and "backward" in code.co_names:
            return autograd.function_of(node).__name__
    return None


def has_scaled_loss(nodes: Iterable[Any]) -> bool:
    """Whether a product in the graph is by a GradScaler's scale.

    `scaler.step` would raise anyway, but a loop may have dropped it along with `optimizer.step`.
    Nothing leads from a loss to its scaler, so this looks at all objects: do it in one step only.
    """
    factors = {storage_id(each) for each in autograd.saved_factors(nodes) if _may_be_scale(each)}
    return bool(factors) and not factors.isdisjoint(map(storage_id, optimizers.loss_scales()))


def sparse_embeddings(nodes: Iterable[Any]) -> list[Any]:
    """The weights that will get sparse gradients."""
    sources = (node.next_functions[0][0] for node in autograd.sparse_lookups(nodes))
    return [source.variable for source in sources if hasattr(source, "variable")]


def _may_be_scale(factor: Any) -> bool:
    plain = type(factor) is torch.Tensor and not factor.requires_grad
    return plain and factor.dim() == 0 and factor.dtype == torch.float32
