"""Op builders that give DeepSpeed our modules. Importing this file imports DeepSpeed."""

import importlib
from types import ModuleType
from typing import ClassVar

from deepspeed.ops.op_builder.builder import OpBuilder


class _Prebuilt(OpBuilder):
    NAME: ClassVar[str]

    def __init__(self) -> None:
        super().__init__(name=self.NAME)

    def absolute_name(self) -> str:
        return f"{__package__}.{self.NAME}"

    def sources(self) -> list[str]:
        return []

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        return importlib.import_module(self.absolute_name())


_MODULES = {
    "CPUAdamBuilder": "cpu_adam",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLionBuilder": "fused_lion",
    "FusedLambBuilder": "fused_lamb",
    "AsyncIOBuilder": "async_io",
    "PinMemoryBuilder": "pin_memory",
}
BUILDERS = {
    name: type(name, (_Prebuilt,), {"NAME": module, "__module__": __name__})
    for name, module in _MODULES.items()
}
globals().update(BUILDERS)  # where pickle looks for them
