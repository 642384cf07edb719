"""Chooses the seed of a group's random bits, and gives each parameter its sequence of them.

Note [Seeds come from the weights]
The bits depend on the seed and on the step count. With a fixed seed, an optimizer that is built
anew would draw the same bits again, and the same weights would be rounded up every time. Torch's
generator is no help, as ranks seed it differently and replicas would drift apart. So a seed of
None becomes a digest of the weights at the first step: they have moved since the last optimizer
was built, and replicas have the same.

The digest does not depend on how DTensors are sharded. Plain tensors in a job of several ranks may
be replicated or not, each in its own way, so there each gets a sequence from its own values. The
group then keeps them all in one string, as torch.distributed.checkpoint takes a list apart.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _shards
from .._checks import refuse
from .._tensors import PLAIN_TYPES, row_major_blocks
from .._torch.callers import is_within_distributed_checkpoint
from .._torch.dispatcher import unintercepted
from .._torch.tensors import is_flattened_by_fsdp1
from .._values import Group, plain
from . import precision

Seed = int | str | None

_SEQUENCES = 2**31
_EACH, _DIGITS = "each:", 8
_ONE_FOR_EACH = re.compile(_EACH + "([0-7][0-9a-f]{7})+")
_RUN_ON_A_CPU, _RUN_ELSEWHERE = 1 << 18, 1 << 21


def check(owner: str, seed: Any) -> None:
    if seed is None or isinstance(seed, int) or isinstance(plain(seed), int):
        return
    if not (isinstance(seed, str) and _ONE_FOR_EACH.fullmatch(seed)):
        refuse(owner, "rounding_seed", "an int or None", repr(seed))


def sequence_of(seed: Seed, index: int, number: int) -> int:
    """The sequence of the parameter that has `index` in its group, and `number` in all groups."""
    if isinstance(seed, str):
        first = len(_EACH) + index * _DIGITS % (len(seed) - len(_EACH))
        return int(seed[first : first + _DIGITS], 16)
    return (int(seed or 0) * 1_000_003 + number) % _SEQUENCES


def rounding_key(seed: Seed, index: int, number: int, param: torch.Tensor) -> int:
    """As the ops take it: the parameter's sequence, and where this rank's shard starts in that."""
    return sequence_of(seed, index, number) * 2**32 + _shards.first_position(param) % 2**32


def all_keys(groups: Sequence[Group]) -> torch.Tensor:
    """Every parameter's rounding key, by its number."""
    places = ((group, *each) for group in groups for each in enumerate(group["params"]))
    keys = [
        rounding_key(group["rounding_seed"], index, number, param)
        for number, (group, index, param) in enumerate(places)
    ]
    return torch.tensor(keys, dtype=torch.int64, device="cpu")


def following(group: Group, set_back: Collection[int]) -> Seed:
    """The group's seed once the counts of the parameters with these ids have been set back."""
    seed, params = group["rounding_seed"], group["params"]
    if seed is None or not set_back or not any(id(param) in set_back for param in params):
        return seed
    if not isinstance(seed, str):
        return _next(int(seed))
    # The others keep their sequences, as one of them may be tied to a weight of another stage.
    sequences = [(sequence_of(seed, i, 0), id(param) in set_back) for i, param in enumerate(params)]
    return _one_for_each(_next(sequence) if moves else sequence for sequence, moves in sequences)


def _next(number: int) -> int:
    """A linear congruential step, which comes to every value before it returns to one."""
    return (number * 1_103_515_245 + 12_345) % _SEQUENCES


def _one_for_each(sequences: Iterable[int]) -> str:
    return _EACH + "".join(f"{sequence:0{_DIGITS}x}" for sequence in sequences)


def assign(groups: Sequence[Group], seeds: Sequence[Seed]) -> None:
    for group, seed in zip(groups, seeds, strict=True):
        group["rounding_seed"] = seed


def choose_missing(groups: Sequence[Group], on_host: bool) -> None:
    """Give a seed to each group that has none."""
    lacking = [group for group in groups if group["rounding_seed"] is None]
    # The step with which a checkpoint makes state may come before the weights are loaded.
    if lacking and not is_within_distributed_checkpoint():
        assign(lacking, from_weights(lacking, groups, on_host))


def from_weights(some: Sequence[Group], groups: Sequence[Group], on_host: bool) -> list[Seed]:
    """A seed for some of the groups. `on_host` keeps temporaries off the device."""
    params = [param for group in some for param in group["params"]]
    draws = any(precision.draws(group, {p.dtype for p in group["params"]}) for group in some)
    # FSDP1 saves one rank's groups for all, and does not say which ranks could sum a digest.
    if not draws or any(map(is_flattened_by_fsdp1, params)):
        return [0] * len(some)
    has_other_ranks = _shards.is_distributed() and dist.get_world_size() > 1
    with unintercepted():
        digests = {param: _digest(param, on_host) for param in params}
        shared = _shared_seeds(digests) if has_other_ranks else _one_seed(digests)
    sizes = itertools.accumulate((len(group["params"]) for group in groups), initial=0)
    firsts = dict(zip(map(id, groups), sizes, strict=False))
    return [_seed_of_group(each["params"], firsts[id(each)], digests, shared) for each in some]


def of_weights(params: Sequence[torch.Tensor]) -> int:
    """One seed for them all, from what this rank has of them."""
    return sum(_digest(param, on_host=False) for param in params) % _SEQUENCES


def _one_seed(digests: dict[torch.Tensor, int]) -> dict[torch.Tensor, int]:
    return dict.fromkeys(digests, sum(digests.values()) % _SEQUENCES)


def _shared_seeds(digests: dict[torch.Tensor, int]) -> dict[torch.Tensor, int]:
    """The seeds of the DTensors. Those of one mesh have the same, on all of its ranks."""
    meshes: dict[Any, dict[tuple[bool, ...], list[torch.Tensor]]] = {}
    for param in filter(_shards.is_sharded, digests):
        sharding = _shards.Sharding(param)
        meshes.setdefault(sharding.mesh, {}).setdefault(tuple(sharding.split), []).append(param)
    seeds = {}
    for kinds in meshes.values():
        total = 0
        for alike in kinds.values():
            here = torch.tensor(sum(digests[param] for param in alike) % _SEQUENCES, device="cpu")
            total += int(_shards.Sharding(alike[0]).sum_over_shards(here))
        seeds.update({param: total % _SEQUENCES for alike in kinds.values() for param in alike})
    return seeds


def _seed_of_group(
    params: Sequence[torch.Tensor],
    first: int,
    digests: dict[torch.Tensor, int],
    shared: dict[torch.Tensor, int],
) -> Seed:
    seeds = {shared.get(param) for param in params}
    if len(seeds) <= 1 and None not in seeds:
        return next(iter(seeds), 0)
    # A weight that is tied across pipeline stages has another number on each, so that stays out.
    sequences = [
        sequence_of(shared[param], index, first + index) if param in shared else digests[param]
        for index, param in enumerate(params)
    ]
    return _one_for_each(sequences)


def _digest(param: torch.Tensor, on_host: bool) -> int:
    is_frozen = not param.requires_grad and param.grad is None
    return 0 if is_frozen else digest_of_values(param, on_host)


@torch.no_grad()
def digest_of_values(param: torch.Tensor, on_host: bool) -> int:
    """The sum of the squares of its 16-bit words. In a plain sum, ups and downs would cancel."""
    weight = _shards.local(param)
    if not _has_values(weight):
        return 0
    device = torch.device("cpu") if on_host else weight.device
    total = torch.zeros((), dtype=torch.int32, device=device)  # it wraps around, which does no harm
    run = _RUN_ON_A_CPU if device.type == "cpu" else _RUN_ELSEWHERE
    for block in row_major_blocks(weight.shape, run):
        words = weight.detach()[block].to(device).contiguous().view(-1).view(torch.int16).int()
        total += words.mul_(words).sum(dtype=torch.int32)
    return int(total) % _SEQUENCES


def _has_values(weight: torch.Tensor) -> bool:
    """Whether its elements can be read now. If not, it is fake, or the step refuses it."""
    if type(weight) not in PLAIN_TYPES or weight.layout != torch.strided:
        return False
    if weight.is_meta or weight.itemsize < 2 or not weight.numel():
        return False
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    steps = zip(weight.shape, weight.stride(), strict=True)
    last = int(weight.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    return last * weight.itemsize < weight.untyped_storage().nbytes()
