"""The two ops with which a graph reaches its optimizer. Their kernels find it through a token."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call import expect_same_shapes
from .._state import seeds
from ..swap._checks import check_token
from ..swap._tokens import Tokens
from . import upkeep
from .buckets import Tensors
from .execute import Executor


class Link(NamedTuple):
    """What a token stands for."""

    executor: Executor
    """A weak proxy, as a compiled graph may hold on to the token."""
    close: Callable[[], None] = lambda: None


tokens: Tokens[Any] = Tokens("optimizer")


def _executor_of(op: str, token: Tensor) -> Executor:
    check_token(op, token)
    return tokens.resolve(op, token).executor


@torch.no_grad()
def _opaque_step_(
    token: Tensor,
    members: list[int] | None,
    params: list[Tensor],
    grads: list[Tensor],
    scalars: list[Tensor],
    reports: list[Tensor],
    *,
    grad_norm: Tensor | None = None,
    fuses: bool = False,
    **scaling: Any,
) -> None:
    """A whole eager step. The state is no argument, so that no compiler can copy it.

    For each group, `members` has a count and so many indices. Their tensors are then the graph's,
    which may be newer than the optimizer's own. With None, it takes the step as it finds it.
    """
    executor, given = _executor_of("_opaque_step_", token), None
    context = executor.context
    with context.lock:
        if members is not None:
            numbers = iter(members)
            shares = context.shares_of(itertools.islice(numbers, count) for count in numbers)
            given = Tensors(shares, params, grads, scalars)
        executor.step(scaling, grad_norm, given, fuses)  # type: ignore[arg-type]
        for in_graph, own in zip(reports, context.reports.tensors(), strict=False):
            if in_graph is not own:
                in_graph.copy_(own)


@torch.no_grad()
def _begin_step_(token: Tensor, gate: Tensor, keys: int, may_skip: bool) -> Tensor:
    """What comes before the public ops in each run of a graph. Returns all rounding keys, or none.

    It claims to write `gate`, so that a compiler runs it before whatever reads that.
    """
    context = _executor_of("_begin_step_", token).context
    with context.lock:
        upkeep.begin_step(context)
        context.check_groups()
        context.counts.may_have_advanced = True
        if may_skip:
            context.reports.watch.observe(context.reports.skipped)
        return seeds.all_keys(context.groups if keys else [])


OPS: list[tuple[str, Callable[..., Any], Callable[..., Any]]] = [
    (
        "_opaque_step_(Tensor(z!) token, int[]? members, Tensor(a!)[] params, Tensor[] grads, "
        "Tensor[] scalars, Tensor(b!)[] reports, *, Tensor? grad_scale=None, "
        "Tensor? found_inf=None, Tensor? grad_norm=None, bool fuses=False) -> ()",
        _opaque_step_,
        lambda token, members, params, grads, *others, **options: expect_same_shapes(
            "step", params, grads
        ),
    ),
    (
        "_begin_step_(Tensor token, Tensor(z!) gate, int keys, bool may_skip) -> Tensor",
        _begin_step_,
        lambda token, gate, keys, may_skip: torch.empty(keys, dtype=torch.int64, device="cpu"),
    ),
]
"""Each schema with its kernel and its fake kernel."""
