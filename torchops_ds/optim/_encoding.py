"""Which arrays hold a parameter's state, and in which dtypes. Any rule's states will do."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from .. import _torch_internals as internals
from .._checks import FLOAT_DTYPES, NARROW_DTYPES, dtype_text, refuse
from .._rules import NEVER_NEGATIVE, RULES, Rule
from ..portable.encodings import EXTRA_DTYPES
from ._family import Family
from ._values import Group, named_dtype

STATES_OF_ALL_RULES = {name for rule in RULES.values() for name in rule.states}

MASTER = "master_param"
EXTRAS = {bits: f"extra_{bits}_bits" for bits in EXTRA_DTYPES}
LOW_BITS = {MASTER: torch.float32, **{EXTRAS[bits]: dtype for bits, dtype in EXTRA_DTYPES.items()}}
"""The arrays that keep what a 16-bit weight cannot. A parameter uses one at most."""

# Under a state's own name, torch's classes and distributed checkpoints would cast codes to floats.
CODES, FINE_CODES, SCALES = "_codes", "_fine_codes", "_scales"


def has_codes(group: Group) -> bool:
    return named_dtype(group["state_dtype"]) == torch.int8


def is_encoded(group: Group) -> bool:
    return has_codes(group) or bool(group.get("extra_weight_bits"))


def is_stochastic(group: Group) -> bool:
    """Whether 16-bit floats are rounded at random. Only False asks for the nearest."""
    return group["stochastic_rounding"] is None or bool(group["stochastic_rounding"])


def rounded_dtypes(group: Group, param_dtypes: Collection[torch.dtype]) -> list[torch.dtype]:
    """The 16-bit dtypes that weights and state are rounded to at random."""
    if not is_stochastic(group):
        return []
    stored = [state_dtype(dtype, group) for dtype in param_dtypes]
    stored += [] if low_bits_name(group) else list(param_dtypes)
    return [dtype for dtype in NARROW_DTYPES if dtype in stored]


def draws(group: Group, param_dtypes: Collection[torch.dtype]) -> bool:
    """Whether a step needs random bits."""
    always = has_codes(group) or group.get("extra_weight_bits") == 8
    return always or bool(rounded_dtypes(group, param_dtypes))


def low_bits_name(group: Group) -> str | None:
    bits = group.get("extra_weight_bits")
    return MASTER if group["master_weights"] else EXTRAS.get(bits, "") if bits else None


def low_bits_of(param: torch.Tensor, group: Group) -> str | None:
    return low_bits_name(group) if param.dtype in NARROW_DTYPES else None


def state_dtype(param_dtype: torch.dtype, group: Group) -> torch.dtype:
    if group["state_dtype"] is not None:
        return named_dtype(group["state_dtype"])
    # A float16 variance underflows, and the step then explodes.
    wide = param_dtype == torch.float16 or (param_dtype == torch.bfloat16 and low_bits_name(group))
    return torch.float32 if wide else param_dtype


def code_dtype(state: str) -> torch.dtype:
    return torch.uint8 if state in NEVER_NEGATIVE else torch.int8


def arrays(
    param: torch.Tensor, group: Group, family: Family, states: Iterable[str] | None = None
) -> dict[str, torch.dtype]:
    """Those of the parameter's shape, by default for its rule. Codes also have scales."""
    if states is None:
        return arrays_of_rule(param, group, family.rule_of(group, param))
    return _arrays(param, group, {state: family.has_fine_codes(state) for state in states})


def arrays_of_rule(param: torch.Tensor, group: Group, rule: Rule) -> dict[str, torch.dtype]:
    return _arrays(param, group, dict.fromkeys(rule.states, rule.fine_codes))


def _arrays(param: torch.Tensor, group: Group, is_fine: dict[str, bool]) -> dict[str, torch.dtype]:
    if has_codes(group):
        dtypes = {
            state + (FINE_CODES if fine else CODES): code_dtype(state)
            for state, fine in is_fine.items()
        }
    else:
        dtypes = dict.fromkeys(is_fine, state_dtype(param.dtype, group))
    if name := low_bits_of(param, group):
        dtypes[name] = LOW_BITS[name]
    return dtypes


def codes_name(state: str, family: Family) -> str:
    return state + (FINE_CODES if family.has_fine_codes(state) else CODES)


def codes_names(state: str) -> tuple[str, str]:
    return state + CODES, state + FINE_CODES


def codes_in(entries: Mapping[str, Any], state: str) -> str | None:
    return next((name for name in codes_names(state) if name in entries), None)


def state_of(name: str) -> str:
    """The one that an array holds."""
    return name.removesuffix(FINE_CODES).removesuffix(CODES)


def scales_name(codes_name: str) -> str:
    return state_of(codes_name) + SCALES


def names_of(states: Iterable[str]) -> list[str]:
    """Every name that an array of the parameter's shape can have."""
    return [*states, *(name for state in states for name in codes_names(state)), *LOW_BITS]


def replaced_by(name: str) -> list[str]:
    """The entries that hold the same as `name` in another encoding."""
    if name in LOW_BITS:
        return [other for other in LOW_BITS if other != name]
    state = state_of(name)
    others = [other for other in (state, *codes_names(state)) if other != name]
    return [*others, name + SCALES] if name == state else others


def drop_replaced(entries: dict[str, Any], states: Iterable[str]) -> None:
    """Where one thing stands in two encodings, the user has assigned the later, and that stays."""
    for rivals in [*((state, *codes_names(state)) for state in states), LOW_BITS]:
        found = [name for name in entries if name in rivals]
        for name in replaced_by(found[-1]) if len(found) > 1 else ():
            entries.pop(name, None)


def is_outdated(entries: Mapping[str, Any], wanted: Mapping[str, torch.dtype]) -> bool:
    """Whether something stands there in another encoding than that of the `wanted` arrays."""
    rivals = [*LOW_BITS, *[other for name in wanted for other in replaced_by(name)]]
    return any([name in entries and name not in wanted for name in rivals]) or any(
        [has_other_float_dtype(entries.get(name), name, dtype) for name, dtype in wanted.items()]
    )


def has_other_float_dtype(array: Any, name: str, dtype: torch.dtype) -> bool:
    is_float_state = dtype.is_floating_point and name != MASTER and torch.is_tensor(array)
    return is_float_state and array.is_floating_point() and array.dtype != dtype


def in_row_major_order(tensor: torch.Tensor) -> torch.Tensor:
    """What the arrays are laid out like beside codes. It need not have the values."""
    return tensor if tensor.is_contiguous() else tensor.new_empty(()).expand(tensor.shape)


def check_group(owner: str, group: Group) -> None:
    dtype, stochastic = named_dtype(group["state_dtype"]), group["stochastic_rounding"]
    if dtype is not None and dtype not in (*FLOAT_DTYPES, torch.int8):
        expected = (
            "None, or float32, bfloat16, float16, float64 or int8, as torch's dtype or by name"
        )
        refuse(owner, "state_dtype", expected, repr(dtype))
    bits = group.get("extra_weight_bits", 0)
    if bits not in (0, *EXTRAS):
        refuse(owner, "extra_weight_bits", "0, 8 or 16", repr(bits))
    if bits and group["master_weights"]:
        refuse(owner, "extra_weight_bits", "0 with master_weights (they take its place)", bits)
    if stochastic and low_bits_name(group) and dtype not in (*NARROW_DTYPES, torch.int8):
        option = "extra_weight_bits" if bits else "master_weights"
        expected = f"None with {option}, unless state_dtype has 16 bits (nothing to round)"
        refuse(owner, "stochastic_rounding", expected, True)


def check_param(owner: str, group: Group, name: str, param: torch.Tensor) -> None:
    dtype, got = named_dtype(group["state_dtype"]), dtype_text(param.dtype)
    if param.dtype not in FLOAT_DTYPES:
        refuse(owner, name, "float32, bfloat16, float16 or float64", got)
    if dtype is not None and (dtype == torch.float64) != (param.dtype == torch.float64):
        refuse(
            owner, name, f"float64 if and only if state_dtype is (it is {dtype_text(dtype)})", got
        )
    if group.get("extra_weight_bits") and param.dtype == torch.float16:
        refuse(owner, name, "bfloat16 with extra_weight_bits (or use master_weights)", got)
    if is_encoded(group) and internals.is_flattened_by_fsdp1(param):
        expected = (
            "a whole tensor or a DTensor (use fully_shard), as FullyShardedDataParallel can "
            "neither save nor load 8-bit state or extra bits"
        )
        refuse(owner, name, expected, "one of its parameters")
