"""The tensors of one parameter in a case, and how closely a result must match the reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._checks import NARROW_DTYPES
from .._codecs import random_bits
from .._declarations import Kernel
from . import formats, reference
from .cases import Case
from .check import expect_between, expect_equal
from .operand import Layout, Operand
from .reference import exact


def arithmetic_error(dtype: torch.dtype) -> float:
    """What a kernel's arithmetic may lose on values near 1, before it rounds them for storage."""
    return 32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps


class Sample:
    def __init__(
        self, case: Case, index: int, step: int, device: torch.device, rule: Kernel | None
    ) -> None:
        """`step` is the one being taken."""
        self.case, self.index, self.step, self.device = case, index, step, device
        self.state_names = rule.states if rule else ()
        self._codecs = dict(zip(rule.states, rule.codecs, strict=True)) if rule else {}
        self._coded = [name for name in self.state_names if rule and case.is_code(rule, name)]
        self.dtypes = dtypes = case.dtypes[index % len(case.dtypes)]
        self.operands: dict[str, Operand] = {}
        self._generator = torch.Generator().manual_seed(index)
        self._written: set[str] = set()

        weight, grad = self._draw("param"), self._draw("grad") * (case.grad_scale or 1)
        if case.nan_gradient and index == 0:
            grad[5] = math.nan
        self.put("grad", grad.to(dtypes.grad), case.grad_layout)
        for name in self.state_names:
            values = self._draw("states")
            values = values if self._is_signed(name) else values.abs()
            if case.spike and name in self._coded:
                values.view(-1)[:1] = 2.0**17 if self._is_signed(name) else 2.0**34
            if name in self._coded:
                values, scales = self._nearest_codes(name, values)
                self.put(f"{name} scales", scales)
            self.put(
                name, values if name in self._coded else values.to(dtypes.state), case.state_layout
            )
        self.statistic_names = self._put_statistics() if rule and rule.factored else []
        self.put("step", torch.tensor(step - 1.0))
        if case.masters and dtypes.param in NARROW_DTYPES:
            weight = weight.float()
            self.put("master", weight, case.state_layout)
            if case.stale_masters:
                weight = torch.where(self._draw("overwritten") > 0, -weight, weight)
        if case.extra_bits and dtypes.param == torch.bfloat16:
            extra = (self._draw("extra") * 2 ** (case.extra_bits - 2)).to(
                getattr(torch, f"int{case.extra_bits}")
            )
            self.put("extra", extra, case.state_layout)
        self.put("param", weight.to(dtypes.param), case.param_layout)
        if case.copy_dtype is not None:
            self.put("p_copy", self._draw("p_copy").to(case.copy_dtype))
        # The position wraps around within the tensor.
        self.rounding_key = (index + 1_000_003 << 32) + 2**32 - 50

    def put(self, role: str, values: Tensor, *layout: Layout) -> None:
        self.operands[role] = Operand(
            f"{role} of tensor {self.index}", values, self.device, *layout
        )

    def before(self, role: str) -> Tensor:
        return exact(self.operands[role].before)

    def states(self) -> list[Tensor]:
        return self._states(lambda role: self.operands[role].before)

    def states_now(self) -> list[Tensor]:
        return self._states(self._result)

    def _states(self, stored: Callable[[str], Tensor]) -> list[Tensor]:
        return [
            self._decode(name, stored(name), stored(f"{name} scales"))
            if name in self._coded
            else exact(stored(name))
            for name in self.state_names
        ]

    def weight(self) -> Tensor:
        """What the rule moves: the master, except where the parameter has been overwritten."""
        param = self.before("param")
        if "extra" in self.operands:
            return formats.join(param, self.operands["extra"].before)
        if "master" not in self.operands:
            return param
        master = self.operands["master"].before
        return torch.where(master.to(self.dtypes.param) == param, master, param)

    def grad(self) -> Tensor:
        case = self.case
        factor = reference.clip_factor(*case.clipping) if case.clipping else 1
        return self.before("grad") * (-factor if case.maximize else factor) / (case.grad_scale or 1)

    def expect(self, role: str, expected: Tensor, slack: Tensor | float = 0.0) -> Tensor:
        """The stored values must be the rounding of something close to `expected`. Returns them."""
        operand = self.operands[role]
        dtype = operand.before.dtype if operand.before.is_floating_point() else torch.float32
        error = slack + arithmetic_error(dtype) * expected.abs().clamp(min=1)
        low, high = (self._round(role, expected + sign * error) for sign in (-1, 1))
        if not operand.before.is_floating_point():
            expect_codes = self._expect_fine_codes if self._is_fine(role) else self._expect_codes
            return expect_codes(role, low, high)
        actual = self._result(role)
        if role == "param" and "extra" in self.operands:
            actual = formats.join(actual, self._result("extra"))
        expect_between(operand.name, actual, low, high)
        return exact(actual)

    def _expect_codes(self, role: str, low: Tensor, high: Tensor) -> Tensor:
        """Returns the values as they were rounded, before their range was limited."""
        name, codes, scales = (
            self.operands[role].name,
            self._result(role),
            self._result(f"{role} scales"),
        )
        actual = formats.decode(codes, scales)
        expect_equal(f"the scales of {name}", scales, formats.encode(actual, codes.dtype)[1])
        low, high = (each.nan_to_num(math.inf) for each in (low, high))
        dither = random_bits.remixed_dither(self._bits())
        limited = [formats.within_range(each, scales, codes.dtype, dither) for each in (low, high)]
        expect_between(name, actual, *limited)
        return actual.clamp(low, high)

    def _expect_fine_codes(self, role: str, low: Tensor, high: Tensor) -> Tensor:
        """`low` and `high` have had the first rounding."""
        name, scales = self.operands[role].name, self._result(f"{role} scales")
        low, high = (each.nan_to_num(math.inf) for each in (low, high))
        sizes = torch.zeros_like(low).clamp(low, high), low.abs().maximum(high.abs())
        expect_between(f"the scales of {name}", scales, *map(formats.fine_scales, sizes))
        chance = (self._bits() // 2**16).double() / 2**16
        limits = (
            formats.decode_fine(formats.encode_fine(x, scales, chance), scales) for x in (low, high)
        )
        actual = formats.decode_fine(self._result(role), scales)
        expect_between(name, actual, *limits)
        return actual

    def expect_weight(self, expected: Tensor, slack: Tensor | float = 0.0) -> None:
        main, copy = ("master", "param") if "master" in self.operands else ("param", "p_copy")
        stored = self.expect(main, expected, slack)
        if copy in self.operands:
            actual = self._result(copy)
            expect_equal(self.operands[copy].name, actual, stored.to(actual.dtype))

    def expect_counted(self) -> None:
        expect_equal(self.operands["step"].name, self._result("step"), torch.tensor(self.step))

    def expect_rest_unchanged(self) -> None:
        for role, operand in self.operands.items():
            if role not in self._written:
                operand.expect_unchanged()

    def _is_signed(self, state: str) -> bool:
        return self._codecs[state] != "unsigned_codes"

    def _is_fine(self, state: str) -> bool:
        return self._codecs[state] == "fine_codes"

    def _decode(self, state: str, codes: Tensor, scales: Tensor) -> Tensor:
        return (formats.decode_fine if self._is_fine(state) else formats.decode)(codes, scales)

    def _result(self, role: str) -> Tensor:
        self._written.add(role)
        return self.operands[role].after()

    def _draw(self, role: str) -> Tensor:
        """Magnitudes from 0.25 to 1.25, so that one absolute tolerance fits all."""
        shape = self.case.shapes[self.index]
        values = 2 * torch.rand(shape, dtype=torch.float64, generator=self._generator) - 1
        return torch.zeros_like(values) if role in self.case.zeros else values + values.sign() / 4

    def _put_statistics(self) -> list[str]:
        values = (
            self._draw("states").abs().to(torch.promote_types(self.dtypes.param, torch.float32))
        )
        parts = {"variance": values}
        if values.dim() >= 2:
            means = (values.mean(dim, keepdim=True).nan_to_num() for dim in (-1, -2))
            parts = dict(zip(("row_var", "col_var"), means, strict=True))
        for name, part in parts.items():
            self.put(name, part)
        return list(parts)

    def _nearest_codes(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_fine(name):
            dtype = torch.int8 if self._is_signed(name) else torch.uint8
            return formats.encode(formats.rounded(values, 3, 0.5), dtype)
        scales = formats.fine_scales(values := formats.rounded(values, 7, 0.5))
        return formats.encode_fine(values, scales, 0.5), scales

    def _bits(self) -> Tensor:
        ordered = self.operands["param"].before
        if self.statistic_names or self._coded:
            ordered = ordered.contiguous()
        return random_bits.draw(ordered, self.rounding_key, torch.tensor(self.step))

    def _round(self, role: str, values: Tensor) -> Tensor:
        dtype, case = self.operands[role].before.dtype, self.case
        has_extra = role == "param" and "extra" in self.operands
        stochastic = case.stochastic_rounding and (
            dtype == torch.bfloat16 or (dtype == torch.float16 and case.rounds_float16)
        )
        if dtype.is_floating_point and not (has_extra or stochastic):
            return values.to(dtype)
        bits, number = self._bits(), ["param", *self.state_names].index(role)
        if has_extra:
            return formats.rounded(values, 7 + case.extra_bits, (bits % 256).double() / 256)
        if stochastic:
            return formats.rounded_to_16_bits(values, dtype, random_bits.dither_for(number, bits))
        if self._is_fine(role):
            return formats.rounded(values, 7, (bits % 2**16).double() / 2**16)
        return formats.rounded(values, 3, (bits % 2**20).double() / 2**20)
