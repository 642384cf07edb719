from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

from torch import Tensor

from ._values import Group

def rules() -> list[tuple[Any, ...]]: ...
def optimizer_ops() -> list[tuple[str, str, int, str, dict[str, str]]]: ...
def ranges() -> dict[str, tuple[str, float, float, bool]]: ...
def register_kernel(op: str, dispatch_key: str, /) -> None: ...
def error_raiser() -> int: ...
def fail_at_exit() -> None: ...
def anonymous_file(name: str, /) -> int: ...

class Described:
    def __init__(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: str,
        layout: str,
        device_type: str,
        device_index: int,
        address: int,
        readable: bool,
        storage_bytes: int,
        storage_offset: int,
        /,
    ) -> None: ...

class DescribedCall:
    def __init__(self, op: str, values: list[object], labels: list[str], /) -> None:
        """Make an op's checks on its leading arguments, with a Described for each tensor.

        In messages, `labels` stand for the names of the op and of those arguments.
        """

class StoredAs:
    def __init__(
        self,
        codecs: Sequence[str],
        stochastic: bool,
        arrays: Sequence[tuple[str, Tensor, int, Sequence[int] | None]],
        outdated_keys: Sequence[str],
        /,
    ) -> None:
        """The weight's codec comes first, and the step count is the first array.

        An array has a key, a tensor of its dtype, a block, and any shape of its own.
        """

class Gatherer:
    def __init__(self, kernel: str, format_options: Sequence[str], /) -> None: ...
    def gather(
        self,
        groups: list[Group],
        state: Mapping[Tensor, Any],
        packs: list[Tensor],
        describe: Callable[[Group, int, int], tuple[StoredAs, int, int] | str],
        read_inputs: Callable[[Group], list[Any]] | None,
        chosen: Sequence[tuple[int, int, list[int]]] | None,
        with_grads: bool,
        /,
    ) -> tuple[Any, ...] | str | None:
        """`_packed_step_`'s params, grads, packs, layout, settings and hyperparameters. Then
        the parameters that are DTensors, and the number of each parameter's sharding.

        A string says why that op cannot take the step, and None that some state has yet to be
        made or converted. `describe(group, index, first_number)` is asked for a parameter's format,
        rounding key and sharding whenever that or one of the group's `format_options` has changed.
        `read_inputs` gives the hyperparameters that a group does not keep as the kernel declares.
        `chosen` limits the call to some groups, each with its number, that of its first parameter,
        and some indices, all in rising order.
        """

class CountMarks:
    def read_again(self) -> None: ...
    def renew(self, state: Any, compare_versions: bool, /) -> list[tuple[int, Any, float, int]]:
        """Note each step count, and list the last notes of those that may have been set back.

        A note has the parameter's id, the count, its value or else NaN, and its version.
        """

def advise_huge_pages(address: int, size: int, /) -> None: ...
def instruction_set() -> str: ...
def supported_instruction_sets() -> list[str]: ...
def use_instruction_set(name: str) -> None: ...
def swap_schemas() -> list[str]: ...

class HostBuffer:
    def __init__(self, size: int, /) -> None: ...

def new_locked_buffer(size: int, /) -> tuple[HostBuffer, int]: ...
def unlock_buffer(address: int, /) -> bool: ...
def in_locked_buffer(address: int, /) -> bool: ...

class IoSettings:
    def __init__(
        self,
        block_size: int,
        queue_depth: int,
        single_submit: bool,
        overlap_events: bool,
        threads: int,
        /,
    ) -> None: ...

class IoRequest: ...

class IoEngine:
    inherited: bool
    def __init__(self, settings: IoSettings, /) -> None: ...
    def submit(
        self,
        write: bool,
        address: int,
        size: int,
        owner: object,
        path: bytes,
        offset: int,
        validate: bool = False,
        urgent: bool = False,
        name: bytes = b"",
        descriptor: int = -1,
    ) -> IoRequest: ...
    def drain(self) -> None: ...
    def close(self) -> None: ...

def wait_for(requests: list[IoRequest], /) -> None: ...

class SwapQueue:
    engine: IoEngine
    used_bytes: int
    def __init__(self, settings: IoSettings, budget: int, /) -> None: ...
    def settle(self, request: IoRequest, /) -> None: ...
    def reserve(self, size: int, /) -> HostBuffer | None: ...
    def write_snapshot(self, snapshot: HostBuffer, path: bytes, offset: int, /) -> None: ...
    def prefetch(self, path: bytes, offset: int, size: int, /) -> None: ...
    def take(self, path: bytes, offset: int, size: int, /) -> tuple[HostBuffer, int] | None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...

class ZenFlowThreads:
    def __init__(self, op: str, cores: Sequence[int], /) -> None: ...

class ZenFlowInputs:
    def __init__(
        self,
        rule: str,
        values: Sequence[float],
        maximize: bool,
        grad_scale: float = 1.0,
        found_inf: float = 0.0,
        grad_norm: float = 0.0,
        max_grad_norm: float = 0.0,
    ) -> None: ...

def zenflow_announce(op: str, address: int, pid: int, /) -> None: ...
def zenflow_serve(
    op: str,
    address: int,
    threads: ZenFlowThreads,
    slots: Sequence[Sequence[tuple[DescribedCall, int]]],
    fixed_inputs: Mapping[str, float],
    /,
) -> None: ...
def zenflow_fail(op: str, address: int, reason: str, /) -> None: ...
def zenflow_control_size() -> int: ...
def zenflow_initialize(op: str, address: int, groups: int, /) -> None: ...
def zenflow_submit_lists(
    address: int, slot: int, step: SupportsFloat, *lists: Sequence[SupportsFloat]
) -> None: ...
def zenflow_submit(
    op: str, address: int, slot: int, groups: Sequence[ZenFlowInputs], /
) -> None: ...
def zenflow_wait(op: str, address: int, timeout_s: float, /) -> bool: ...
def zenflow_request_exit(op: str, address: int, /) -> None: ...
def zenflow_counts(op: str, address: int, /) -> tuple[int, int, bool]: ...
