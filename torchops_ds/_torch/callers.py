"""Looks up the call stack, for the parts of torch and of Accelerate that tell an optimizer nothing.

Each function says why there is no other way. They know their callers by public names alone.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_STATE_DICT_MODULE = "torch.distributed.checkpoint.state_dict"


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _frames_beside(public: Any) -> Iterator[FrameType]:
    """Those that run code of the module which defines this class or function."""
    return (frame for frame in _frames() if frame.f_globals.get("__name__") == public.__module__)


def enclosing_zero_redundancy_optimizer() -> Any:
    """The ZeroRedundancyOptimizer that is now building its optimizer, if one is.

    It hands that optimizer one rank's share of the parameters, and not its process group.
    """
    kind = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    if kind is None:
        return None
    owners = (frame.f_locals.get("self") for frame in _frames_beside(kind))
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def is_within_distributed_checkpoint() -> bool:
    """Whether `get_state_dict`, `set_state_dict` or one of their relatives is the caller.

    They call the plain `state_dict()`, though what they get may be cut among other ranks. And to
    make state they call the plain `step()`, with gradients of 0, on some ranks only.
    """
    module = sys.modules.get(_STATE_DICT_MODULE)
    return module is not None and any(_frames_beside(module.get_state_dict))


def options_of_set_state_dict() -> Any:
    """The StateDictOptions of the `set_state_dict` that is the caller. None if none is.

    It lays the checkpoint over our own `state_dict()`, and drops the keys that it does not find.
    """
    if (module := sys.modules.get(_STATE_DICT_MODULE)) is None:
        return None
    setters = (module.set_state_dict, module.set_optimizer_state_dict)
    for frame in _frames_beside(module.set_state_dict):
        if any(frame.f_code.co_name == setter.__name__ for setter in setters):
            return frame.f_locals["options"] or module.StateDictOptions()
    return None


def is_accelerate_placing_state() -> bool:
    """Whether `accelerator.prepare` is the caller.

    It copies the whole `state_dict()` to the device and loads it again, wherever the state belongs.
    """
    kind = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    return kind is not None and any(f.f_code.co_name == "__init__" for f in _frames_beside(kind))
