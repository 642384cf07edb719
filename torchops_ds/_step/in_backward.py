"""`with optimizer.step_in_backward():`

Note [Waiting is always right]
Leaving the block steps every parameter that still has a gradient. So wherever a gradient may not be
final when its hook fires, the parameter gets no hook. That costs memory and no bit, and a
warning says so.
"""

import functools
import inspect
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from .. import _shards
from .._checks import refuse
from .._interrupts import deferred_interrupt
from .._rules import options
from .._rules.batch import Batch
from .._torch.autograd import is_autograd_compiled
from .._torch.callers import is_within_torchs_clipping
from .._torch.compiler import never_traced
from .._torch.optimizers import has_step_pre_hooks
from . import backward_graph, batches, execute, reports
from .context import Context
from .plan import plan_batches

# A call costs little beside so many bytes of gradients, and they still fit a cache.
_BUCKET_BYTES = 4 << 20

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward)
_READING_A_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_SIGNATURES = {function: inspect.signature(function) for function in _BACKWARDS}


class _Bucket:
    def __init__(self) -> None:
        self.indices: dict[int, list[int]] = defaultdict(list)
        self.size = 0
        self.idle_ranks = 0
        """Where each takes whole matrices, how many would have less to do than the others."""


class _Pass:
    """Hooks on the parameters that step them, a bucket at a time."""

    def __init__(self, context: Context, owner: str) -> None:
        self._context, self._owner = context, owner
        self._firsts = options.first_numbers(context.groups)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._buckets: dict[Any, _Bucket] = defaultdict(_Bucket)
        self.arrived: set[int] = set()
        self.stepped = 0
        self.reporting: list[Batch] = []

    def run(self, backward: Callable[[], None], chosen: list[tuple[int, list[int]]]) -> None:
        handles = []
        try:
            for number, indices in chosen:
                params = self._context.groups[number]["params"]
                for index in indices:
                    hook = functools.partial(self._arrive, number, index)
                    handles.append(params[index].register_post_accumulate_grad_hook(hook))
            backward()
        finally:
            for handle in handles:
                handle.remove()
        for key in list(self._buckets):
            self._step(self._buckets.pop(key))

    def _arrive(self, number: int, index: int, param: torch.Tensor) -> None:
        if param.grad is None:
            return
        # Only on its own stream is a gradient sure to be there.
        key = None if param.is_cpu else _stream_or_device(param.device)
        with self._lock:
            if (ordinal := self._firsts[number] + index) in self.arrived:
                raise RuntimeError(
                    f"{self._owner}: param_groups[{number}]: params[{index}]: expected one "
                    "gradient, got a second, from a backward pass within this one"
                )
            self.arrived.add(ordinal)
            bucket = self._buckets[key]
            bucket.indices[number].append(index)
            # Of the whole DTensor, so that all ranks cut their buckets alike.
            bucket.size += param.numel() * param.element_size()
            if self._context.rules.has_matrices and _is_sharded_matrix(param):
                bucket.idle_ranks = (bucket.idle_ranks or _shards.Sharding(param).ranks()) - 1
            if bucket.size >= _BUCKET_BYTES and not bucket.idle_ranks:
                self._step(self._buckets.pop(key))

    @never_traced
    @torch.no_grad()
    @deferred_interrupt()  # a gradient that has been used must not stay
    def _step(self, bucket: _Bucket) -> None:
        context = self._context
        chosen = [(number, sorted(indices)) for number, indices in bucket.indices.items()]
        with context.lock:
            found = batches.collect(context, chosen, self._firsts)
            for batch in found:
                _await_offloaded_shards(batch)
            batches.attach_state(context, found)
            execute.run_batches(context, plan_batches(context, found, "inside backward"), {})
        for batch in found:
            self.stepped += len(batch.owners)
            if batch.place.sharding is not None and batch.place.device.type == "cuda":
                for grad in batch.grads:  # FSDP2 may have made it on another stream
                    grad.record_stream(torch.cuda.current_stream(grad.device))
            batch.grads = []
            for param in batch.owners:
                param.grad = None
        self.reporting += [batch for batch in found if batch.rule.reports]


def _await_offloaded_shards(batch: Batch) -> None:
    """In torch 2.11, FSDP2's CPU offload calls hooks while the gradient is still on its way."""
    sharding = batch.place.sharding
    if sharding is not None and batch.place.device.type == "cpu" != sharding.mesh.device_type:
        torch.accelerator.current_stream().synchronize()


def _is_sharded_matrix(param: torch.Tensor) -> bool:
    return _shards.is_sharded(param) and param.dim() >= 2


def _stream_or_device(device: torch.device) -> Any:
    has_streams = device.type == getattr(torch.accelerator.current_accelerator(), "type", None)
    return torch.accelerator.current_stream(device) if has_streams else device


class _BackwardWatch(TorchFunctionMode):
    """Sees a backward pass before it starts, which no hook does."""

    def __init__(self, run: Callable[..., None]) -> None:
        super().__init__()
        self._run = run
        self.on_reading_a_grad: Callable[[], None] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            return self._run(func, args, kwargs or {})
        if self.on_reading_a_grad is not None and func == _READING_A_GRAD:
            self.on_reading_a_grad()
        return func(*args, **(kwargs or {}))


class StepInBackward:
    def __init__(self, optimizer: torch.optim.Optimizer, context: Context) -> None:
        self._optimizer, self._context = optimizer, context
        self._owner = f"{context.name}.step_in_backward"
        self._pass: _Pass | None = None

    @never_traced
    def __enter__(self) -> None:
        with self._context.lock:
            if self._context.is_in_backward:
                raise RuntimeError(f"{self._owner}: expected one block at a time, got a second")
            self._expect_no_clipping()
            self._context.is_in_backward, self._pass = True, None
        self._watch = _BackwardWatch(self._backward).__enter__()

    @never_traced
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        optimizer, done = self._optimizer, self._pass
        self._context.is_in_backward, self._pass = False, None
        self._watch.__exit__(kind, error, traceback)
        del self._watch  # a cycle would keep the optimizer until the next collection
        if error is not None:
            if done is not None and done.stepped:
                self._warn(
                    f"an exception left the block after {done.stepped} parameters had taken the "
                    "step. The others have not, and keep what gradients they have"
                )
            return
        reports.write(self._context.reports.of_params, [])
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if done is not None:
            reports.write(self._context.reports.of_params, done.reporting, anew=False)

    @never_traced
    def _backward(self, function: Any, args: Any, kwargs: Any) -> None:
        if self._pass is not None and self._pass.arrived:
            raise RuntimeError(
                f"{self._owner}: expected one backward pass, got a second after the weights have "
                "moved. Run all but the last before the block."
            )
        given = _SIGNATURES[function].bind(*args, **kwargs).arguments
        chosen = self._choose(given)
        self._check(chosen)
        self._pass = _Pass(self._context, self._owner)
        self._pass.run(lambda: function(*args, **kwargs), chosen)
        if self._pass.stepped:
            self._watch.on_reading_a_grad = self._expect_no_late_clipping

    @never_traced
    def _expect_no_late_clipping(self) -> None:
        if is_within_torchs_clipping():
            raise RuntimeError(
                f"{self._owner}: expected no clipping, got clip_grad_norm_ or clip_grad_value_ "
                "after the gradients were used, unclipped, and freed"
            )

    def _choose(self, given: dict[str, Any]) -> list[tuple[int, list[int]]]:
        """The parameters that may step early. See Note [Waiting is always right]."""
        if reason := self._reason_to_wait(given):
            self._warn(f"all gradients are kept until the block ends, as {reason}")
            return []
        trained = self._context.trained()
        if not (dist.is_available() and dist.is_initialized()):
            return trained
        sharded = [
            (number, [i for i in indices if _shards.is_sharded(group["params"][i])])
            for group, (number, indices) in zip(self._context.groups, trained, strict=True)
        ]
        if sharded != trained:
            self._warn(
                "the gradients of plain tensors are kept until the block ends, as DDP may yet "
                "reduce them (those of fully_shard are freed)"
            )
        return sharded

    def _reason_to_wait(self, given: dict[str, Any]) -> str | None:
        """Why no parameter may step early, if so. It refuses what waiting would not help."""
        nodes = backward_graph.nodes_behind(next(iter(given.values())))
        if backward_graph.has_scaled_loss(nodes):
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
    def _check(self, chosen: list[tuple[int, list[int]]]) -> None:
        """Raise all that a step would, but for what it would say of the gradients."""
        context = self._context
        with context.lock:
            self._expect_no_clipping()
            context.begin_step()
            context.check_groups()
            context.tidy()
            with_state: list[tuple[int, list[int]]] = []
            params = []
            for number, indices in chosen:
                group = context.groups[number]
                with_state.append((number, []))
                for index in indices:
                    params.append(param := group["params"][index])
                    if context.state.get(param):
                        with_state[-1][1].append(index)
                    else:
                        options.check_param(context.name, context.rules, group, index, param)
            batches.expect_apart(self._owner, [*map(_shards.local, params)])
            firsts = options.first_numbers(context.groups)
            found = batches.collect(context, with_state, firsts, with_grads=False)
            batches.attach_state(context, found)
            batches.check(context, found, {})

    def _expect_no_clipping(self) -> None:
        for group in self._context.groups:
            if limit := options.max_grad_norm(group):
                expected = "0 or None (a global norm needs all gradients first)"
                refuse(self._owner, "max_grad_norm", expected, limit)

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self._owner}: {text}", RuntimeWarning, stacklevel=1)
