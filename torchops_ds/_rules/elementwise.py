"""Runs a user's `update` on pieces of each tensor, between the codecs of its weight and state."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import NARROW_DTYPES, dtype_text, refuse, shape_text
from .._state import random_bits
from .._torch.compiler import compile_with_dynamic_rows
from ..portable.fusion import GPUS
from ..portable.operands import Operands, Settings
from ..portable.pieces import has_rows, pieces
from .batch import Batch, Controls
from .kernels import Step

# Each eager op makes a temporary, which should stay in a CPU's cache.
_PIECE_ON_A_CPU, _LARGE_PIECE = 1 << 17, 1 << 22
_FUSING_DEVICES = ("cpu", *GPUS)


class Update(NamedTuple):
    """A subclass's `update`, with checks of what it returns."""

    owner: str
    function: Callable[..., Any]
    states: tuple[str, ...]

    def __call__(
        self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], keywords: Mapping[str, Any]
    ) -> list[Tensor]:
        """The new weight, and then the new states. It gets copies, so it may work in place."""
        state = {name: value.clone() for name, value in zip(self.states, states, strict=True)}
        others = {name: _copied(value) for name, value in keywords.items()}
        step = others.pop("step")
        result = self.function(weight.clone(), grad, state, step, **others)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            expected = "a pair of the new weight and a dict of the new states"
            refuse(self.owner, "the result of update", expected, type(result).__name__)
        if set(result[1]) != set(self.states):
            expected = f"the states {list(self.states)}"
            refuse(self.owner, "the result of update", expected, list(result[1]))
        named = [("the weight", result[0]), *((repr(n), result[1][n]) for n in self.states)]
        for name, value in named:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                got = dtype_text(value.dtype) if isinstance(value, Tensor) else type(value).__name__
                refuse(self.owner, f"{name} from update", "a tensor of floats", got)
            if value.shape != weight.shape:
                expected = f"shape {shape_text(weight.shape)} (like the weight that it got)"
                refuse(self.owner, f"{name} from update", expected, shape_text(value.shape))
        return [value.to(weight.dtype) for _, value in named]


def _copied(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_copied(item) for item in value)
    return value.clone() if isinstance(value, Tensor) else value


def keywords_of(inputs: Mapping[str, Any], convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The hyperparameters as `update` takes them. "betas[0]" and "betas[1]" make a tuple."""
    keywords: dict[str, Any] = {}
    for label, value in inputs.items():
        name, is_item, _ = label.partition("[")
        value = convert(value) if isinstance(value, Tensor) else value
        keywords[name] = (*keywords.get(name, ()), value) if is_item else value
    return keywords


def run_stage(update: Update, labels: Sequence[str], step: Step, batches: list[Batch]) -> None:
    for batch in batches:
        for codec in batch.codecs.values():
            for array in codec.arrays:  # no op has looked at them
                for param, tensor in zip(batch.params, batch.arrays[array.key], strict=True):
                    shape, name = array.shape_beside(param.shape), f"the state {array.key!r}"
                    if tensor.shape != shape:
                        expected = f"shape {shape_text(shape)}"
                        refuse(update.owner, name, expected, shape_text(tensor.shape))
                    if tensor.is_floating_point() != array.dtype.is_floating_point:
                        refuse(update.owner, name, *map(dtype_text, (array.dtype, tensor.dtype)))
    for batch in batches:  # a DTensor's version is not its shard's
        torch.autograd.graph.increment_version(batch.whole_params)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def has_begun() -> None:
            stack.enter_context(step.marking_on_failure(batches))

        step.run(functools.partial(_step_batch, update, labels, has_begun), batches)


def _step_batch(
    update: Update,
    labels: Sequence[str],
    has_begun: Callable[[], None],
    controls: Controls,
    batch: Batch,
) -> None:
    """If `update` raises once a piece has been stored, the step is half done."""
    device = batch.params[0].device
    is_wide = device.type == "cpu" or any(p.dtype == torch.float64 for p in batch.params)
    dtype = torch.float64 if is_wide else torch.float32

    def scalar(value: Any) -> Tensor:
        """Without waiting for the device, and in one form, so that one graph serves all steps."""
        if isinstance(value, Tensor) and value.device == device:
            return value.detach().reshape(()).to(dtype)
        return torch.full((), float(value), dtype=dtype, device=device)

    settings = Settings({**batch.inputs, **controls}, device, dtype)
    if settings.skip is True:
        return
    settings.grad_shrink, settings.grad_factor = map(
        scalar, (settings.grad_shrink, settings.grad_factor)
    )
    inputs = {label: batch.inputs[label] for label in labels}
    keywords = keywords_of({**inputs, "lr": scalar(settings.lr)}, scalar)
    fuses = batch.fuses and device.type in _FUSING_DEVICES
    for i, count in enumerate(batch.steps):
        taken = random_bits.next_count(count.reshape(()))
        arguments = {"step": scalar(taken), **keywords}
        key = batch.rounding_keys[i] if batch.rounding_keys else None
        stream = None if key is None else random_bits.stream(key, taken)
        most = _LARGE_PIECE if fuses or device.type != "cpu" else _PIECE_ON_A_CPU
        for piece in pieces(_operands(batch, i, settings, stream), most, in_rows=fuses):
            if fuses and has_rows(piece):
                first = torch.full((), piece.first, device=device)
                piece = replace(piece, first=first, whole=None)
                _compiled_step()(piece.tensors(), update, piece, arguments)
            elif piece.param.numel():
                _step_piece(update, piece, arguments)
            else:
                continue
            has_begun()
        count.copy_(settings.unless_skipped(taken, count.reshape(())).view(count.shape))


def _operands(
    batch: Batch, i: int, settings: Settings, stream: random_bits.Stream | None
) -> Operands:
    codecs = list(batch.codecs.values())
    stored = [batch.arrays[codec.key][i] for codec in codecs]
    scales = [batch.arrays[each.arrays[1].key][i] if each.block > 1 else None for each in codecs]
    low_bits = [each for each in (batch.low_bits or [])[i : i + 1] if each is not None]
    tensors = [batch.params[i].detach(), batch.grads[i].detach(), *stored, *low_bits]
    if tensors[0].dim() == 0:  # the float64 hyperparameters would promote it
        tensors = [each.view(1) for each in tensors]
    param, grad, *arrays = tensors
    return Operands(
        *(settings, param, grad, arrays[: len(stored)]),
        master=arrays[-1] if low_bits else None,
        copy=None,
        stochastic=tuple(NARROW_DTYPES) if batch.stochastic else (),
        codecs=codecs,
        scales=scales if batch.block > 1 else [],
        stream=stream,
    )


def _step_piece(update: Update, piece: Operands, keywords: Mapping[str, Any]) -> None:
    weight, *states = update(piece.weight(), piece.grad(), piece.states(), keywords)
    piece.store_states(*states)
    piece.store_weight(weight)


@functools.cache
def _compiled_step() -> Callable[..., None]:
    """One graph serves tensors of every size."""
    return compile_with_dynamic_rows(_step_piece)
