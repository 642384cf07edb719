"""A parameter's state in a store on the host, which a framework cannot move to the device."""

from typing import Any

import torch

from .. import _shards


class HostState(dict[str, Any]):
    """Lightning assigns each tensor's copy on the device as it resumes, whatever the optimizer.

    Here that copy is dropped at once, so the device never holds more than one.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not (local := _shards.local(value)).is_cpu:
            old = _shards.local(self.get(key))
            if isinstance(old, torch.Tensor) and old.is_cpu:
                new = local.cpu()
                if new.dtype == old.dtype and new.equal(old):
                    return
                value = _shards.spread_like(value, new)
        super().__setitem__(key, value)
