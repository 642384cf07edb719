"""What a group's precision options mean, and which values they take."""

from collections.abc import Collection
from typing import Any

import torch

from .._checks import FLOAT_DTYPES, NARROW_DTYPES, dtype_text, refuse, switch
from .._codecs import EXTRA_BITS, MASTER, LowBits, StateCodec
from .._torch.tensors import is_flattened_by_fsdp1
from .._values import Group

OPTIONS = ("master_weights", "extra_weight_bits", "state_dtype", "stochastic_rounding")

_STATE_DTYPES = [*dict.fromkeys(dtype for kind in StateCodec.kinds for dtype in kind.state_dtypes)]
_DTYPES_BY_NAME = {
    **{dtype_text(dtype): dtype for dtype in _STATE_DTYPES},
    **{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64},
    **{"float": torch.float32, "half": torch.float16, "double": torch.float64},
}


def named_dtype(value: Any) -> Any:
    """The dtype that a string names. Anything else is left for the checks."""
    if isinstance(value, str):
        return _DTYPES_BY_NAME.get(value.removeprefix("torch."), value)
    return value


def low_bits_codec(group: Group) -> LowBits | None:
    """The one for the group's 16-bit parameters."""
    return MASTER if group["master_weights"] else EXTRA_BITS.get(group.get("extra_weight_bits", 0))


def state_dtype(group: Group, param_dtype: torch.dtype) -> torch.dtype:
    if group["state_dtype"] is not None:
        return named_dtype(group["state_dtype"])
    # A float16 variance underflows, and the step then explodes.
    has_low_bits = param_dtype == torch.bfloat16 and low_bits_codec(group) is not None
    # That serves for a dtype that the step will refuse, too.
    is_its_own = param_dtype in (torch.bfloat16, torch.float64) and not has_low_bits
    return param_dtype if is_its_own else torch.float32


def is_encoded(group: Group) -> bool:
    """Whether it has 8-bit state or extra bits, which only `fused_step_` takes."""
    is_float = state_dtype(group, torch.float32) in FLOAT_DTYPES
    return not is_float or bool(group.get("extra_weight_bits"))


def is_stochastic(group: Group) -> bool:
    """Whether 16-bit floats are rounded at random. Only False asks for the nearest."""
    return group["stochastic_rounding"] is None or bool(group["stochastic_rounding"])


def rounded_dtypes(group: Group, param_dtypes: Collection[torch.dtype]) -> list[torch.dtype]:
    """The 16-bit dtypes that weights and state are rounded to at random."""
    if not is_stochastic(group):
        return []
    stored = [state_dtype(group, dtype) for dtype in param_dtypes]
    stored += list(param_dtypes) if low_bits_codec(group) is None else []
    return [dtype for dtype in NARROW_DTYPES if dtype in stored]


def draws(group: Group, param_dtypes: Collection[torch.dtype]) -> bool:
    """Whether a step needs random bits."""
    low_bits, has_codes = (
        low_bits_codec(group),
        state_dtype(group, torch.float32) not in FLOAT_DTYPES,
    )
    always = has_codes or (low_bits is not None and low_bits.draws)
    return always or bool(rounded_dtypes(group, param_dtypes))


def check_group(owner: str, group: Group) -> None:
    dtype, stochastic = named_dtype(group["state_dtype"]), group["stochastic_rounding"]
    if dtype is not None and dtype not in _STATE_DTYPES:
        *names, last = sorted(map(dtype_text, _STATE_DTYPES))
        expected = f"None, or {', '.join(names)} or {last}, as torch's dtype or by name"
        refuse(owner, "state_dtype", expected, repr(dtype))
    bits = group.get("extra_weight_bits", 0)
    if bits not in (0, *EXTRA_BITS):
        refuse(owner, "extra_weight_bits", "0, 8 or 16", repr(bits))
    if switch(owner, "master_weights", group["master_weights"]) and bits:
        refuse(owner, "extra_weight_bits", "0 with master_weights (they take its place)", bits)
    is_asked_for = stochastic is not None and switch(owner, "stochastic_rounding", stochastic)
    if is_asked_for and low_bits_codec(group) and dtype in (None, torch.float32, torch.float64):
        option = "extra_weight_bits" if bits else "master_weights"
        expected = f"None with {option}, unless state_dtype has 16 bits (nothing to round)"
        refuse(owner, "stochastic_rounding", expected, True)


def check_param(owner: str, group: Group, name: str, param: torch.Tensor) -> None:
    dtype, got = named_dtype(group["state_dtype"]), dtype_text(param.dtype)
    if param.dtype not in FLOAT_DTYPES:
        refuse(owner, name, "float32, bfloat16, float16 or float64", got)
    if dtype is not None and (dtype == torch.float64) != (param.dtype == torch.float64):
        expected = f"float64 if and only if state_dtype is (it is {dtype_text(dtype)})"
        refuse(owner, name, expected, got)
    if group.get("extra_weight_bits") and param.dtype == torch.float16:
        refuse(owner, name, "bfloat16 with extra_weight_bits (or use master_weights)", got)
    if is_encoded(group) and is_flattened_by_fsdp1(param):
        expected = (
            "a whole tensor or a DTensor (use fully_shard), as FullyShardedDataParallel can "
            "neither save nor load 8-bit state or extra bits"
        )
        refuse(owner, name, expected, "one of its parameters")
