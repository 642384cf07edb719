"""What every optimizer offers: its options, a step, reports, and saving and loading."""

import contextlib
import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .._checkpoint import float32_weights, migrations, save
from .._checkpoint.versions import FORMAT_VERSION
from .._checks import NARROW_DTYPES, refuse, switch
from .._gradients import left_over
from .._rules import options
from .._rules.bucket import Controls
from .._rules.rule_sets import RuleSet
from .._state import seeds
from .._step import storage, upkeep
from .._step.clipping import NormGroup
from .._step.context import Context
from .._step.execute import Executor, Norm
from .._step.explanation import Explanation, explain
from .._step.graph_ops import Link, tokens
from .._step.in_backward import StepInBackward
from .._step.tracing import Tracer
from .._stores.ring import SMALLEST_BUDGET
from .._stores.threads import host_threads
from .._tensors import lasting_tensors
from .._torch import optimizers as protocols
from .._torch.callers import enclosing_zero_redundancy_optimizer, is_accelerate_placing_state
from .._torch.compiler import never_traced
from .._torch.dispatcher import is_intercepted
from .._values import Group, from_text, from_texts
from ..swap._arguments import PathArgument, encoded_path, whole_number

Self = TypeVar("Self")


def _taking_text(constructor: Callable[..., None]) -> Any:
    @functools.wraps(constructor)
    def taking_text(self: "FusedOptimizer", *arguments: Any, **keywords: Any) -> None:
        keywords = from_texts(keywords, self.textual_arguments)
        constructor(self, *arguments[:1], *map(from_text, arguments[1:]), **keywords)

    return taking_text


class FusedOptimizer(protocols.OptimizerProtocols, torch.optim.Optimizer):
    """The base of every class here, which all take these keywords.

    Args:
        maximize: climb the gradient.
        max_grad_norm: clip to this L2 norm over all groups, and skip a step whose norm is not
            finite. 0 or None is off.
        state_dtype: of the rule's state. None is the parameter's, or float32 for a float16
            parameter or one with a master or extra bits. int8 has a scale for each 128 elements.
        master_weights: keep and update a float32 copy of each 16-bit parameter.
        extra_weight_bits: 8 or 16 more bits beside each bfloat16 weight, in place of a master.
        stochastic_rounding: None and True round 16-bit weights and state at random, so that no
            update is too small to count. False rounds them to nearest. True is refused where
            masters or extra bits leave nothing to round.
        rounding_seed: chooses the random bits of all rounding. None takes one from the weights at
            the first step.
        keep_options: loading keeps the six options above, and converts the state.
        norm_group: a process group whose ranks step different parameters, as pipeline stages do.
            The clipping norm then spans them.
        cpu_offload: keep the state in the host's memory, and update it with the host's cores.
        offload_gradients: with `cpu_offload`, move each gradient to the host as backward produces
            it, and accumulate it there in float32. `.grad` holds a stand-in that acts like it.
        swap_dir: keep the state in a file there, with the same results to the bit. The folder is
            made if missing, and may be shared. The space is taken at once, and given back by
            `close()`, by leaving a `with` block, or at exit.
        buffer_bytes: the most memory for state on its way to and from that file, and the most
            pinned memory for offloading.
        fused: False leaves unscaling and skipping to GradScaler, as torch's unfused optimizers do.
        foreach, capturable: as in torch's signature; they change nothing.
        differentiable: must be False.
    """

    textual_arguments: ClassVar[frozenset[str]] = frozenset({"params", "swap_dir", "norm_group"})
    """Any other argument may come as a string that spells a number or a switch."""
    _rule_set: ClassVar[type[RuleSet]]
    _settings: ClassVar[tuple[str, ...]] = ()
    """The attributes of a subclass that a copy needs. None of them is in a checkpoint."""
    _keys_of_groups: ClassVar[tuple[str, ...]] = ()
    """Options that a group may have, though the defaults do not."""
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
        offload_gradients: bool = False,
        swap_dir: PathArgument | None = None,
        buffer_bytes: int = options.BUFFER_BYTES,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **unknown: Any,
    ) -> None:
        self._begin(skipped=0)
        name = self._context.name
        if unknown:
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        if rounding_seed is None and (zero := enclosing_zero_redundancy_optimizer()) is not None:
            # It overwrites our groups before each step, and saves its own in their place.
            rounding_seed = seeds.of_weights([p for g in zero.param_groups for p in g["params"]])
        defaults.update(maximize=maximize, max_grad_norm=max_grad_norm, state_dtype=state_dtype)
        defaults.update(master_weights=master_weights, stochastic_rounding=stochastic_rounding)
        defaults.update(rounding_seed=rounding_seed, format_version=FORMAT_VERSION)
        if extra_weight_bits:  # a group key that is always there would keep old checkpoints out
            defaults.update(extra_weight_bits=extra_weight_bits)
        defaults = options.normalized(defaults, defaults)
        options.check_group(name, self._context.rules, defaults, [])
        torchs = dict(fused=fused, foreach=foreach, capturable=capturable)
        for keyword, value in {**torchs, "differentiable": differentiable}.items():
            if value is not None and switch(name, keyword, value) and keyword not in torchs:
                refuse(name, keyword, "False (the step has no derivative)", value)
        budget = whole_number(name, "buffer_bytes", buffer_bytes, SMALLEST_BUDGET)
        folder = None if swap_dir is None else encoded_path(name, "swap_dir", swap_dir)
        offloads = switch(name, "cpu_offload", cpu_offload)
        if switch(name, "offload_gradients", offload_gradients) and not offloads:
            expected = (
                "cpu_offload=True beside it (the host's cores update where the gradients are)"
            )
            refuse(name, "offload_gradients", expected, "cpu_offload=False")
        if fused is not None and not fused:
            setattr(self, protocols.SCALES_IN_STEP, False)
        self._keep_options = switch(name, "keep_options", keep_options)
        self._context.norm_group = NormGroup.find(name, norm_group)
        self._given_for_all.update(cpu_offload=cpu_offload, swap_dir=swap_dir, buffer_bytes=budget)
        self._given_for_all.update(keep_options=keep_options, norm_group=norm_group)
        self._given_for_all.update(offload_gradients=offload_gradients, **torchs)
        super().__init__(params, defaults)
        self._check_first_groups()
        if folder is not None or offloads:
            directory = None if folder is None else Path(os.fsdecode(folder)).absolute()
            self._move_state(directory, budget, offloads)
        if offload_gradients:
            storage.offload_gradients(self._context)

    def __init_subclass__(cls) -> None:
        """Our classes take strings, and their signatures show the options that they pass on."""
        if cls.__module__.startswith("torchops_ds.") and "__init__" in vars(cls):
            cls.__init__ = _taking_text(cls.__init__)  # type: ignore[method-assign]
        if FusedOptimizer in cls.__bases__:
            own = inspect.signature(cls.__init__)
            shared = inspect.signature(FusedOptimizer.__init__).parameters.values()
            more = [p for p in shared if p.kind is p.KEYWORD_ONLY and p.name not in own.parameters]
            whole = own.replace(parameters=[*own.parameters.values()][:-1] + more)
            cls.__init__.__signature__ = whole  # type: ignore[attr-defined]

    @protocols.keep_schedulers_from_wrapping
    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: Norm = None
    ) -> Any:
        """Update every parameter that has a gradient. If it refuses, no weight or moment changes.

        Args:
            closure: computes the gradients, as for torch's optimizers. Its result is returned.
            grad_norm: the norm of the unscaled gradients, if you have it already. Clipping then
                goes by that, and the optimizer takes no norm itself.

        >>> p = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = FusedSGD([p], lr=0.1, max_grad_norm=1.0)
        >>> p.sum().backward()
        >>> optimizer.step(grad_norm=2.0)
        >>> p.detach()
        tensor([0.9500, 0.9500])
        """
        loss, context = None, self._context
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        context.belong_to(self)
        if context.is_in_backward:
            raise RuntimeError(
                f"{context.name}.step: expected no call inside step_in_backward(), "
                "which steps itself"
            )
        if context.gradient_offload is not None:
            self._step_with_host_gradients(grad_norm)
        elif torch.compiler.is_compiling():
            self._tracer.step(self._loss_scaling(), grad_norm)
        else:
            with context.lock:
                (self._tracer if is_intercepted() else self._executor).step(
                    self._loss_scaling(), grad_norm
                )
        return loss

    def step_in_backward(self) -> contextlib.AbstractContextManager[None]:
        """A block in which a backward pass updates each parameter as its gradient arrives.

        The gradients are freed as it goes. Leaving the block ends the step, with the result of
        `backward()` and `step()`. Reading or editing a `.grad` then raises, until `zero_grad()` or
        the next pass. To clip, or to use a GradScaler, see `offload_gradients`.

        >>> p = torch.nn.Parameter(torch.ones(2))
        >>> with FusedSGD([p], lr=0.1).step_in_backward():
        ...     p.sum().backward()
        >>> p.detach()
        tensor([0.9000, 0.9000])
        """
        return StepInBackward(self, self._executor)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients, as torch's optimizers do.

        Args:
            set_to_none: False fills them with zeros. The default is the class's `set_grad_none`.

        >>> p = torch.nn.Parameter(torch.ones(2))
        >>> p.sum().backward()
        >>> FusedSGD([p]).zero_grad(set_to_none=False)
        >>> p.grad
        tensor([0., 0.])
        """
        if set_to_none is None:
            set_to_none = self.param_groups[0].get("set_grad_none", True)
        if not torch.compiler.is_compiling():
            upkeep.follow_gradients(self._context)
            left_over.forget(param for group in self.param_groups for param in group["params"])
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:  # torch's method would break the graph
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.zero_()

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, as to torch's optimizers. A group that is refused is not added.

        Args:
            param_group: a dict with "params", and any options that differ from the constructor's.

        >>> optimizer = FusedAdamW([torch.ones(2)])
        >>> optimizer.add_param_group({"params": [torch.ones(3)], "state_dtype": "int8"})
        >>> [group["state_dtype"] for group in optimizer.param_groups]
        [None, torch.int8]
        """
        known = {*self.defaults, "betas", "extra_weight_bits", *self._keys_of_groups}
        for key in known.intersection(param_group) if isinstance(param_group, dict) else ():
            if key not in self.textual_arguments:
                param_group[key] = from_text(param_group[key])
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        super().add_param_group(param_group)
        try:
            param_group.update(self._normalized(param_group))
            self._admit(param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        upkeep.note_groups(self._context, [param_group])

    @property
    def last_grad_norm(self) -> torch.Tensor | None:
        """The norm of the last step's gradients, unscaled and before clipping.

        A 0-dim tensor on the parameters' device, NaN before the first step. None unless
        `max_grad_norm` is set; `max_grad_norm=math.inf` measures without clipping.

        >>> p = torch.nn.Parameter(torch.ones(4))
        >>> optimizer = FusedSGD([p], max_grad_norm=1.0)
        >>> p.sum().backward()
        >>> optimizer.step()
        >>> optimizer.last_grad_norm
        tensor(2.)
        """
        clips = self.param_groups[0]["max_grad_norm"]
        return self._context.reports.grad_norm.clone() if clips else None

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps an overflow, or a norm that was not finite, has skipped.

        A 0-dim int64 tensor on the parameters' device. It is not part of a checkpoint.

        >>> p = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = FusedSGD([p], max_grad_norm=1.0)
        >>> (p / 0).sum().backward()
        >>> optimizer.step()
        >>> optimizer.skipped_steps
        tensor(1)
        """
        return self._context.reports.skipped.clone()

    def explain(self, *, in_backward: bool | None = None) -> Explanation:
        """Say where the bytes lie, which kernels run, and which options have no effect.

        It works before the first step, and changes nothing. Print the result to read it.

        Args:
            in_backward: count for `step_in_backward()`, which frees the gradients. None says so
                once such a block has been used.

        >>> p = torch.nn.Parameter(torch.ones(256, 256, dtype=torch.bfloat16))
        >>> explanation = FusedAdamW([p], state_dtype=torch.int8, extra_weight_bits=8).explain()
        >>> round(explanation.device_bytes, 2), explanation.host_bytes, explanation.kernels
        (7.02, 0, 'native')
        """
        context = self._context
        context.belong_to(self)
        in_backward = context.has_stepped_in_backward if in_backward is None else in_backward
        return explain(context, self._executor.packer, self._given_for_all, in_backward)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in tensors and plain values. As in torch, the tensors are live.

        >>> optimizer = FusedAdamW([torch.ones(2)], state_dtype=torch.int8)
        >>> optimizer.state_dict()["param_groups"][0]["state_dtype"]
        'int8'
        """
        context = self._context

        def make_storable(_: Any, saved: dict[str, Any]) -> None:
            groups, on_host = storage.groups_to_save(context), context.store.on_host
            save.make_storable(saved, groups, context.rules, context.copied_scales, on_host)

        self._settle()
        with self.register_state_dict_post_hook(make_storable, prepend=True):
            saved = super().state_dict()
        if is_accelerate_placing_state() and storage.is_in_place(context):  # it moves only dicts
            saved["state"] = types.MappingProxyType(saved["state"])
        return saved

    @never_traced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. One that does not fit raises, and changes nothing.

        Its options replace the constructor's, but for those that `keep_options` keeps. Its state is
        copied, and converted to what the options call for.

        Args:
            state_dict: of this class, of torch's or DeepSpeed's for the same rule, or of the
                `AdamW8bit` of bitsandbytes or torchao.

        >>> p = torch.ones(2)
        >>> optimizer = FusedAdamW([p])
        >>> optimizer.load_state_dict(torch.optim.AdamW([p], lr=0.5).state_dict())
        >>> optimizer.param_groups[0]["lr"]
        0.5
        """
        # Not torch's method, which narrows all state to the parameter's dtype.
        if not isinstance(state_dict, Mapping):
            refuse(self._context.name, "state_dict", "a dict", type(state_dict).__name__)
        is_marked = type(state_dict.get("state")) is types.MappingProxyType
        if is_marked and is_accelerate_placing_state():
            return  # our own state, which a load would hold twice
        saved, (before, after) = dict(state_dict), protocols.load_hooks(self)
        for hook in before:
            saved = changed if (changed := hook(self, saved)) is not None else saved
        with self._context.lock, lasting_tensors():
            self._context.belong_to(self)
            groups = [*map(self._normalized, self._groups_for(saved))]
            storage.load_checkpoint(self, self._context, saved, groups, self._keep_options)
        for hook in after:
            hook(self)

    def set_master_weights(
        self, model: torch.nn.Module, weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Copy float32 weights into the masters, or into the weights and their extra bits.

        Args:
            model: the model, already cast to 16 bits. Its parameters become the rounded values.
            weights: its `state_dict` from before the cast. Only the parameters' entries are read.

        >>> model = torch.nn.Linear(2, 2)
        >>> weights = model.state_dict()
        >>> optimizer = FusedAdamW(model.bfloat16().parameters(), extra_weight_bits=16)
        >>> optimizer.set_master_weights(model, weights)
        >>> optimizer.fp32_state_dict(model)["weight"].equal(weights["weight"])
        True
        """
        context, owner = self._context, f"{self._context.name}.set_master_weights"
        with context.lock, lasting_tensors():
            self._settle()
            values = float32_weights.checked_weights(
                owner, model, weights, context.groups_by_param()
            )
            # For all: torch.distributed.checkpoint takes any state for the whole.
            upkeep.create_state(context, context.trained())
            for param, value in values.items():
                float32_weights.set_weight(param, self.state.get(param, {}), value)
            upkeep.restart_from_weights(context, values)

    def fp32_state_dict(self, model: torch.nn.Module, *, on_cpu: bool = False) -> dict[str, Any]:
        """The model's `state_dict` in float32, with the masters or extra bits in its weights.

        Args:
            model: the model whose parameters this optimizer has.
            on_cpu: give whole tensors on the CPU, which takes little of the device's memory. For a
                sharded model, all ranks must then call this.

        >>> model = torch.nn.Linear(2, 2).bfloat16()
        >>> FusedAdamW(model.parameters()).fp32_state_dict(model)["weight"].dtype
        torch.float32
        """
        context, owner = self._context, f"{self._context.name}.fp32_state_dict"
        with context.lock, torch.no_grad():
            self._settle()

            def value_of(param: torch.Tensor) -> torch.Tensor | None:
                state = self.state.get(param, {})
                return (
                    float32_weights.widened(param, state) if param.dtype in NARROW_DTYPES else None
                )

            params = context.groups_by_param()
            return float32_weights.float32_entries(owner, model, params, value_of, on_cpu)

    def close(self) -> None:
        """Free the buffers, and remove any file. An earlier `state_dict()` stays readable.

        Leaving a `with` block does the same.

        >>> FusedAdamW([torch.ones(2)], cpu_offload=True).close()
        """
        if self._context.gradient_offload is not None:
            self._context.gradient_offload.close()
        if self._close_file is None:
            self._context.store.close()
        else:
            self._close_file()
            self.state.clear()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        names = ("_keep_options", protocols.SCALES_IN_STEP, *self._settings)
        settings = {name: getattr(self, name) for name in names} | migrations.MARKS_OF_A_PICKLE
        return {**super().__getstate__(), **settings, **storage.to_pickle(self._context)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ours = (*storage.PICKLED, *migrations.MARKS_OF_A_PICKLE)
        super().__setstate__({key: value for key, value in state.items() if key not in ours})
        if "_context" not in vars(self):  # a copy; loading comes here too
            self._begin(state.get("skipped", 0))
            self._context.norm_group = state.get("_norm_group")
            migrations.upgrade_pickled_groups(state, [self.defaults, *self.param_groups])
        if "swap" in state or "offload" in state:
            self._move_state(*state.get("swap") or (None, state["offload"], True))
        if "offload_gradients" in state:
            storage.offload_gradients(self._context)
        upkeep.note_groups(self._context, self.param_groups)
        self._context.counts.look(self.param_groups, self.state, has_changed=True)

    def _begin(self, skipped: int) -> None:
        self._context = Context(self, self._rule_set(), skipped)
        self._executor = Executor(self._context)
        self._tracer = Tracer(self._executor)
        self._given_for_all: dict[str, Any] = {}

    @never_traced  # no graph can take the stand-ins
    def _step_with_host_gradients(self, grad_norm: Norm) -> None:
        with self._context.lock, host_threads():
            self._executor.step(self._loss_scaling(), grad_norm)

    def _loss_scaling(self) -> Controls:
        """What a GradScaler has set for this step. Its flag is the int 0 if it saw no gradient."""
        given: Any = {name: getattr(self, name, None) for name in protocols.SCALER_ATTRIBUTES}
        is_absent = {name: x is None or (type(x) is int and x == 0) for name, x in given.items()}
        return {name: x for name, x in given.items() if not is_absent[name]}  # type: ignore[return-value]

    def _normalized(self, group: Group) -> Group:
        return options.normalized(group, [*self.defaults, "betas", "extra_weight_bits"])

    def _admit(self, group: Group) -> None:
        """Raise unless the group that has just been added may stay."""
        name = self._context.name
        options.pop_optimizer_level_options(name, group, self._given_for_all)
        options.check_group(name, self._context.rules, group, group["params"])
        options.check_one_clipping_norm(name, self.param_groups)
        self._context.rules.check_all(name, self.param_groups)

    def _check_first_groups(self) -> None:
        """Judge what can be judged only when the constructor has added all its groups."""

    def _settle(self) -> None:
        """Make the state fit to be read, or raise."""
        with self._context.lock:
            self._context.belong_to(self)
            upkeep.settle_state(self._context)

    def _move_state(self, directory: Path | None, budget: int, offloads: bool) -> None:
        storage.move_to(self._context, directory, budget, offloads)
        if directory is not None:
            link = Link(weakref.proxy(self._executor), self._context.store.close)
            self._tracer.token, close = tokens.issue(link)
            self._close_file = weakref.finalize(self, close)

    def _groups_for(self, saved: dict[str, Any]) -> list[Group]:
        """Those that a checkpoint is to be loaded into."""
        return self.param_groups
