"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest
import torch

from . import surface

RELEASED = json.loads((Path(__file__).parent / "a694c39" / "surface.json").read_text())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """The parameters by which a call that fitted `old` fails, or means another thing, in `new`.

    What a class passed on through `*arguments` and `**options` is called in test_stored.py.
    """
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    broken = []
    for place, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            continue
        new_place, new_kind, new_default = places.pop(name, (None, None, None))
        moved = kind in BY_POSITION and (new_place, new_kind) != (place, kind)
        if new_kind is None or moved or default not in (None, new_default):
            broken.append(name)
    required = [
        n for n, (_, kind, default) in places.items() if not default and kind not in VARIADIC
    ]
    return broken + required


def test_breaks_finds_each_kind_of_break():
    old = surface.parameters(lambda a, b=1, *, c=2: None)
    changes = {
        (): lambda a, b=1, new=0, *, c=2, other=None: None,
        ("b",): lambda a, new=0, b=1, *, c=2: None,
        ("c",): lambda a, b=1, *, c=3: None,
        ("b", "c"): lambda a: None,
        ("new",): lambda a, b=1, *, c=2, new: None,
    }
    for expected, function in changes.items():
        assert tuple(breaks(old, surface.parameters(function))) == expected


def test_names_and_signatures():
    assert len(RELEASED["names"]) > 100
    for path, old in RELEASED["names"].items():
        thing = surface.find(path)
        assert old is None or not breaks(old, surface.parameters(thing)), path


def test_schemas():
    """An op may gain arguments with defaults, after those that it had."""
    assert len(RELEASED["schemas"]) == 14
    for old in map(torch._C.parse_schema, RELEASED["schemas"]):
        new = getattr(torch.ops.deepspeed, old.name.partition("::")[2]).default._schema
        count = len(old.arguments)
        assert new.is_backward_compatible_with(old), old.name
        assert [a.default_value for a in new.arguments[:count]] == [
            a.default_value for a in old.arguments
        ]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_and_flags(command):
    assert {"--help", *RELEASED["flags"][command]} <= set(surface.flags(command))
