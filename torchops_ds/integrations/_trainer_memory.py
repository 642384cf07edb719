"""Keeps the Trainer's stack from spending the bytes that our options are meant to save.

TRL loads a model in float32, Accelerate casts it up for FSDP2, DDP keeps each gradient twice, and
FSDP2 keeps whole gradients while the Trainer accumulates.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import _shards
from .._checks import refuse
from ..optim import AdamW8bit
from ._ddp_buckets import Buckets
from ._trainer_arguments import OWNER
from ._weights_on_host import pin_shards


def _is_mostly_float32(model: torch.nn.Module) -> bool:
    """Adapters and norms may be, beside a model in 16 bits."""
    sizes = [(param.numel(), param.dtype) for param in model.parameters()]
    return 2 * sum(n for n, dtype in sizes if dtype == torch.float32) > sum(n for n, _ in sizes)


def _must_stay_wide(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """What the model asks for, and the weights that an op takes beside float32 statistics."""
    asked = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, module in model.named_modules():
        if hasattr(module, "running_mean") or any(word in name.split(".") for word in asked):
            yield from module.parameters(recurse=False)


class MemorySaver:
    def __init__(self, trainer: Any, cls: type, options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._has_extra_bits = bool(options.get("extra_weight_bits"))
        self._has_low_bits = self._has_extra_bits or bool(options.get("master_weights"))
        names = ("state_dtype", "cpu_offload", "swap_dir")
        asks = any(options.get(name) for name in names) or issubclass(cls, AdamW8bit)
        self._is_short_of_memory = asks or self._has_low_bits
        self._optimizer: Any = None
        self._before_the_cast: dict[int, torch.Tensor | None] = {}
        """By the id of a parameter, and once it has an optimizer by its number there."""
        self._buckets: Buckets | None = None

    def cast(self, model: torch.nn.Module, trained: list[torch.Tensor]) -> None:
        """To bfloat16, one weight at a time. Rank 0 keeps the float32 values on the host."""
        trainer, plugin = self._trainer, self._fsdp_plugin()
        if not (self._has_extra_bits and trainer.args.bf16) or (plugin and plugin.fsdp_version < 2):
            return
        is_wide, ids = _is_mostly_float32(model), set(map(id, trained))
        if hasattr(model, "peft_config"):  # adapters are small, and peft wants them in float32
            stay = ids | {*map(id, _must_stay_wide(model))}
        else:  # FSDP2 wants one dtype for what it trains, and computes in bfloat16 anyway
            stay, is_wide = (
                (set(), True) if plugin else ({*map(id, _must_stay_wide(model))}, is_wide)
            )
        for param in self._castable(model, stay) if is_wide else ():
            if id(param) in ids:
                has_values = trainer.is_world_process_zero()
                self._before_the_cast[id(param)] = param.detach().cpu() if has_values else None
            param.data = param.data.bfloat16()
        # A reference model must compute as the trained one does, or DPO would start off.
        if is_wide and isinstance(other := getattr(trainer, "ref_model", None), torch.nn.Module):
            for param in self._castable(other, {*map(id, _must_stay_wide(other))}):
                param.data = param.data.bfloat16()

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, by_id = optimizer, self._before_the_cast
        numbered = enumerate(map(id, self._params()))
        self._before_the_cast = {number: by_id[key] for number, key in numbered if key in by_id}
        if self._fsdp_plugin() is None:
            self._set_extra_bits()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Around the call in which Accelerate wraps or shards the model."""
        trainer, plugin = self._trainer, self._fsdp_plugin()
        accelerator = trainer.accelerator
        if self._has_extra_bits and _is_mostly_float32(trainer.model):
            expected = (
                "a model in bfloat16, or bf16=True to have it cast (for a float32 run, leave out "
                "extra_weight_bits)"
            )
            refuse(OWNER, "extra_weight_bits", expected, "a model in float32")
        if self._is_short_of_memory:
            self._sync_each_batch(True)  # under DDP, until the buckets are known
            if accelerator.ddp_handler is not None:
                accelerator.ddp_handler.gradient_as_bucket_view = True
        policy = getattr(plugin, "cpu_offload", None)
        with contextlib.ExitStack() as stack:
            if pins := getattr(policy, "pin_memory", False):
                self._sync_each_batch(True)
                stack.enter_context(_changed(policy, "pin_memory", False))
            dtypes = {param.dtype for param in self._params()}
            if plugin is not None and self._has_low_bits and dtypes == {torch.bfloat16}:
                stack.enter_context(_changed(accelerator.state, "_mixed_precision", "no"))
            yield
        if pins:
            pin_shards(trainer.model)
        self._set_extra_bits()
        self._optimizer.zero_grad()  # so that its hooks find the sharded parameters

    def watch(self, prepared: Any) -> None:
        """`prepared` is what Accelerate has returned."""
        accumulates = (
            self._is_short_of_memory and self._trainer.args.gradient_accumulation_steps > 1
        )
        for each in prepared if isinstance(prepared, tuple) and accumulates else ():
            if isinstance(wrapper := getattr(each, "_orig_mod", each), DistributedDataParallel):
                self._buckets = Buckets(wrapper)

    def after_step(self) -> None:
        if self._buckets is not None:
            self._buckets.after_step()
            self._sync_each_batch(False)

    def _fsdp_plugin(self) -> Any:
        return (
            self._trainer.accelerator.state.fsdp_plugin if self._trainer.is_fsdp_enabled else None
        )

    def _params(self) -> list[Any]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _sync_each_batch(self, is_needed: bool) -> None:
        asked = self._trainer.args.accelerator_config.gradient_accumulation_kwargs or {}
        settings = self._trainer.accelerator.gradient_state.plugin_kwargs
        settings["sync_each_batch"] = is_needed or asked.get("sync_each_batch", False)

    @staticmethod
    def _castable(model: torch.nn.Module, stay: set[int]) -> list[torch.nn.Parameter]:
        wide = [p for p in model.parameters() if p.dtype == torch.float32 and id(p) not in stay]
        return [param for param in wide if type(param) is torch.nn.Parameter]

    def _set_extra_bits(self) -> None:
        """From rank 0's values, as DDP and FSDP2 take the weights from there."""
        params, args, values = self._params(), self._trainer.args, {}
        for number in sorted(self._before_the_cast):
            param, whole = params[number], self._before_the_cast.pop(number)
            if args.world_size > 1:
                whole = torch.empty(param.shape, dtype=torch.float32) if whole is None else whole
                dist.broadcast(whole := whole.to(args.device).contiguous(), src=0)
            assert whole is not None
            values[number] = _shards.split_where_it_is(param, whole.cpu())
        if values:
            holder = torch.nn.ParameterDict({str(number): params[number] for number in values})
            self._optimizer.set_master_weights(holder, {str(k): v for k, v in values.items()})


@contextlib.contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
