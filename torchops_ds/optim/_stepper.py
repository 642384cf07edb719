"""The private half of every optimizer: make state, check everything, and run a step."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from .. import _torch_internals as internals
from .._stores.memory import HOST
from . import (
    _batch,
    _encoding,
    _late_weights,
    _options,
    _packed,
    _pending_masters,
    _reports,
    _seeds,
    _states,
    _stored_step,
)
from ._batch import Batch
from ._clipping import NormGroup, given_norm, global_grad_norm
from ._family import Family
from ._graph_inputs import GraphInputs
from ._lent_scales import LentScales
from ._op_call import Controls, OpCall
from ._packed import LacksState, PackedCall, Packer
from ._reports import Reports
from ._step_start import StepStart
from ._update import Outcome, update
from ._values import Group

Norm = float | torch.Tensor | None

Chosen = Iterable[tuple[int, Sequence[int]]]
"""The numbers of some groups, each with the indices of some of its parameters."""


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """A tensor that is made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


class Stepper:
    param_groups: list[Group]
    state: Any

    _family: ClassVar[Family]
    _store: Any
    _token: torch.Tensor | None = None
    """Stands for the optimizer in a step that is out of a graph's sight."""
    _packer: Packer
    _graph_inputs: GraphInputs
    _step_start: StepStart
    _reports: Reports
    _lent_scales: LentScales
    _locks: "dict[int, threading.RLock]"
    _late: _late_weights.Notes | None = None
    _pending_bits: _pending_masters.Bits | None = None
    _norm_group: NormGroup | None = None
    _in_backward = False

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _lock(self) -> "threading.RLock":
        """One for each process: a forked child has no thread to release its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _groups_by_param(self) -> dict[torch.Tensor, Group]:
        return {param: group for group in self.param_groups for param in group["params"]}

    def _trained(self) -> Chosen:
        groups = [enumerate(group["params"]) for group in self.param_groups]
        return enumerate([i for i, param in each if is_trained(param)] for each in groups)

    def _create_all_state(self) -> None:
        self._create_state(self._trained())

    def _step(self, grad_norm: Norm) -> None:
        if self._in_backward:
            raise RuntimeError(
                f"{self._name}.step: expected no call inside step_in_backward(), which steps itself"
            )
        if not torch.compiler.is_compiling():
            call = None if internals.is_intercepted() else self._packed_call()
        elif not torch.compiler.is_dynamo_compiling():
            call = None
        else:
            call = PackedCall(*self._graph_inputs.value) if self._may_trace_packed() else None
        controls = (
            self._step_by_lists(grad_norm) if call is None else self._step_packed(call, grad_norm)
        )
        self._reports.note_controls(controls)

    def _step_by_lists(self, grad_norm: Norm) -> Controls:
        batches = self._checked_batches()
        controls = self._controls(batches, grad_norm)
        if batches:
            self._update(batches, controls)
        return controls

    def _step_packed(self, call: PackedCall, grad_norm: Norm) -> Controls:
        controls = self._controls(call, grad_norm)
        if torch.compiler.is_compiling():
            _packed.run(call, controls, self._reports.of_params)
            return controls
        with contextlib.suppress(ValueError):
            _packed.run(call, controls, self._reports.of_params)
            return controls
        # Nothing has changed. The list ops name the group at fault, and let two groups overlap.
        self._update(self._checked_batches(), controls)
        return controls

    def _packed_call(self, everyone: bool = False) -> PackedCall | None:
        """Makes the state that is missing."""
        if self._store.on_host:
            return None
        self._begin_step()
        for _ in range(2):
            self._tidy()
            try:
                return self._packer.find(self.param_groups, self.state, self._store, everyone)
            except LacksState:
                self._create_state(enumerate(self._wanted()))
        return None

    @internals.run_while_tracing
    def _may_trace_packed(self) -> bool:
        # Asked here, as Dynamo in torch 2.11 takes is_exporting() for true wherever it traces it.
        if self._store.on_host or torch.compiler.is_exporting():
            return False
        return self._graph_inputs.suit_this_trace()

    def _checked_batches(self) -> list[Batch]:
        batches = self._gather()
        if not self._goes_by_token(batches):
            self._gather_state(batches)
            if not torch.compiler.is_compiling():
                self._tidy()
        return batches

    def _wanted(self) -> list[list[int]]:
        """In each group, the indices of the parameters with a gradient."""
        return [
            [index for index, param in enumerate(group["params"]) if param.grad is not None]
            for group in self.param_groups
        ]

    def _gather(self) -> list[Batch]:
        wanted = self._wanted()
        if torch.compiler.is_compiling():
            _options.check_one_clipping_norm(self._name, self.param_groups)
            self._create_state_outside_graph(tuple([tuple(indices) for indices in wanted]))
        else:
            self._check_groups()
        return self._batches(enumerate(wanted), _batch.first_numbers(self.param_groups))

    def _check_groups(self) -> None:
        _options.check_one_clipping_norm(self._name, self.param_groups)
        self._begin_step()
        for group in self.param_groups:
            _options.check_hyperparameters(self._name, self._family, group)

    def _batches(self, chosen: Chosen, firsts: list[int], with_grads: bool = True) -> list[Batch]:
        batches = []
        for number, indices in chosen:
            group = self.param_groups[number]
            for place, here in _batch.split_by_place(group["params"], list(indices)):
                if torch.compiler.is_compiling() and place.device.type == _batch.GRAPHED_DEVICE:
                    # No op checks the numbers that are put on the device.
                    _options.guard_hyperparameters(self._name, self._family, group)
                for rule, members in self._family.split(group, here):
                    batches.append(Batch(rule, group, (number, firsts[number]), place, members))
                    batches[-1].gather_inputs(with_grads)
        return batches

    def _expect_whole(self) -> None:
        """Raise if a step has failed halfway."""
        self._store.expect_whole()

    def _begin_step(self) -> None:
        self._prepare_to_move()
        if self._reports.of_params is not None:  # parameters may have come or gone
            self._prepare_reports()

    def _prepare_to_move(self) -> None:
        """Ends what a load or a `state_dict` has left open. Doing it twice does no harm."""
        self._expect_whole()
        self._lent_scales.end(self._name, self.state)
        if self._late:
            _late_weights.deliver(self._late)
            self._late = None
        if self._pending_bits:
            _pending_masters.renew(self._pending_bits, self.state)
            self._pending_bits = None
        _seeds.choose_missing(self.param_groups, self._store.offloads)

    def _seed_of(self, batch: Batch) -> _seeds.Seed:
        if torch.compiler.is_compiling():
            return self._step_start.value[batch.group_number]
        return batch.group["rounding_seed"]

    def _gather_state(self, batches: list[Batch], check_all: bool = False) -> None:
        """Makes what is missing, and checks everything."""
        for batch in batches:
            try:
                batch.gather_state(self.state, self._seed_of(batch))
            except KeyError:
                self._create_state([(each.group_number, each.indices) for each in batches])
                batch.gather_state(self.state, self._seed_of(batch))
        on_host = self._store.on_host
        # An op checks its own batch, but only when earlier ones have moved, and never sees state
        # that is on the host.
        _batch.check_before_any_runs(self._name, batches, 0 if on_host or check_all else 1, on_host)

    def _goes_by_token(self, batches: list[Batch]) -> bool:
        if self._token is None:
            return False
        return self._store.on_host or any([batch.place.sharding is not None for batch in batches])

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        if self._token is not None and self._goes_by_token(batches):
            _stored_step.call(self._token, batches, controls, self._reports.of_params)
        else:
            _reports.write(self._reports.of_params, update(self._store, batches, controls))

    def _update_by_token(
        self, batches: list[Batch], controls: Controls, reports: torch.Tensor | None
    ) -> None:
        """The kernel of `_stored_step_`. It runs even where a compiled step skips all else."""
        with self._lock:
            self._prepare_to_move()
        _reports.write(reports, self._check_and_update(batches, controls, tidy=True))

    def _check_and_update(
        self, batches: list[Batch], controls: Controls, tidy: bool
    ) -> list[Outcome]:
        """Without `tidy`, the time does not depend on the parameters outside the batches."""
        store = self._store
        with self._lock, lasting_tensors(), store.stepping():
            self._gather_state(batches, check_all=self._token is not None)
            if tidy:
                self._tidy()
            if store.offloads:  # the host waits once for all batches
                controls = _batch.controls_on(HOST, controls)
            if controls:
                OpCall(store, batches[0].rule.op, batches[0], controls).check_controls()
            params = [param for batch in batches for param in batch.owners]
            if store.on_host and _states.adopt(store, self._family, params, self.state):
                self._gather_state(batches)
            return update(store, batches, controls)

    def _tidy(self) -> None:
        if self._store.is_untidy():
            with lasting_tensors():
                self._store.tidy(_states.arrays_in(self.state.values()))

    @lasting_tensors()
    def _merge_packs(self) -> None:
        self._store.tidy(_states.arrays_in(self.state.values()), merge=True)

    def _controls(self, batches: list[Batch] | PackedCall, grad_norm: Norm) -> Controls:
        if not batches and self._norm_group is None:  # else other ranks wait for this one's norm
            return {}
        # GradScaler sets these two for the length of its step.
        controls = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        max_grad_norm = _options.max_grad_norm(self.param_groups[0])
        if grad_norm is not None:
            norm = given_norm(self._name, grad_norm, max_grad_norm)
        elif max_grad_norm > 0:
            if isinstance(batches, PackedCall):
                norm = _packed.grad_norm_of(batches, controls["grad_scale"])
            else:
                norm = global_grad_norm(batches, controls["grad_scale"])
            if self._norm_group is not None:
                norm = self._norm_group.combine(norm)
        else:
            return controls
        return {**controls, "grad_norm": norm, "max_grad_norm": float(max_grad_norm)}

    @lasting_tensors()
    def _create_state(self, chosen: Chosen) -> None:
        """Give these parameters the state that they lack, and convert what is outdated."""
        self._store.expect_whole()
        members, firsts = [], _batch.first_numbers(self.param_groups)
        for number, indices in chosen:
            group = self.param_groups[number]
            _encoding.check_group(self._name, group)
            for index in indices:
                _options.check_param(self._name, self._family, group, index, group["params"][index])
                members.append(_states.member_of(group, index, firsts[number]))
        _states.complete(self._name, self._store, self._family, members, self.state)
        self._prepare_reports()

    def _convert_outdated_state(self) -> None:
        """As the next step would, after an option has changed or an entry has been assigned."""

        def is_outdated(param: torch.Tensor, group: Group) -> bool:
            state = self.state.get(param)
            return bool(state) and _encoding.is_outdated(
                state, _encoding.arrays(param, group, self._family)
            )

        chosen = [
            (number, indices)
            for number, group in enumerate(self.param_groups)
            if (indices := [i for i, p in enumerate(group["params"]) if is_outdated(p, group)])
        ]
        if chosen:
            self._create_state(chosen)

    @internals.run_while_tracing
    def _create_state_outside_graph(self, wanted: tuple[tuple[int, ...], ...]) -> None:
        self._begin_step()
        self._create_state(enumerate(wanted))
        self._tidy()
        written = [value for state in self.state.values() for value in state.values()]
        for value in (*written, *vars(self._reports).values()):
            if isinstance(value, torch.Tensor):
                internals.mark_static_address(value)

    @lasting_tensors()
    def _prepare_reports(self) -> None:
        self._reports.fit(self.param_groups)
