"""Runs a user's `update` on pieces of each tensor, between the codecs of its weight and state."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import dtype_text, refuse, shape_text
from .._codecs import random_bits
from .._library import PORTABLE
from .._torch.compiler import compile_with_dynamic_rows
from .._torch.dispatcher import is_traced
from ..portable.fusion import GPUS
from ..portable.scalars import Scalars
from ..portable.values import ROW, Values
from .bucket import Bucket
from .decoded import Scratch, decoded, is_converted
from .rule import Results
from .step import Step

# Each eager op makes a temporary, which should stay in a CPU's cache.
_EAGER_ON_A_CPU, _LARGE_PIECE = 1 << 17, 1 << 22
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


def update_buckets(update: Update, step: Step, buckets: list[Bucket]) -> Results:
    """If `update` raises once a piece has been stored, the step is half done."""
    stored: list[bool] = []
    function = functools.partial(_update_bucket, update, step, stored)
    if is_traced():
        return step.run(function, buckets)
    # A DTensor's version is not its shard's.
    torch.autograd.graph.increment_version([x.param for each in buckets for x in each.members])
    try:
        return step.run(function, buckets)
    except BaseException:
        with step.marking_on_failure(buckets if stored else []):
            raise


def _update_bucket(update: Update, step: Step, stored: list[bool], bucket: Bucket) -> None:
    device, traced = bucket.members[0].weight.device, is_traced()
    is_wide = device.type == "cpu" or any([x.weight.dtype == torch.float64 for x in bucket.members])
    dtype = torch.float64 if is_wide else torch.float32

    def scalar(value: Any) -> Tensor:
        """Without waiting for the device, and in one form, so that one graph serves all steps."""
        if isinstance(value, Tensor) and (traced or value.device == device):
            return value.detach().reshape(()).to(device, dtype)
        return torch.full((), float(value), dtype=dtype, device=device)

    scalars = Scalars({**bucket.inputs, **step.controls}, device, dtype, traced)
    if scalars.skip is True:
        return
    scalars.grad_shrink = scalar(scalars.grad_shrink)
    scalars.grad_factor = scalar(scalars.grad_factor)
    inputs = {each.name: bucket.inputs[each.name] for each in bucket.rule.inputs}
    keywords = keywords_of({**inputs, "lr": scalar(scalars.lr)}, scalar)
    fuses = step.fuses and device.type in _FUSING_DEVICES
    most = _EAGER_ON_A_CPU if device.type == "cpu" and not fuses else _LARGE_PIECE
    # On a GPU, a compiler makes one kernel of the codecs and the rule, which moves fewer bytes.
    has_fast_ops = step.kinds.of("encode_state_", device.type) != PORTABLE
    may_convert = has_fast_ops and not traced and (device.type == "cpu" or not fuses)
    scratch = Scratch()
    for member in bucket.members:
        count = member.step.reshape(())
        taken = random_bits.next_count(count)
        arguments = {"step": scalar(taken), **keywords}
        key = member.rounding_key if step.keys is None else step.keys[member.number]
        converts = may_convert and any(map(is_converted, member.format.codecs))
        draws = [x for x in member.format.codecs if x.draws and not (converts and is_converted(x))]
        start = random_bits.start_of(key, taken) if draws or member.format.stochastic else None
        if member.weight.dim() == 0:  # the float64 hyperparameters would promote it
            member = member.cut(lambda tensor: tensor.view(1))
        most = max(member.weight.numel(), 1) if traced else most  # a compiler needs no pieces
        for run in member.pieces(most) if member.weight.numel() else ():
            lent = decoded(run, key, scratch) if converts else contextlib.nullcontext(run)
            with lent as operands:
                values = Values(operands, scalars, start)
                if fuses:
                    _step_fused(update, values, arguments, scratch)
                else:
                    _step_piece(update, values, arguments)
            stored[:] = [True]
        member.step.copy_(scalars.unless_skipped(taken, count).view(member.step.shape))


def _step_fused(update: Update, run: Values, keywords: Mapping[str, Any], scratch: Scratch) -> None:
    """The compiled graph takes contiguous rows. What is left over takes eager ops."""
    strided, grad = run.operands.weight, run.operands.grad
    # Beside floats, Inductor's CPU code would take each vector of 16-bit values through memory.
    if grad.is_cpu and grad.itemsize == 2 and strided.dtype == torch.float32:
        grad = scratch.take("grad", grad).copy_(grad)
    dense = run.operands._replace(weight=strided.contiguous(), grad=grad.contiguous())
    for piece in replace(run, operands=dense).pieces(strided.numel(), in_rows=True):
        operands = piece.operands
        if operands.weight.shape[1:] == (ROW,) and piece.has_a_compiled_shape():
            position: Any = torch.full((), operands.position, device=strided.device)
            weight, grad = operands.weight.detach(), operands.grad.detach()
            operands = operands._replace(weight=weight, grad=grad, position=position)
            piece = replace(piece, operands=operands, whole=None)
            _compiled_step()([weight, grad, *operands.state], update, piece, keywords)
        else:
            _step_piece(update, piece, keywords)
    if dense.weight is not strided:
        strided.copy_(dense.weight)


def _step_piece(update: Update, piece: Values, keywords: Mapping[str, Any]) -> None:
    weight, *states = update(piece.weight(), piece.grad(), piece.states(), keywords)
    piece.store_states(*states)
    piece.store_weight(weight)


@functools.cache
def _compiled_step() -> Callable[..., None]:
    """One graph serves tensors of every size."""
    return compile_with_dynamic_rows(_step_piece)
