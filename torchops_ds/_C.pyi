from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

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

_Named = tuple[str, Described]

def check_call(op: str, values: list[Any], /) -> None: ...
def check_slot(op: str, operands: Sequence[_Named], copy: tuple[str, Any], /) -> None: ...

class Gradients:
    NEEDED: Gradients
    """Parameters without one are left out."""
    MAY_LACK: Gradients
    """Those are listed, but take no step."""
    IGNORED: Gradients
    """Every parameter counts as stepped, for a check ahead of backward."""

class Gatherer:
    def __init__(self, rule: int, format_options: Sequence[str], /) -> None: ...
    def gather(
        self,
        groups: Any,
        state: Any,
        packs: list[Any],
        describe: Any,
        chosen: list[tuple[int, int, list[int]]] | None,
        gradients: Gradients,
        /,
    ) -> tuple[Any, ...] | str | None:
        """`_packed_step_`'s params, grads, packs, layout, settings and scalars.

        A string says why that op cannot take the step, and None that some state has yet to be
        made or converted. `describe(group, first_number)` is asked for a group's format whenever
        one of its `format_options` has changed. `chosen` limits the call to some groups, each
        with its number, that of its first parameter, and some indices, all in rising order.
        """

class CountMarks:
    def read_again(self) -> None: ...
    def renew(self, state: Any, compare_versions: bool, /) -> list[tuple[int, Any, float, int]]:
        """Note each step count, and list the last notes of those that may have been set back.

        A note has the parameter's id, the count, its value or else NaN, and its version.
        """

class Computed:
    value: Any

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

class ZenFlowMember:
    def __init__(
        self,
        index: int,
        operands: Sequence[_Named],
        copy: _Named | None,
        has_master: bool = False,
        stochastic: bool = False,
        rounding_key: int = 0,
        step: int = 0,
        wanted: int = 0,
        scales: Sequence[int] = (),
    ) -> None: ...

class ZenFlowThreads:
    def __init__(self, op: str, cores: Sequence[int], /) -> None: ...

class ZenFlowInputs:
    def __init__(
        self,
        rule: int,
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
    slots: Sequence[Sequence[Sequence[ZenFlowMember]]],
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
