"""Hands a compiled graph what it needs of the optimizer, as that stands at each run.

Note [Computed inputs]
Dynamo guards all that it traces, so tracing the walk over groups and state costs time in every
step, and a new graph whenever the walk would go another way. Here the walk is an attribute that
Dynamo takes for data: it reads the attribute before each run, guards the tensors that it finds, and
feeds them to the graph. Two things would make that wrong, and then the list ops are traced instead:
the function has changed an object before the step, which the walk cannot see yet; or it touches
state through another input, which the compiler cannot know to be part of a pack.

A guard cannot raise. So after an error such an attribute is None, which fails the guard, and the
error comes again when Dynamo traces the step anew.
"""

from typing import Any

import torch

from .. import _C
from .._rules import batch
from .._state.counts import Since
from .._state.seeds import Seed
from .._tensors import PLAIN_TYPES
from .._torch.compiler import TracedFrame, mark_length_dynamic, never_traced
from .._torch.tensors import storage_id
from .context import Context
from .packed import PackedCall, Packer

_FEWEST_PACKS = 16


class ComputedSeeds(_C.Computed):
    """Reading `value` begins a step, and gives each group's seed.

    A graph cannot take the seeds from the groups, which Dynamo has read before they are chosen.
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    @never_traced
    def compute(self) -> tuple[Seed, ...] | None:
        try:
            with self._context.lock:
                self._context.begin_step()
                self._context.counts.since = Since.OPS
        except (ValueError, RuntimeError):
            return None
        return tuple(group["rounding_seed"] for group in self._context.groups)


class ComputedCall(_C.Computed):
    """Reading `value` begins a step, and gives its PackedCall as a plain tuple, or None.

    Once the set of parameters with gradients has changed, the call lists every parameter, with
    stand-ins for missing gradients and packs, so that one graph serves any set.
    """

    def __init__(self, context: Context, packer: Packer) -> None:
        self._context, self._packer = context, packer
        self._declined_trace: Any = None
        self._last_set: list[int] | None = None
        self._group_count = 0
        self._serves_any_set = False
        self._idle_grads: list[torch.Tensor] = []
        self._idle_packs: list[torch.Tensor] = []

    def why_unfit_for_this_trace(self) -> str:
        """Empty if the function that is being traced may take `value`."""
        frame = TracedFrame()
        if frame.identity is self._declined_trace:
            return "the compiled function also takes state or weights by another way"
        if frame.has_changed_objects():
            return "the compiled function changes an object before the step"
        self._idle_grads, self._idle_packs = [], []
        if isinstance(call := self._find(), str):
            return call
        storages = {storage_id(param) for param in call.params}
        if len(storages) < len(call.params):
            return "parameters are views of one buffer"
        if call.params[0].device.type == batch.GRAPHED_DEVICE and frame.wants_cuda_graphs():
            return "a CUDA graph would not read the packed call's tables again"
        for pack in call.packs if self._serves_any_set else ():
            if pack.dtype == torch.uint8:
                mark_length_dynamic(pack)
        aliased, identity = storages if self._serves_any_set else set(), frame.identity

        def hides_an_alias(inputs: dict[str, Any]) -> bool:
            others = [x for name, x in inputs.items() if "._computed_call.value[" not in name]
            found = any(
                self._context.store.has_storage_of(x) or storage_id(x) in aliased
                for x in others
                if type(x) in PLAIN_TYPES and x.layout == torch.strided
            )
            self._declined_trace = identity if found else None
            return found

        frame.restart_if(hides_an_alias)
        return ""

    @never_traced
    def compute(self) -> tuple[Any, ...] | None:
        try:
            call = self._find()
        except (ValueError, RuntimeError):
            return None
        return None if isinstance(call, str) else tuple(call)

    def _find(self) -> PackedCall | str:
        with self._context.lock:
            self._context.begin_step()
            self._context.counts.since = Since.PACKED_GRAPH
            if not self._serves_any_set:
                if isinstance(call := self._packer.find(), str):
                    return call
                this_set, count = [*map(id, call.params)], len(self._context.groups)
                # A new group needs a new graph anyway.
                self._serves_any_set = count == self._group_count and this_set != self._last_set
                self._last_set, self._group_count = this_set, count
            return self._call_for_any_set() if self._serves_any_set else call

    def _call_for_any_set(self) -> PackedCall | str:
        call, room = (
            self._packer.find(_C.Gradients.MAY_LACK),
            len(self._idle_packs) or _FEWEST_PACKS,
        )
        if not isinstance(call, str) and len(call.packs) > room:
            self._context.tidy(merge=True)
            call = self._packer.find(_C.Gradients.MAY_LACK)
        if isinstance(call, str):
            return call
        while room < len(call.packs):
            room *= 2
        if len(self._idle_packs) != room:
            like = call.params[0].detach()
            self._idle_packs = [like.new_empty(2, dtype=torch.uint8) for _ in range(room)]
        if len(self._idle_grads) != len(call.params):
            self._idle_grads = [*map(_stand_in, call.params)]
        # Aliases, as Dynamo guards `requires_grad`. One by `.data` keeps its parameter's version.
        members = zip(call.params, call.grads, strict=True)
        grads = zip(call.grads, self._idle_grads, strict=True)
        return call._replace(
            params=[param.data if grad is None else param.detach() for param, grad in members],
            grads=[idle if grad is None else grad for grad, idle in grads],
            packs=call.packs + self._idle_packs[len(call.packs) :],
        )


def _stand_in(param: Any) -> torch.Tensor:
    """To a guard it is like the parameter's gradient, but it has no memory."""
    grad = torch.empty_like(param, dtype=param.grad_dtype, requires_grad=False)
    grad.untyped_storage().resize_(0)
    return grad
