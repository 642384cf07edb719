"""The inputs on which the optimizer ops are checked."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import bfloat16, float16, float32, float64

from .._checks import dtype_text
from .._declarations import Kernel
from . import operand
from .operand import Layout
from .reference import Hyperparameters


class Dtypes(NamedTuple):
    param: torch.dtype = float32
    grad: torch.dtype = float32
    state: torch.dtype = float32


@dataclass(frozen=True)
class Case(Hyperparameters):
    # Large and unlike each other, so that a wrong or missing term shows in 16 bits too.
    lr: float = 0.11
    beta1: float = 0.618
    beta2: float = 0.93
    eps: float = 0.07
    weight_decay: float = 0.3

    step: int = 3
    maximize: bool = False
    grad_scale: float | None = None
    found_inf: float | None = None
    clipping: tuple[float, float] | None = None
    """The norm that the op is given, and max_grad_norm."""
    masters: bool = False
    stale_masters: bool = False
    stochastic_rounding: bool = False
    rounds_float16: bool = False
    """Stochastic rounding takes it in as well, as it does in `fused_step_`."""
    codes: bool = False
    float_states: Sequence[int] = ()
    """With `codes`, the states that are floats nevertheless."""
    extra_bits: int = 0
    copy_dtype: torch.dtype | None = None
    scalars_on_device: bool = False
    nan_gradient: bool = False
    spike: bool = False
    """One element of each state is so large that its neighbours are out of a code's range."""

    shapes: Sequence[tuple[int, ...]] = ((133,), (5, 7), (1,))
    dtypes: Sequence[Dtypes] = (Dtypes(),)
    """Taken in turn by the tensors of the list."""
    param_layout: Layout = operand.contiguous
    grad_layout: Layout = operand.contiguous
    state_layout: Layout = operand.contiguous
    zeros: Sequence[str] = ()

    def options(self) -> set[str]:
        """The fields that are not at their default. An op without one of them skips the case."""
        fields = dataclasses.fields(self)
        return {field.name for field in fields if getattr(self, field.name) != field.default}

    def is_code(self, rule: Kernel, state: str) -> bool:
        number = rule.states.index(state)
        return self.codes and number not in self.float_states and rule.codecs[number] != "floats"

    def is_skipped(self) -> bool:
        return bool(self.found_inf or (self.clipping and not math.isfinite(self.clipping[0])))

    def all_dtypes(self) -> set[torch.dtype]:
        return {*itertools.chain(*self.dtypes), self.copy_dtype or float32}


_BF16 = [Dtypes(bfloat16, bfloat16, bfloat16)]
_BF16_FP32 = [Dtypes(bfloat16, bfloat16, float32)]
_FP64 = [Dtypes(float64, float64, float64)]
_MIXED = [Dtypes(float16, float16, float32), Dtypes(), *_BF16]

EVERYTHING = Case(
    dtypes=[Dtypes(), *_BF16],
    maximize=True,
    grad_scale=4.0,
    found_inf=0.0,
    clipping=(3.0, 2.0),
    masters=True,
    stochastic_rounding=True,
    scalars_on_device=True,
)


def _dtypes() -> dict[str, Case]:
    mixes = itertools.starmap(Dtypes, itertools.product((float32, bfloat16, float16), repeat=3))
    cases = {
        "{} params, {} grads, {} state".format(*map(dtype_text, mix)): Case(dtypes=[mix])
        for mix in (*mixes, *_FP64)
    }
    return cases | {
        "several in one list": Case(dtypes=_MIXED),
        "float32 beside float64": Case(dtypes=[Dtypes(), *_FP64]),
    }


def _declared(rule: Kernel | None) -> Iterator[tuple[str, Case]]:
    """Each flag turned over, and each scalar at 0."""
    for declared in rule.inputs if rule else ():
        value: Any = not declared.preset if declared.kind == "flag" else 0.0
        if declared.kind != "number" and declared.valid.low <= value:
            yield f"{declared.name}={value}", Case(**{declared.name: value})


def _options() -> dict[str, Case]:
    return {
        "first step": Case(step=1, zeros=["states"], eps=1e-8),
        "late step": Case(step=100_000),
        "usual hyperparameters": Case(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, step=500),
        "max_coeff": Case(max_coeff=0.05),
        "min_coeff": Case(min_coeff=8.0),
        "warm-up": Case(warmup_steps=7.0, r=0.5, weight_lr_power=1.5),
        "zero gradient and moments": Case(zeros=("grad", "states"), weight_decay=0.0),
        "zero parameter": Case(zeros=("param",)),
        "NaN gradient": Case(nan_gradient=True),
        "maximize": Case(maximize=True),
        "maximize with L2 decay": Case(maximize=True, adam_w_mode=False),
        "grad_scale": Case(grad_scale=1024.0),
        "grad_scale on the device": Case(grad_scale=3.0, scalars_on_device=True),
        "flag that is clear": Case(found_inf=0.0, scalars_on_device=True),
        "flag that skips the step": Case(found_inf=1.0, scalars_on_device=True, nan_gradient=True),
        "flag on the CPU": Case(found_inf=1.0),
        "clipping": Case(clipping=(3.0, 2.0)),
        "clipping with L2 decay": Case(clipping=(3.0, 2.0), adam_w_mode=False),
        "norm under the limit": Case(clipping=(2.0, 3.0), scalars_on_device=True),
        "infinite norm": Case(clipping=(math.inf, 1.0), scalars_on_device=True),
        "NaN norm": Case(clipping=(math.nan, 1.0), scalars_on_device=True),
        "master weights": Case(dtypes=_MIXED, masters=True),
        "stale master weights": Case(dtypes=_BF16_FP32, masters=True, stale_masters=True),
        "stochastic rounding": Case(dtypes=_BF16, stochastic_rounding=True),
        "rounding keys beside float16": Case(dtypes=_MIXED, stochastic_rounding=True),
        "bfloat16 p_copy": Case(copy_dtype=bfloat16),
        "float16 p_copy": Case(copy_dtype=float16),
        "all options at once": EVERYTHING,
        "all options, skipped": dataclasses.replace(EVERYTHING, found_inf=1.0),
    }


def _sizes() -> dict[str, Case]:
    edges = [(size,) for size in (1, 7, 8, 9, 15, 16, 17, 31, 33, 65, 1025)]
    return {
        "around vector widths": Case(shapes=edges),
        "around vector widths, in 16 bits": Case(shapes=edges, dtypes=_BF16),
        "no dimensions": Case(shapes=[()]),
        "empty among others": Case(shapes=[(0,), (4,), (3, 0), (5,), (0,)]),
        "only empty": Case(shapes=[(0,)]),
        "empty list": Case(shapes=[]),
        "350 tensors": Case(shapes=[(index % 19,) for index in range(350)]),
        "2**20 + 3 elements": Case(shapes=[(2**20 + 3,), (5,)]),
    }


def _layouts() -> dict[str, Case]:
    def throughout(layout: Layout, shapes: Sequence[tuple[int, ...]]) -> Case:
        return Case(shapes=shapes, param_layout=layout, grad_layout=layout, state_layout=layout)

    matrices, unaligned = [(9, 37), (3, 4)], throughout(operand.unaligned, [(133,), (3,)])
    image = Case(
        shapes=[(2, 3, 4, 5)],
        param_layout=operand.channels_last,
        state_layout=operand.channels_last,
    )
    return {
        "unaligned": unaligned,
        "unaligned, in 16 bits": dataclasses.replace(unaligned, dtypes=_BF16),
        "unaligned gradient": Case(grad_layout=operand.unaligned),
        "transposed": throughout(operand.transposed, matrices),
        "transposed gradient": Case(shapes=matrices, grad_layout=operand.transposed),
        "transposed state": Case(shapes=matrices, state_layout=operand.transposed),
        "every second column": throughout(operand.every_second_column, matrices),
        "channels_last": image,
        "channels_last with stochastic rounding": dataclasses.replace(
            image, dtypes=_BF16, stochastic_rounding=True
        ),
    }


def _matrices() -> dict[str, Case]:
    """For a factored rule."""
    shapes = [(300, 45), (3, 2100), (2, 3, 40, 33), (5, 4, 3, 3), (1, 1), (600, 2), (0, 3)]
    bare: dict[str, Any] = {"relative_step": False, "scale_parameter": False, "default_eps1": True}
    # Each way in which a back end sums the squares, and makes the factors ahead or as it goes.
    shapes += [(700, 3, 3), (30, 90, 1, 1), (3, 700, 7), (20, 31, 63), (2, 8, 4200), (40_000,)]
    shapes += [(2, 130, 130), (9, 5, 70)]
    convolutions: dict[str, Any] = dict.fromkeys(
        ("param_layout", "grad_layout"), operand.channels_last
    )
    return {
        "stacks in channels_last": Case(shapes=[(9, 130, 3, 3), (2, 40, 33, 2)], **convolutions),
        "bands and stacks": Case(shapes=shapes),
        "bands and stacks, in 16 bits": Case(shapes=shapes, dtypes=_BF16, stochastic_rounding=True),
        "bands and stacks, in float64": Case(shapes=shapes, dtypes=_FP64),
        "rows across chunks": Case(shapes=[(530, 1001)], **bare),
        "a variance below eps1": Case(shapes=shapes[:3], eps1=0.8),
        "no gradient, and eps1 added": Case(shapes=shapes[:3], zeros=("grad", "states"), **bare),
    }


ENCODED = dataclasses.replace(
    EVERYTHING, masters=False, stochastic_rounding=False, codes=True, extra_bits=8
)


def encoded_cases() -> Iterator[tuple[str, str, Case]]:
    """Those that only `fused_step_` takes, and no rule's own op."""
    seven = Case(dtypes=_BF16, codes=True, extra_bits=8, shapes=[(300,), (5, 7), (1,)])
    changes: dict[str, dict[str, dict[str, Any]]] = {
        "dtypes": {
            "codes and 8 extra bits": {},
            "codes and 16 extra bits": {"extra_bits": 16},
            "codes alone": {"extra_bits": 0, "dtypes": _MIXED},
            "codes and masters": {"extra_bits": 0, "dtypes": _MIXED, "masters": True},
            "8 extra bits alone": {"codes": False},
            "16 extra bits alone": {"codes": False, "extra_bits": 16, "dtypes": _BF16_FP32},
            "floats, and then codes": {"float_states": [0], "stochastic_rounding": True},
            "codes, and then floats": {"float_states": [1], "dtypes": _BF16_FP32},
            "float32 gradients": {"dtypes": [Dtypes(bfloat16, float32)]},
        },
        "options": {
            "first step": {"step": 1, "zeros": ["states"], "eps": 1e-8},
            "zero gradient and moments": {"zeros": ("grad", "states"), "weight_decay": 0.0},
            "NaN gradient": {"nan_gradient": True},
            "values out of range": {"spike": True},
            "stochastic weights": {"extra_bits": 0, "stochastic_rounding": True},
            "stochastic states": {"codes": False, "stochastic_rounding": True},
            "stochastic float16": {
                "dtypes": [Dtypes(float16, float16, float16), *_MIXED],
                **{"codes": False, "extra_bits": 0},
                **{"stochastic_rounding": True, "rounds_float16": True},
            },
            "flag that skips the step": {"found_inf": 1.0, "scalars_on_device": True},
        },
        "sizes": {
            "around blocks": {"shapes": [(n,) for n in (0, 3, 31, 127, 128, 129, 160, 257, 2049)]},
            "no dimensions": {"shapes": [()]},
            "empty list": {"shapes": []},
            "several chunks": {"shapes": [(2**16 + 133,)]},
        },
        "layouts": {
            "unaligned": dict.fromkeys(
                ("param_layout", "grad_layout", "state_layout"), operand.unaligned
            ),
            "unaligned weights": {"param_layout": operand.unaligned, "extra_bits": 16},
            "transposed": {"shapes": [(9, 37), (70, 40)], "param_layout": operand.transposed},
            "channels_last": {
                "shapes": [(4, 3, 4, 5), (9, 130, 3, 3), (3, 9, 1, 2)],
                **dict.fromkeys(("param_layout", "grad_layout"), operand.channels_last),
            },
        },
    }
    yield "options", "all options at once", ENCODED
    for topic, cases in changes.items():
        for name, change in cases.items():
            yield topic, name, dataclasses.replace(seven, **change)


def all_cases(rule: Kernel | None) -> Iterator[tuple[str, str, Case]]:
    """Each case with its topic and name."""
    options = _options() | dict(_declared(rule))
    topics = {"dtypes": _dtypes(), "options": options, "sizes": _sizes(), "layouts": _layouts()}
    if rule and rule.factored:
        topics["layouts"] |= _matrices()
    for topic, cases in topics.items():
        for name, case in cases.items():
            yield topic, name, case
