"""The options of the orthogonalization, and which values they take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._checks import NON_NEGATIVE, checked, is_number, refuse, shape_text

Triple = tuple[float, ...]

_MOST_STEPS = 99
_ADJUSTMENTS = ("original", "match_rms_adamw", "spectral_unclamped")
_LAYOUTS = ("stacked", "flattened", "transposed", "stacked_transposed")

# From Amsel et al., "The Polar Express" (arXiv 2505.16932), for singular values from 0.001 to 1.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_POLAR_EXPRESS_LIMIT = (1.875, -1.25, 0.375)
_MARGIN = 1.01
"""The paper divides by it before each of those steps, and once more with the norm, so that rounding
takes no singular value out of a polynomial's interval."""


def _polar_express(steps: int) -> list[float]:
    numbers = []
    for step, (a, b, c) in enumerate(_POLAR_EXPRESS):
        margin = _MARGIN if step else _MARGIN**2
        numbers += [a / margin, b / margin**3, c / margin**5]
    return [*numbers, *_POLAR_EXPRESS_LIMIT * steps][: 3 * max(steps, 1)]


def flat_coefficients(given: Any, steps: int) -> Any:
    """`ns_coefficients` as the op takes them. What has none of the known forms stays as it is."""
    if isinstance(given, str):
        return _polar_express(steps) if given == "polar_express" else given
    if _is_a_list(given) and all([_is_a_list(each) and len(each) == 3 for each in given]):
        return [number for triple in given for number in triple]
    return given


def _is_a_list(value: Any) -> bool:
    return isinstance(value, (tuple, list))


class Iteration(NamedTuple):
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    """Three for all steps, or three for each."""
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    matrices: str | None = None
    row_splits: tuple[int, ...] | None = None

    @classmethod
    def read(cls, owner: str, options: Mapping[str, Any]) -> "Iteration":
        given = cls(**{name: options[name] for name in cls._fields if name in options})
        steps, splits = given.ns_steps, given.row_splits
        if type(steps) is not int or not 0 <= steps <= _MOST_STEPS:
            refuse(owner, "ns_steps", f"an integer from 0 to {_MOST_STEPS}", repr(steps))
        numbers = flat_coefficients(given.ns_coefficients, steps)
        fits = _is_a_list(numbers) and len(numbers) in (3, 3 * steps)
        if not (fits and all(is_number(each) and math.isfinite(each) for each in numbers)):
            expected = (
                f"three finite numbers, three for each of the ns_steps={steps} steps, "
                "or 'polar_express'"
            )
            refuse(owner, "ns_coefficients", expected, repr(given.ns_coefficients))
        if not is_number(given.eps):
            refuse(owner, "eps", NON_NEGATIVE.text, repr(given.eps))
        for name, choices in {"adjust_lr_fn": _ADJUSTMENTS, "matrices": _LAYOUTS}.items():
            if (value := getattr(given, name)) not in (None, *choices):
                refuse(owner, name, f"None, or one of {', '.join(map(repr, choices))}", repr(value))
        if splits is not None and not (
            _is_a_list(splits) and splits and all(type(n) is int and n > 0 for n in splits)
        ):
            refuse(owner, "row_splits", "None, or a list of positive integers", repr(splits))
        return given._replace(
            ns_coefficients=tuple(map(float, numbers)),
            eps=checked(owner, "eps", float(given.eps), NON_NEGATIVE),
            row_splits=splits and tuple(splits),
        )

    def expect_fit(self, owner: str, name: str, shape: Sequence[int]) -> None:
        """Raise unless these options can apply to the tensor `name`."""
        got = f"shape {shape_text(shape)}"
        if len(shape) < 2:
            refuse(owner, name, "2 or more dimensions", got)
        if self.matrices == "transposed" and len(shape) != 2:
            refuse(owner, name, "2 dimensions, for matrices='transposed'", got)
        if self.row_splits and sum(self.row_splits) != shape[self.row_dim]:
            expected = f"{sum(self.row_splits)} rows, for row_splits={list(self.row_splits)}"
            refuse(owner, name, expected, f"{shape[self.row_dim]}, in {got}")

    @property
    def is_stacked(self) -> bool:
        """Whether the last two dimensions are a matrix. If not, the whole tensor is one."""
        return self.matrices in ("stacked", "stacked_transposed")

    @property
    def is_transposed(self) -> bool:
        """Whether a matrix has a column for each output neuron."""
        return self.matrices in ("transposed", "stacked_transposed")

    @property
    def row_dim(self) -> int:
        """The dimension that has an index for each output neuron."""
        return (-2 if self.is_stacked else 0) + self.is_transposed

    def triples(self) -> list[Triple]:
        """The coefficients of each step."""
        numbers = self.ns_coefficients * self.ns_steps
        return [numbers[3 * step : 3 * step + 3] for step in range(self.ns_steps)]

    def matrix_shapes(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """The rows and columns of each matrix in a tensor."""
        rows, count = shape[self.row_dim], math.prod(shape[:-2]) if self.is_stacked else 1
        columns = math.prod(shape) // max(rows * count, 1)
        return [(band, columns) for band in self.row_splits or [rows]] * count

    def rate_factor(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        unclamped = self.adjust_lr_fn == "spectral_unclamped"
        return math.sqrt(rows / columns if unclamped else max(rows / columns, 1))
