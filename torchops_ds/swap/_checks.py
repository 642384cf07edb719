"""The checks of each swap op, for its real and its fake kernel."""

import torch

from .._checks import refuse

LARGEST_FILE = 1 << 62


def check_token(op: str, token: torch.Tensor) -> None:
    if token.dtype != torch.int64 or token.numel() != 1 or token.device.type not in ("cpu", "meta"):
        got = f"{token.dtype} of shape {tuple(token.shape)} on {token.device}"
        refuse(op, "token", "Queue().token, one int64 on the CPU", got)


def check_readable(op: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else None
        refuse(op, name, "a plain strided tensor", f"a {kind or tensor.layout} one")


def check_writable(op: str, name: str, tensor: torch.Tensor) -> None:
    check_readable(op, name, tensor)
    layout = zip(tensor.shape, tensor.stride(), strict=True)
    if any(_known(step == 0) and _known(size > 1) for size, step in layout) and tensor.numel():
        got = f"shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        refuse(op, name, "elements with memory of their own", got)


def _known(condition: bool) -> bool:
    """Adds no guard, so a changing size or offset causes no recompile."""
    if isinstance(condition, bool):
        return condition
    # Imported late, because it loads sympy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def _check_place(op: str, token: torch.Tensor, path: str, nbytes: int, offset: int) -> None:
    check_token(op, token)
    if "\0" in path:
        refuse(op, "path", "a path without NUL characters", repr(path))
    for name, value in (("offset", offset), ("nbytes", nbytes)):
        if _known(value < 0):
            refuse(op, name, "at least 0", value)
    if _known(offset + nbytes > LARGEST_FILE):
        refuse(op, "offset", "a range that ends by byte 2**62", f"{nbytes} at {offset}")


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def swap_out(token: torch.Tensor, tensor: torch.Tensor, path: str, offset: int = 0) -> None:
    check_readable("swap_out", "tensor", tensor)
    _check_place("swap_out", token, path, _nbytes(tensor), offset)


def swap_in(token: torch.Tensor, out: torch.Tensor, path: str, offset: int = 0) -> None:
    check_writable("swap_in", "out", out)
    _check_place("swap_in", token, path, _nbytes(out), offset)


def swap_out_async(token: torch.Tensor, tensor: torch.Tensor, path: str, offset: int = 0) -> None:
    check_readable("swap_out_async", "tensor", tensor)
    _check_place("swap_out_async", token, path, _nbytes(tensor), offset)


def swap_prefetch(token: torch.Tensor, path: str, nbytes: int, offset: int = 0) -> None:
    _check_place("swap_prefetch", token, path, nbytes, offset)


def swap_wait(token: torch.Tensor) -> None:
    check_token("swap_wait", token)
