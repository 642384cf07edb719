"""A token is a tensor that stands for a Python object in an op's arguments."""

import secrets
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import torch

from .._checks import refuse
from ._exit import failing_the_process


class _Closable(Protocol):
    def close(self) -> None: ...


Resource = TypeVar("Resource", bound=_Closable)


class Tokens(Generic[Resource]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._resources: dict[int, Resource] = {}

    def issue(self, resource: Resource) -> tuple[torch.Tensor, Callable[[], None]]:
        """A token for `resource`, and a function that closes both.

        That also happens when the token is collected, and when the interpreter exits.
        """
        # Not torch's generator: the id must neither repeat after a seed nor move the user's stream.
        value = secrets.randbits(63)
        with torch.inference_mode(False):
            token = torch.tensor([value], dtype=torch.int64, device="cpu")
        self._resources[value] = resource
        finalizer = weakref.finalize(token, self._close, value)

        def close() -> None:
            finalizer.detach()
            self._resources.pop(value, None)
            resource.close()

        return token, close

    def resolve(self, op: str, token: torch.Tensor) -> Resource:
        value = int(token.item())
        resource = self._resources.get(value)
        if resource is None:
            refuse(
                op,
                "token",
                f"the token of an open {self._kind}",
                f"a closed or foreign one ({value})",
            )
        return resource

    def _close(self, value: int) -> None:
        if (resource := self._resources.pop(value, None)) is not None:
            with failing_the_process():
                resource.close()
