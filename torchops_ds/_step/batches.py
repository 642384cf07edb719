"""Sorts an optimizer's parameters into batches, and finds their state. Dynamo traces this code."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _shards
from .._checks import NARROW_DTYPES, refusing_as
from .._gradients.on_host import host_values
from .._rules import batch as batch_module
from .._rules import kernels, options
from .._rules.batch import Batch, Controls, Place, as_scalar, by_place
from .._rules.rule import Rule
from .._state import precision, seeds
from .._state.buffers import is_outdated
from .._tensors import PLAIN_TYPES
from .._torch.dispatcher import below_inplace_or_view
from .._values import Group
from .context import Chosen, Context

_AS_OPS_TAKE: dict[str, Any] = {"flag": bool, "number": float, "verbatim": lambda value: value}


def split_by_place(
    params: Sequence[torch.Tensor], indices: list[int]
) -> list[tuple[Place, list[int]]]:
    chosen = [params[index] for index in indices]
    plain = {type(param) for param in chosen} <= {*PLAIN_TYPES}
    if plain and (
        all([param.is_cpu for param in chosen]) or len({param.device for param in chosen}) == 1
    ):
        return [(Place(chosen[0]), indices)] if chosen else []
    return by_place([Place(param) for param in chosen], indices)


def collect(context: Context, chosen: Chosen, firsts: Any, with_grads: bool = True) -> list[Batch]:
    """A batch for each group, place and rule, still without state. See options.first_numbers."""
    rules, groups, batches = context.rules, context.groups, []
    for number, indices in chosen:
        group, params = groups[number], groups[number]["params"]
        for place, here in split_by_place(params, list(indices)):
            if torch.compiler.is_compiling() and place.device.type == batch_module.GRAPHED_DEVICE:
                # No op checks the numbers that are put on the device.
                options.guard_hyperparameters(context.name, rules, group)
            if (rule := rules.rule_of_group(group)) is not None:
                shares = [(rule, here)]
            else:
                names = [rules.rule_for(group, params[index]).name for index in here]
                pairs = list(zip(here, names, strict=True))
                shares = [(r, [i for i, name in pairs if name == r.name]) for r in rules.rules]
            for rule, members in shares:
                if members:
                    batch = _batch(rule, group, place, [params[i] for i in members], with_grads)
                    if context.gradient_offload is not None:
                        batch.grads = [*map(host_values, batch.grads)]
                    batch.group_number, batch.indices = number, members
                    batch.numbers = [firsts[number] + index for index in members]
                    batches.append(batch)
    return batches


def _batch(
    rule: Rule, group: Group, place: Place, whole_params: list[Any], with_grads: bool
) -> Batch:
    batch = Batch(rule, place, whole_params)
    batch.params = place.local(whole_params)
    if with_grads and place.sharding is None:
        batch.grads = [param.grad for param in whole_params]
    elif with_grads:
        batch.grads = _shards.local_grads(whole_params)
    batch.inputs["maximize"] = bool(group["maximize"])
    for declared in rule.inputs:
        value, kind = declared.read(group), declared.kind
        is_scalar = kind == "scalar"
        batch.inputs[declared.name] = (
            as_scalar(value, place.device) if is_scalar else _AS_OPS_TAKE[kind](value)
        )
    return batch


def attach_state(
    context: Context, batches: list[Batch], group_seeds: Sequence[seeds.Seed] | None = None
) -> None:
    """Give each batch its state. What is missing or outdated is made first."""
    for batch in batches:
        group = context.groups[batch.group_number]
        seed = group["rounding_seed"] if group_seeds is None else group_seeds[batch.group_number]
        if not _find_state(batch, group, context.state, seed):
            context.create_state([(each.group_number, each.indices) for each in batches])
            _find_state(batch, group, context.state, seed)


def _find_state(batch: Batch, group: Group, states: Any, seed: seeds.Seed) -> bool:
    """Returns False, and leaves the batch incomplete, unless all is there in the right codecs."""
    entries, dtypes = [states[p] for p in batch.whole_params], [p.dtype for p in batch.whole_params]
    buffers, low_bits = batch.rule.buffers, precision.low_bits_codec(group)
    # Of a codec, only the dtypes depend on the parameter.
    batch.codecs = {buffer.name: buffer.codec_for(group, dtypes[0]) for buffer in buffers}
    specs = [array for codec in batch.codecs.values() for array in codec.arrays]
    found = {key: [e.get(key) for e in entries] for key in ["step", *[a.key for a in specs]]}
    needed = [tensor for tensors in found.values() for tensor in tensors]
    if low_bits is not None:
        pairs = list(zip(entries, dtypes, strict=True))
        each = [e.get(low_bits.key) if dtype in NARROW_DTYPES else None for e, dtype in pairs]
        needed += [x for x, dtype in zip(each, dtypes, strict=True) if dtype in NARROW_DTYPES]
        batch.low_bits = batch.place.local(each)
    if any([tensor is None for tensor in needed]):
        return False

    # Counts and dtypes first, which spares the usual step a look at every key.
    is_usual = sum([len(entry) for entry in entries]) == len(needed)
    for buffer in buffers:
        wanted = {dtype: buffer.codec_for(group, dtype).arrays[0].dtype for dtype in set(dtypes)}
        stored = [array.dtype for array in found[batch.codecs[buffer.name].key]]
        is_usual = is_usual and stored == [wanted[dtype] for dtype in dtypes]
    if not is_usual and any(
        [is_outdated(e, buffers, group, dtype) for e, dtype in zip(entries, dtypes, strict=True)]
    ):
        return False

    batch.steps, batch.block = found["step"], max([1, *[array.block for array in specs]])
    batch.arrays = {
        a.key: found[a.key] if a.is_small() else batch.place.local(found[a.key]) for a in specs
    }
    rounded = precision.rounded_dtypes(group, set(dtypes))
    batch.stochastic = precision.is_stochastic(group)
    batch.needs_private_op = precision.is_encoded(group) or torch.float16 in rounded
    if rounded or batch.needs_private_op:
        sharded = batch.place.sharding is not None
        batch.rounding_keys = [
            seeds.rounding_key(
                seeds.stream_of(seed, index, number), _shards.first_position(p) if sharded else 0
            )
            for index, number, p in zip(
                batch.indices, batch.numbers, batch.whole_params, strict=True
            )
        ]
    return True


def check(context: Context, batches: Sequence[Batch], controls: Controls, first: int = 0) -> None:
    """Raise what the ops of the batches from `first` on would, before any has changed a tensor."""
    on_host = context.store.on_host
    if len(batches) <= first:
        return
    if torch.compiler.is_compiling():
        # Adding this 0 makes every op of the graph wait for the checks.
        gate = torch.zeros((), dtype=torch.float32, device=batches[0].inputs["lr"].device)
        for batch in batches[first:]:
            kernels.check(batch, controls, gate, on_host)
        for batch in batches:
            batch.inputs["lr"] = batch.inputs["lr"] + as_scalar(gate, batch.place.device)
        return
    with below_inplace_or_view():
        for batch in batches[first:]:
            with refusing_as(f"{context.name}: param_groups[{batch.group_number}]"):
                kernels.check(batch, controls, batch.inputs["lr"], on_host)


def expect_apart(owner: str, params: Sequence[torch.Tensor]) -> None:
    """Raise if two of them share memory, in whichever groups they are."""
    for place, indices in split_by_place(params, list(range(len(params)))):
        with refusing_as(owner), below_inplace_or_view():
            here = place.local([params[index] for index in indices])
            torch.ops.deepspeed._check_step_.default(torch.empty(0), 0, here)
