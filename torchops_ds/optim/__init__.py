"""`torch.optim.Optimizer` classes whose step is usually one fused op for all groups."""

import sys

from . import _classes
from ._classes import *  # noqa: F403
from ._classes import __all__ as __all__

# Where pickles of whole optimizers from the first release look for their classes.
for _name in ("_adam", "_lamb", "_lion", "_swapped_adam"):
    sys.modules[f"{__name__}.{_name}"] = _classes
