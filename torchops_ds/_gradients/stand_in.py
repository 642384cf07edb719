"""What both stand-ins do alike."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .._tensors import PLAIN_TYPES
from .._torch.dispatcher import map_tensors
from .._torch.tensors import empty_subclass, forbid_data_pointer

Self = TypeVar("Self", bound="StandIn")


class StandIn(Tensor):
    """Its ops go to Python, and any code that asks for its memory gets an error.

    It can also become real again: it then hands every op on to a tensor that has memory.
    """

    no_memory: ClassVar[str]
    """The message of that error."""
    backing: list[Tensor]
    """Empty, or that tensor. A stand-in and its views have the same list."""

    @classmethod
    def shaped(cls: type[Self], like: Tensor, dtype: torch.dtype, device: torch.device) -> Self:
        stand_in = empty_subclass(cls, like, dtype, device)
        forbid_data_pointer(stand_in, cls.no_memory)
        return stand_in

    def unwrapped(self) -> Tensor:
        """The real tensor that it hands its ops on to, or else itself."""
        if not self.backing:
            return self
        return self.backing[0].as_strided(self.shape, self.stride(), self.storage_offset())

    def readable(self) -> Tensor:
        """A plain tensor with its values. What is written there may not reach the gradient."""
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        """Torch's setter would give it memory that no op looks at."""
        if not isinstance(value, StandIn):
            if type(value) not in PLAIN_TYPES or value.layout is not torch.strided:
                raise TypeError(f"a gradient's data: expected a plain dense tensor, got {value!r}")
            plain, value = value.detach(), self.shaped(value, value.dtype, value.device)
            value.backing = [plain]
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.__class__, self.__dict__ = type(value), {**vars(value)}

    def share_memory_(self) -> Tensor:  # type: ignore[override]
        """`Module.share_memory` asks for it. Only a real gradient has memory to share."""
        for tensor in self.backing:
            tensor.share_memory_()
        return self

    # These would look at its memory without any op.
    def tolist(self) -> Any:
        return self.readable().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.readable().numpy(force=force)
        array.flags.writeable = bool(self.backing)  # else no edit would reach the gradient
        return array

    def __format__(self, format_spec: str) -> str:
        return format(self.readable(), format_spec) if format_spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.readable().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.readable().clone()

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        return self._with_memory().__dlpack__(*arguments, **options)

    def data_ptr(self) -> int:
        return self._with_memory().data_ptr()

    def untyped_storage(self) -> Any:
        """The compiler looks at its size. Its contents raise."""
        if self.backing:
            return self.backing[0].untyped_storage()
        storage: Any = super().untyped_storage()
        storage.is_shared = bool  # torch's method would abort the process as it raises
        return storage

    def _with_memory(self) -> Tensor:
        if not self.backing:
            raise RuntimeError(self.no_memory)
        return self.unwrapped()


def stand_ins_in(args: Any, kwargs: dict[str, Any]) -> Iterator[StandIn]:
    """Those among an op's arguments."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, StandIn):
            yield value
        elif isinstance(value, list | tuple):
            yield from stand_ins_in(value, {})


def call_on_real(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the op again, with the real tensor in the place of each stand-in that has one."""
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], StandIn):
        raise RuntimeError(args[0].no_memory)  # it would keep its old shape
    args, kwargs = map_tensors(StandIn, StandIn.unwrapped, (args, kwargs))
    return op(*args, **kwargs)
