"""The fake kernels of the swap ops. They return nothing, so they are their checks."""

from typing import Any

from ..swap._checks import swap_in, swap_out, swap_out_async, swap_prefetch, swap_wait

FAKES: list[Any] = [swap_out, swap_in, swap_out_async, swap_prefetch, swap_wait]
