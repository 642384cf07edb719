"""`fused_muon_`. One kernel serves every device: it runs Muon's stages, which call other ops."""

from typing import Any

import torch
from torch import Tensor

from .._checks import NARROW_DTYPES, refuse, refusing_as, shape_text
from .._declarations import OPS
from .._interrupts import deferred_interrupt
from .._rules import kernels, unfinished
from .._rules.batch import Batch, Controls, Place
from .._rules.muon.iteration import Iteration
from .._rules.muon.stages import FIRST_PASS, MUON
from .._stores.memory import Store
from .._torch.dispatcher import below_inplace_or_view
from .execute import run_phases
from .plan import Phase

NAME = "fused_muon_"
_KEYWORDS = (
    "float[] ns_coefficients=[3.4445, -4.775, 2.0315], float eps=1e-07, int ns_steps=5, "
    "str? adjust_lr_fn=None, "
)
_LAST_KEYWORDS = "str? matrices=None, Tensor(g!)[]? scales=None, bool? stochastic_rounding=None"
"""The last two are as in `_list_step_`."""
SCHEMA = (
    OPS[FIRST_PASS.op]
    .schema.replace(FIRST_PASS.op, NAME)
    .replace("bool maximize", _KEYWORDS + "bool maximize")
    .replace(") -> ()", f", {_LAST_KEYWORDS}) -> ()")
)

_CONTROLS = ("grad_scale", "found_inf", "grad_norm", "max_grad_norm")


def _checked(*arguments: Any, **options: Any) -> tuple[Batch, Controls]:
    params, grads, buffers, steps, *scalars = arguments
    iteration = Iteration.read(NAME, options)
    for index, param in enumerate(params):
        if param.dim() < 2:
            got = f"shape {shape_text(param.shape)}"
            refuse(NAME, f"params[{index}]", "2 or more dimensions", got)
    controls = {name: options[name] for name in _CONTROLS if name in options}
    masters, keys, scales = map(options.get, ("master_params", "rounding_keys", "scales"))
    stochastic = options.get("stochastic_rounding")
    with refusing_as(NAME), below_inplace_or_view():
        torch.ops.deepspeed._check_step_.default(
            *(scalars[0], FIRST_PASS.number, params, grads, buffers, steps, scalars),
            **dict(controls, master_params=masters, rounding_keys=keys, scales=scales),
            stochastic_rounding=stochastic is not False,
        )
    batch = Batch(MUON, Place(params[0] if params else scalars[0]), params)
    batch.params, batch.grads, batch.steps, batch.rounding_keys = params, grads, steps, keys
    batch.inputs = dict(zip((each.name for each in FIRST_PASS.inputs), scalars, strict=False))
    batch.inputs.update(iteration._asdict(), nesterov=options.get("nesterov", True))
    batch.inputs.update(maximize=options.get("maximize", False))
    (momentum,) = MUON.buffers
    codec = batch.codecs[momentum.name] = momentum.codecs[torch.int8 if scales else torch.float32]
    batch.arrays = dict(
        zip((each.key for each in codec.arrays), (buffers, scales or []), strict=False)
    )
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
        run_phases(kernels.Step(Store(), controls), [Phase(MUON.stages, [batch])])


def fake(*arguments: Tensor, **options: Any) -> None:
    _checked(*arguments, **options)
