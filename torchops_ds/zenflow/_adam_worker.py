import contextlib
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import ParamsT

from .. import _C, _shards
from .. import _checks as checks
from .._checkpoint import after_load
from .._checks import refuse
from .._rules.bucket import scalars_on
from .._state import entries, precision, seeds
from .._state.specs import format_of
from .._step import buckets, upkeep
from .._step.execute import Norm, find_controls
from .._tensors import HOST, dense_strides, lasting_tensors
from .._torch.callers import is_within_distributed_checkpoint
from .._torch.compiler import never_traced
from .._torch.optimizers import keep_schedulers_from_wrapping
from .._values import Group, plain
from ..optim import FusedAdam
from ._process import OWNER
from ._shared import Spec
from ._store import Chosen, WorkerStore

# How long an exception that leaves the `with` block waits for outstanding updates.
_GRACE_SECONDS = 5.0


class AdamWorker(FusedAdam):
    """FusedAdam whose update runs in another process, beside the next forward and backward pass.

    The worker updates its own copy of the weights. `submit` hands it the gradients and returns;
    `wait` copies its new weights into the model. `step` is `wait`, then `submit`, so each gradient
    is one update old when it is applied.

    Args:
        cores: the worker runs one thread pinned to each. By default, the upper half of the cores
            that this process may use.

    All other arguments but `swap_dir` and `cpu_offload`, and the checkpoints, are FusedAdam's.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> with AdamWorker([p], lr=0.1) as worker:
    ...     p.sum().backward()
    ...     worker.submit()
    ...     worker.wait()
    True
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _closed = False

    def __init__(
        self, params: ParamsT, *args: Any, cores: Iterable[int] | None = None, **keywords: Any
    ) -> None:
        if keywords.get("swap_dir") is not None:
            refuse(OWNER, "swap_dir", "None (the state is in shared memory)", keywords["swap_dir"])
        if keywords.get("cpu_offload"):
            refuse(OWNER, "cpu_offload", "False (the state is on the host already)", True)
        store = WorkerStore(_checked_cores(cores))
        super().__init__(params, *args, **keywords)
        self._context.store = store

    @property
    def _store(self) -> WorkerStore:
        return self._context.store

    def __enter__(self) -> "AdamWorker":
        self._start_if_needed({})
        return self

    def __exit__(  # type: ignore[override]
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
            return
        with contextlib.suppress(RuntimeError):  # the first error is the one to report
            self._close(_GRACE_SECONDS)

    @property
    def pid(self) -> int | None:
        """The id of the worker's process, if one has been started and not closed."""
        return None if self._closed or self._store.process is None else self._store.process.id

    @never_traced
    def submit(self, *, grad_norm: Norm = None) -> None:
        """Queue an update with the present gradients and hyperparameters, which it copies.

        It blocks only while two earlier updates are unfinished. `grad_norm` is as in `step`.
        """
        with self._context.lock:
            self._stage(grad_norm)()

    @never_traced
    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all submitted updates, and copy the new weights into the parameters.

        Returns False, with the parameters untouched, if `timeout` seconds pass first. Raises
        RuntimeError if the worker has failed or died.
        """
        seconds = math.inf if timeout is None else timeout
        deadline = time.monotonic() + checks.checked(OWNER, "timeout", seconds, checks.BOUND)
        if not self._context.lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return False
        try:
            if not self._store.drain(0, deadline - time.monotonic()):
                return False
            edited = self._store.deliver(self.state)
            upkeep.end_step(self._context)
        finally:
            self._context.lock.release()
        if edited:
            raise RuntimeError(
                f"{OWNER}: parameter {edited[0]} was changed while an update was outstanding, and "
                "has lost that update; change weights only between wait() and submit()"
            )
        return True

    @keep_schedulers_from_wrapping
    @never_traced
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: Norm = None
    ) -> Any:
        """Take the previous update's weights, and submit the next."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._context.lock:
            is_first = not self.state
            launch = self._stage(grad_norm)  # into the free slot, while the previous update runs
            self.wait()
            launch()
            if is_first and is_within_distributed_checkpoint():
                self.wait()
        return loss

    def step_in_backward(self) -> NoReturn:
        """Refused: the worker takes all gradients of a step at once."""
        refuse(f"{OWNER}.step_in_backward", "optimizer", "one that steps in this process", OWNER)

    def close(self) -> None:
        """Wait, and end the process. `state_dict` still works afterwards."""
        self._close(None)

    def state_dict(self) -> dict[str, Any]:
        """FusedAdam's, after a `wait`. It resumes beside a model that was saved before or after."""
        with self._context.lock:
            pending = self._store.outstanding
            sums = {number: after_load.sum_of_bits(param) for number, param in pending.items()}
            saved = super().state_dict()
        late = {
            number: after_load.with_new_weight(
                saved["state"][number], pending[number], sums[number]
            )
            for number in sums.keys() & saved["state"].keys()
        }
        return {**saved, "state": {**saved["state"], **late}} if late else saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """FusedAdam's. It replaces the worker's process, a dead one too."""
        with self._context.lock:
            with contextlib.suppress(RuntimeError):
                self.wait()
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        if self._store.outstanding:  # the model may have been copied already
            raise RuntimeError(f"{OWNER}: an update is outstanding; call wait() before copying it")
        return {**super().__getstate__(), "_cores": self._store.cores}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_cores" in state:  # a copy, and not load_state_dict
            self._context.store = WorkerStore(state["_cores"])

    def _settle(self) -> None:
        with self._context.lock:
            self._take_last_update()
            super()._settle()

    def _take_last_update(self) -> None:
        if not self._store.outstanding:
            return
        try:
            self._store.drain(0)
        except RuntimeError as error:
            if not self._store.has_stopped_whole():
                raise
            warnings.warn(f"{error}; the state is that of its last update", stacklevel=3)
            self._store.deliver(self.state)
        else:
            self.wait()

    @torch.no_grad()
    def _stage(self, grad_norm: Norm) -> Callable[[], None]:
        """Check everything, and copy the gradients. Returns what submits them."""
        context = self._context
        upkeep.begin_step(context)
        shares = context.with_gradients()
        numbers = [first + index for _, first, indices in shares for index in indices]
        chosen = dict(zip(numbers, context.params_in(shares), strict=True))
        _expect_plain(chosen)
        plan = self._executor.plan()
        controls = scalars_on(HOST, find_controls(context, plan, self._loss_scaling(), grad_norm))
        self._executor.check(plan, controls)
        if chosen:  # each parameter has a mirror, so none may share memory, in whichever group
            busy = dict.fromkeys([*chosen.values(), *self._store.outstanding.values()])
            buckets.expect_apart(OWNER, list(busy))
        self._start_if_needed(chosen)
        if not chosen:
            return lambda: context.reports.note_controls(controls)
        values = {name: float(value) for name, value in controls.items()}  # type: ignore[arg-type]
        inputs = [self._inputs(group, values) for group in self.param_groups]
        if self._store.is_behind(chosen, self.state):
            self.wait()
        slot = self._store.stage({n: param.grad for n, param in chosen.items()})  # type: ignore[misc]

        @torch.no_grad()
        def launch() -> None:
            self._store.launch(slot, chosen, self.state, inputs)
            upkeep.end_step(context)
            self._context.reports.note_controls(controls)

        return launch

    def _inputs(self, group: Group, controls: dict[str, float]) -> _C.ZenFlowInputs:
        kernel = self._context.rules.kernel_for(group)
        assert kernel is not None
        values = [float(declared.read(group)) for declared in kernel.inputs]
        return _C.ZenFlowInputs(kernel.name, values, bool(group["maximize"]), **controls)

    @lasting_tensors()
    def _start_if_needed(self, chosen: Chosen) -> None:
        """A process knows the layout of its tensors, so any change of that takes a new one."""
        if self._closed:
            raise RuntimeError(f"{OWNER}: it has been closed")
        places = [(group, i) for group in self.param_groups for i in range(len(group["params"]))]
        specs = {number: self._spec(number, *places[number]) for number in chosen}
        if not self._store.fits([len(group["params"]) for group in self.param_groups], specs):
            each = (self._spec(number, *place) for number, place in enumerate(places))
            every = [[next(each) for _ in group["params"]] for group in self.param_groups]
            self.wait()
            self._store.restart(every)

    def _spec(self, number: int, group: Group, index: int) -> Spec:
        _expect_plain({number: (param := group["params"][index])})
        try:
            precision.check_param(OWNER, group, "", param)
            dense_strides(param)
        except (ValueError, RuntimeError):  # it cannot be stepped, or not yet, so it needs no room
            is_wide = precision.state_dtype(group, torch.float32) == torch.float64
            param = torch.empty(0, dtype=torch.float64 if is_wide else torch.float32, device="cpu")
        rule = self._context.rules.rule_for(group, param)
        if not (format := format_of(rule.states, group, param.dtype)).is_native:
            refuse(OWNER, "state_dtype", "one that the native kernels know", group["state_dtype"])
        strides = dense_strides(entries.in_row_major_order(param) if format.is_row_major else param)
        grad_dtype = param.dtype if param.grad is None else param.grad.dtype
        key = (
            seeds.rounding_key(group["rounding_seed"], index, number, param) if format.draws else 0
        )
        return Spec(tuple(param.shape), strides, param.dtype, grad_dtype, rule.name, format, key)

    def _close(self, timeout: float | None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self.wait(timeout)
        finally:
            self._store.close()


def _expect_plain(params: Chosen) -> None:
    for number, param in params.items():
        if _shards.is_sharded(param):
            refuse(OWNER, f"params[{number}]", "a plain tensor", type(param).__name__)


def _checked_cores(cores: Iterable[int] | None) -> list[int]:
    if cores is None:
        allowed = sorted(os.sched_getaffinity(0))
        return allowed[len(allowed) // 2 :]
    chosen = plain(list(cores)) if isinstance(cores, Iterable) else []
    if not chosen or not all(isinstance(core, int) for core in chosen):
        refuse(OWNER, "cores", "one or more core numbers", repr(cores))
    _C.ZenFlowThreads(OWNER, chosen)  # refuses here what the worker would refuse later
    return chosen
