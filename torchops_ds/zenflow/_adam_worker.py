import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import _C
from .. import _torch_internals as internals
from ..meta import checks
from ..meta.checks import refuse
from ..optim import FusedAdam, _options, _shards
from ..optim._base import Norm, lasting_tensors
from ..optim._batch import Batch, rounding_key
from ..optim._checkpoint import Checkpoint, State
from ..optim._values import Group, plain
from ._process import OWNER, WorkerProcess
from ._shared import SLOTS, Mirror, Spec

# How long an exception that leaves the `with` block waits for outstanding updates.
_GRACE_SECONDS = 5.0

_CONTROL_RANGES = {"grad_scale": checks.POSITIVE}


class AdamWorker(FusedAdam):
    """FusedAdam whose update runs in another process, beside the next forward and backward pass.

    The worker updates its own copy of the weights. `submit` hands it the gradients and returns;
    `wait` copies its new weights into the model. `step` is `wait`, then `submit`, so each gradient
    is one update old when it is applied.

    Args:
        cores: the worker runs one thread pinned to each. By default, the upper half of the cores
            that this process may use.

    All other arguments, and the checkpoints, are FusedAdam's.

    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> with AdamWorker([p], lr=0.1) as worker:
    ...     p.sum().backward()
    ...     worker.submit()
    ...     worker.wait()
    True
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _first_unchecked_batch = 0
    _process: WorkerProcess | None
    _group_sizes: list[int]  # that the process knows of
    # By parameter number: those whose new weights have yet to reach the model, and the version
    # that each had when it last equalled its mirror.
    _outstanding: dict[int, torch.Tensor]
    _versions: dict[int, int]

    def __init__(
        self, params: ParamsT, *args: Any, cores: Iterable[int] | None = None, **options: Any
    ) -> None:
        self._cores = _checked_cores(cores)
        self._closed = False
        self._forget_process()
        super().__init__(params, *args, **options)

    def __enter__(self) -> "AdamWorker":
        self._running_process()
        return self

    def __exit__(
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
        return None if self._closed or self._process is None else self._process.id

    @internals.never_traced
    def submit(self, *, grad_norm: Norm = None) -> None:
        """Queue an update with the present gradients and hyperparameters, which it copies.

        It blocks only while two earlier updates are unfinished. `grad_norm` is as in `step`.
        """
        with self._lock:
            self._stage(grad_norm)()

    @internals.never_traced
    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all submitted updates, and copy the new weights into the parameters.

        Returns False, with the parameters untouched, if `timeout` seconds pass first. Raises
        RuntimeError if the worker has failed or died.
        """
        seconds = math.inf if timeout is None else timeout
        deadline = time.monotonic() + checks.checked(OWNER, "timeout", seconds, checks.BOUND)
        if not self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return False
        try:
            if not self._drain(0, deadline - time.monotonic()):
                return False
            edited = self._deliver()
        finally:
            self._lock.release()
        if edited:
            raise RuntimeError(
                f"{OWNER}: parameter {edited[0]} was changed while an update was outstanding, and "
                "has lost that update; change weights only between wait() and submit()"
            )
        return True

    @internals.keep_schedulers_from_wrapping
    @internals.never_traced
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: Norm = None
    ) -> Any:
        """Take the previous update's weights, and submit the next."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._lock:
            launch = self._stage(grad_norm)  # into the free slot, while the previous update runs
            self.wait()
            launch()
        return loss

    def close(self) -> None:
        """Wait, and end the process. `state_dict` still works afterwards."""
        self._close(None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """FusedAdam's. It replaces the worker's process, a dead one too."""
        with self._lock:
            with contextlib.suppress(RuntimeError):
                self._drain(0)
                self._deliver()
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cores": self._cores}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_cores" in state:  # a copy, and not load_state_dict
            self._closed = False
            self._forget_process()
        super().__setstate__(state)

    def _install(self, checkpoint: Checkpoint, **attributes: Any) -> None:
        process = self._process
        super()._install(checkpoint, **attributes, **_no_process())
        if process is not None:
            process.stop()

    def _gather_state(self, batch: Batch) -> None:
        super()._gather_state(batch)
        if batch.place.device.type != "cpu":  # the state is on the host, where no op would take it
            batch.moments, batch.steps, batch.masters = [], [], None

    def _fill_state(self, state: State, param: torch.Tensor, group: Group) -> None:
        if "step" not in state:  # spares the others a trip to the host
            super()._fill_state(state, param.detach().cpu(), group)

    @torch.no_grad()
    def _stage(self, grad_norm: Norm) -> Callable[[], None]:
        """Copy the gradients to a free slot. Returns what submits them."""
        process = self._running_process()
        batches = self._gather()
        tensors = self._controls(batches, grad_norm)
        if not batches:
            return lambda: self._report_controls(tensors)
        controls = {
            name: checks.checked(OWNER, name, float(value), _CONTROL_RANGES.get(name, checks.ANY))
            for name, value in tensors.items()
            if value is not None
        }
        inputs = [_step_inputs(group, controls) for group in self.param_groups]
        chosen = {
            batch.first_number + index: param
            for batch in batches
            for index, param in zip(batch.indices, batch.owners, strict=True)
        }
        grads: dict[int, Any] = {number: param.grad for number, param in chosen.items()}
        for number, grad in grads.items():
            _check_grad(number, grad, process.shared.mirrors[number].spec)

        self._drain(len(SLOTS) - 1)
        slot = _C.zenflow_counts(OWNER, process.address)[0] % len(SLOTS)
        for number, grad in grads.items():
            process.shared.mirrors[number].grads[slot].copy_(grad)
        process.shared.wanted[slot].zero_()[list(chosen)] = 1

        def launch() -> None:
            for number, param in chosen.items():
                if number not in self._outstanding:
                    self._share(number, param, process.shared.mirrors[number])
            self._outstanding.update(chosen)
            _C.zenflow_submit(OWNER, process.address, slot, inputs)
            self._report_controls(tensors)

        return launch

    def _share(self, number: int, param: torch.Tensor, mirror: Mirror) -> None:
        """Bring an idle parameter's mirror up to date: at first, and after the user's edits."""
        if self._versions.get(number) != internals.version(param):
            mirror.param.copy_(param.detach())
            self._versions[number] = internals.version(param)
        state = self.state[param]
        for name, shared in mirror.state.items():
            if not mirror.holds(name, state[name]):
                shared.copy_(state[name])
                state[name] = mirror.lend(name)

    def _drain(self, allowed: int, timeout: float = math.inf) -> bool:
        """Wait until at most `allowed` updates are unfinished."""
        if self._process is None:
            return True
        if self._process.trainer_id != os.getpid():
            raise RuntimeError(f"{OWNER}: it belongs to the process that this one was forked from")
        address, deadline = self._process.address, time.monotonic() + timeout
        while True:
            # The control block does the counting: Ctrl-C could come between a call and a `+= 1`.
            submitted, collected = _C.zenflow_counts(OWNER, address)
            if submitted - collected <= allowed:
                return True
            if not _C.zenflow_wait(OWNER, address, max(deadline - time.monotonic(), 0)):
                return False

    @torch.no_grad()
    def _deliver(self) -> list[int]:
        """Copy finished weights to the model, except over the user's edits, which it lists."""
        if self._process is None:
            return []
        for number, param in self._outstanding.items():
            mirror, state = self._process.shared.mirrors[number], self.state.get(param, {})
            for name, lent in mirror.lent.items():
                if state.get(name) is lent and not mirror.holds(name, lent):
                    state[name] = mirror.lend(name)  # it was moved, and has missed the update
        edited = [
            number
            for number, param in self._outstanding.items()
            if self._versions.get(number) not in (None, internals.version(param))
        ]
        fresh = {number: self._outstanding[number] for number in self._outstanding.keys() - edited}
        # No version is on record during the copies, so if Ctrl-C ends them they are made again.
        self._versions = {n: version for n, version in self._versions.items() if n not in fresh}
        for number, param in fresh.items():
            param.copy_(self._process.shared.mirrors[number].param)
        # Only now, as views of one buffer share a version.
        self._versions.update({number: internals.version(p) for number, p in fresh.items()})
        self._outstanding = {}
        return edited

    def _expect_settled(self, action: str) -> None:
        if self._outstanding:
            self._drain(0, timeout=0)  # raises if the worker has died
            raise RuntimeError(
                f"{OWNER}: {action}: an update is outstanding, so the model and the state do not "
                "match; call wait() before saving either"
            )

    @lasting_tensors()
    def _running_process(self) -> WorkerProcess:
        if self._closed:
            raise RuntimeError(f"{OWNER}: it has been closed")
        sizes = [len(group["params"]) for group in self.param_groups]
        if self._process is None or self._group_sizes != sizes:
            specs = self._specs()
            self.wait()
            self._stop_process()
            self._group_sizes = sizes
            self._process = WorkerProcess(specs, self._cores)
        return self._process

    def _specs(self) -> list[list[Spec]]:
        specs: list[list[Spec]] = []
        for group in self.param_groups:
            numbered = enumerate(group["params"], sum(map(len, specs)))
            specs.append([_spec(number, param, group) for number, param in numbered])
        return specs

    def _close(self, timeout: float | None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self.wait(timeout)
        finally:
            if self._process is not None:
                self._process.stop()

    def _stop_process(self) -> None:
        if self._process is not None:
            self._process.stop()
        self._forget_process()

    def _forget_process(self) -> None:
        vars(self).update(_no_process())


def _no_process() -> dict[str, Any]:
    return {"_process": None, "_group_sizes": [], "_outstanding": {}, "_versions": {}}


def _checked_cores(cores: Iterable[int] | None) -> list[int]:
    if cores is None:
        allowed = sorted(os.sched_getaffinity(0))
        return allowed[len(allowed) // 2 :]
    chosen = plain(list(cores)) if isinstance(cores, Iterable) else []
    if not chosen or not all(isinstance(core, int) for core in chosen):
        refuse(OWNER, "cores", "one or more core numbers", repr(cores))
    _C.ZenFlowThreads(OWNER, chosen)  # refuses here what the worker would refuse later
    return chosen


def _spec(number: int, param: torch.Tensor, group: Group) -> Spec:
    if _shards.is_sharded(param):
        refuse(OWNER, f"params[{number}]", "a plain tensor", type(param).__name__)
    if not param.is_floating_point():  # frozen for good, so it needs no room
        return Spec((0,), (1,), torch.float32, torch.float32, False, None)
    return Spec(
        shape=tuple(param.shape),
        strides=torch.empty_like(param, device="meta").stride(),
        dtype=param.dtype,
        moment_dtype=_options.moment_dtype(param, group),
        has_master=_options.has_master(param, group),
        rounding_key=(
            rounding_key(int(group["rounding_seed"]), number)
            if group["stochastic_rounding"]
            else None
        ),
    )


def _check_grad(number: int, grad: torch.Tensor, spec: Spec) -> None:
    if (grad.layout, grad.dtype, grad.shape) != (torch.strided, spec.dtype, spec.shape):
        expected = f"dense {checks.dtype_text(spec.dtype)} of shape {checks.shape_text(spec.shape)}"
        layout = "dense" if grad.layout == torch.strided else "sparse"
        got = f"{layout} {checks.dtype_text(grad.dtype)} of shape {checks.shape_text(grad.shape)}"
        refuse(OWNER, f"params[{number}].grad", expected, got)


def _step_inputs(group: Group, controls: dict[str, float]) -> _C.ZenFlowInputs:
    _options.check_hyperparameters(OWNER, group)
    return _C.ZenFlowInputs(
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        decoupled_decay=bool(group["decoupled_weight_decay"]),
        bias_correction=bool(group["bias_correction"]),
        maximize=bool(group["maximize"]),
        **controls,
    )
