"""What the nodes of a backward graph have saved."""

import functools
import sys
from collections.abc import Iterator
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
    """What each product has saved of its second operand, also within `save_on_cpu`'s pair."""
    product = _node_types()[0]
    saved = (node._raw_saved_other.data for node in nodes if type(node) is product)
    return [each for value in saved for each in (value if type(value) is tuple else [value])]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_values(nodes: Any) -> Iterator[tuple[Any, Any]]:
    """Each node with each tensor that it has saved, or with what a pack hook made of that."""
    if not _saved_names(_node_types()[0]):
        raise AttributeError("torch's nodes have no attributes that start with _raw_saved_")
    for node in nodes:
        for name in _saved_names(node.__class__):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # an earlier pass has freed it, and backward will say so
                continue
            for each in saved if type(saved) is tuple else (saved,):
                if each is not None and (value := each.data) is not None:
                    yield node, value


def current_backward_pass() -> int:
    """A number for the pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def sparse_lookups(nodes: Any) -> list[Any]:
    lookup = _node_types()[1]
    return [node for node in nodes if type(node) is lookup and node._saved_sparse]


def is_autograd_compiled() -> bool:
    if "torch._dynamo" not in sys.modules:  # then nothing is, and importing it takes a second
        return False
    from torch._dynamo import compiled_autograd

    return compiled_autograd.compiled_autograd_enabled


def post_accumulate_hooks(param: torch.Tensor) -> tuple[Any, ...]:
    hooks = param._post_accumulate_grad_hooks
    return tuple(hooks.values()) if hooks else ()


def register_post_accumulate_hook(param: Any, hook: Any, first: bool = False) -> Any:
    """Torch's method, which can put the hook before the others, and works after a swap too."""
    handle = param.register_post_accumulate_grad_hook(hook)
    hooks = param._post_accumulate_grad_hooks
    for key in [key for key in hooks if key != handle.id] if first else ():
        hooks[key] = hooks.pop(key)  # autograd does not see `move_to_end`
    param._post_accumulate_grad_hooks = hooks  # a swap keeps the dict, and not what calls it
    return handle


def is_accumulating() -> bool:
    """Whether autograd itself is adding to a `.grad` on this thread, or calling its hooks."""
    node = torch._C._current_autograd_node()
    return type(node) is torch._C._functions.AccumulateGrad or is_autograd_compiled()


def leaves(nodes: Any) -> list[torch.Tensor]:
    """The tensors whose `.grad` these nodes add to."""
    return [node.variable for node in nodes if type(node) is torch._C._functions.AccumulateGrad]
