"""Reads a model's modules, to tell which parameters are hidden matrices and which get AdamW.

Where it cannot tell, it chooses AdamW, which trains any parameter soundly.
"""

import contextlib
import enum
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..._values import Group


class Role(enum.Enum):
    """Each has the options of its group for a value."""

    MATRIX = (("use_muon", True), ("matrices", "flattened"))
    TRANSPOSED = (("use_muon", True), ("matrices", "transposed"))
    STACK = (("use_muon", True), ("matrices", "stacked"))
    OTHER = (("use_muon", False),)


_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)  # type: ignore[assignment]
_INNER_LAYERS = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)

# These are matched against each word of a name, such as "lm" and "head" of "lm_head".
_HEAD = re.compile(r"heads?|classifier|score|logits|outputs?|unembed\w*")
_NO_MATRIX = re.compile(r"emb\w*|pos|position\w*|tokens?|cls|table|bias\w*|b\d*|\w*norm")
_MATRIX = re.compile(r"weights?|kernel|w\w?|proj\w*|fc|linear|up|down|gate|router|experts?|lora")
_STACK = re.compile(r"experts?|moe")
_TABLE_OR_NORM = re.compile(r"embedding|norm")


def groups_of(model: nn.Module) -> list[Group]:
    """A group for each role that occurs, in their order, and for each way of splitting rows."""
    roles, splits = _roles(model), dict(_fused_projections(model))
    groups: dict[Any, Group] = {}
    for role in Role:
        for param in (param for param in model.parameters() if roles[param] is role):
            sizes = None if role is Role.OTHER else splits.get(param)
            options = dict(role.value) | ({"row_splits": sizes} if sizes else {})
            groups.setdefault((role, sizes), {"params": [], **options})["params"].append(param)
    return list(groups.values())


def _fused_projections(model: nn.Module) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
    """Those whose Q, K and V surely lie one after the other. Some models interleave their heads."""
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            for name, param in _own_parameters(module):
                if name == "in_proj_weight" and len(param) == 3 * module.embed_dim:
                    yield param, (module.embed_dim,) * 3
        elif _derives_from("GPT2Attention", module) and _derives_from("Conv1D", module.c_attn):
            attention: Any = module
            weight, width = attention.c_attn.weight, attention.split_size
            yield weight, (width,) * (weight.size(1) // width)  # only K and V in cross-attention


def _roles(model: nn.Module) -> dict[torch.Tensor, Role]:
    roles: dict[torch.Tensor, Role] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, param in _own_parameters(module):
            role = _role(path, module, name, param)
            # A weight that is tied to an embedding is an embedding.
            roles[param] = role if roles.get(param, role) is role else Role.OTHER
    for head in _heads(model):
        roles.update(dict.fromkeys(head.parameters(), Role.OTHER))
    return {param: roles.get(param, Role.OTHER) for param in model.parameters()}


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with the name of its attribute, also through a list or a parametrization."""
    if isinstance(module, nn.ParameterList | nn.ParameterDict | parametrize.ParametrizationList):
        return
    yield from module.named_parameters(recurse=False)
    holders = dict(module.named_children())
    if parametrize.is_parametrized(module):
        holders.update(holders["parametrizations"].named_children())
    for name, holder in holders.items():
        is_a_parametrization = isinstance(holder, parametrize.ParametrizationList)
        if isinstance(holder, nn.ParameterList | nn.ParameterDict) or (
            is_a_parametrization and parametrize.is_parametrized(module)
        ):
            yield from ((name, param) for param in holder.parameters(recurse=False))


def _has_word(pattern: re.Pattern[str], name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return any(pattern.fullmatch(word.lower()) for word in words)


def _derives_from(name: str, module: Any) -> bool:
    """By name, so that transformers need not be imported."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _maps_features(module: nn.Module) -> bool:
    """Conv1D is transformers' name for a linear layer whose weight is transposed."""
    is_torchs = isinstance(module, (nn.Linear, nn.Bilinear, *_CONVOLUTIONS))
    return is_torchs or _derives_from("Conv1D", module)


def _role(path: str, module: nn.Module, name: str, param: torch.Tensor) -> Role:
    is_lazy = nn.parameter.is_lazy(param)
    if isinstance(module, _EMBEDDINGS) or (not is_lazy and _is_a_vector(param)):
        return Role.OTHER
    if _maps_features(module) or isinstance(module, _INNER_LAYERS):
        is_a_weight = "weight" in name or name.startswith("lora")
        if name == "weight" and _derives_from("Conv1D", module) and param.dim() == 2:
            return Role.MATRIX if isinstance(module, nn.Linear) else Role.TRANSPOSED
        if is_lazy or not (param.dim() == 3 and isinstance(module, nn.Linear)):
            return Role.MATRIX if is_a_weight else Role.OTHER
    kind = type(module).__name__
    says_otherwise = _has_word(_NO_MATRIX, name.replace("lora_B", "lora"))
    if is_lazy or says_otherwise or _has_word(_TABLE_OR_NORM, kind):
        return Role.OTHER
    among_experts = _has_word(_STACK, f"{path} {kind} {name}")
    if not (among_experts or _has_word(_MATRIX, name)):
        return Role.OTHER
    is_a_kernel = hasattr(module, "kernel_size") or (param.dim() > 3 and not among_experts)
    return Role.MATRIX if param.dim() == 2 or is_a_kernel else Role.STACK


def _is_a_vector(param: torch.Tensor) -> bool:
    """Also in disguise, as a class token of shape [1, 1, width] is."""
    return sum(size > 1 for size in param.shape) < 2


def _heads(model: nn.Module) -> list[nn.Module]:
    """Those that the model declares or names as such, or else its last layer outside any block."""
    outer = list(_outside_blocks("", model))
    tables = {module.weight for module in model.modules() if isinstance(module, _EMBEDDINGS)}
    found = list(_declared_heads(model))
    for name, module in outer:
        is_tied = _is_a_layer(module) and not tables.isdisjoint(module.parameters())
        if is_tied or (_has_word(_HEAD, name) and next(module.parameters(), None) is not None):
            found.append(module)
    last = next((module for _, module in reversed(outer) if _is_a_layer(module)), None)
    first = next((m for m in model.modules() if _is_a_layer(m) or isinstance(m, _EMBEDDINGS)), None)
    return found if found or last is None or last is first else [last]


def _declared_heads(model: nn.Module) -> Iterator[nn.Module]:
    """By the methods of transformers' models and of timm's."""
    for module in model.modules():
        for method in ("get_output_embeddings", "get_classifier"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                declared = getattr(type(module), method)(module)
                for each in declared if isinstance(declared, tuple) else [declared]:
                    if isinstance(each, nn.Module):
                        yield each


def _is_a_layer(module: nn.Module) -> bool:
    """peft wraps one together with its adapters."""
    return _maps_features(getattr(module, "base_layer", module))


def _outside_blocks(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules, with their own names, that are no part of a block that the model repeats."""
    yield name, module
    if _is_a_layer(module) or isinstance(module, _INNER_LAYERS):
        return
    kinds = [type(child) for child in module.children()]
    for child_name, child in module.named_children():
        repeats = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential)
            and not isinstance(child, nn.Sequential)
            and kinds.count(type(child)) > 1
        )
        if _is_a_layer(child) or not repeats:
            yield from _outside_blocks(child_name, child)
