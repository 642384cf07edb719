"""The life cycle of every optimizer: make state, check everything, step, report, save and load."""

import contextlib
import inspect
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .. import _torch_internals as internals
from .._checks import refuse
from .._stores.file import FileStore
from .._stores.memory import Need, Store
from .._stores.stream import SMALLEST_BUDGET
from ..swap._arguments import PathArgument, encoded_path, whole_number
from . import (
    _batch,
    _checkpoint,
    _encoding,
    _late_weights,
    _masters,
    _options,
    _packed,
    _shards,
    _states,
    _stored_step,
    _values,
)
from ._batch import Batch
from ._clipping import NormGroup, given_norm, global_grad_norm
from ._family import Family
from ._graph_inputs import GraphInputs
from ._packed import LacksState, PackedCall, Packer
from ._reports import Reports
from ._scales import LentScales
from ._update import Controls, OpCall, update
from ._values import Group

Self = TypeVar("Self")

Norm = float | torch.Tensor | None

# What a copy needs beside torch's three. None of it is in a checkpoint.
_SETTINGS = ("_keep_options", internals.SCALES_IN_STEP)


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """A tensor that is made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


class FusedOptimizer(internals.OptimizerProtocols, torch.optim.Optimizer):
    """The keyword options of every class.

    Args:
        maximize: climb the gradient.
        max_grad_norm: clip to this L2 norm over all groups, and skip a step whose norm is not
            finite. 0 or None is off.
        state_dtype: of the rule's state. None is the parameter's, or float32 for a float16
            parameter or one with a master or extra bits. int8 has a scale for each 128 elements.
        master_weights: keep and update a float32 copy of each 16-bit parameter.
        extra_weight_bits: 8 or 16 more bits beside each bfloat16 weight, in place of a master.
        stochastic_rounding: round bfloat16 weights and state without bias.
        rounding_seed: chooses the random bits of all rounding.
        keep_options: loading keeps the six options above, and converts the state.
        norm_group: a process group whose ranks step different parameters, as pipeline stages do.
            The clipping norm then spans them.
        swap_dir: keep the state in a file there, with the same results to the bit. The folder is
            made if missing, and may be shared. The space is taken at once, and given back by
            `close()`, by leaving a `with` block, or at exit.
        buffer_bytes: the most memory for state on its way to and from that file.
        fused: False leaves unscaling and skipping to GradScaler, as torch's unfused optimizers do.
        foreach, capturable: as in torch's signature; they change nothing.
        differentiable: must be False.
    """

    _family: ClassVar[Family]
    _store: Any
    _token: torch.Tensor | None = None
    """Stands for a store that is out of a graph's sight."""
    _reports: Reports
    _locks: "dict[int, threading.RLock]"
    _late: _late_weights.Notes | None = None
    _keep_options = False
    _norm_group: NormGroup | None = None

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = 0.0,
        state_dtype: torch.dtype | str | None = None,
        master_weights: bool = False,
        extra_weight_bits: int = 0,
        stochastic_rounding: bool = False,
        rounding_seed: int = 0,
        keep_options: bool = False,
        norm_group: Any = None,
        swap_dir: PathArgument | None = None,
        buffer_bytes: int = 128 << 20,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        name = self._name
        defaults.update(maximize=maximize, max_grad_norm=max_grad_norm, state_dtype=state_dtype)
        defaults.update(master_weights=master_weights, stochastic_rounding=stochastic_rounding)
        defaults.update(rounding_seed=rounding_seed, format_version=_values.FORMAT_VERSION)
        if extra_weight_bits:  # a group key that is always there would keep old checkpoints out
            defaults.update(extra_weight_bits=extra_weight_bits)
        defaults = _values.normalized(defaults, defaults)
        _options.check_group(name, self._family, defaults, [])
        _options.check_torchs_keywords(
            name, fused=fused, foreach=foreach, capturable=capturable, differentiable=differentiable
        )
        budget = whole_number(name, "buffer_bytes", buffer_bytes, SMALLEST_BUDGET)
        folder = None if swap_dir is None else encoded_path(name, "swap_dir", swap_dir)
        if fused is not None and not fused:
            setattr(self, internals.SCALES_IN_STEP, False)
        self._keep_options = _options.switch(name, "keep_options", keep_options)
        self._norm_group = NormGroup.find(name, norm_group)
        self._begin(skipped=0)
        super().__init__(params, defaults)
        if folder is not None:
            self._open_file(Path(os.fsdecode(folder)).absolute(), budget)

    def __init_subclass__(cls) -> None:
        """Shows the options above in the signature of each class of ours that passes them on."""
        if FusedOptimizer in cls.__bases__:
            own = inspect.signature(cls.__init__)
            shared = inspect.signature(FusedOptimizer.__init__).parameters.values()
            more = [p for p in shared if p.kind is p.KEYWORD_ONLY and p.name not in own.parameters]
            whole = own.replace(parameters=[*own.parameters.values()][:-1] + more)
            cls.__init__.__signature__ = whole  # type: ignore[attr-defined]

    def close(self) -> None:
        """Remove the state's file, if it has one. An earlier `state_dict()` stays readable."""
        if self._token is not None:
            self._close_file()
            self.state.clear()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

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
        return self._reports.grad_norm.clone() if self.param_groups[0]["max_grad_norm"] else None

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps an overflow or a norm that was not finite has skipped.

        A 0-dim int64 tensor on the parameters' device. It is not part of a checkpoint.
        """
        return self._reports.skipped.clone()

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
            param_group.update(
                _values.normalized(param_group, [*self.defaults, "extra_weight_bits"])
            )
            _options.check_group(self._name, self._family, param_group, param_group["params"])
            _options.check_one_clipping_norm(self._name, self.param_groups)
        except ValueError:
            self.param_groups.pop()
            raise
        self._graph_inputs.forget_set()
        self._prepare_reports()

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Each group's `state_dtype` is a name, such as "bfloat16", or None."""
        self._settle()
        with self.register_state_dict_post_hook(_checkpoint.make_storable, prepend=True):
            return super().state_dict()

    @internals.never_traced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, or of torch's or DeepSpeed's for the same rule.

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
                _checkpoint.read(self._name, saved, self, self._family, self._keep_options)
            )
        for hook in after:
            hook(self)

    def set_master_weights(
        self, model: torch.nn.Module, weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Start the masters or extra bits of a 16-bit `model` from its float32 `state_dict`.

        The optimizer's parameters become those values, rounded. Other entries are not read.
        """
        with self._lock, lasting_tensors():
            self._settle()
            owner = f"{self._name}.set_master_weights"
            values = _masters.checked_weights(owner, model, weights, self._groups_by_param())
            # For all: torch.distributed.checkpoint takes any state for the whole.
            self._create_all_state()
            for param, value in values.items():
                _masters.set_weight(param, self.state.get(param, {}), value)

    def fp32_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """The model's `state_dict`, with 16-bit tensors widened, or replaced by their masters."""
        with self._lock, torch.no_grad():
            self._settle()
            owner = f"{self._name}.fp32_state_dict"
            return _masters.float32_entries(owner, model, self._groups_by_param(), self.state)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings["skipped"] = self._reports.skipped_so_far()
        if _options.max_grad_norm(self.param_groups[0]):  # a process group cannot be pickled
            settings["_norm_group"] = self._norm_group
        if self._token is not None:
            settings["swap"] = self._store.directory, self._store.budget
        return {**super().__getstate__(), **settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            {key: value for key, value in state.items() if key not in ("swap", "skipped")}
        )
        if "_locks" not in vars(self):  # a copy; loading comes here too
            self._begin(state.get("skipped", 0))
        if "swap" in state:
            self._open_file(*state["swap"])
        self._prepare_reports()

    @lasting_tensors()
    def _begin(self, skipped: int) -> None:
        self._locks, self._store, self._lent_scales = {}, Store(), LentScales()
        self._packer, self._graph_inputs = Packer(self._family), GraphInputs(self)
        self._reports = Reports(self._name, self._family.takes_sums, skipped)

    def _settle(self) -> None:
        """Raise unless the state is whole, and belongs to the weights as they are."""
        self._store.expect_whole()

    @lasting_tensors()
    def _open_file(self, directory: Path, budget: int) -> None:
        self._store = FileStore(self._name, directory, budget)
        link = _stored_step.Link(weakref.proxy(self), self._store.close)
        self._token, close = _stored_step.links.issue(link)
        self._close_file = weakref.finalize(self, close)
        groups = self._groups_by_param()
        needs = [
            Need(_shards.local(param), dtype)
            for param, group in groups.items()
            if _is_trained(param)
            for dtype in _encoding.arrays(param, group, self._family.rule_of(group).states).values()
        ]
        try:
            self._store.reserve(needs)
            _states.adopt(self._store, self._family, groups, self.state)
        except OSError:
            self._close_file()
            raise

    def _install(self, checkpoint: _checkpoint.Checkpoint) -> None:
        found = {param: state for states in checkpoint.states for param, state in states.items()}
        late = _late_weights.take_notes(found)
        store = self._store.for_load(_states.arrays_in(found.values()), self.state)
        restored = _states.restore(store, self._family, checkpoint, self.state)
        state = defaultdict(dict, {**checkpoint.others, **restored})
        # In one assignment, so that Ctrl-C leaves the old state or the new.
        self.__setstate__({"state": state, "param_groups": checkpoint.groups, "_store": store})
        _late_weights.deliver(late)
        self._lent_scales = LentScales()
        self._late = late  # for a model that is loaded after this
        self._tidy()

    def _groups_by_param(self) -> dict[torch.Tensor, Group]:
        return {param: group for group in self.param_groups for param in group["params"]}

    def _create_all_state(self) -> None:
        groups = [enumerate(group["params"]) for group in self.param_groups]
        self._create_state([[i for i, param in each if _is_trained(param)] for each in groups])

    def _step(self, grad_norm: Norm) -> None:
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
                self._create_state(self._wanted())
        return None

    @internals.run_while_tracing
    def _may_trace_packed(self) -> bool:
        # Asked here, as Dynamo in torch 2.11 takes is_exporting() for true wherever it traces it.
        if self._store.on_host or torch.compiler.is_exporting():
            return False
        return self._graph_inputs.suit_this_trace()

    def _checked_batches(self) -> list[Batch]:
        batches = self._gather()
        if self._token is None:
            self._gather_state(batches)
        return batches

    def _wanted(self) -> list[list[int]]:
        """In each group, the indices of the parameters with a gradient."""
        return [
            [index for index, param in enumerate(group["params"]) if param.grad is not None]
            for group in self.param_groups
        ]

    def _gather(self) -> list[Batch]:
        wanted = self._wanted()
        _options.check_one_clipping_norm(self._name, self.param_groups)
        compiling = torch.compiler.is_compiling()
        if compiling:
            self._create_state_outside_graph(tuple([tuple(indices) for indices in wanted]))
        else:
            self._begin_step()
            for group in self.param_groups:
                _options.check_hyperparameters(self._name, self._family, group)

        batches, first = [], 0
        for number, (group, indices) in enumerate(zip(self.param_groups, wanted, strict=True)):
            for place, members in _batch.split_by_place(group["params"], indices):
                if compiling and place.device.type == _batch.GRAPHED_DEVICE:
                    # No op checks the numbers that are put on the device.
                    _options.guard_hyperparameters(self._name, self._family, group)
                batches.append(
                    Batch(self._family.rule_of(group), group, (number, first), place, members)
                )
                batches[-1].gather_inputs()
            first += len(group["params"])
        return batches

    def _begin_step(self) -> None:
        self._store.expect_whole()
        self._lent_scales.expect_unwritten(self._name)
        if self._late:
            _late_weights.deliver(self._late)
            self._late = None
        if self._reports.of_params is not None:  # parameters may have come or gone
            self._prepare_reports()

    def _gather_state(self, batches: list[Batch]) -> None:
        """Makes what is missing, and checks everything."""
        for batch in batches:
            try:
                batch.gather_state(self.state)
            except KeyError:
                wanted: list[list[int]] = [[] for _ in self.param_groups]
                for each in batches:
                    wanted[each.group_number] += each.indices
                self._create_state(wanted)
                batch.gather_state(self.state)
        _batch.check_before_any_runs(self._name, batches, self._store.on_host)
        if not torch.compiler.is_compiling():
            self._tidy()

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        if self._token is None:
            update(self._store, batches, controls, self._reports.of_params)
        else:
            _stored_step.call(self._token, batches, controls, self._reports.of_params)

    def _update_from_file(
        self, batches: list[Batch], controls: Controls, reports: torch.Tensor | None
    ) -> None:
        """The kernel of `_stored_step_`. It runs even where a compiled step skips all else."""
        with self._lock, lasting_tensors(), self._store.stepping():
            self._gather_state(batches)
            OpCall(batches[0].rule.op, batches[0], controls).check_controls()
            params = [param for batch in batches for param in batch.owners]
            if _states.adopt(self._store, self._family, params, self.state):
                self._gather_state(batches)
            update(self._store, batches, controls, reports)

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
    def _create_state(self, wanted: Sequence[Sequence[int]]) -> None:
        """Give the parameters with these indices, group by group, the state that they lack."""
        self._store.expect_whole()
        members = []
        for group, indices in zip(self.param_groups, wanted, strict=True):
            _encoding.check_group(self._name, group)
            for index in indices:
                _options.check_param(self._name, self._family, group, index, group["params"][index])
                members.append((group["params"][index], group))
        _states.complete(self._store, self._family, members, self.state)
        self._prepare_reports()

    @internals.run_while_tracing
    def _create_state_outside_graph(self, wanted: tuple[tuple[int, ...], ...]) -> None:
        self._begin_step()
        self._create_state(wanted)
        self._tidy()
        written = [value for state in self.state.values() for value in state.values()]
        for value in (*written, *vars(self._reports).values()):
            if isinstance(value, torch.Tensor):
                internals.mark_static_address(value)

    @lasting_tensors()
    def _prepare_reports(self) -> None:
        self._reports.fit(self.param_groups)
