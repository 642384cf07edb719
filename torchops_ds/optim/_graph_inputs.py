"""Hands a compiled graph the packed call as it stands at each run.

Note [Computed inputs]
Dynamo guards all that it traces, so tracing the walk over groups and state costs time in every
step, and a new graph whenever the walk would go another way. Here the walk is an attribute that
Dynamo takes for data: it reads the attribute before each run, guards the tensors that it finds, and
feeds them to the graph. Two things would make that wrong, and then the list ops are traced instead:
the function has changed an object before the step, which the walk cannot see yet; or it touches
state through another input, which the compiler cannot know to be part of a pack.
"""

import weakref
from typing import Any

import torch

from .. import _C
from .. import _torch_internals as internals
from . import _batch
from ._packed import PackedCall

_FEWEST_PACKS = 16


class GraphInputs(_C.Computed):
    """`value` is a PackedCall, as a plain tuple, or None.

    Once the set of parameters with gradients has changed it *roams*: it lists every parameter,
    with stand-ins for missing gradients and packs, so that one graph serves any set.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._declined: Any = None
        self._last_set: list[int] | None = None
        self._roams = False
        self._idle_grads: list[torch.Tensor] = []
        self._idle_packs: list[torch.Tensor] = []

    def suit_this_trace(self) -> bool:
        """Whether the function that is being traced may take `value`."""
        frame = internals.TracedFrame()
        if frame.identity is self._declined or frame.has_changed_objects():
            return False
        self._idle_grads, self._idle_packs = [], []
        if (values := self.compute()) is None:
            return False
        call = PackedCall(*values)
        storages = {internals.storage_id(param) for param in call.params}
        if len(storages) < len(call.params) or (
            call.params[0].device.type == _batch.GRAPHED_DEVICE and frame.wants_cuda_graphs()
        ):
            return False
        for pack in call.packs if self._roams else ():
            if pack.dtype == torch.uint8:
                internals.mark_length_dynamic(pack)
        aliased = storages if self._roams else set()

        def hides_an_alias(inputs: dict[str, Any]) -> bool:
            others = [x for name, x in inputs.items() if "._graph_inputs.value[" not in name]
            found = any(
                self._optimizer._store.has_storage_of(x) or internals.storage_id(x) in aliased
                for x in others
                if type(x) in _batch.PLAIN_TYPES and x.layout == torch.strided
            )
            self._declined = identity if found else None
            return found

        identity = frame.identity
        frame.restart_if(hides_an_alias)
        return True

    @internals.never_traced
    def compute(self) -> tuple[Any, ...] | None:
        try:
            with self._optimizer._lock:
                call = self._roaming_call() if self._roams else self._exact_call()
        except (ValueError, RuntimeError):  # a guard cannot raise; tracing the list ops will
            return None
        return call and tuple(call)

    def _exact_call(self) -> PackedCall | None:
        if (call := self._optimizer._packed_call()) is None:
            return None
        this_set = [*map(id, call.params)]
        self._roams = self._last_set not in (None, this_set)
        self._last_set = this_set
        return self._roaming_call() if self._roams else call

    def forget_set(self) -> None:
        """A new group needs a new graph anyway."""
        self._last_set = None

    def _roaming_call(self) -> PackedCall | None:
        optimizer = self._optimizer
        if (call := optimizer._packed_call(everyone=True)) is None:
            return None
        if len(call.packs) > (room := len(self._idle_packs) or _FEWEST_PACKS):
            optimizer._merge_packs()
            call = optimizer._packed_call(everyone=True)
        while room < len(call.packs):
            room *= 2
        if len(self._idle_packs) != room:
            device = call.params[0].device
            self._idle_packs = [
                torch.empty(2, dtype=torch.uint8, device=device) for _ in range(room)
            ]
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
