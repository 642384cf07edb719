"""The ways to store a buffer. Importing a StateCodec here makes it a choice of `state_dtype`."""

from .base import Array, Codec, StateCodec  # noqa: F401
from .codes import Codes  # noqa: F401
from .fine_codes import FineCodes  # noqa: F401
from .floats import Floats  # noqa: F401
from .imported import Imported  # noqa: F401
from .low_bits import EXTRA_BITS, MASTER, ExtraBits, LowBits  # noqa: F401
