"""Decides how a step will run.

Planning makes the state that is missing, as a plan names its tensors. It changes no weight.
"""

import enum
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _C
from .._rules import options
from .._rules.batch import Batch, by_place
from .._rules.kernels import WHOLE_OP
from .._rules.rule import Kind, Stage
from .._state.entries import arrays_in
from .._torch.compiler import mark_static_address, run_while_tracing
from .._torch.dispatcher import is_intercepted
from ..swap._tokens import Tokens
from .batches import attach_state, collect
from .context import Context
from .graph_inputs import ComputedCall, ComputedSeeds
from .packed import PackedCall, Packer, Selection, chosen_in

_WATCHED = "a tracer or a mode must see the public ops"


class Route(enum.Enum):
    """All routes give the same bits."""

    PACKED = "one call of `_packed_step_` for all groups; the fastest"
    BATCHES = "each batch goes through the store to its rule's op, or to its stages"
    OPAQUE = "a graph gets the one op `_opaque_step_`, whose kernel then goes by batches"


class Phase(NamedTuple):
    """Batches that take the same stages together."""

    stages: tuple[Stage, ...]
    batches: list[Batch]


class Plan(NamedTuple):
    route: Route
    reason: str
    """Why no faster route will do."""
    batches: list[Batch]
    phases: list[Phase]
    """With the route BATCHES, these have all the batches, in the order in which they will run."""
    packed: PackedCall | None = None
    token: torch.Tensor | None = None
    """With the route OPAQUE, this stands for the optimizer."""


class Link(NamedTuple):
    """What a token stands for."""

    context: Any
    """A weak proxy, as a compiled graph may hold on to the token."""
    close: Callable[[], None] = lambda: None


tokens: Tokens[Any] = Tokens("optimizer")


class Planner:
    def __init__(self, context: Context) -> None:
        self._context, self._packer = context, Packer(context)
        self._computed_call = ComputedCall(context, self._packer)
        self._computed_seeds = ComputedSeeds(context)
        self.token, _ = tokens.issue(Link(weakref.proxy(context)))

    def plan(self) -> Plan:
        """The plan for the parameters that have a gradient now."""
        if torch.compiler.is_compiling():
            return self._plan_for_a_graph()
        context, is_watched = self._context, is_intercepted()
        context.begin_step()
        found = _WATCHED if is_watched else self._packer.find()
        if not isinstance(found, str):
            return Plan(Route.PACKED, "", [], [], found)
        context.check_groups()
        batches = collect(context, context.with_gradients(), options.first_numbers(context.groups))
        if is_watched and (hidden := _why_no_graph_may_see(context, batches)):
            return Plan(Route.OPAQUE, hidden, batches, [], token=self.token)
        attach_state(context, batches)
        context.tidy()
        return plan_batches(context, batches, found)

    def foresee(self, params: list[torch.Tensor]) -> tuple[Route, str]:
        """The route of an eager step for these parameters, and why. It makes no state."""
        if reason := self._packer.foresee(params):
            return Route.BATCHES, reason
        return Route.PACKED, "one native call can take all groups"

    def plan_some(self, some: Selection, with_grads: bool = True) -> Plan:
        """The plan for a few parameters, in a step that has begun. Its time depends on them alone.

        Without gradients, it is a plan that can only be checked.
        """
        context, gradients = (
            self._context,
            _C.Gradients.NEEDED if with_grads else _C.Gradients.IGNORED,
        )
        found = _WATCHED if is_intercepted() else self._packer.find(gradients, some)
        if not isinstance(found, str):
            return Plan(Route.PACKED, "", [], [], found)
        firsts = {number: first for number, first, _ in some}
        batches = collect(context, chosen_in(some), firsts, with_grads)
        attach_state(context, batches)
        return plan_batches(context, batches, found)

    def _plan_for_a_graph(self) -> Plan:
        context, reason = self._context, "only Dynamo can feed a graph the packed call"
        if torch.compiler.is_dynamo_compiling() and not (reason := self._why_not_packed()):
            return Plan(Route.PACKED, "", [], [], PackedCall(*self._computed_call.value))
        chosen = context.with_gradients()
        options.check_one_clipping_norm(context.name, context.groups)
        self._create_state_outside_graph(tuple([tuple(indices) for _, indices in chosen]))
        batches = collect(context, chosen, options.first_numbers(context.groups))
        if hidden := _why_no_graph_may_see(context, batches):
            return Plan(Route.OPAQUE, hidden, batches, [], token=self.token)
        if batches:
            attach_state(context, batches, self._computed_seeds.value)
        return plan_batches(context, batches, reason)

    @run_while_tracing
    def _why_not_packed(self) -> str:
        # Asked here, as Dynamo in torch 2.11 takes is_exporting() for true wherever it traces it.
        if torch.compiler.is_exporting():
            return "an exported graph must hold the public ops"
        return self._computed_call.why_unfit_for_this_trace()

    @run_while_tracing
    def _create_state_outside_graph(self, indices: tuple[tuple[int, ...], ...]) -> None:
        context = self._context
        context.begin_step()
        context.create_state(enumerate(indices))
        context.tidy()
        for tensor in (*arrays_in(context.state.values()), *context.reports.tensors()):
            mark_static_address(tensor)


def plan_batches(context: Context, batches: list[Batch], reason: str) -> Plan:
    """The plan for batches that have their state."""
    whole = [batch for batch in batches if not _needs_stages(context, batch)]
    staged, phases = [batch for batch in batches if _needs_stages(context, batch)], []
    for rule in context.rules.rules if staged else ():
        alike = [batch for batch in staged if batch.rule.name == rule.name]
        phases += [
            Phase(rule.stages, here) for _, here in by_place([b.place for b in alike], alike)
        ]
    return Plan(
        Route.BATCHES, reason, batches, [*phases, Phase(WHOLE_OP, whole)] if whole else phases
    )


def _needs_stages(context: Context, batch: Batch) -> bool:
    """A rule's op sees neither the other ranks' shards, nor the device if it runs on the host."""
    rule, is_sharded = batch.rule, batch.place.sharding is not None
    if rule.has(Kind.MATRIX) and (is_sharded or context.store.on_host or not batch.is_native()):
        return True
    return rule.op is None or (is_sharded and rule.has(Kind.REDUCE))


def _why_no_graph_may_see(context: Context, batches: list[Batch]) -> str:
    """Empty if a graph can hold these batches' ops, and their state."""
    if batches and context.store.on_host:
        return "the state is on the host"
    for batch in batches:
        group, dtype = context.groups[batch.group_number], batch.params[0].dtype
        is_traceable = batch.place.sharding is None or batch.rule.shards_are_traceable
        if batch.rule.op is None or not is_traceable:
            return "its stages are Python that a graph cannot hold"
        if not all([buffer.codec_for(group, dtype).is_native for buffer in batch.rule.buffers]):
            return "the kernels do not know the state's codec"
    return ""
