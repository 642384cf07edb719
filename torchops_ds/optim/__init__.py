"""`torch.optim.Optimizer` classes whose step is usually one fused op for all groups."""

from .._checkpoint.migrations import alias_first_modules as _alias_first_modules
from . import _classes
from ._classes import *  # noqa: F403
from ._classes import __all__ as __all__

_alias_first_modules(_classes)
