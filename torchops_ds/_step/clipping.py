"""The global gradient norm, over all groups, devices and ranks."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import _shards
from .._checks import Range, check_number, refuse
from .._rules.bucket import Bucket, alike, as_scalar
from .._torch import callers
from .._torch.dispatcher import is_traced

_NORM = Range("a number >= 0, inf or NaN", 0, math.inf, takes_nan=True)


def global_grad_norm(buckets: Sequence[Bucket], grad_scale: torch.Tensor | None) -> torch.Tensor:
    places = [
        (here[0].place.sharding, [each.grad for bucket in here for each in bucket.members])
        for here in alike(buckets, by_rule=False)
    ]
    return norm_over_places(places, grad_scale, are_on_one_device=False)


def norm_over_places(
    places: Sequence[tuple[_shards.Sharding | None, list[torch.Tensor]]],
    grad_scale: torch.Tensor | None,
    are_on_one_device: bool = True,
) -> torch.Tensor:
    """The norm of the unscaled gradients. One op and one sum over ranks for each place."""
    norms = []
    for sharding, grads in places:
        # Offloaded gradients are on the host, and one that the user has assigned may not be.
        shares = [grads]
        if not are_on_one_device:
            shares = [[x for x in grads if x.is_cpu], [x for x in grads if not x.is_cpu]]
        norm = _joined([_norm_of(share, grad_scale) for share in shares if share])
        if sharding is not None:
            norm = sharding.sum_over_shards(norm.square()).sqrt()
        norms.append(norm)
    if not norms:
        return torch.zeros((), dtype=torch.float32, device="cpu")
    return _joined(norms)


def _norm_of(grads: list[torch.Tensor], grad_scale: torch.Tensor | None) -> torch.Tensor:
    scale = None if grad_scale is None else as_scalar(grad_scale, grads[0].device)
    return torch.ops.deepspeed.grad_norm.default(grads, grad_scale=scale)


def _joined(norms: list[torch.Tensor]) -> torch.Tensor:
    if len(norms) == 1:
        return norms[0]
    return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))


def given_norm(owner: str, norm: float | torch.Tensor, max_grad_norm: float) -> torch.Tensor:
    """The caller's norm, checked."""
    if not max_grad_norm:
        refuse(owner, "max_grad_norm", "a number > 0 beside grad_norm", max_grad_norm)
    if not is_traced():
        check_number(owner, "grad_norm", norm, _NORM)
    if not isinstance(norm, torch.Tensor):
        return torch.ones((), dtype=torch.float64, device="cpu") * float(norm)
    # clip_grad_norm_ gives a DTensor for DTensors.
    whole = _shards.gathered(norm)
    # Where the check above could not look, a negative norm must skip the step, not reverse it.
    return whole.where(whole >= 0, math.nan).reshape(())


class NormGroup:
    """Ranks that each step another part of the model, and so must add up their norms."""

    def __init__(self, owner: str, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            refuse(owner, "norm_group", "a ProcessGroup that this rank is in, or None", repr(group))
        self.group = group
        # From the group alone: a rank without parameters must choose like the others.
        pairs = [pair.split(":") for pair in dist.get_backend_config(group).split(",")]
        self.device_type = next((device for device, name in pairs if name != "gloo"), "cpu")

    def __deepcopy__(self, memo: object) -> "NormGroup":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an optimizer that clips across ranks cannot be pickled; save its state_dict"
        )

    @staticmethod
    def find(owner: str, group: Any) -> "NormGroup | None":
        """ZeroRedundancyOptimizer gives each rank's optimizer a part, and does not tell it."""
        if group is None and (zero := callers.enclosing_zero_redundancy_optimizer()) is not None:
            group = zero.process_group
        return None if group is None else NormGroup(owner, group)

    def combine(self, norm: torch.Tensor) -> torch.Tensor:
        wide = norm.to(self._device_for(norm), torch.float64)
        return self.sum(wide.square()).sqrt().to(norm)

    def sum(self, own: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling() and callers.is_within_distributed_checkpoint():
            return own  # this step only makes state, and the other ranks may not take it
        total = own.to(self._device_for(own), copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(own.device)

    def _device_for(self, tensor: torch.Tensor) -> torch.device | str:
        return tensor.device if tensor.device.type == self.device_type else self.device_type
