"""The ways to store a state. A StateCodec in any file here is a choice of `state_dtype`."""

import importlib
import pkgutil

from .base import Array, Codec, StateCodec  # noqa: F401
from .codes import Codes  # noqa: F401
from .fine_codes import FineCodes  # noqa: F401
from .floats import Floats  # noqa: F401
from .imported import Imported  # noqa: F401
from .low_bits import EXTRA_BITS, LOW_BITS_BY_NAME, MASTER, ExtraBits, LowBits  # noqa: F401
from .samples import Samples  # noqa: F401

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
