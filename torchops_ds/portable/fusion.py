"""Runs a rule over the pieces of a call's tensors: fused by torch.compile, or else eagerly."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._checks import refuse
from .._state import random_bits
from .._torch.compiler import CompilationError, compile_with_dynamic_rows
from .operands import Operands, Settings, Sizes, TensorSettings
from .pieces import has_a_compiled_shape, pieces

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


def runner_for(call: Call, settings: Settings) -> "Eager":
    switch, device = os.environ.get(SWITCH, ""), call.device
    if switch not in ("", "0", "1"):
        refuse("torchops_ds", SWITCH, "0, 1 or nothing", repr(switch))
    is_large = sum(grad.numel() for grad in call.tensors("grads")) >= _WORTH_COMPILING
    is_wanted = switch == "1" or (not switch and device.type in GPUS and is_large)
    # Compiling waits for the device, which would end a capture.
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    fuses = is_wanted and not is_captured and device not in _failures
    return (Fused if fuses else Eager)(call, settings)


class Eager:
    """Each torch op is a launch of its own."""

    def __init__(self, call: Call, settings: Settings) -> None:
        self._call, self._settings = call, settings

    def streams(self, keys: Sequence[int], counts: Sequence[Any]) -> list[random_bits.Stream]:
        pairs = zip(keys, counts, strict=True)
        return [random_bits.stream(key, torch.as_tensor(count)) for key, count in pairs]

    def each_piece(self, rule: Callable[..., Any], t: Operands, *others: Tensor) -> list[Any]:
        return [rule(piece, self._settings, *others) for piece in pieces(t, _EAGER_PIECE)]

    def square_sums(self, grad: Tensor) -> list[Tensor]:
        runs = grad.view(-1).split(_EAGER_PIECE) if grad.is_contiguous() else [grad]
        return [_square_sum(run, self._call.sum_dtype, self._settings) for run in runs]


class Fused(Eager):
    """Every number reaches the graph as a tensor, so that one graph serves all of its values."""

    def __init__(self, call: Call, settings: Settings) -> None:
        super().__init__(call, settings)
        self._full = functools.cache(functools.partial(torch.full, (), device=call.device))
        inputs = call.op.rule.inputs if call.op.rule else ()
        self._for_graphs = TensorSettings(settings, inputs, self._float)

    def streams(self, keys: Sequence[int], counts: Sequence[Any]) -> list[random_bits.Stream]:
        if not keys:
            return []
        table = torch.tensor(keys, device="cpu").to(self._call.device, non_blocking=True)
        starts, secrets = random_bits.stream(table, torch.stack([*map(self._float, counts)]))
        return list(zip(aligned_scalars(starts), aligned_scalars(secrets), strict=True))

    def each_piece(self, rule: Callable[..., Any], t: Operands, *others: Tensor) -> list[Any]:
        results, eagerly = [], super().each_piece
        if self._settings.skip is True:
            return eagerly(rule, t, *others)
        for piece in pieces(t, _FUSED_PIECE, in_rows=True):
            done = None
            if has_a_compiled_shape(piece):
                given = self._for_a_graph(piece)
                varying = [*given.tensors(), *given.statistics]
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

    def _scalar(self, value: float, dtype: torch.dtype) -> Tensor:
        """Each in an object of its own, or a graph would hold only while two values are equal."""
        return self._full(value, dtype=dtype).detach()

    def _for_a_graph(self, piece: Operands) -> Operands:
        assert piece.whole is not None
        first, *sizes = (
            self._scalar(number, torch.int64)
            for number in (piece.first, *(piece.whole if piece.statistics else (0, 0, 0)))
        )
        return replace(
            piece.mapped(on_its_own),
            settings=self._for_graphs,
            taken=piece.taken if piece.taken is None else self._float(piece.taken),
            statistics=[on_its_own(each.reshape(-1)) for each in piece.statistics],
            first=first,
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


def _square_sum(values: Tensor, dtype: torch.dtype, settings: Settings) -> Tensor:
    # Not vector_norm: it adds one by one on some devices, and loses digits on large tensors.
    return (values.to(dtype) * settings.grad_shrink).square().sum()


@functools.cache
def _compiled(function: Callable[..., Any], kind: Hashable) -> Callable[..., Any]:
    """Apart for each kind of arguments, so that a call searches few graphs for its own."""
    return compile_with_dynamic_rows(function, is_a_kernel=True)
