"""A store whose state lies in memory that it shares with a process, which updates it."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import _C
from .._stores.memory import Need, Store
from .._torch.tensors import version
from ._process import OWNER, WorkerProcess
from ._shared import SLOTS, Spec, Specs

Chosen = dict[int, torch.Tensor]
"""Parameters, by their number among those of all groups."""


class WorkerStore(Store):
    """State starts on the host, and moves to a parameter's mirror when that is first stepped."""

    on_host = True
    copies_of_the_weights = 1 + len(SLOTS)

    def __init__(self, cores: Sequence[int]) -> None:
        super().__init__()
        self.cores = cores
        self.process: WorkerProcess | None = None
        self.outstanding: Chosen = {}
        """Those whose new weights have yet to reach the model."""
        self._versions: dict[int, int] = {}  # that they had when their mirrors were filled

    def make(self, needs: Sequence[Need]) -> list[torch.Tensor]:
        return super().make([need.on_host() for need in needs])

    def wait_until_idle(self) -> None:
        self.drain(0)

    def for_load(self, saved: Iterable[torch.Tensor], state: dict[Any, Any]) -> Store:
        return WorkerStore(self.cores)  # this one's process, a dead one too, ends with it

    def close(self) -> None:
        if self.process is not None:
            self.process.stop()

    def fits(self, sizes: list[int], specs: dict[int, Spec]) -> bool:
        """Whether the process was started for groups of these sizes, and for these parameters."""
        if self.process is None or self.process.shared.group_sizes != sizes:
            return False
        return all(self.process.shared.mirrors[n].spec == spec for n, spec in specs.items())

    def restart(self, specs: Specs) -> None:
        """All state leaves the old memory, so that none of it stays mapped."""
        self.close()
        for mirror in self.process.shared.mirrors if self.process else []:
            for name in mirror.state:
                mirror.evict(name)
        self.process = None
        self.process = WorkerProcess(specs, self.cores)

    def is_behind(self, chosen: Chosen, states: Any) -> bool:
        """Whether a busy mirror is no longer of the same parameter and state."""
        assert self.process is not None
        busy, mirrors = (
            {id(param) for param in self.outstanding.values()},
            self.process.shared.mirrors,
        )
        return any(
            self.outstanding.get(number) is not param
            or not all(
                mirrors[number].holds(name, states[param][name]) for name in mirrors[number].state
            )
            for number, param in chosen.items()
            if number in self.outstanding or id(param) in busy
        )

    def stage(self, grads: Chosen) -> int:
        """Copy the gradients to a free slot, and return that."""
        assert self.process is not None
        self.drain(len(SLOTS) - 1)
        slot = _C.zenflow_counts(OWNER, self.process.address)[0] % len(SLOTS)
        for number, grad in grads.items():
            self.process.shared.mirrors[number].grads[slot].copy_(grad)
        self.process.shared.wanted[slot].zero_()[list(grads)] = 1
        return slot

    def launch(self, slot: int, chosen: Chosen, states: Any, inputs: Sequence[Any]) -> None:
        assert self.process is not None
        shared, strays = self.process.shared, []
        for number in chosen.keys() - self.outstanding.keys():
            param, mirror = chosen[number], shared.mirrors[number]
            mirror.param.copy_(param.detach())  # always: an edit through `.data` leaves no trace
            self._versions[number], state = version(param), states[param]
            strays += [
                (mirror, state, name, shared.apart(state[name]))
                for name in mirror.state
                if not mirror.holds(name, state[name])
            ]
        for mirror, state, name, value in strays:
            mirror.evict(name)
            mirror.state[name].copy_(value.reshape(mirror.state[name].shape))
            state[name] = mirror.lend(name)
        self.outstanding.update(chosen)
        _C.zenflow_submit(OWNER, self.process.address, slot, inputs)

    def drain(self, allowed: int, timeout: float = math.inf) -> bool:
        """Wait until at most `allowed` updates are unfinished."""
        if self.process is None:
            return True
        if self.process.trainer_id != os.getpid():
            raise RuntimeError(f"{OWNER}: it belongs to the process that this one was forked from")
        address, deadline = self.process.address, time.monotonic() + timeout
        while True:
            # The control block does the counting: Ctrl-C could come between a call and a `+= 1`.
            submitted, collected, _ = _C.zenflow_counts(OWNER, address)
            if submitted - collected <= allowed:
                return True
            if not _C.zenflow_wait(OWNER, address, max(deadline - time.monotonic(), 0)):
                return False

    def has_stopped_whole(self) -> bool:
        """After `drain` has raised: whether the process ended between two updates."""
        assert self.process is not None
        ours = self.process.trainer_id == os.getpid()
        return ours and _C.zenflow_counts(OWNER, self.process.address)[2]

    @torch.no_grad()
    def deliver(self, states: Any) -> list[int]:
        """Copy finished weights to the model, except over the user's edits, which it lists."""
        fresh, edited = {}, []
        for number, param in self.outstanding.items():
            assert self.process is not None
            mirror, state = self.process.shared.mirrors[number], states.get(param, {})
            for name, lent in list(mirror.lent.items()):
                if state.get(name) is lent and not mirror.holds(name, lent):
                    state[name] = mirror.lend(name)  # it was moved, and has missed the update
            same = self._versions.get(number) in (None, version(param))
            if same and (param.shape, param.dtype) == (mirror.param.shape, mirror.param.dtype):
                fresh[number] = param, mirror.param
            else:
                edited.append(number)
        # No version is on record during the copies, so if Ctrl-C ends them they are made again.
        self._versions = {number: self._versions.get(number, -1) for number in edited}
        for param, weight in fresh.values():
            param.copy_(weight)
        self.outstanding = {}
        return edited
