"""Runs a rule over the pieces of a call's tensors: fused by torch.compile, or else eagerly."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._checks import refuse
from .._torch.compiler import CompilationError, compile_with_dynamic_rows
from .scalars import Scalars, TensorScalars
from .values import Sizes, Values

SWITCH = "TORCHOPS_DS_FUSE"
GPUS = ("cuda", "xpu")
"""Those that Inductor supports. ROCm's devices are called "cuda" too."""

_WORTH_COMPILING = 1 << 16
"""The elements of a call. For fewer, the eager kernels are done long before a compiler."""
_EAGER_PIECE = 1 << 19
"""The temporaries of a rule take up to some 100 bytes an element."""
_FUSED_PIECE, _LARGE_PIECE = 1 << 24, 1 << 20
"""Inductor tunes a graph for the first size that it sees, so large pieces get one of their own."""

_failures: set[torch.device] = set()


def runner_for(call: Call, scalars: Scalars) -> "Eager":
    switch, device = os.environ.get(SWITCH, ""), call.device
    if switch not in ("", "0", "1"):
        refuse("torchops_ds", SWITCH, "0, 1 or nothing", repr(switch))
    is_large = (
        sum(each.numel() for each in call.tensors("grads") or call.tensors("values"))
        >= _WORTH_COMPILING
    )
    is_wanted = switch == "1" or (not switch and device.type in GPUS and is_large)
    # Compiling waits for the device, which would end a capture.
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    fuses = is_wanted and not is_captured and device not in _failures
    return (Fused if fuses else Eager)(call, scalars)


class Eager:
    """Each torch op is a launch of its own."""

    def __init__(self, call: Call, scalars: Scalars) -> None:
        self._call, self._scalars = call, scalars

    def integers(self, numbers: list[int]) -> Tensor:
        """On the device. Not by a copy, for which some devices make the host wait."""
        return torch.stack([torch.full((), each, device=self._call.device) for each in numbers])

    def each_piece(self, rule: Callable[..., Any], t: Values, *others: Tensor) -> list[Any]:
        return [rule(piece, self._scalars, *others) for piece in t.pieces(_EAGER_PIECE)]

    def square_sums(self, grad: Tensor) -> list[Tensor]:
        runs = grad.view(-1).split(_EAGER_PIECE) if grad.is_contiguous() else [grad]
        return [_square_sum(run, self._call.sum_dtype, self._scalars) for run in runs]


class Fused(Eager):
    """Every number reaches the graph as a tensor, so that one graph serves all of its values."""

    def __init__(self, call: Call, scalars: Scalars) -> None:
        super().__init__(call, scalars)
        self._full = functools.cache(functools.partial(torch.full, (), device=call.device))
        inputs = call.rule.inputs if call.rule else ()
        self._for_graphs = TensorScalars(scalars, inputs, self._float)

    def integers(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, device="cpu").to(self._call.device, non_blocking=True)

    def each_piece(self, rule: Callable[..., Any], t: Values, *others: Tensor) -> list[Any]:
        results, eagerly = [], super().each_piece
        if self._scalars.skip is True:
            return eagerly(rule, t, *others)
        for piece in t.pieces(_FUSED_PIECE, in_rows=True):
            done = None
            if piece.has_a_compiled_shape():
                given = self._for_a_graph(piece)
                varying = [given.operands.weight, given.operands.grad, *given.operands.state]
                done = self._try(varying, rule, given, self._for_graphs, *others)
            results += done or eagerly(rule, piece, *others)
        return results

    def square_sums(self, grad: Tensor) -> list[Tensor]:
        if not grad.is_contiguous() or grad.numel() < 2:
            return super().square_sums(grad)
        sums: list[Tensor] = []
        dtype = self._call.sum_dtype
        for run in map(on_its_own, grad.view(-1).split(_FUSED_PIECE)):
            done = self._try([run], _square_sum, run, dtype, self._for_graphs)
            sums += done or super().square_sums(run)
        return sums

    def _float(self, value: Any) -> Tensor:
        is_tensor = isinstance(value, Tensor)
        return value.detach() if is_tensor else self._scalar(value, self._call.sum_dtype)

    def _scalar(self, value: float | Tensor, dtype: torch.dtype) -> Tensor:
        """Each in an object of its own, or a graph would hold only while two values are equal."""
        return self._full(value, dtype=dtype).detach()

    def _for_a_graph(self, piece: Values) -> Values:
        assert piece.whole is not None
        old, factors = piece.operands, [each.reshape(-1) for each in piece.statistics()]
        position, *sizes = (
            self._scalar(number, torch.int64)
            for number in (old.position, *(piece.whole if factors else (0, 0, 0)))
        )
        weight, grad, *state = map(
            on_its_own, (old.weight, old.grad, *factors, *old.state[len(factors) :])
        )
        return replace(
            piece,
            operands=old._replace(weight=weight, grad=grad, state=state, position=position),  # type: ignore[arg-type]
            scalars=self._for_graphs,
            taken=piece.taken if piece.taken is None else self._float(piece.taken),
            whole=Sizes(*sizes),
        )

    def _try(self, varying: list[Tensor], function: Any, *arguments: Any) -> list[Any] | None:
        """The result in a list. None if compiling has failed, and so nothing has run."""
        if self._call.device in _failures:
            return None
        try:
            is_large = varying[0].numel() >= _LARGE_PIECE
            kind = self._call.device, is_large, *((each.dtype, each.dim()) for each in varying)
            return [_compiled(function, kind)(varying, *arguments)]
        except CompilationError as error:
            _failures.add(self._call.device)
            warnings.warn(
                f"torchops_ds goes on with its slow, eager kernels on {self._call.device}, as "
                f"torch.compile could not fuse them: {error}\nTo turn that off, set {SWITCH}=0. Do "
                "so on all ranks, since the two kinds of kernel differ in the last bits.",
                RuntimeWarning,
                stacklevel=1,
            )
            return None


def aligned_scalars(vector: Tensor) -> list[Tensor]:
    """Its items, 16 bytes or more apart. Inductor would copy an input that is not so aligned."""
    return [each.detach() for each in torch.stack([vector] * 4, 1)[:, 0].unbind()]


def on_its_own(tensor: Tensor) -> Tensor:
    """The same contiguous memory, as the whole of a storage.

    Dynamo would compile anew for other offsets, and copy a buffer that two inputs are views of.
    """
    start = int(tensor.storage_offset()) * tensor.itemsize
    memory = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(memory, 0, tensor.shape, ())


def _square_sum(values: Tensor, dtype: torch.dtype, scalars: Scalars) -> Tensor:
    # Not vector_norm: it adds one by one on some devices, and loses digits on large tensors.
    return (values.to(dtype) * scalars.grad_shrink).square().sum()


@functools.cache
def _compiled(function: Callable[..., Any], kind: Hashable) -> Callable[..., Any]:
    """Apart for each kind of arguments, so that a call searches few graphs for its own."""
    return compile_with_dynamic_rows(function, is_a_kernel=True)
