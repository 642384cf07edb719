"""What an optimizer will do with its options: its bytes, its kernels and its route."""

import collections
import dataclasses
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .. import _library, _shards
from .._checks import NARROW_DTYPES, dtype_text
from .._rules import options
from .._state import precision
from .._state.entries import STEP
from .._state.specs import format_of
from .._stores.file import FileStore
from .._tensors import HOST
from .._values import Group
from .context import Context
from .packed import Packer

_PLACES = ("device", "host", "disk")


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain()` returns. Print it to read it.

    The bytes are for each element of the optimizer's parameters that this rank has. They count the
    weights, the gradients and the state, and neither activations nor fixed states.
    """

    device_bytes: float
    host_bytes: float
    disk_bytes: float
    kernels: str
    """"native", "portable" or "a vendor's"; several, if the devices differ."""
    route: str
    reason: str
    """Why the step takes no faster route."""
    without_effect: Mapping[str, str]
    """The options that change nothing here, each with why."""
    title: str = dataclasses.field(repr=False)
    parts: Mapping[tuple[str, str], float] = dataclasses.field(repr=False)
    """The bytes by what they hold and by their place."""

    def __str__(self) -> str:
        totals = (self.device_bytes, self.host_bytes, self.disk_bytes)
        names = dict.fromkeys(name for name, _ in self.parts)
        rows = {name: [self.parts.get((name, place), 0) for place in _PLACES] for name in names}
        lines = [self.title, f"  {'bytes a parameter':18}" + "".join(f"{p:>8}" for p in _PLACES)]
        for name, row in {**rows, "in all": totals}.items():
            lines.append(f"  {name:18}" + "".join(f"{value:8.2f}" for value in row))
        lines += [f"  kernels: {self.kernels}", f"  route: {self.route}, as {self.reason}"]
        lines += [f"  {name} has no effect, as {why}" for name, why in self.without_effect.items()]
        return "\n".join(lines)


def explain(
    context: Context, packer: Packer, given: Mapping[str, Any], in_backward: bool
) -> Explanation:
    """`given` has the options that the constructor got for the whole optimizer."""
    every = context.groups_by_param().items()
    members = {param: group for param, group in every if not torch.nn.parameter.is_lazy(param)}
    reduced, sizes = _reduced_by_ddp(), collections.Counter[tuple[str, str]]()
    for param, group in members.items():
        for name, place, size in _sizes(context, param, group, reduced, in_backward):
            sizes[name, place] += size
    count = sum(_shards.local(param).numel() for param in members)
    parts = {key: size / max(count, 1) for key, size in sizes.items()}
    device, host, disk = (sum(v for (_, at), v in parts.items() if at == each) for each in _PLACES)
    trained = {param: group for param, group in members.items() if param.requires_grad}
    reason = packer.foresee(list(trained))
    route = ("buckets", reason) if reason else ("packed", "one native call can take all groups")
    dtypes = ", ".join(sorted({dtype_text(param.dtype) for param in members}))
    return Explanation(
        *(device, host, disk, _kernels(context, trained), *route),
        without_effect=dict(_without_effect(context, trained, given, reduced)),
        title=f"{context.name}: {count:,} parameters in {dtypes}"
        + " on this rank" * any(map(_shards.is_sharded, members)),
        parts=parts,
    )


def _reduced_by_ddp() -> dict[int, bool]:
    """By the id of each parameter that DDP has, whether its gradient lies in the bucket itself.

    Nothing leads from a parameter to its wrapper.
    """
    objects = gc.get_objects() if _shards.is_distributed() else []
    wrappers = [each for each in objects if issubclass(type(each), DistributedDataParallel)]
    return {
        id(param): wrapper.gradient_as_bucket_view
        for wrapper in wrappers
        if hasattr(wrapper, "reducer")
        for param in wrapper.parameters()
    }


def _sizes(
    context: Context, param: Any, group: Group, reduced: Mapping[int, bool], in_backward: bool
) -> Iterator[tuple[str, str, int]]:
    """What a parameter needs, where, and its bytes."""
    store, local = context.store, _shards.local(param)
    home = "host" if _shards.are_on_the_host(param) else "device"
    yield "weights", home, local.nbytes
    if not param.requires_grad:
        return
    gradient = local.numel() * (param.grad_dtype or param.dtype).itemsize
    must_wait = _shards.is_distributed() and not _shards.is_sharded(param)
    if id(param) in reduced:
        yield "gradients", home, gradient
        if not reduced[id(param)]:
            yield "DDP's buckets", home, gradient
    elif context.gradient_offload is not None:
        yield "gradients", "host", local.numel() * max(param.itemsize, 4)
    else:
        yield "gradients", home, gradient * (must_wait or not in_backward)
    if store.copies_of_the_weights:
        yield "the worker's copies", "host", local.nbytes * store.copies_of_the_weights
    in_a_file = isinstance(store, FileStore)
    memory = "host" if store.offloads or (store.on_host and not in_a_file) else home
    format = format_of(context.rules.rule_for(group, param).states, group, param.dtype)
    for array in (STEP, *format.arrays):
        shape = array.shape_beside(local.shape if array.shape is None else param.shape)
        place = "disk" if in_a_file and not array.is_small() else memory
        yield "state", place, shape.numel() * array.dtype.itemsize


def _kernels(context: Context, trained: Mapping[torch.Tensor, Group]) -> str:
    store, found = context.store, set()
    is_the_hosts = store.offloads or store.copies_of_the_weights
    every = ((context.rules.rule_for(g, p), p.device) for p, g in trained.items())
    for rule, device in {(x.name, device): (x, device) for x, device in every}.values():
        where = HOST if is_the_hosts and not rule.has_matrices else device
        kinds = {context.kinds.of(op, where.type) for op in ("fused_step_", rule.kernel.op) if op}
        found |= (
            {_library.PORTABLE} if not rule.is_traceable else kinds & {_library.VENDORS} or kinds
        )
    return " and ".join(sorted(found)) or "none"


def _without_effect(
    context: Context,
    trained: Mapping[torch.Tensor, Group],
    given: Mapping[str, Any],
    reduced: Mapping[int, bool],
) -> Iterator[tuple[str, str]]:
    def is_idle(option: str, acts_on: Any) -> bool:
        """Whether some groups set it, and it acts on none of their parameters."""
        asked = [(param, group) for param, group in trained.items() if group.get(option)]
        return bool(asked) and not any(acts_on(*each) for each in asked)

    def has_codable_state(param: torch.Tensor, group: Group) -> bool:
        wanted = precision.state_dtype(group, param.dtype)
        return any(
            (codec := spec.codec_for(group, param.dtype)) is spec.codecs[wanted]
            and codec.arrays[0].shape is None
            for spec in context.rules.rule_for(group, param).states
        )

    for option in ("extra_weight_bits", "master_weights"):
        if is_idle(option, lambda param, _: param.dtype in NARROW_DTYPES):
            yield option, "no parameter that it is set for has 16 bits"
    if is_idle("state_dtype", has_codable_state):
        yield "state_dtype", "the rule keeps no state that it applies to"
    if is_idle("stochastic_rounding", lambda p, group: precision.rounded_dtypes(group, [p.dtype])):
        yield "stochastic_rounding", "no weight or state has 16 bits"
    draws = any(precision.draws(group, [param.dtype]) for param, group in trained.items())
    if context.defaults.get("rounding_seed") is not None and not draws:
        yield "rounding_seed", "nothing is rounded at random"
    if trained and all(_shards.local(param).is_cpu for param in trained):
        for option in filter(given.get, ("cpu_offload", "offload_gradients")):
            yield option, "the parameters lie on the host already"
    if given.get("offload_gradients") and any(id(param) in reduced for param in trained):
        yield "offload_gradients", "DDP holds the gradients (shard with fully_shard instead)"
    if given.get("norm_group") is not None and not options.max_grad_norm(context.groups[0]):
        yield "norm_group", "max_grad_norm is off"
    if given.get("buffer_bytes") not in (None, options.BUFFER_BYTES) and not context.store.on_host:
        yield "buffer_bytes", "neither cpu_offload nor swap_dir is set"
    if given.get("foreach"):
        yield "foreach", "every step is fused anyway"
    if given.get("capturable"):
        held = "cannot hold a step on the host" if context.store.on_host else "needs no option"
        yield "capturable", f"a CUDA graph {held}"
