"""`fused_muon_`. One kernel serves every device: it runs Muon's stages, which call other ops."""

from typing import Any

import torch
from torch import Tensor

from .._checks import NARROW_DTYPES, dtype_text, refuse, refusing_as, shape_text
from .._codecs import EXTRA_BITS, MASTER
from .._interrupts import deferred_interrupt
from .._library import KernelKinds, overload
from .._operands import Format, from_lists
from .._rules import unfinished
from .._rules.bucket import Bucket, Controls, Place
from .._rules.muon.iteration import Iteration
from .._rules.muon.neurons import check_beta
from .._rules.muon.stages import rule_of, take_stages
from .._rules.rule import Rule
from .._rules.step import Step
from .._stores.memory import Store
from .._torch.dispatcher import argument_defaults, below_inplace_or_view
from .buckets import expect_apart

_SCHEMA = (
    "fused_muon_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] momentum_buffers, "
    "Tensor(d!)[] steps, Tensor lr, Tensor momentum, Tensor weight_decay, *, bool nesterov=True, "
    "float[] ns_coefficients=[3.4445, -4.775, 2.0315], float eps=1e-07, int ns_steps=5, "
    "str? adjust_lr_fn=None, bool maximize=False, Tensor? grad_scale=None, Tensor? found_inf=None, "
    "Tensor? grad_norm=None, float max_grad_norm=0., Tensor(e!)[]? master_params=None, "
    "int[]? rounding_keys=None, str? matrices=None, int[]? row_splits=None, "
    "bool cautious_decay=False, float? normuon_beta=None, Tensor(h!)[]? statistics=None, "
    "Tensor(g!)[]? scales=None, bool? stochastic_rounding=None) -> ()"
)
SCHEMAS = [
    _SCHEMA,
    _SCHEMA.replace("muon_", "muon_keyed_", 1).replace("int[]? rounding", "Tensor? rounding"),
]
"""The second takes its rounding keys as `fused_step_` does, so that a graph need not fix them."""

_LOW_BITS = {each.arrays[0].dtype: each for each in EXTRA_BITS.values()}


def _check_statistics(op: str, rule: Rule, params: list[Tensor], statistics: list[Tensor]) -> None:
    """NorMuon has one for each parameter."""
    variances = rule.states[1:]
    if len(statistics) != len(params) * len(variances):
        expected = f"{len(params)} tensors" if variances else "None, as normuon_beta is"
        refuse(op, "statistics", expected, f"{len(statistics)} tensors")
    for index, (param, given) in enumerate(zip(params, statistics, strict=False)):
        (array,) = variances[0].codecs[torch.promote_types(param.dtype, torch.float32)].arrays
        wanted = array.dtype, array.shape_beside(param.shape), param.device
        if (found := (given.dtype, given.shape, given.device)) != wanted:
            texts = (
                f"{dtype_text(a)} of shape {shape_text(b)} on {c}" for a, b, c in (wanted, found)
            )
            refuse(op, f"statistics[{index}]", *texts)
    expect_apart(op, [*params, *statistics] if statistics else [])


def _check_lengths(op: str, given: dict[str, Any]) -> None:
    narrow = sum(param.dtype in NARROW_DTYPES for param in given["params"])
    for name in ("grads", "momentum_buffers", "steps", "scales", "rounding_keys", "master_params"):
        expected = narrow if name == "master_params" else len(given["params"])
        if given[name] is not None and len(given[name]) != expected:
            refuse(op, name, f"length {expected} (for these params)", len(given[name]))


def _checked(op: str, *arguments: Any, **options: Any) -> tuple[Step, list[Bucket]]:
    given = argument_defaults(overload(op))
    given.update(zip(given, arguments, strict=False), **options)
    params, iteration = given["params"], Iteration.read(op, given)
    for index, param in enumerate(params):
        iteration.expect_fit(op, f"params[{index}]", param.shape)
    check_beta(op, given["normuon_beta"])
    rule = rule_of(given)
    _check_lengths(op, given)
    _check_statistics(op, rule, params, given["statistics"] or [])

    # This op's schema is older than codecs' names, so its lists say which they are.
    states = [spec.codecs[torch.int8 if given["scales"] else torch.float32] for spec in rule.states]
    masters, keys, rounds = (
        given[x] for x in ("master_params", "rounding_keys", "stochastic_rounding")
    )
    low_bits = _LOW_BITS.get(masters[0].dtype, MASTER) if masters else None
    by_default = (torch.bfloat16,) if rounds is None and keys is not None else ()
    stochastic = NARROW_DTYPES if rounds else by_default
    wide, narrow = Format(states, None, stochastic), Format(states, low_bits, stochastic)
    members = [
        *from_lists(lambda x: given.get(x) or [], lambda x: narrow if x.itemsize == 2 else wide)
    ]
    if isinstance(keys, list):
        members = [each._replace(rounding_key=keys[each.number]) for each in members]
    elif keys is None and any(each.format.draws for each in members):
        refuse(op, "rounding_keys", "a key for each parameter that is rounded at random", "none")
    controls: Any = {x: given[x] for x in Controls.__annotations__ if given[x] is not None}
    step = Step(Store(), controls, KernelKinds(), keys if isinstance(keys, Tensor) else None)
    buckets = [Bucket(rule, Place(params[0]), 0, given, members)] if members else []
    with refusing_as(op), below_inplace_or_view():
        for bucket in buckets:
            step.check(bucket, given["lr"])
    return step, buckets


@torch.no_grad()
def kernel(op: str, /, *arguments: Any, **options: Any) -> None:
    step, buckets = _checked(op, *arguments, **options)
    for bucket in buckets:
        unfinished.expect_none(op, [each.step for each in bucket.members])
        with deferred_interrupt(), refusing_as(op):
            take_stages(step, buckets)


def fake(op: str, /, *arguments: Any, **options: Any) -> None:
    _checked(op, *arguments, **options)
