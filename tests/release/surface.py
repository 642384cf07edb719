"""The public names, signatures, schemas and flags of the package, as plain data."""

import contextlib
import functools
import inspect
import io
import re
import runpy
import sys
from unittest import mock

import torch

import torchops_ds

COMMANDS = ["report", "check", "tune"]
_PRIVATE_OPS = re.compile(r"deepspeed::_")
_SPECIAL_METHODS = ("__enter__", "__exit__")


def find(path):
    return functools.reduce(getattr, path.split(".")[1:], torchops_ds)


def parameters(function):
    """Name, kind and default of each."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(thing):
    if inspect.ismodule(thing):
        return thing.__all__
    ours = [base for base in thing.__mro__ if base.__module__.startswith("torchops_ds")]
    names = {name for base in ours for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in _SPECIAL_METHODS)


def names(path="torchops_ds"):
    """Each public name under `path`, with its parameters if it can be called."""
    thing = find(path)
    found = {path: parameters(thing) if callable(thing) else None}
    if inspect.ismodule(thing) or inspect.isclass(thing):
        for name in _members(thing):
            found |= names(f"{path}.{name}")
    return found


def schemas():
    everything = map(str, torch._C._jit_get_all_schemas())
    return sorted(
        s for s in everything if s.startswith("deepspeed::") and not _PRIVATE_OPS.match(s)
    )


def flags(command):
    with (
        mock.patch.object(sys, "argv", ["torchops_ds", command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("torchops_ds", run_name="__main__")
    return sorted(set(re.findall(r"--[a-z-]+", text.getvalue())))


def describe():
    return {"names": names(), "schemas": schemas(), "flags": {c: flags(c) for c in COMMANDS}}
