"""What every optimizer offers: its options, a step, reports, and saving and loading."""

import contextlib
import inspect
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .. import _torch_internals as internals
from .._checks import refuse
from .._stores.file import FileStore
from .._stores.host import HostStore
from .._stores.memory import Need, Store
from .._stores.stream import SMALLEST_BUDGET
from ..swap._arguments import PathArgument, encoded_path, whole_number
from . import (
    _checkpoint,
    _encoding,
    _late_weights,
    _masters,
    _options,
    _pending_masters,
    _seeds,
    _shards,
    _states,
    _stored_step,
    _values,
)
from ._clipping import NormGroup
from ._graph_inputs import GraphInputs
from ._in_backward import StepInBackward
from ._lent_scales import LentScales
from ._packed import Packer
from ._reports import Reports
from ._step_start import StepStart
from ._stepper import Norm, Stepper, is_trained, lasting_tensors
from ._values import Group

Self = TypeVar("Self")

_MEANS_FALSE = "means_false"
"""In a pickle without this key, `stochastic_rounding=False` is only what the default once was."""


class FusedOptimizer(Stepper, internals.OptimizerProtocols, torch.optim.Optimizer):
    """The keyword options of every class.

    Args:
        maximize: climb the gradient.
        max_grad_norm: clip to this L2 norm over all groups, and skip a step whose norm is not
            finite. 0 or None is off.
        state_dtype: of the rule's state. None is the parameter's, or float32 for a float16
            parameter or one with a master or extra bits. int8 has a scale for each 128 elements.
        master_weights: keep and update a float32 copy of each 16-bit parameter.
        extra_weight_bits: 8 or 16 more bits beside each bfloat16 weight, in place of a master.
        stochastic_rounding: None and True round 16-bit weights and state at random, so that no
            update is too small to count. False rounds them to nearest.
        rounding_seed: chooses the random bits of all rounding. None takes one from the weights at
            the first step.
        keep_options: loading keeps the six options above, and converts the state.
        norm_group: a process group whose ranks step different parameters, as pipeline stages do.
            The clipping norm then spans them.
        cpu_offload: keep the state in the host's memory, and update it with the host's cores.
        swap_dir: keep the state in a file there, with the same results to the bit. The folder is
            made if missing, and may be shared. The space is taken at once, and given back by
            `close()`, by leaving a `with` block, or at exit.
        buffer_bytes: the most memory for state on its way to and from that file, and the most
            pinned memory for offloading.
        fused: False leaves unscaling and skipping to GradScaler, as torch's unfused optimizers do.
        foreach, capturable: as in torch's signature; they change nothing.
        differentiable: must be False.
    """

    _settings: ClassVar[tuple[str, ...]] = ("_keep_options", internals.SCALES_IN_STEP)
    """What a copy needs beside torch's three attributes. None of it is in a checkpoint."""
    _keep_options = False
    _close_file: Callable[[], Any] | None = None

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
        stochastic_rounding: bool | None = None,
        rounding_seed: int | None = None,
        keep_options: bool = False,
        norm_group: Any = None,
        cpu_offload: bool = False,
        swap_dir: PathArgument | None = None,
        buffer_bytes: int = 128 << 20,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        name = self._name
        if rounding_seed is None and (zero := internals.enclosing_zero()) is not None:
            # It overwrites our groups before each step, and saves its own in their place.
            rounding_seed = _seeds.of_weights([p for g in zero.param_groups for p in g["params"]])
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
        offloads = _options.switch(name, "cpu_offload", cpu_offload)
        if fused is not None and not fused:
            setattr(self, internals.SCALES_IN_STEP, False)
        self._keep_options = _options.switch(name, "keep_options", keep_options)
        self._norm_group = NormGroup.find(name, norm_group)
        self._begin(skipped=0)
        self._given_for_all.update(cpu_offload=cpu_offload, swap_dir=swap_dir, buffer_bytes=budget)
        self._given_for_all.update(keep_options=keep_options, norm_group=norm_group)
        super().__init__(params, defaults)
        self._check_first_groups()
        if folder is not None:
            self._open_file(Path(os.fsdecode(folder)).absolute(), budget, offloads)
        elif offloads:
            self._offload(budget)

    def __init_subclass__(cls) -> None:
        """Shows the options above in the signature of each class of ours that passes them on."""
        if FusedOptimizer in cls.__bases__:
            own = inspect.signature(cls.__init__)
            shared = inspect.signature(FusedOptimizer.__init__).parameters.values()
            more = [p for p in shared if p.kind is p.KEYWORD_ONLY and p.name not in own.parameters]
            whole = own.replace(parameters=[*own.parameters.values()][:-1] + more)
            cls.__init__.__signature__ = whole  # type: ignore[attr-defined]

    def close(self) -> None:
        """Free its buffers, and remove any file. An earlier `state_dict()` stays readable."""
        if self._close_file is None:
            self._store.close()
        else:
            self._close_file()
            self.state.clear()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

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

    def step_in_backward(self) -> contextlib.AbstractContextManager[None]:
        """A backward pass inside this block updates each parameter as its gradient arrives.

        The gradients are freed as it goes. Leaving the block ends the step: the result is that of
        `backward()`, `step()` and `zero_grad()`. It cannot clip, or take a GradScaler's loss.
        """
        return StepInBackward(self)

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
            param_group.update(self._normalized(param_group))
            self._admit(param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        self._graph_inputs.forget_set()
        self._prepare_reports()

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Each group's `state_dtype` is a name, such as "bfloat16", or None."""
        with self._lock:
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
            self._install(_checkpoint.read(self._name, saved, self))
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
        settings = {name: getattr(self, name) for name in self._settings}
        settings.update({"skipped": self._reports.skipped_so_far(), _MEANS_FALSE: True})
        if _options.max_grad_norm(self.param_groups[0]):  # a process group cannot be pickled
            settings["_norm_group"] = self._norm_group
        if self._close_file is not None:
            settings["swap"] = self._store.directory, self._store.budget, self._store.offloads
        elif self._store.offloads:
            settings["offload"] = self._store.budget
        return {**super().__getstate__(), **settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            {
                key: value
                for key, value in state.items()
                if key not in ("swap", "offload", "skipped", _MEANS_FALSE)
            }
        )
        if "_locks" not in vars(self):  # a copy; loading comes here too
            self._begin(state.get("skipped", 0))
            for options in [] if _MEANS_FALSE in state else [self.defaults, *self.param_groups]:
                options["stochastic_rounding"] = options["stochastic_rounding"] or None
        if "swap" in state:
            self._open_file(*state["swap"])
        elif "offload" in state:
            self._offload(state["offload"])
        self._prepare_reports()

    @lasting_tensors()
    def _begin(self, skipped: int) -> None:
        self._locks, self._store, self._lent_scales = {}, Store(), LentScales()
        self._packer, self._graph_inputs = Packer(self._family), GraphInputs(self)
        self._step_start = StepStart(self)
        self._given_for_all: dict[str, Any] = {}
        self._reports = Reports(self._name, self._family.takes_sums, skipped)
        if self._family.exchanges_shards:
            self._issue_token()

    def _issue_token(self) -> None:
        self._token, _ = _stored_step.links.issue(_stored_step.Link(weakref.proxy(self)))

    def _normalized(self, group: Group) -> Group:
        return _values.normalized(group, [*self.defaults, "betas", "extra_weight_bits"])

    def _admit(self, group: Group) -> None:
        """Raise unless the group that has just been added may stay."""
        _options.take_out_those_of_the_whole(self._name, group, self._given_for_all)
        _options.check_group(self._name, self._family, group, group["params"])
        _options.check_one_clipping_norm(self._name, self.param_groups)

    def _check_first_groups(self) -> None:
        """What can be judged only when the constructor has added them all."""

    def _wait_until_whole(self) -> None:
        self._expect_whole()

    def _settle(self) -> None:
        """Make the state fit the options and the weights as they are, or raise."""
        self._wait_until_whole()
        _pending_masters.renew(self._pending_bits or {}, self.state)
        self._convert_outdated_state()

    @lasting_tensors()
    def _offload(self, budget: int) -> None:
        self._store = HostStore(self._name, budget)
        self._issue_token()
        _states.adopt(self._store, self._family, self._groups_by_param(), self.state)

    @lasting_tensors()
    def _open_file(self, directory: Path, budget: int, offloads: bool = False) -> None:
        self._store = FileStore(self._name, directory, budget, offloads)
        link = _stored_step.Link(weakref.proxy(self), self._store.close)
        self._token, close = _stored_step.links.issue(link)
        self._close_file = weakref.finalize(self, close)
        groups = self._groups_by_param()
        needs = [
            Need(_shards.local(param), dtype)
            for param, group in groups.items()
            if is_trained(param)
            for dtype in _encoding.arrays(param, group, self._family).values()
        ]
        try:
            self._store.reserve(needs)
            _states.adopt(self._store, self._family, groups, self.state)
        except OSError:
            self._close_file()
            raise

    def _install(self, checkpoint: _checkpoint.Checkpoint) -> None:
        found = {param: state for states in checkpoint.states for param, state in states.items()}
        store = self._store.for_load(_states.arrays_in(found.values()), self.state)
        restored = _states.restore(store, self._family, checkpoint, self.state)
        late, bits = _late_weights.take_notes(restored), _pending_masters.take_bits(found, restored)
        state = defaultdict(dict, {**checkpoint.others, **restored})
        # In one assignment, so that Ctrl-C leaves the old state or the new.
        self.__setstate__({"state": state, "param_groups": checkpoint.groups, "_store": store})
        _late_weights.deliver(late)
        self._lent_scales.note_a_load()
        # For a model that is loaded after this.
        self._late, self._pending_bits = late, bits
        self._tidy()
