"""Reads a model's modules, to tell which parameters are hidden matrices and which get AdamW.

Where it cannot tell, it chooses AdamW, which trains any parameter soundly.
"""

import contextlib
import enum
import functools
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
    TRANSPOSED_STACK = (("use_muon", True), ("matrices", "stacked_transposed"))
    OTHER = (("use_muon", False),)


_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)  # type: ignore[assignment]
_INNER_LAYERS = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_WRAPPED = {"ActivationWrapper": "_checkpoint_wrapped_module", "OptimizedModule": "_orig_mod"}
"""By the name of a wrapper's class, that of the module in it."""

# These are matched against each word of a name, such as "lm" and "head" of "lm_head".
_HEAD = re.compile(r"heads?|classifier|score|logits|outputs?|unembed\w*")
_NO_MATRIX = re.compile(r"emb\w*|pos|position\w*|tokens?|cls|table|bias\w*|b\d*|\w*norm")
_MATRIX = re.compile(r"weights?|kernel|w\w?|proj\w*|fc|linear|up|down|gate|router|experts?|lora")
_STACK = re.compile(r"experts?|moe")
_TABLE_OR_NORM = re.compile(r"embedding|norm")


class ModelReader:
    """Other libraries' classes are known by their names, so that none need be imported."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def groups(self) -> list[Group]:
        """A group for each role that occurs, in their order, and for each way of splitting rows."""
        roles, splits = self._roles(), dict(self._fused_projections())
        groups: dict[Any, Group] = {}
        for role in Role:
            for param in (param for param in self._model.parameters() if roles[param] is role):
                sizes = None if role is Role.OTHER else splits.get(param)
                options = dict(role.value) | ({"row_splits": sizes} if sizes else {})
                groups.setdefault((role, sizes), {"params": [], **options})["params"].append(param)
        return list(groups.values())

    def class_of(self, module: Any) -> type:
        """A scripted module has only the name of the class that it was made from."""
        if not isinstance(module, torch.jit.ScriptModule):
            return type(module)
        return _class_named(getattr(module, "original_name", type(module).__name__))

    def unwrapped(self, module: nn.Module) -> nn.Module:
        for kind, name in _WRAPPED.items():
            if self._derives_from(kind, module):
                return self.unwrapped(getattr(module, name))
        return module

    def is_depthwise(self, module: Any, weight: torch.Tensor) -> bool:
        """Each channel of such a convolution has a filter of its own, so it mixes no features."""
        is_a_kernel = self._is_a(module, _CONVOLUTIONS) and not nn.parameter.is_lazy(weight)
        return is_a_kernel and getattr(module, "groups", 1) > 1 and weight.size(1) == 1

    def has_inputs_first(self, experts: Any) -> bool:
        """Whether a module stores its experts as [expert, in, out]."""
        if isinstance(declared := getattr(experts, "is_transposed", None), bool):
            return declared
        # The first layer of a gated expert has two outputs for each input of the second.
        first, second = (getattr(experts, name, None) for name in ("gate_up_proj", "down_proj"))
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            return False
        return first.shape[-2:] == (second.size(-1), 2 * second.size(-2))

    def is_a_head(self, name: str, module: nn.Module) -> bool:
        """By its own name or, as BERT calls its heads "cls", by that of its class."""
        kind = self.class_of(module).__name__
        return _has_word(_HEAD, name) or bool(name and re.search(r"Heads?$", kind))

    def _is_a(self, module: Any, kinds: Any) -> bool:
        return issubclass(self.class_of(module), kinds)

    def _derives_from(self, name: str, module: Any) -> bool:
        return any(kind.__name__ == name for kind in self.class_of(module).__mro__)

    def _fused_projections(self) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
        """Those whose Q, K and V surely lie in a row. Some models interleave their heads."""
        module: Any
        for module in self._model.modules():
            if isinstance(module, nn.MultiheadAttention):
                for name, param in _own_parameters(module):
                    if name == "in_proj_weight" and len(param) == 3 * module.embed_dim:
                        yield param, (module.embed_dim,) * 3
            is_gpt2s = self._derives_from("GPT2Attention", module) and hasattr(module, "split_size")
            if is_gpt2s and self._derives_from("Conv1D", module.c_attn):
                weight, width = module.c_attn.weight, module.split_size
                yield weight, (width,) * (weight.size(1) // width)  # cross-attention has two

    def _roles(self) -> dict[torch.Tensor, Role]:
        roles: dict[torch.Tensor, Role] = {}
        for path, module in self._model.named_modules(remove_duplicate=False):
            for name, param in _own_parameters(module) if self.unwrapped(module) is module else ():
                role = self._role(path, module, name, param)
                # A weight that is tied to an embedding is an embedding.
                roles[param] = role if roles.get(param, role) is role else Role.OTHER
        for head in self._heads():
            roles.update(dict.fromkeys(head.parameters(), Role.OTHER))
        return {param: roles.get(param, Role.OTHER) for param in self._model.parameters()}

    def _maps_features(self, module: nn.Module) -> bool:
        """Conv1D is transformers' name for a linear layer whose weight is transposed."""
        is_torchs = self._is_a(module, (nn.Linear, nn.Bilinear, *_CONVOLUTIONS))
        return is_torchs or self._derives_from("Conv1D", module)

    def _role(self, path: str, module: nn.Module, name: str, param: torch.Tensor) -> Role:
        is_lazy, is_linear = nn.parameter.is_lazy(param), self._is_a(module, nn.Linear)
        if self._is_a(module, _EMBEDDINGS) or (not is_lazy and _is_a_vector(param)):
            return Role.OTHER
        if self._maps_features(module) or self._is_a(module, _INNER_LAYERS):
            is_a_weight = "weight" in name or name.startswith("lora")
            if name == "weight" and self._derives_from("Conv1D", module) and param.dim() == 2:
                return Role.MATRIX if is_linear else Role.TRANSPOSED
            if is_lazy or not (param.dim() == 3 and is_linear):
                is_hidden = is_a_weight and not self.is_depthwise(module, param)
                return Role.MATRIX if is_hidden else Role.OTHER
        kind = self.class_of(module).__name__
        says_otherwise = _has_word(_NO_MATRIX, name.replace("lora_B", "lora"))
        if is_lazy or says_otherwise or _has_word(_TABLE_OR_NORM, kind):
            return Role.OTHER
        among_experts = _has_word(_STACK, f"{path} {kind} {name}")
        if not (among_experts or _has_word(_MATRIX, name)):
            return Role.OTHER
        is_a_kernel = hasattr(module, "kernel_size") or (param.dim() > 3 and not among_experts)
        if param.dim() == 2 or is_a_kernel:
            return Role.MATRIX
        return Role.TRANSPOSED_STACK if self.has_inputs_first(module) else Role.STACK

    def _heads(self) -> list[nn.Module]:
        """Those that the model declares or names so, or else its last layer outside any block."""
        modules, outer = list(self._model.modules()), list(self._outside_blocks("", self._model))
        tables: set[Any] = {each.weight for each in modules if self._is_a(each, _EMBEDDINGS)}
        found = list(_declared_heads(self._model))
        for name, module in outer:
            is_tied = self._is_a_layer(module) and not tables.isdisjoint(module.parameters())
            has_weights = next(module.parameters(), None) is not None
            if is_tied or (has_weights and self.is_a_head(name, module)):
                found.append(module)
        last = next((module for _, module in reversed(outer) if self._is_a_layer(module)), None)
        first = next(
            (m for m in modules if self._is_a_layer(m) or self._is_a(m, _EMBEDDINGS)), None
        )
        return found if found or last is None or last is first else [last]

    def _is_a_layer(self, module: nn.Module) -> bool:
        """peft wraps one together with its adapters."""
        return self._maps_features(getattr(module, "base_layer", module))

    def _outside_blocks(self, name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """The modules, with their own names, that are no part of a block that the model repeats."""
        yield name, (module := self.unwrapped(module))
        if self._is_a_layer(module) or self._is_a(module, _INNER_LAYERS):
            return
        children = {key: self.unwrapped(child) for key, child in module.named_children()}
        kinds = [self.class_of(child) for child in children.values()]
        for (key, child), kind in zip(children.items(), kinds, strict=True):
            repeats = self._is_a(module, nn.ModuleList) or (
                self._is_a(module, nn.Sequential)
                and not self._is_a(child, nn.Sequential)
                and kinds.count(kind) > 1
            )
            if self._is_a_layer(child) or not repeats:
                yield from self._outside_blocks(key, child)


@functools.cache
def _class_named(name: str) -> type:
    return getattr(nn, name, None) or type(name, (), {})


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


def _is_a_vector(param: torch.Tensor) -> bool:
    """Also in disguise, as a class token of shape [1, 1, width] is."""
    return sum(size > 1 for size in param.shape) < 2


def _declared_heads(model: nn.Module) -> Iterator[nn.Module]:
    """By the methods of transformers' models and of timm's."""
    for module in model.modules():
        for method in ("get_output_embeddings", "get_classifier"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                declared = getattr(type(module), method)(module)
                for each in declared if isinstance(declared, tuple) else [declared]:
                    if isinstance(each, nn.Module):
                        yield each
