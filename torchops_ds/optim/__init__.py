"""`torch.optim.Optimizer` classes whose step is one fused op for each parameter group."""

from ._classes import *  # noqa: F403
from ._classes import __all__ as __all__
