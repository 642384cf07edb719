"""Schedule-Free AdamW. csrc/ops/rules/schedule_free.h has the formula, and names x, y and z."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import refuse
from .._codecs import EXTRA_BITS, ExtraBits, LowBits
from .._codecs.base import RUN, Entries
from .._operands import Format, with_states
from .._torch.callers import is_within_distributed_checkpoint
from .._torch.dispatcher import is_traced
from .._values import Group
from ..portable.rules import averaging_weight
from ..portable.scalars import Scalars
from ..portable.values import Values
from .bucket import Bucket, Controls
from .decoded import Scratch, decoded
from .rule import rule_of_kernel
from .rule_sets import RuleSet
from .running import Running
from .step import Step

OFFSET = "z_minus_y"
POINT = "z"
"""While a checkpoint of the authors' is loaded: its z, and the factor from z - weight to OFFSET."""


class ScheduleFreeRules(RuleSet):
    rules = (rule_of_kernel("schedule_free"),)
    running = ("k", "lr_max", "weight_sum", "scheduled_lr")

    def check(self, owner: str, group: Group) -> None:
        betas = group["betas"]
        if (
            isinstance(betas, Sequence)
            and betas
            and not torch.is_tensor(betas[0])
            and betas[0] == 0
        ):
            refuse(owner, "betas[0]", "a number > 0 (the weights would not tell the average)", 0)

    def expect_ready(self, owner: str, groups: Sequence[Group]) -> None:
        is_training = all(group["train_mode"] for group in groups)
        if not (is_training or is_within_distributed_checkpoint()):
            raise RuntimeError(
                f"{owner}: expected a step in train mode, got one in eval mode. Call "
                "optimizer.train() before training, and optimizer.eval() to evaluate or to save."
            )

    def advance(self, running: Running, inputs: list[dict[str, Any]], controls: Controls) -> None:
        if not torch.compiler.is_compiling() and is_within_distributed_checkpoint():
            return  # that step only makes state
        for group, own in zip(running.groups, inputs, strict=True):
            k = group["k"]
            s = Scalars({**own, **controls}, k.device, k.dtype, is_traced())
            vars(s).update(k=k, lr_max=group["lr_max"])  # as tensors, on the host too
            lr, lr_max, weight = averaging_weight(s)
            new = {"k": k + 1, "lr_max": lr_max, "scheduled_lr": lr}
            new["weight_sum"] = group["weight_sum"] + weight
            running.store(group, {key: s.unless_skipped(x, group[key]) for key, x in new.items()})

    def translated(self, owner: str, name: str, theirs: Group, ours: Group) -> Group:
        if "lr" in theirs and "weight_sum" not in theirs:
            refuse(owner, name, "a group of Schedule-Free's", f"one with the keys {list(theirs)}")
        # Without this key, the authors' class fails on our checkpoint. With it, z would start anew.
        return {key: value for key, value in theirs.items() if key != "foreach"}

    def translated_state(self, saved: Entries, group: Group, param: Tensor) -> Entries:
        """The offset depends on the weights, so AfterLoad fills it in."""
        if POINT not in saved:
            return saved
        factor = 1.0 if group["train_mode"] else float(group["betas"][0])
        return {**saved, "step": group["k"], OFFSET: saved[POINT], POINT: (saved[POINT], factor)}


def move_weights(step: Step, buckets: list[Bucket], to_average: bool) -> None:
    """From y to x, or back.

    The offset stays as it is, and each sum is rounded to nearest with ties to even. So the way back
    gives y again, unless x lies in a higher octave; and a second round trip changes nothing.
    """
    kept = [
        each._replace(
            members=with_states(each.members, lambda x: x.key == OFFSET or isinstance(x, LowBits))
        )
        for each in buckets
    ]
    with step.marking_on_failure(buckets):
        step.run(functools.partial(_move, 1 if to_average else -1), kept)


def _move(sign: int, bucket: Bucket) -> None:
    factor = sign * (1 - 1 / float(bucket.inputs["beta1"]))
    scratch = Scratch()
    for member in bucket.members:
        low_bits = member.format.low_bits
        scalars = Scalars({}, member.weight.device, torch.float32)
        nearest = member._replace(format=Format(member.format.states, low_bits))
        for piece in nearest.pieces(RUN if member.weight.is_cpu else 16 * RUN):
            with (
                decoded(piece, None, scratch)
                if isinstance(low_bits, ExtraBits)
                else contextlib.nullcontext(piece) as floats
            ):
                values = Values(floats, scalars, None)
                moved = values.weight() + factor * values.states()[0]
                values.store_weight(
                    _without_last_byte(moved) if low_bits is EXTRA_BITS[8] else moved
                )


def _without_last_byte(values: Tensor) -> Tensor:
    """The codec itself would round a tie away from 0 both ways, and so let it creep."""
    bits = values.view(torch.int32)
    rounded = (bits + 0x7F + (bits >> 8 & 1) & ~0xFF).view(torch.float32)
    return torch.where(values == values, rounded, values)
