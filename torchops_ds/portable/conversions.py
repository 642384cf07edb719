"""The portable kernels of `encode_state_` and `decode_state_`."""

from collections.abc import Sequence

import torch

from .._call import Call
from .._codecs import LOW_BITS_BY_NAME, Codes, FineCodes, StateCodec, random_bits
from .._operands import Format, Operands
from .fusion import Eager
from .scalars import Scalars
from .values import Values

_CODES: list[StateCodec] = [Codes("", False), Codes("", True), FineCodes("", "_", torch.int8)]


def _encode(t: Values, _: Scalars) -> None:
    store = t.store_weight if t.operands.format.low_bits else t.store_states
    store(t.operands.grad.float())


def _decode(t: Values, _: Scalars) -> None:
    t.operands.grad.copy_(t.weight() if t.operands.format.low_bits else t.states()[0])


def run(
    call: Call, scalars: Scalars, runner: Eager, starts: Sequence[random_bits.Start | None]
) -> None:
    """The floats take the gradient's place."""
    name = call.values["codec"]
    format = Format([each for each in _CODES if each.name == name], LOW_BITS_BY_NAME.get(name))
    format.is_row_major = True  # a conversion counts in that order, whatever its codec
    lists = map(call.tensors, ("values", "encoded", "auxiliary"))
    for values, encoded, auxiliary, start in zip(*lists, starts, strict=True):
        weight, state = (
            (encoded, [auxiliary]) if format.low_bits else (values, [encoded, auxiliary])
        )
        t = Values(Operands(format, weight, values, weight, state, weight), scalars, start)
        runner.each_piece(_encode if call.op.action == "encode" else _decode, t)
