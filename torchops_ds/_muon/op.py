"""`fused_muon_` and its twin. One kernel serves every device, as it only calls other ops."""

from typing import Any

import torch
from torch import Tensor

from .. import _library
from .. import _torch_internals as internals
from .._checks import NARROW_DTYPES, refuse, refusing_as, shape_text
from .._rules import MUON_OP, OPS, RULES, TWINS, Input
from ..swap._interrupts import deferred_interrupt
from . import unfinished
from .iteration import Iteration
from .orthogonal import orthogonalize_
from .rounds import only_skipping, rounds, uncounted, workspace_for

FIRST_PASS, LAST_PASS = RULES["muon_direction"], RULES["plain_sgd"]
"""The last takes the update for its gradient."""

RULE = FIRST_PASS._replace(
    name="muon",
    op=MUON_OP,
    inputs=(*FIRST_PASS.inputs, *map(Input.verbatim, Iteration._fields)),
)

_KEYWORDS = (
    "float[] ns_coefficients=[3.4445, -4.775, 2.0315], float eps=1e-07, int ns_steps=5, "
    "str? adjust_lr_fn=None, "
)
SCHEMAS = [
    OPS[op]
    .schema.replace(op, name)
    .replace("bool maximize", _KEYWORDS + "bool maximize")
    .replace(") -> ()", ", str? matrices=None) -> ()")
    for op, name in [(FIRST_PASS.op, MUON_OP), (TWINS[FIRST_PASS.op], TWINS[MUON_OP])]
]

_CONTROLS = ("grad_scale", "found_inf", "grad_norm", "max_grad_norm")


class _Call:
    """The arguments, checked."""

    def __init__(self, op: str, *arguments: Any, **options: Any) -> None:
        self.params, self.grads, self.buffers, self.steps, *self.scalars = arguments
        self.iteration = Iteration.read(op, options)
        self.controls = {name: options[name] for name in _CONTROLS if name in options}
        self.flags = {name: options[name] for name in ("nesterov", "maximize") if name in options}
        self.keys, self.scales = options.get("rounding_keys"), options.get("scales")
        self.stochastic = options.get("stochastic_rounding", op == MUON_OP)
        self.is_twin = op != MUON_OP
        masters = options.get("master_params")
        for index, param in enumerate(self.params):
            if param.dim() < 2:
                got = f"shape {shape_text(param.shape)}"
                refuse(op, f"params[{index}]", "2 or more dimensions", got)
        with refusing_as(op), internals.below_inplace_or_view():
            torch.ops.deepspeed._check_step_.default(
                self.scalars[0],
                FIRST_PASS.number,
                *(self.params, self.grads, self.scalars, self.steps, masters, self.keys),
                self.buffers,
                scales=self.scales,
                stochastic_rounding=self.stochastic,
            )
            _library.overload(FIRST_PASS.op)([], [], [], [], *self.scalars, **self.controls)
        narrow = (i for i, param in enumerate(self.params) if param.dtype in NARROW_DTYPES)
        self.masters = dict(zip(narrow, masters or [], strict=False))

    def run(self, members: list[int]) -> None:
        def of(every: Any) -> Any:
            return every and [every[index] for index in members]

        directions = [workspace_for(param) for param in of(self.params)]
        rounding = {"rounding_keys": of(self.keys)}
        first, last = FIRST_PASS.op, LAST_PASS.op
        encoding = {"scales": of(self.scales)} if self.is_twin else {}
        if self.is_twin:
            first, last = TWINS[first], TWINS[last]
            rounding["stochastic_rounding"] = self.stochastic
        lists = directions, of(self.grads), of(self.buffers), uncounted(of(self.steps))
        _library.overload(first)(
            *lists, *self.scalars, **self.flags, **self.controls, **rounding, **encoding
        )
        orthogonalize_(directions, [self.iteration] * len(members))
        lr, _, weight_decay = self.scalars
        _library.overload(last)(
            *(of(self.params), directions, of(self.steps), lr, weight_decay),
            master_params=[self.masters[i] for i in members if i in self.masters] or None,
            **only_skipping(self.controls),
            **rounding,
        )


@torch.no_grad()
def kernel(op: str, /, *arguments: Tensor, **options: Any) -> None:
    call = _Call(op, *arguments, **options)
    unfinished.expect_none(op, call.steps)
    with (
        deferred_interrupt(),
        refusing_as(op),
        internals.below_inplace_or_view(),
        unfinished.marking_on_failure(call.steps),
    ):
        for members in rounds(call.params):
            call.run(members)


def fake_kernel(op: str, /, *arguments: Tensor, **options: Any) -> None:
    _Call(op, *arguments, **options)
