"""The checks of each swap op, for its real and its fake kernel."""

import torch

LARGEST_FILE = 1 << 62


def check_token(op: str, token: torch.Tensor) -> None:
    if token.dtype != torch.int64 or token.numel() != 1 or token.device.type not in ("cpu", "meta"):
        raise ValueError(
            f"{op}: token: expected Queue().token, one int64 on the CPU, got {token.dtype} "
            f"of shape {tuple(token.shape)} on {token.device}"
        )


def check_readable(op: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else None
        raise ValueError(
            f"{op}: {name}: expected a plain strided tensor, got a {kind or tensor.layout} one"
        )


def check_writable(op: str, name: str, tensor: torch.Tensor) -> None:
    check_readable(op, name, tensor)
    layout = zip(tensor.shape, tensor.stride(), strict=True)
    if any(_known(step == 0) and _known(size > 1) for size, step in layout) and tensor.numel():
        raise ValueError(
            f"{op}: {name}: expected elements with memory of their own, got shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()}"
        )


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
        raise ValueError(f"{op}: path: expected a path without NUL characters, got {path!r}")
    for name, value in (("offset", offset), ("nbytes", nbytes)):
        if _known(value < 0):
            raise ValueError(f"{op}: {name}: expected at least 0, got {value}")
    if _known(offset + nbytes > LARGEST_FILE):
        raise ValueError(
            f"{op}: offset: expected a range that ends by byte 2**62, got {nbytes} at {offset}"
        )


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
