"""A program written against a release keeps working."""

import json

import pytest
import torch

from . import RELEASES, surface

each_release = pytest.mark.parametrize(
    "released",
    [pytest.param(json.loads((r / "surface.json").read_text()), id=r.name) for r in RELEASES],
)
CHANGED_DEFAULTS = {"stochastic_rounding", "rounding_seed"}
"""Of the classes. CHANGELOG.md has the upgrade step for each."""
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


@each_release
def test_names_and_signatures(released):
    assert len(released["names"]) > 100
    for path, old in released["names"].items():
        thing = surface.find(path)
        if old is not None:
            now_none = {name for name, _, default in surface.parameters(thing) if default == "None"}
            assert set(breaks(old, surface.parameters(thing))) <= CHANGED_DEFAULTS & now_none, path


@each_release
def test_schemas(released):
    """An op may gain arguments with defaults, after those that it had."""
    assert len(released["schemas"]) >= 14
    for old in map(torch._C.parse_schema, released["schemas"]):
        new = getattr(torch.ops.deepspeed, old.name.partition("::")[2]).default._schema
        count = len(old.arguments)
        assert new.is_backward_compatible_with(old), old.name
        assert [a.default_value for a in new.arguments[:count]] == [
            a.default_value for a in old.arguments
        ]


@each_release
@pytest.mark.parametrize("command", surface.COMMANDS)
def test_commands_and_flags(released, command):
    assert {"--help", *released["flags"][command]} <= set(surface.flags(command))
