"""A vendor's kernels for `fused_step_` and the conversions, which serve every optimizer class.

A real back end would launch its own code. The toy's fastest unit is the host, so these copy the
tensors there, call the op's CPU kernel, and copy back what it has written.
"""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

WRITTEN = {"fused_step_": (1, 3, 4), "encode_state_": (2, 3), "decode_state_": (1,)}
"""For each op, the positions of the lists that it writes."""


def on_the_host(name: str, *arguments: Any, **options: Any) -> torch.Tensor | None:
    copies, keywords = tree_map_only(torch.Tensor, torch.Tensor.cpu, (arguments, options))
    result = getattr(torch.ops.deepspeed, name)(*copies, **keywords)
    for position in WRITTEN[name]:
        for tensor, copy in zip(arguments[position], copies[position], strict=True):
            tensor.copy_(copy)
    return None if result is None else result.to(tree_leaves(arguments)[1].device)


def register() -> torch.library.Library:
    """The kernels last as long as the result."""
    library = torch.library.Library("deepspeed", "IMPL")
    for name in WRITTEN:
        library.impl(name, functools.partial(on_the_host, name), "PrivateUse1", allow_override=True)
    return library
