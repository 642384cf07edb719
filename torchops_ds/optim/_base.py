"""What the fused optimizers share: state, gathering, clipping, loss scaling and checkpoints."""

import contextlib
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from .. import _torch_internals as internals
from ..meta.checks import refuse
from . import _checkpoint, _masters, _options, _values
from ._batch import Batch, check_before_any_runs, split_by_place
from ._checkpoint import Checkpoint, State
from ._clipping import NormGroup, given_norm, global_grad_norm
from ._skips import SkipWatch, count_if_skipped
from ._values import Group

Controls = dict[str, Any]
"""The op arguments that hold for a whole step: loss scaling and clipping."""

Norm = float | torch.Tensor | None

# What a copy needs beside torch's three. None of it is in a checkpoint.
_SETTINGS = ("_keep_options", "_skipped_steps", internals.SCALES_IN_STEP)


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """A tensor that is made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class FusedOptimizer(internals.OptimizerProtocols, torch.optim.Optimizer):
    _moment_names: ClassVar[tuple[str, ...]]
    _scalar_names: ClassVar[tuple[str, ...]]
    """The op's hyperparameters after the betas."""
    _first_unchecked_batch: ClassVar[int] = 1
    """The op checks the first batch itself, unless it works in pieces."""
    _report_names: ClassVar[tuple[str, ...]] = ("_last_grad_norm", "_skipped_steps")
    _last_grad_norm: torch.Tensor
    _skipped_steps: torch.Tensor
    _locks: "dict[int, threading.RLock]"
    _keep_options = False
    _norm_group: NormGroup | None = None

    def __init__(
        self,
        params: ParamsT,
        *,
        keep_options: bool,
        norm_group: Any,
        fused: bool | None,
        foreach: bool | None,
        capturable: bool,
        differentiable: bool,
        **defaults: Any,
    ) -> None:
        name = self._name
        defaults = _values.normalized(defaults, defaults)
        defaults["format_version"] = _options.FORMAT_VERSION
        _options.check_group(name, defaults, [])
        _options.check_torchs_keywords(
            name, fused=fused, foreach=foreach, capturable=capturable, differentiable=differentiable
        )
        if fused is not None and not fused:
            setattr(self, internals.SCALES_IN_STEP, False)
        self._keep_options = _options.switch(name, "keep_options", keep_options)
        self._norm_group = NormGroup.find(name, norm_group)
        self._locks, self._skip_watch = {}, SkipWatch(name)
        super().__init__(params, defaults)

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        """Apply the optimizer's op to each batch."""
        raise NotImplementedError

    def _expect_settled(self, action: str) -> None:
        """Raise unless the state is whole, and belongs to the weights as they are."""

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _lock(self) -> "threading.RLock":
        """One for each process: a forked child has no thread to release its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @property
    def last_grad_norm(self) -> torch.Tensor | None:
        """The norm of the last step's gradients, unscaled and before clipping.

        A 0-dim tensor on the parameters' device, NaN before the first step. None unless
        `max_grad_norm` is set; `max_grad_norm=math.inf` measures without clipping.
        """
        return self._last_grad_norm.clone() if self.param_groups[0]["max_grad_norm"] else None

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps an overflow or a norm that was not finite has skipped.

        A 0-dim int64 tensor on the parameters' device. It is not part of a checkpoint.
        """
        return self._skipped_steps.clone()

    @internals.keep_schedulers_from_wrapping
    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: Norm = None
    ) -> Any:
        """Take one step. Returns what `closure`, which computes the gradients, returned.

        `grad_norm` is the norm of the unscaled gradients to clip by, in place of the one that the
        optimizer would take of its own.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            self._step(grad_norm)
        else:
            with self._lock:
                self._step(grad_norm)
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """As torch's; `set_to_none` defaults to the constructor's `set_grad_none`."""
        if set_to_none is None:
            set_to_none = self.param_groups[0].get("set_grad_none", True)
        if not torch.compiler.is_compiling():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:  # torch's method would break the graph
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.zero_()

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        super().add_param_group(param_group)
        try:
            param_group.update(_values.normalized(param_group, self.defaults))
            _options.check_group(self._name, param_group, param_group["params"])
            _options.check_one_clipping_norm(self._name, self.param_groups)
        except ValueError:
            self.param_groups.pop()
            raise
        self._prepare_reports()

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Each group's `state_dtype` is a name, such as "bfloat16", or None."""
        self._expect_settled("state_dict")

        def make_storable(_: Any, saved: dict[str, Any]) -> None:
            saved["param_groups"] = [*map(_values.storable, saved["param_groups"])]

        with self.register_state_dict_post_hook(make_storable, prepend=True):
            return super().state_dict()

    @internals.never_traced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, of torch's AdamW or Adam, or of DeepSpeed's class.

        Its options replace the constructor's, but for those that `keep_options` keeps. Moments and
        masters are copied in the dtypes that the options call for. A checkpoint that does not fit
        raises and changes nothing.
        """
        # Not torch's method, which narrows all state to the parameter's dtype.
        if not isinstance(state_dict, Mapping):
            refuse(self._name, "state_dict", "a dict", type(state_dict).__name__)
        saved, (before, after) = dict(state_dict), internals.load_hooks(self)
        for hook in before:
            saved = changed if (changed := hook(self, saved)) is not None else saved
        with self._lock, lasting_tensors():
            self._install(
                _checkpoint.read(self._name, saved, self, self._moment_names, self._keep_options)
            )
        for hook in after:
            hook(self)

    def set_master_weights(
        self, model: torch.nn.Module, weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Start the masters of a 16-bit `model` from `weights`, its float32 `state_dict`.

        The optimizer's parameters become those values, rounded. Other entries are not read.
        """
        with self._lock, lasting_tensors():
            self._expect_settled("set_master_weights")
            owner = f"{self._name}.set_master_weights"
            values = _masters.checked_weights(owner, model, weights, self._groups_by_param())
            # For all: torch.distributed.checkpoint takes any state for the whole.
            self._create_state(self._indices(lambda param: param.requires_grad))
            for param, value in values.items():
                _masters.set_weight(param, self.state.get(param, {}), value)

    def fp32_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """The model's `state_dict`, with 16-bit tensors widened, or replaced by their masters."""
        with self._lock, torch.no_grad():
            self._expect_settled("fp32_state_dict")
            owner = f"{self._name}.fp32_state_dict"
            return _masters.float32_entries(owner, model, self._groups_by_param(), self.state)

    def __getstate__(self) -> dict[str, Any]:
        self._expect_settled("copy")
        settings = {name: getattr(self, name) for name in _SETTINGS}
        if _options.max_grad_norm(self.param_groups[0]):  # a process group cannot be pickled
            settings["_norm_group"] = self._norm_group
        return {**super().__getstate__(), **settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_locks" not in vars(self):  # a copy; loading comes here too
            self._locks = {}
            self._skip_watch = SkipWatch(self._name, state.get("_skipped_steps", 0))
        self._prepare_reports()

    def _install(self, checkpoint: Checkpoint, **attributes: Any) -> None:
        """In one assignment, with `attributes`, so that Ctrl-C leaves the old state or the new."""
        restored = self._restore_states(checkpoint.groups, checkpoint.states)
        state = defaultdict(dict, {**checkpoint.others, **restored})
        self.__setstate__({"state": state, "param_groups": checkpoint.groups, **attributes})

    def _groups_by_param(self) -> dict[torch.Tensor, Group]:
        return {param: group for group in self.param_groups for param in group["params"]}

    def _indices(self, holds: Callable[[torch.Tensor], bool]) -> tuple[tuple[int, ...], ...]:
        return tuple(
            tuple(index for index, param in enumerate(group["params"]) if holds(param))
            for group in self.param_groups
        )

    def _step(self, grad_norm: Norm) -> None:
        batches = self._gather()
        controls = self._controls(batches, grad_norm)
        if batches:
            self._update(batches, controls)
        self._report_controls(controls)

    def _gather(self) -> list[Batch]:
        wanted = [
            [index for index, param in enumerate(group["params"]) if param.grad is not None]
            for group in self.param_groups
        ]
        _options.check_one_clipping_norm(self._name, self.param_groups)
        compiling = torch.compiler.is_compiling()
        if compiling:
            self._create_state_outside_graph(tuple([tuple(indices) for indices in wanted]))

        batches, first_number = [], 0
        for number, (group, indices) in enumerate(zip(self.param_groups, wanted, strict=True)):
            for place, members in split_by_place(group["params"], indices):
                batches.append(Batch(group, number, first_number, place, members))
            first_number += len(group["params"])
        if not compiling:
            for group in self.param_groups:
                _options.check_hyperparameters(self._name, group)
        else:
            for batch in batches:
                batch.guard_numbers(self._name)
        for batch in batches:
            try:
                self._gather_state(batch)
            except KeyError:
                self._create_state(tuple(map(tuple, wanted)))
                self._gather_state(batch)
            batch.gather_options(self._scalar_names)
        check_before_any_runs(self._name, batches, self._first_unchecked_batch)
        return batches

    def _gather_state(self, batch: Batch) -> None:
        batch.gather_state(self.state, self._moment_names)

    def _controls(self, batches: list[Batch], grad_norm: Norm) -> Controls:
        if not batches and self._norm_group is None:  # else other ranks wait for this one's norm
            return {}
        # GradScaler sets these two for the length of its step.
        controls = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        max_grad_norm = _options.max_grad_norm(self.param_groups[0])
        if grad_norm is not None:
            norm = given_norm(self._name, grad_norm, max_grad_norm)
        elif max_grad_norm > 0:
            norm = global_grad_norm(batches, controls["grad_scale"])
            if self._norm_group is not None:
                norm = self._norm_group.combine(norm)
        else:
            return controls
        return {**controls, "grad_norm": norm, "max_grad_norm": float(max_grad_norm)}

    def _report_controls(self, controls: Controls) -> None:
        norm, found_inf = controls.get("grad_norm"), controls.get("found_inf")
        if norm is not None:
            self._last_grad_norm.copy_(norm, non_blocking=norm.is_cpu)
        count_if_skipped(self._skipped_steps, self._skip_watch, found_inf, norm)

    @staticmethod
    def _op_options(batch: Batch, controls: Controls) -> dict[str, Any]:
        options = {
            name: batch.scalar(value) if isinstance(value, torch.Tensor) else value
            for name, value in controls.items()
        }
        return {**options, "maximize": bool(batch.group["maximize"])}

    @lasting_tensors()
    def _create_state(self, wanted: tuple[tuple[int, ...], ...]) -> None:
        """Give the parameters with these indices, group by group, the state that they lack."""
        for group, indices in zip(self.param_groups, wanted, strict=True):
            for index in indices:
                param = group["params"][index]
                _options.check_param(self._name, group, index, param)
                self._fill_state(self.state[param], param, group)
        self._prepare_reports()

    @internals.run_while_tracing
    def _create_state_outside_graph(self, wanted: tuple[tuple[int, ...], ...]) -> None:
        self._create_state(wanted)
        reports = {name: getattr(self, name) for name in self._report_names}
        for written in (*self.state.values(), reports):
            for value in written.values():
                if isinstance(value, torch.Tensor):
                    internals.mark_static_address(value)

    def _fill_state(self, state: State, param: torch.Tensor, group: Group) -> None:
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        for name in self._moment_names:
            if name not in state:
                state[name] = torch.zeros_like(param, dtype=_options.moment_dtype(param, group))
        if _options.has_master(param, group) and "master_param" not in state:
            state["master_param"] = param.detach().float()

    def _restore_states(
        self, groups: list[Group], found: list[dict[torch.Tensor, State]]
    ) -> dict[torch.Tensor, State]:
        """Copies of the checked states in `found`, each laid out like its parameter."""
        restored = {}
        for group, states in zip(groups, found, strict=True):
            for param, saved in states.items():
                state: State = {}
                self._fill_state(state, param, group)
                state["step"].fill_(saved["step"])
                for name in state.keys() & saved.keys() - {"step"}:
                    state[name].copy_(saved[name])
                extras = {key: saved[key] for key in saved if key not in (*state, "master_param")}
                restored[param] = {**state, **extras}
        return restored

    @lasting_tensors()
    def _prepare_reports(self) -> None:
        """Make the tensors that `step` reports into: a compiled step cannot set attributes."""
        self._keep_report("_last_grad_norm", (), math.nan)
        device, count = self._last_grad_norm.device, getattr(self, "_skipped_steps", None)
        if count is None or count.is_meta != (device.type == "meta"):
            self._skipped_steps = torch.zeros((), dtype=torch.int64, device=device)
        elif count.device != device or count.is_inference():
            self._skipped_steps = count.to(device, copy=True)

    @lasting_tensors()
    def _keep_report(self, name: str, shape: tuple[int, ...], blank: float) -> None:
        devices = (group["params"][0].device for group in self.param_groups if group["params"])
        device = next(devices, torch.device("cpu"))
        old = getattr(self, name, None)
        if old is None or old.shape != shape or old.device != device:
            setattr(self, name, torch.full(shape, blank, dtype=torch.float32, device=device))
