"""Which arrays hold a parameter's state, and in which dtypes. Any rule's states will do."""

from collections.abc import Iterable

import torch

from .._checks import FLOAT_DTYPES, NARROW_DTYPES, dtype_text, refuse
from ._values import Group, named_dtype

MASTER = "master_param"


def has_master(param: torch.Tensor, group: Group) -> bool:
    return group["master_weights"] and param.dtype in NARROW_DTYPES


def state_dtype(param: torch.Tensor, group: Group) -> torch.dtype:
    if group["state_dtype"] is not None:
        return named_dtype(group["state_dtype"])
    # A float16 variance underflows, and the step then explodes.
    wide = param.dtype == torch.float16 or has_master(param, group)
    return torch.float32 if wide else param.dtype


def arrays(param: torch.Tensor, group: Group, states: Iterable[str]) -> dict[str, torch.dtype]:
    dtypes = dict.fromkeys(states, state_dtype(param, group))
    if has_master(param, group):
        dtypes[MASTER] = torch.float32
    return dtypes


def check_group(owner: str, group: Group) -> None:
    dtype, stochastic = group["state_dtype"], group["stochastic_rounding"]
    if dtype is not None and dtype not in FLOAT_DTYPES:
        expected = "None, or float32, bfloat16, float16 or float64, as torch's dtype or by name"
        refuse(owner, "state_dtype", expected, repr(dtype))
    if stochastic and dtype == torch.float16:
        refuse(owner, "state_dtype", "bfloat16 or float32 with stochastic_rounding", "float16")
    if stochastic and group["master_weights"] and dtype != torch.bfloat16:
        expected = "False with master_weights, unless state_dtype is bfloat16 (nothing to round)"
        refuse(owner, "stochastic_rounding", expected, True)


def check_param(owner: str, group: Group, name: str, param: torch.Tensor) -> None:
    dtype, got = named_dtype(group["state_dtype"]), dtype_text(param.dtype)
    if param.dtype not in FLOAT_DTYPES:
        refuse(owner, name, "float32, bfloat16, float16 or float64", got)
    if dtype is not None and (dtype == torch.float64) != (param.dtype == torch.float64):
        refuse(
            owner, name, f"float64 if and only if state_dtype is (it is {dtype_text(dtype)})", got
        )
    if (
        group["stochastic_rounding"]
        and param.dtype == torch.float16
        and not group["master_weights"]
    ):
        refuse(owner, name, "bfloat16 or float32 with stochastic_rounding", got)


def rounding_key(seed: int, param_number: int, first_position: int = 0) -> int:
    """Checkpoints resume on this formula, so it is frozen."""
    stream = (seed * 1_000_003 + param_number) % 2**31
    return stream * 2**32 + first_position % 2**32


def key_moved_on(key: int, elements: int) -> int:
    return key >> 32 << 32 | (key + elements) % 2**32
