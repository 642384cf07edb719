"""What the graph of a backward pass says about stepping inside it, before any of it has run."""

import gc
import inspect
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import _torch_internals as internals

_harmless_counts: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()
"""For each optimizer, how many factors its graphs have had that only looked like scales."""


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
    products = (node for node in nodes if type(node).__name__ == "MulBackward0")
    factors = [factor for factor in map(internals.saved_factor, products) if _may_be_scale(factor)]
    # The search takes too long for every step. A scaler that comes later adds a factor.
    if len(factors) not in (harmless := _harmless_counts.setdefault(optimizer, {0})):
        if _is_any_a_scale(factors):
            return True
        harmless.add(len(factors))
    return False


def sparse_embeddings(nodes: Iterable[Any]) -> list[Any]:
    """The weights that will get sparse gradients."""
    lookups = (node for node in nodes if type(node).__name__ == "EmbeddingBackward0")
    sources = (node.next_functions[0][0] for node in lookups if internals.is_sparse_lookup(node))
    return [source.variable for source in sources if hasattr(source, "variable")]


def _may_be_scale(factor: Any) -> bool:
    plain = type(factor) is torch.Tensor and not factor.requires_grad
    return plain and factor.dim() == 0 and factor.dtype == torch.float32


def _is_any_a_scale(factors: Sequence[torch.Tensor]) -> bool:
    """Nothing leads from a scale to its scaler, which meets the optimizer only after backward."""
    scalers = (each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler))
    scales = (scale for scale in map(internals.loss_scale_of, scalers) if scale is not None)
    return not {*map(internals.storage_id, scales)}.isdisjoint(map(internals.storage_id, factors))
