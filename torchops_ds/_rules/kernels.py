"""Turns Operands into the arguments of an op in `torch.ops.deepspeed`, and calls it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._codecs.random_bits import key_moved_on
from .._declarations import Kernel
from .._operands import Operands, as_lists
from .._torch.dispatcher import below_inplace_or_view
from .bucket import GRAPHED_DEVICE, as_scalar, consecutive_runs

Members = Sequence[Operands]


def any_draws(members: Members) -> bool:
    return any([each.format.draws for each in members])


def any_rounds(members: Members) -> bool:
    """Whether a float is rounded stochastically."""
    return any([len(each.format.stochastic) > 0 for each in members])


def for_fused_step(kernel: Kernel, members: Members, keys: Tensor | None = None) -> dict[str, Any]:
    """Its arguments that describe the tensors. `keys` is as in Step."""
    codecs = [each.name for each in members[0].format.states if not each.is_statistic]
    low_bits = [each.format.low_bits for each in members if each.format.low_bits is not None]
    return {
        **_params_grads_and_steps(members),
        "rule": kernel.name,
        "state": [array for member in members for array in member.state],
        "hyperparameters": [],
        "codecs": codecs or None,
        "weight_codec": low_bits[0].name if low_bits else None,
        "stochastic_rounding": any_rounds(members),
        "rounding_keys": keys_in_a_tensor(members, keys) if any_draws(members) else None,
    }


def hyperparameters_of(kernel: Kernel, inputs: dict[str, Any]) -> dict[str, Any]:
    """As `fused_step_` takes them."""
    scalars = [inputs[each.name] for each in kernel.inputs if each.kind == "scalar"]
    others = [float(inputs[each.name]) for each in kernel.inputs if each.kind != "scalar"]
    return {"hyperparameters": scalars, "options": others or None, "maximize": inputs["maximize"]}


def for_own_op(members: Members) -> dict[str, Any]:
    """The same tensors for an op such as `fused_adam_`."""
    keys = _keys(members) if any_draws(members) else None
    return {**_params_grads_and_steps(members), **as_lists(members), "rounding_keys": keys}


def keys_in_a_tensor(members: Members, every: Tensor | None) -> Tensor:
    device = members[0].weight.device
    if every is not None:
        return as_scalar(torch.cat([every[a:b] for a, b in consecutive_runs(members)]), device)
    is_graphed = torch.compiler.is_compiling() and device.type == GRAPHED_DEVICE
    return torch.tensor(_keys(members), dtype=torch.int64, device=device if is_graphed else "cpu")


def call_op(name: str, members: Members, arguments: dict[str, Any]) -> Tensor | None:
    op = getattr(torch.ops.deepspeed, name).default
    if torch.compiler.is_compiling():
        return op(**arguments)
    # Bumping versions here spares the lists a second trip between Python and C++, and doing it
    # first finds the tensors in the cache, which the step then flushes. A DTensor has its own.
    written = [x for each in members for x in (each.param, each.weight, each.step, *each.state)]
    torch.autograd.graph.increment_version(written)
    with below_inplace_or_view():
        return op(**arguments)


def _params_grads_and_steps(members: Members) -> dict[str, list[Tensor]]:
    params, grads = [each.weight for each in members], [each.grad for each in members]
    return {"params": params, "grads": grads, "steps": [each.step for each in members]}


def _keys(members: Members) -> list[int]:
    return [key_moved_on(each.rounding_key, each.position) for each in members]
