"""`fused_muon_`. One kernel serves every device: it runs Muon's stages, which call other ops."""

from typing import Any

import torch
from torch import Tensor

from .._checks import NARROW_DTYPES, dtype_text, refuse, refusing_as, shape_text
from .._declarations import OPS
from .._interrupts import deferred_interrupt
from .._rules import kernels, unfinished
from .._rules.batch import Batch, Controls, Place
from .._rules.muon.iteration import Iteration
from .._rules.muon.neurons import check_beta
from .._rules.muon.stages import FIRST_PASS, rule_of
from .._rules.rule import Rule
from .._stores.memory import Store
from .._torch.dispatcher import below_inplace_or_view
from .execute import run_phases
from .plan import Phase

NAME = "fused_muon_"
_KEYWORDS = (
    "float[] ns_coefficients=[3.4445, -4.775, 2.0315], float eps=1e-07, int ns_steps=5, "
    "str? adjust_lr_fn=None, "
)
_LAST_KEYWORDS = (
    "str? matrices=None, int[]? row_splits=None, bool cautious_decay=False, "
    "float? normuon_beta=None, Tensor(h!)[]? statistics=None, "
    "Tensor(g!)[]? scales=None, bool? stochastic_rounding=None"
)
"""The last two are as in `_list_step_`."""
SCHEMA = (
    OPS[FIRST_PASS.op]
    .schema.replace(FIRST_PASS.op, NAME)
    .replace("bool maximize", _KEYWORDS + "bool maximize")
    .replace(") -> ()", f", {_LAST_KEYWORDS}) -> ()")
)

_CONTROLS = ("grad_scale", "found_inf", "grad_norm", "max_grad_norm")


def _check_statistics(rule: Rule, params: list[Tensor], statistics: list[Tensor]) -> None:
    """NorMuon has one for each parameter."""
    variances = rule.buffers[1:]
    if len(statistics) != len(params) * len(variances):
        expected = f"{len(params)} tensors" if variances else "None, as normuon_beta is"
        refuse(NAME, "statistics", expected, f"{len(statistics)} tensors")
    for index, (param, given) in enumerate(zip(params, statistics, strict=False)):
        (array,) = variances[0].codecs[torch.promote_types(param.dtype, torch.float32)].arrays
        wanted = array.dtype, array.shape_beside(param.shape), param.device
        if (found := (given.dtype, given.shape, given.device)) != wanted:
            texts = (
                f"{dtype_text(a)} of shape {shape_text(b)} on {c}" for a, b, c in (wanted, found)
            )
            refuse(NAME, f"statistics[{index}]", *texts)


def _checked(*arguments: Any, **options: Any) -> tuple[Batch, Controls]:
    params, grads, buffers, steps, *scalars = arguments
    iteration = Iteration.read(NAME, options)
    for index, param in enumerate(params):
        iteration.expect_fit(NAME, f"params[{index}]", param.shape)
    check_beta(NAME, beta := options.get("normuon_beta"))
    rule, statistics = rule_of({**options, **iteration._asdict()}), options.get("statistics") or []
    _check_statistics(rule, params, statistics)
    controls = {name: options[name] for name in _CONTROLS if name in options}
    masters, keys, scales = map(options.get, ("master_params", "rounding_keys", "scales"))
    stochastic = options.get("stochastic_rounding")
    with refusing_as(NAME), below_inplace_or_view():
        torch.ops.deepspeed._check_step_.default(
            *(scalars[0], FIRST_PASS.number, params, grads, buffers, steps, scalars),
            **dict(controls, master_params=masters, rounding_keys=keys, scales=scales),
            stochastic_rounding=stochastic is not False,
        )
        if statistics:  # no two may share memory, nor one with a parameter
            torch.ops.deepspeed._check_step_.default(torch.empty(0), 0, [*params, *statistics])
    batch = Batch(rule, Place(params[0] if params else scalars[0]), params)
    batch.params, batch.grads, batch.steps, batch.rounding_keys = params, grads, steps, keys
    batch.inputs = dict(zip((each.name for each in FIRST_PASS.inputs), scalars, strict=False))
    batch.inputs.update(iteration._asdict(), nesterov=options.get("nesterov", True))
    batch.inputs.update({name: options.get(name, False) for name in ("maximize", "cautious_decay")})
    batch.inputs.update(normuon_beta=beta)
    momentum, *variances = rule.buffers
    codec = batch.codecs[momentum.name] = momentum.codecs[torch.int8 if scales else torch.float32]
    batch.arrays = dict(
        zip((each.key for each in codec.arrays), (buffers, scales or []), strict=False)
    )
    batch.arrays.update({variance.name: statistics for variance in variances})
    if masters:
        each = iter(masters)
        batch.low_bits = [next(each) if p.dtype in NARROW_DTYPES else None for p in params]
    has_extra_bits = not all(master.is_floating_point() for master in masters or [])
    batch.needs_private_op = bool(scales) or has_extra_bits or stochastic is not None
    batch.stochastic = stochastic is not False
    return batch, controls


@torch.no_grad()
def kernel(*arguments: Tensor, **options: Any) -> None:
    batch, controls = _checked(*arguments, **options)
    unfinished.expect_none(NAME, batch.steps)
    with deferred_interrupt(), refusing_as(NAME):
        run_phases(kernels.Step(Store(), controls), [Phase(batch.rule.stages, [batch])])


def fake(*arguments: Tensor, **options: Any) -> None:
    _checked(*arguments, **options)
