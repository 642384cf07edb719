"""`_opaque_step_`: for a graph, a whole step that streams state or exchanges shards, as one op.

The state is no argument, so that no compiler can copy it: the kernel finds it through the token.
"""

import itertools
from typing import Any

import torch

from .._call import expect_same_shapes
from .._rules import options
from ..swap._checks import check_token
from . import batches, execute
from .plan import plan_batches, tokens

SCHEMA = (
    "_opaque_step_(Tensor(z!) token, int[] members, Tensor(a!)[] params, Tensor[] grads, "
    "Tensor[] scalars, Tensor(b!)? reports, *, Tensor? grad_scale=None, Tensor? found_inf=None, "
    "Tensor? grad_norm=None, float max_grad_norm=0., bool fuses=False) -> ()"
)
"""For each batch, `members` has its group's number, its length, and its indices in the group."""


@torch.no_grad()
def _opaque_step_(
    token: torch.Tensor,
    members: list[int],
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    scalars: list[torch.Tensor],
    of_params: torch.Tensor | None,
    *,
    fuses: bool = False,
    **controls: Any,
) -> None:
    check_token("_opaque_step_", token)
    context, numbers = tokens.resolve("_opaque_step_", token).context, iter(members)
    chosen = [(number, [*itertools.islice(numbers, next(numbers))]) for number in numbers]
    each_param, each_grad, each_scalar = iter(params), iter(grads), iter(scalars)
    with context.lock:
        context.begin_step()
        context.check_groups()
        firsts = options.first_numbers(context.groups)
        found = batches.collect(context, chosen, firsts, with_grads=False)
        for batch in found:  # the graph's tensors count, which may be newer than the groups'
            batch.fuses = fuses
            batch.params = [next(each_param) for _ in batch.whole_params]
            batch.grads = [next(each_grad) for _ in batch.whole_params]
            for name, value in batch.inputs.items():
                batch.inputs[name] = next(each_scalar) if torch.is_tensor(value) else value
        batches.attach_state(context, found)
        context.tidy()
        plan = plan_batches(context, found, "a graph's one op")
        execute.execute(context, plan, controls, of_params)
        context.end_step()


def fake(token: Any, members: Any, params: Any, grads: Any, *others: Any, **controls: Any) -> None:
    expect_same_shapes("_opaque_step_", params, grads)
