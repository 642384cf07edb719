"""Check the kernels of a device against the float64 reference."""

import argparse
import importlib
import sys
from pathlib import Path

import torch

from .. import _library
from .._checks import FLOAT_DTYPES, dtype_text
from .._conformance import suite
from .._conformance.check import TOPICS, Check, Mismatch
from .._torch.dispatcher import kernel_source
from .table import format_table

_FAILURES_SHOWN_PER_OP = 5

Outcome = tuple[Check, str | None]
"""A check, and why it failed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", required=True, metavar="NAME", help="such as cpu or cuda:1")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, for the device or the kernels that it adds; can be repeated",
    )
    parser.add_argument(
        "--op",
        dest="ops",
        action="append",
        choices=suite.OPS,
        metavar="OP",
        help="check only this op; can be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    try:
        device = _open_device(arguments.device, arguments.modules)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    dtypes = suite.supported_dtypes(device)
    ops = list(dict.fromkeys(arguments.ops or suite.OPS))
    checks = [check for op in ops for check in suite.checks(op, device, dtypes)]
    outcomes: list[Outcome] = []
    with tqdm(checks, unit="check", leave=False, disable=None) as progress:
        for check in progress:
            # If a kernel crashes the process, this line stays on the screen.
            progress.set_description(f"{check.op}: {check.name}")
            outcomes.append((check, _failure(check)))

    by_op = {op: [outcome for outcome in outcomes if outcome[0].op == op] for op in ops}
    rows = [(op, _kernel(op, device), *_cells(by_op[op])) for op in ops]
    print(format_table([("op", "kernel", *TOPICS), *rows]), end="\n\n")
    for op in ops:
        _print_failures(op, by_op[op])
    for dtype in FLOAT_DTYPES:
        if dtype not in dtypes:
            print(f"{device} has no {dtype_text(dtype)}; its checks were left out.")
    failed = sum(why is not None for _, why in outcomes)
    print(f"{len(checks) - failed} of {len(checks)} checks passed on {device}.")
    return 1 if failed else 0


def _open_device(name: str, modules: list[str]) -> torch.device:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            message = f"check: --import: expected an importable module, got {module!r} ({error})"
            raise ValueError(message) from error
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    # Each back end reports its absence with an exception of its own choice.
    except Exception as error:
        expected = "a device that works here (does it need --import?)"
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"check: --device: expected {expected}, got {name!r} ({reason})"
        ) from error
    return probe.device


def _failure(check: Check) -> str | None:
    try:
        check.run()
    except Mismatch as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _kernel(op: str, device: torch.device) -> str:
    """Lets a vendor see that it is their kernel that was checked."""
    names = {"native": "built-in", "portable": "portable"}
    source = Path(kernel_source(_library.qualified(op), device))
    return names.get(_library.kind_of_kernel(op, device), source.name or "other")


def _cells(outcomes: list[Outcome]) -> list[str]:
    cells = []
    for topic in TOPICS:
        passed = [why is None for check, why in outcomes if check.topic == topic]
        count = f"{sum(passed)}/{len(passed)}" if passed else "-"
        cells.append(count if all(passed) else f"{count} FAIL")
    return cells


def _print_failures(op: str, outcomes: list[Outcome]) -> None:
    failures = [(check, why) for check, why in outcomes if why is not None]
    for check, why in failures[:_FAILURES_SHOWN_PER_OP]:
        print(f"FAIL {op}, {check.topic}, {check.name}: {why}")
    if len(failures) > _FAILURES_SHOWN_PER_OP:
        print(f"... and {len(failures) - _FAILURES_SHOWN_PER_OP} more for {op}")
