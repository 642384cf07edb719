"""`_stored_step_`: as one op, a whole update that streams state or exchanges shards.

The state is no argument, so that no compiler can copy it: the kernel finds it through the token.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._call import expect_same_shapes
from ..swap._checks import check_token
from ..swap._tokens import Tokens
from ._batch import Batch, Place, first_numbers
from ._op_call import Controls

SCHEMA = (
    "_stored_step_(Tensor(z!) token, int[] members, Tensor(a!)[] params, Tensor[] grads, "
    "Tensor[] scalars, Tensor(b!)? reports, *, Tensor? grad_scale=None, Tensor? found_inf=None, "
    "Tensor? grad_norm=None, float max_grad_norm=0.) -> ()"
)
"""For each batch, `members` has its group's number, its length, and its indices in the group."""


class Link(NamedTuple):
    """What a token stands for."""

    optimizer: Any
    """A weak proxy, as a compiled graph may hold on to the token."""
    close: Callable[[], None] = lambda: None


links: Tokens[Any] = Tokens("optimizer")


def call(
    token: torch.Tensor, batches: list[Batch], controls: Controls, reports: torch.Tensor | None
) -> None:
    torch.ops.deepspeed._stored_step_.default(
        token,
        [n for batch in batches for n in (batch.group_number, len(batch.indices), *batch.indices)],
        [param for batch in batches for param in batch.params],
        [grad for batch in batches for grad in batch.grads],
        [scalar for batch in batches for scalar in batch.scalars],
        reports,
        # GradScaler gives the int 0 where it saw no gradient.
        **{name: value for name, value in controls.items() if not isinstance(value, int)},
    )


def _stored_step_(
    token: torch.Tensor,
    members: list[int],
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    scalars: list[torch.Tensor],
    reports: torch.Tensor | None,
    **controls: Any,
) -> None:
    check_token("_stored_step_", token)
    optimizer = links.resolve("_stored_step_", token).optimizer
    groups, batches = optimizer.param_groups, []
    firsts = first_numbers(groups)
    numbers, each_param, each_grad, each_scalar = (
        iter(members),
        iter(params),
        iter(grads),
        iter(scalars),
    )
    for number in numbers:
        group, indices = groups[number], [*itertools.islice(numbers, next(numbers))]
        first = group["params"][indices[0]]
        rule, place = optimizer._family.rule_of(group, first), Place(first)
        batches.append(batch := Batch(rule, group, (number, firsts[number]), place, indices))
        batch.params = [next(each_param) for _ in indices]
        batch.grads = [next(each_grad) for _ in indices]
        batch.scalars = [next(each_scalar) for each in rule.inputs if each.kind == "scalar"]
    optimizer._update_by_token(batches, controls, reports)


def fake(token: Any, members: Any, params: Any, grads: Any, *others: Any, **controls: Any) -> None:
    expect_same_shapes("_stored_step_", params, grads)
