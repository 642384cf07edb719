"""`with optimizer.step_in_backward():`

Note [Waiting is always right]
Leaving the block steps every parameter that still has a gradient. So wherever a gradient may not be
final when its hook fires, the parameter gets no hook. That costs memory and no bit, and a
warning says so.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _shards
from .._checks import refuse
from .._gradients import left_over
from .._rules import options
from .._torch.autograd import is_autograd_compiled, leaves
from .._torch.compiler import never_traced
from .._torch.optimizers import has_step_pre_hooks
from .._torch.tensors import storage_id
from . import backward_graph, buckets, upkeep
from .backward_pass import BackwardPass
from .context import Share
from .execute import Executor
from .reports import NOT_STEPPED

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward)
_SIGNATURES = {function: inspect.signature(function) for function in _BACKWARDS}


class _BackwardWatch(TorchFunctionMode):
    """Sees a backward pass before it starts, which no hook does."""

    def __init__(self, run: Callable[..., None]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            return self._run(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class _SureExit:
    """An `__exit__` that lets the block clean up even if Ctrl-C strikes before its first line.

    The `with` statement drops the callable that it got here as soon as that has raised.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: Any, kind: Any = None) -> Any:
        if block is None:
            return self._method
        bound = functools.partial(self._method, block)
        if not block.is_open:  # then it is the `with` statement that asks
            weakref.finalize(bound, block.close).atexit = False
        return bound


class StepInBackward:
    def __init__(self, optimizer: torch.optim.Optimizer, executor: Executor) -> None:
        self._optimizer, self._context, self._executor = optimizer, executor.context, executor
        self._owner = f"{self._context.name}.step_in_backward"
        self._pass: BackwardPass | None = None
        self._watch: _BackwardWatch | None = None

    @property
    def is_open(self) -> bool:
        return self._watch is not None

    @never_traced
    def __enter__(self) -> None:
        with self._context.lock:
            if self._context.is_in_backward:
                raise RuntimeError(f"{self._owner}: expected one block at a time, got a second")
            self._expect_no_sums_over_all()
            self._watch, self._pass = _BackwardWatch(self._backward).__enter__(), None
            self._context.is_in_backward = True

    def close(self) -> None:
        """Stop watching. Doing it twice does no harm."""
        if self._watch is not None:
            self._context.is_in_backward = False
            watch, self._watch, self._pass = self._watch, None, None
            watch.__exit__(None, None, None)

    @_SureExit
    @never_traced
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        context, done = self._context, self._pass
        self.close()
        if error is not None:
            if done is not None and done.stepped:
                self._warn(
                    f"an exception left the block after {len(done.stepped)} parameters had taken "
                    "the step. The others have not, and keep what gradients they have"
                )
            return
        used = context.used_gradients.clear()
        used += [(place, param) for place, param in context.places.all() if param.grad is not None]
        if context.reports.of_params is not None:
            context.reports.of_params.fill_(NOT_STEPPED)
        self._optimizer.step()
        context.used_gradients.mark(used)
        context.has_stepped_in_backward = True
        if (
            done is not None
            and done.reports is not None
            and (late := context.reports.of_params) is not None
        ):
            late.copy_(late.where(late != NOT_STEPPED, done.reports))

    @never_traced
    def _backward(self, function: Any, args: Any, kwargs: Any) -> None:
        if self._pass is not None and self._pass.arrived:
            raise RuntimeError(
                f"{self._owner}: expected one backward pass, got a second after the weights have "
                "moved. Run all but the last before the block."
            )
        given = _SIGNATURES[function].bind(*args, **kwargs).arguments
        roots = backward_graph.root_nodes(next(iter(given.values())))
        nodes = backward_graph.nodes_behind(roots)
        chosen, unpacking = self._choose(given, nodes)
        ours = {id(param): param for group in self._context.groups for param in group["params"]}
        others = [leaf for leaf in leaves(nodes) if id(leaf) not in ours]
        if self._pass is None:
            left_over.expect_none(self._owner, ours.values())
        self._check(chosen)
        self._pass = done = BackwardPass(self._executor, self._owner)
        done.run(lambda: function(*args, **kwargs), roots, chosen, unpacking)
        left_over.note(self._owner, others)
        if done.has_met_a_holder:
            self._warn("until the block ends, it keeps the gradients that something else holds")

    def _choose(self, given: dict[str, Any], nodes: list[Any]) -> tuple[list[Share], list[Any]]:
        """The parameters that may step early, and the nodes that may run forward code again.

        See Note [Waiting is always right].
        """
        if reason := self._reason_to_wait(given, nodes):
            self._warn(f"all gradients are kept until the block ends, as {reason}")
            return [], []
        chosen = self._context.trained()
        if _shards.is_distributed():
            why = "plain tensors, as DDP may yet reduce them (those of fully_shard are freed)"
            chosen = self._without(chosen, lambda param: not _shards.is_sharded(param), why)
        readers, unpacking = backward_graph.saved_aliases(nodes)

        def is_read_later(param: torch.Tensor) -> bool:
            found = () if _shards.is_sharded(param) else readers.get(storage_id(param), ())
            return not all(backward_graph.leads_to(node, param) for node in found)

        if readers:
            chosen = self._without(chosen, is_read_later, "weights that are also read without one")
        return chosen, unpacking

    def _without(
        self, chosen: list[Share], must_wait: Callable[[Any], bool], which: str
    ) -> list[Share]:
        groups = self._context.groups
        rest = [
            Share(n, first, [i for i in some if not must_wait(groups[n]["params"][i])])
            for n, first, some in chosen
        ]
        if rest != chosen:
            self._warn(f"until the block ends, it keeps the gradients of {which}")
        return rest

    def _reason_to_wait(self, given: dict[str, Any], nodes: list[Any]) -> str | None:
        """Why no parameter may step early, if so. It refuses what waiting would not help."""
        if not self._context.has_stepped_in_backward and backward_graph.has_scaled_loss(nodes):
            expected = "no GradScaler (it needs all gradients to decide on a step)"
            refuse(self._owner, "loss", expected, "a scaled one")
        if sparse := backward_graph.sparse_embeddings(nodes):
            ours = self._context.groups_by_param()
            if any(weight in ours for weight in sparse):
                refuse(self._owner, "grads", "dense tensors", "an Embedding with sparse=True")
        if given.get("retain_graph") or given.get("create_graph"):
            return "a retained graph needs the weights as they are"
        if name := backward_graph.reentrant_function(nodes):
            return f"{name} may add to any of them (checkpoint with use_reentrant=False)"
        if has_step_pre_hooks(self._optimizer):
            return "the optimizer's step pre-hooks may read them"
        if getattr(self._optimizer.step, "__qualname__", "") != "FusedOptimizer.step":
            return "the optimizer's step() is overridden, and may read them"
        if is_autograd_compiled():
            return "compiled autograd may read a weight after its hook"
        return None

    @torch.no_grad()
    def _check(self, chosen: list[Share]) -> None:
        """Raise all that a step would, but for what it would say of the gradients."""
        context = self._context
        with context.lock:
            self._expect_no_sums_over_all()
            upkeep.begin_step(context)
            context.check_groups()
            upkeep.compact(context)
            with_state = []
            for number, first, indices in chosen:
                group, state = context.groups[number], context.state
                known = [index for index in indices if state.get(group["params"][index])]
                for index in sorted({*indices}.difference(known)):
                    options.check_param(
                        context.name, context.rules, group, index, group["params"][index]
                    )
                with_state += [Share(number, first, known)] if known else []
            buckets.expect_apart(self._owner, context.params_in(chosen))
            if with_state:
                self._executor.check(self._executor.plan(with_state, with_grads=False), {}, False)
                # Converting a state may have restarted its count, which the step would then hide.
                context.counts.look(context.groups, context.state)

    def _expect_no_sums_over_all(self) -> None:
        if self._context.rules.update_all is not None:
            raise RuntimeError(
                f"{self._owner}: its update needs sums over all gradients first. Take a plain "
                "step; to free the device's gradients, use offload_gradients."
            )
        for group in self._context.groups:
            if limit := options.max_grad_norm(group):
                expected = "0 or None (a global norm needs all gradients first)"
                refuse(self._owner, "max_grad_norm", expected, limit)

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self._owner}: {text}", RuntimeWarning, stacklevel=1)
