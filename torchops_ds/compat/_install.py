"""Puts our modules into DeepSpeed. Every name of its internals that we rely on is in this file."""

import functools
import importlib
import inspect
import re
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import _C

_OLDEST_TESTED, _NEWEST_TESTED = "0.19.8", "0.20.3"

_BUILDER_PACKAGE = "deepspeed.ops.op_builder"
_BUILDER_BASE = f"{_BUILDER_PACKAGE}.builder:OpBuilder"
_ALL_OPS = f"{_BUILDER_PACKAGE}.all_ops:ALL_OPS"
# Left to be imported later, this would take its builder from where the stock one is defined.
_PIN_MEMORY_BUILDER = "deepspeed.ops.pin_memory:PinMemoryBuilder"
_GET_ACCELERATOR = "deepspeed.accelerator:get_accelerator"
_PREBUILT_OPS = "deepspeed.git_version_info:installed_ops"
_SHM_COLLECTIVE = "deepspeed_shm_comm"

# The main functions of the processes that DeepSpeed spawns, which start without our modules.
_ZENFLOW_MAIN = "deepspeed.runtime.zenflow.zenflow_utils:zenflow_optimizer_process"
_SPAWNED = (
    _ZENFLOW_MAIN,
    "deepspeed.runtime.superoffload.superoffload_utils:superoffload_optimizer_worker",
    "deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine:init_decoupled_checkpoint",
)

_lock = threading.RLock()
_stock_mains: dict[str, Callable[..., Any]] = {}


def install() -> None:
    """Make DeepSpeed use this package's op modules instead of compiling its own.

    Call it before `deepspeed.initialize`, in every rank. It imports DeepSpeed if need be, and may
    be called again. It raises RuntimeError, and changes nothing, if this DeepSpeed is built in a
    way that it does not know.
    """
    with _lock:
        if _stock_mains:
            return
        version = importlib.import_module("deepspeed").__version__
        _check_internals(version)
        if not _release(_OLDEST_TESTED) <= _release(version) <= _release(_NEWEST_TESTED):
            warnings.warn(f"{_tested()}, and this is {version}", stacklevel=2)

        from ._builders import BUILDERS

        accelerator = _find(_GET_ACCELERATOR)()
        _rebind_names(BUILDERS)
        _wrap_accelerator(accelerator, BUILDERS)
        _mark_compatible(BUILDERS)
        _skip_shm_collective(accelerator)
        for path in _SPAWNED:
            _stock_mains[path] = _find(path)
            module, _, name = path.partition(":")
            setattr(sys.modules[module], name, functools.partial(_spawned_main, path))


def _tested() -> str:
    return f"torchops_ds is tested with DeepSpeed {_OLDEST_TESTED} and {_NEWEST_TESTED}"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _find(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def _check_internals(version: str) -> None:
    def unrecognised(missing: str) -> RuntimeError:
        return RuntimeError(
            f"install: DeepSpeed {version} is not recognised: it has no {missing}. {_tested()}."
        )

    def require(path: str) -> Any:
        try:
            return _find(path)
        except (ImportError, AttributeError) as error:
            raise unrecognised(path.replace(":", ".")) from error

    for path in (_BUILDER_BASE, _ALL_OPS, _PIN_MEMORY_BUILDER, _PREBUILT_OPS, *_SPAWNED):
        require(path)

    from ._builders import BUILDERS

    for name in BUILDERS:
        require(f"{_BUILDER_PACKAGE}:{name}")
    for method in ("get_op_builder", "create_op_builder"):
        if not hasattr(require(_GET_ACCELERATOR)(), method):
            raise unrecognised(f"{method} on its accelerator")
    if not {"ctrl", "ready"} <= set(inspect.signature(_find(_ZENFLOW_MAIN)).parameters):
        raise unrecognised("arguments ctrl and ready for ZenFlow's process")


def _rebind_names(builders: dict[str, Any]) -> None:
    """Modules bind builder classes by name on import: DeepSpeed's, and the user's too."""
    for module_name, module in list(sys.modules.items()):
        # Where the stock builders are defined they stay, as GDSBuilder needs them.
        if not isinstance(module, ModuleType) or module_name.startswith(f"{_BUILDER_PACKAGE}."):
            continue
        names = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
        for name in names.keys() & builders.keys():
            stock = names[name]
            origin = stock.__module__ if isinstance(stock, type) else ""
            # An accelerator gives None for an op that it lacks.
            if origin.startswith((_BUILDER_PACKAGE, "op_builder.")) or (
                module_name.partition(".")[0] == "deepspeed"
            ):
                names[name] = builders[name]


def _wrap_accelerator(accelerator: Any, builders: dict[str, Any]) -> None:
    get, create = accelerator.get_op_builder, accelerator.create_op_builder

    def get_op_builder(class_name: str) -> Any:
        return builders[class_name] if class_name in builders else get(class_name)

    def create_op_builder(class_name: str) -> Any:
        return builders[class_name]() if class_name in builders else create(class_name)

    accelerator.get_op_builder, accelerator.create_op_builder = get_op_builder, create_op_builder


def _mark_compatible(builders: dict[str, Any]) -> None:
    ours = {builder.NAME: builder() for builder in builders.values()}
    _find(_ALL_OPS).update(ours)
    # The table is made from ALL_OPS on first use. Asking for it here would start CUDA.
    vars(sys.modules["deepspeed.ops"]).get("__compatible_ops__", {}).update(
        dict.fromkeys(ours, True)
    )


def _skip_shm_collective(accelerator: Any) -> None:
    """On the CPU every job would compile this op, which only inference uses. gloo stands in."""
    builder = accelerator.create_op_builder("ShareMemCommBuilder")
    if getattr(builder, "NAME", None) == _SHM_COLLECTIVE and not _find(_PREBUILT_OPS).get(
        _SHM_COLLECTIVE
    ):
        _find("deepspeed.ops:__compatible_ops__")[_SHM_COLLECTIVE] = False


def _spawned_main(path: str, *args: Any, **kwargs: Any) -> Any:
    install()
    main = _stock_mains[path]
    try:
        return main(*args, **kwargs)
    except BaseException as error:
        if path == _ZENFLOW_MAIN:
            # The trainer would wait ten minutes for `ready`, and never learn the reason.
            given = inspect.signature(main).bind(*args, **kwargs).arguments
            _C.zenflow_fail("zenflow_optimizer_process", given["ctrl"].data_ptr(), repr(error))
            given["ready"].set()
        raise
