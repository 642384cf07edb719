"""A class's step for those who own their tensors."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from .. import _shards
from .._checks import FLOAT_DTYPES, refuse, refusing_as
from .._interrupts import deferred_interrupt
from .._rules import options, unfinished
from .._rules.bucket import Bucket, Controls
from .._rules.running import Running
from .._rules.step import Step
from .._state import seeds
from .._step import buckets, clipping, upkeep
from .._step.context import Share
from .._step.execute import Norm, run_buckets
from .._stores.memory import Store
from .._torch.dispatcher import is_traced
from ._base import FusedOptimizer

Tensors = Mapping[str, Tensor] | Iterable[Tensor]
Entries = dict[str, Tensor]


class State(TypedDict):
    params: dict[str, Entries] | list[Entries]
    """For each parameter, what the class has in `optimizer.state`."""
    rounding_keys: Tensor
    running: Entries
    """What the class advances in its group, such as Prodigy's `d`."""


class _Unpacked(Store):
    """Gives each array memory of its own, as any other tensor has."""

    def _shares(self, needs: Any) -> list[tuple[torch.device, list[int]]]:
        return []


def _by_name(tensors: Any) -> dict[Any, Any]:
    return dict(tensors) if isinstance(tensors, Mapping) else dict(enumerate(tensors))


def _detached(tensor: Tensor) -> Tensor:
    """In place of `no_grad`, whose block torch.export cannot save if it returns nothing."""
    return tensor.detach() if tensor.requires_grad else tensor


class Functional:
    """What `functional` returns. It holds options, and no tensor."""

    def __init__(self, cls: type[FusedOptimizer], keywords: Mapping[str, Any]) -> None:
        if not (isinstance(cls, type) and issubclass(cls, FusedOptimizer)) or inspect.unwrap(
            cls.step
        ) is not inspect.unwrap(FusedOptimizer.step):
            refuse(
                "functional", "cls", "a class of torchops_ds.optim that keeps its `step`", repr(cls)
            )
        self._cls, self._keywords, self._owner = cls, keywords, f"functional({cls.__name__})"
        for name in filter(keywords.get, options.OPTIMIZER_LEVEL):
            refuse(
                self._owner,
                name,
                "none (the state is the caller's; use the class)",
                repr(keywords[name]),
            )
        example = self._built([{"params": []}])
        self._group, context = example.param_groups[0], example._context  # noqa: SLF001
        self._rules, self._kinds, self._store = context.rules, context.kinds, context.store
        self._changeable = {"maximize", "max_grad_norm", *(x.key for x in self._rules.inputs)} - {
            "",
            *self._rules.running,
        }

    def init(self, params: Tensors) -> State:
        """The state before the first step, as a pytree of plain tensors.

        Args:
            params: a list of tensors, or a dict of them by name.
        """
        named = _by_name(params)
        for name, param in named.items():
            if (
                not isinstance(param, Tensor)
                or param.dtype not in FLOAT_DTYPES
                or _shards.is_sharded(param)
            ):
                got = f"{type(param).__name__} of {getattr(param, 'dtype', 'no dtype')}"
                refuse(f"{self._owner}.init", f"params[{name!r}]", "a plain tensor of floats", got)
        aliases = [param.detach().requires_grad_() for param in named.values()]
        optimizer = self._built(aliases)
        context = optimizer._context  # noqa: SLF001
        context.store = _Unpacked()
        upkeep.begin_step(context)
        upkeep.create_state(context, context.trained())
        entries = [optimizer.state[alias] for alias in aliases]
        return {
            "params": dict(zip(named, entries, strict=True))
            if isinstance(params, Mapping)
            else entries,
            "rounding_keys": seeds.all_keys(context.groups).to(aliases[0].device),
            "running": {name: context.groups[0][name] for name in self._rules.running},
        }

    def step_(
        self,
        params: Tensors,
        grads: Mapping[str, Tensor | None] | Iterable[Tensor | None],
        state: State,
        *,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        grad_norm: Norm = None,
        **hyperparameters: Any,
    ) -> None:
        """Update `params` and `state` in place, with the bits that the class would give.

        Args:
            params, grads: like the `params` of `init`. A gradient of None leaves its parameter out.
            state: from `init`.
            grad_scale, found_inf: as the ops take them, for loss scaling.
            grad_norm: the gradients' norm, if you have it already.
            **hyperparameters: replace the constructor's for this step. The rate, the betas and
                whatever else the rule's op takes as a tensor may be one.
        """
        owner = f"{self._owner}.step_"
        for name in hyperparameters:
            if name not in self._changeable:
                refuse(owner, name, f"one of {', '.join(sorted(self._changeable))}", "another name")
        if not (isinstance(state, Mapping) and "params" in state and "rounding_keys" in state):
            refuse(owner, "state", "what init() has returned", type(state).__name__)
        scalars = {name: state["running"][name] for name in self._rules.running}
        group = {**self._group, **hyperparameters, **scalars}
        found = self._buckets(owner, params, grads, state, group)
        given = {"grad_scale": grad_scale, "found_inf": found_inf}
        controls: Controls = {name: x for name, x in given.items() if x is not None}  # type: ignore[assignment]
        limit = hyperparameters.get("max_grad_norm", self._group["max_grad_norm"]) or 0.0
        if grad_norm is not None or limit > 0:
            controls["max_grad_norm"] = float(limit)
            controls["grad_norm"] = (
                clipping.global_grad_norm(found, grad_scale)
                if grad_norm is None
                else clipping.given_norm(owner, grad_norm, limit)
            )
        running = Running([group], in_place=True)
        step = Step(self._store, controls, self._kinds, state["rounding_keys"], running=running)
        if is_traced():
            return self._run(step, found, running)
        unfinished.expect_none(owner, [x.step for each in found for x in each.members])
        with refusing_as(owner):
            for bucket in found:
                step.check(bucket, bucket.inputs["lr"].clone())
        with deferred_interrupt():
            self._run(step, found, running)

    def _built(self, params: Any) -> FusedOptimizer:
        optimizer = self._cls(params, **self._keywords)
        if hasattr(optimizer, "train"):  # the caller's weights are those that it trains on
            optimizer.train()
        return optimizer

    def _run(self, step: Step, found: list[Bucket], running: Running) -> None:
        if found:
            run_buckets(self._rules, step, found, None)
            self._rules.advance(running, [found[0].inputs], step.controls)

    def _buckets(
        self, owner: str, params: Any, grads: Any, state: State, group: Mapping[str, Any]
    ) -> list[Bucket]:
        entries, params, grads = _by_name(state["params"]), _by_name(params), _by_name(grads)
        for what, given in (("params", params), ("grads", grads)):
            if len(given) != len(entries) or not all([name in given for name in entries]):
                refuse(
                    owner, what, f"the keys or length of init()'s ({list(entries)})", list(given)
                )
        names = list(entries)
        group = {**group, "params": [params[name] for name in names]}
        if not is_traced():
            options.check_hyperparameters(owner, self._rules, group)
        indices = [index for index, name in enumerate(names) if grads[name] is not None]
        tensors = [
            (_detached(params[names[i]]), _detached(grads[names[i]]), entries[names[i]])
            for i in indices
        ]
        found = buckets.of_group(self._rules, group, Share(0, 0, indices), tensors, None)
        if found is None:
            refuse(
                owner,
                "state",
                "that of init() for these dtypes and options",
                "other keys or dtypes",
            )
        return found


def functional(cls: type[FusedOptimizer], **keywords: Any) -> Functional:
    """An optimizer without an object of its own, whose step traces to public ops alone.

    Args:
        cls: any class here, or your own ElementwiseOptimizer.
        **keywords: for its constructor, but none that moves the state or spans ranks.

    >>> rule = functional(FusedAdamW, state_dtype=torch.int8, extra_weight_bits=8, weight_decay=0)
    >>> params = {"weight": torch.full((2,), 1.5, dtype=torch.bfloat16)}
    >>> state = rule.init(params)
    >>> rule.step_(params, {"weight": torch.ones(2, dtype=torch.bfloat16)}, state, lr=0.25)
    >>> params["weight"]
    tensor([1.2500, 1.2500], dtype=torch.bfloat16)
    """
    return Functional(cls, keywords)
