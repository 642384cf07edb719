"""One backward pass whose hooks step the parameters, a few at a time."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _shards
from .._gradients.holders import GradientHook
from .._gradients.places import Place
from .._interrupts import deferred_interrupt
from .._rules import options
from .._torch.autograd import current_backward_pass
from .context import Share
from .execute import Executor
from .reports import NOT_STEPPED

# A call costs little beside so many bytes of gradients, and they still fit a cache.
_BYTES_AT_ONCE = 4 << 20


class _Arrivals:
    def __init__(self) -> None:
        self.indices: dict[int, list[int]] = defaultdict(list)
        self.params: list[torch.Tensor] = []
        self.places: list[Place] = []
        self.size = 0
        self.idle_ranks = 0
        """Where each takes whole matrices, how many would have less to do than the others."""


class BackwardPass:
    def __init__(self, executor: Executor, owner: str) -> None:
        self._context, self._executor, self._owner = executor.context, executor, owner
        self._firsts = options.first_numbers(self._context.groups)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._waiting: dict[Any, _Arrivals] = defaultdict(_Arrivals)
        """By stream: only on its own is a gradient sure to be there."""
        self._streams: set[Any] = set()
        self._number: int | None = None
        self._has_met_another_pass = False
        self._watch: _ReadWatch | None = None
        self.has_met_a_holder = False
        self.arrived: set[int] = set()
        self.stepped: list[torch.Tensor] = []
        self.reports: torch.Tensor | None = None

    def run(
        self,
        backward: Callable[[], None],
        roots: list[Any],
        chosen: list[Share],
        unpacking: list[Any],
    ) -> None:
        """`unpacking` are the nodes at which forward code may run again."""
        handles: list[Any] = [root.register_prehook(self._note_number) for root in roots]
        self._watch = watch = _ReadWatch(self._owner) if unpacking else None
        while watch and unpacking:
            handles.append(unpacking.pop().register_prehook(watch.begin))
        try:
            for number, _, indices in chosen:
                params = self._context.groups[number]["params"]
                for index in indices:
                    hook = functools.partial(self._arrive, number, index)
                    handles.append(GradientHook(params[index], hook))
            backward()
        finally:
            for handle in handles:
                handle.remove()
        for key in list(self._waiting):
            with key if isinstance(key, torch.Stream) else contextlib.nullcontext():
                self._step(key)
        # FSDP2 calls hooks on a stream of its own, and does not always wait for that.
        for stream in self._streams:
            if isinstance(stream, torch.Stream):
                torch.accelerator.current_stream(stream.device).wait_stream(stream)

    def _note_number(self, _: Any) -> None:
        self._number = current_backward_pass()

    def _arrive(self, number: int, index: int, param: torch.Tensor, is_held: bool) -> None:
        key = None if param.is_cpu else _stream_or_device(param.device)
        with self._lock:
            ordinal = self._firsts[number] + index
            if ordinal in self.arrived and any(param is each for each in self.stepped):
                raise RuntimeError(
                    f"{self._owner}: param_groups[{number}]: params[{index}]: expected one "
                    "gradient, got a second, from a backward pass within this one"
                )
            # A function that runs a pass of its own may add to any gradient again.
            self._has_met_another_pass |= self._number not in (None, current_backward_pass())
            self.has_met_a_holder |= is_held
            if is_held or self._has_met_another_pass or ordinal in self.arrived:
                return
            self.arrived.add(ordinal)
            arrivals = self._waiting[key]
            arrivals.indices[number].append(index)
            arrivals.params.append(param)
            arrivals.places.append((number, index))
            # Of the whole DTensor, so that all ranks step the same ones together.
            arrivals.size += param.numel() * param.itemsize
            if self._context.rules.has_matrices and _shards.is_sharded(param) and param.dim() >= 2:
                arrivals.idle_ranks = (arrivals.idle_ranks or _shards.Sharding(param).ranks()) - 1
            if arrivals.size >= _BYTES_AT_ONCE and not arrivals.idle_ranks:
                self._step(key)

    @torch.no_grad()
    @deferred_interrupt()  # a gradient that has been used must not stay
    def _step(self, key: Any) -> None:
        context, arrivals = self._context, self._waiting.pop(key)
        some = [
            Share(n, self._firsts[n], sorted(each)) for n, each in sorted(arrivals.indices.items())
        ]
        self._streams.add(key)
        sharded = [param for param in arrivals.params if _shards.is_sharded(param)]
        if any(map(_shards.are_on_the_host, sharded)):
            # In torch 2.11, FSDP2's CPU offload calls hooks while the gradient is on its way.
            torch.accelerator.current_stream().synchronize()
        old = context.reports.of_params
        new = None if old is None else torch.empty_like(old)
        with context.lock:
            self._executor.run(self._executor.plan(some), {}, new)
        if new is not None:
            self.reports = (
                new if self.reports is None else new.where(new != NOT_STEPPED, self.reports)
            )
        for grad in (_shards.local(param.grad) for param in sharded):
            if type(grad) is torch.Tensor and grad.is_cuda:  # it may be another stream's memory
                grad.record_stream(torch.cuda.current_stream(grad.device))
        if self._watch is not None:
            self._watch.note_stepped(arrivals.params)
        self.stepped += arrivals.params
        context.used_gradients.mark(zip(arrivals.places, arrivals.params, strict=True))


def _stream_or_device(device: torch.device) -> Any:
    has_streams = device.type == getattr(torch.accelerator.current_accelerator(), "type", None)
    return torch.accelerator.current_stream(device) if has_streams else device


class _ReadWatch(TorchFunctionMode):
    """Raises if recomputation reads an updated weight through `.data`, `detach` or `no_grad`.

    Any other read is safe, as the weight's gradient is not done before that code's backward.
    """

    def __init__(self, owner: str) -> None:
        super().__init__()
        self._owner = owner
        self._addresses: set[int] = set()

    def begin(self, _: Any) -> None:
        """A node's pre-hook. Autograd restores the stack of modes after each node."""
        if self._addresses:
            self.__enter__()

    def note_stepped(self, params: list[torch.Tensor]) -> None:
        self._addresses.update(p.data_ptr() for p in params if type(p) is torch.nn.Parameter)
        self._addresses.discard(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not isinstance(result, torch.Tensor):
            return result
        for each in args:
            is_plain = type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_sparse
            if is_plain and not (each.requires_grad and result.requires_grad):
                is_a_read = getattr(func, "__self__", None) is not torch.Tensor.grad
                if is_a_read and each.data_ptr() in self._addresses:
                    raise RuntimeError(
                        f"{self._owner}: expected no use of a weight after its gradient is done, "
                        f"got one of shape {list(each.shape)} in recomputed code, through .data, "
                        "detach() or no_grad(). Take a plain step, or do not checkpoint that layer."
                    )
        return result
