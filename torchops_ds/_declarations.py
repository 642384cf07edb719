"""The kernels as they declare themselves in csrc/ops/rules, and the ops that follow from that."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import _C
from ._checks import ANY, Range


class Input(NamedTuple):
    """A hyperparameter. See csrc/ops/common/declaration.h."""

    name: str
    kind: str
    valid: Range
    preset: float
    label: str
    """Where a parameter group keeps it, such as "betas[0]": `key`, and maybe `position`."""
    key: str
    position: int | None
    at_most: str | None

    @staticmethod
    def verbatim(name: str) -> "Input":
        """An input that is no number, or that only its op checks."""
        return Input(name, "verbatim", ANY, 0, name, name, None, None)

    def read(self, group: Mapping[str, Any]) -> Any:
        if not self.key:  # its class does not offer it
            return self.preset
        if self.kind == "verbatim":  # a group has a newer option only where it is set
            return group.get(self.key)
        return group[self.key] if self.position is None else group[self.key][self.position]


class Kernel(NamedTuple):
    """A rule's arithmetic in C++. See Declaration in csrc/ops/common/declaration.h."""

    name: str
    states: tuple[str, ...]
    codecs: tuple[str, ...]
    """For each state, the codec that it has in 8 bits."""
    inputs: tuple[Input, ...]
    op: str | None
    """Its own op, if it has one beside `fused_step_`."""
    two_passes: bool
    """Whether it first takes sums over each whole tensor."""
    only_measures: bool
    """Whether it then stops, and moves no weight."""
    factored: bool
    """Whether it keeps statistics. See Note [Factored rules] in csrc/ops/common/factors.h."""


class Op(NamedTuple):
    name: str
    schema: str
    rule: Kernel | None
    action: str
    meanings: dict[str, str]
    """For each argument, its name in the rule's own op. A leading "!" inverts a switch."""


def _input(
    name: str,
    kind: str,
    valid: tuple[str, float, float, bool],
    preset: float,
    label: str,
    at_most: str | None,
) -> Input:
    key, _, index = label.removesuffix("]").partition("[")
    position = int(index) if index else None
    return Input(name, kind, Range(*valid), preset, label, key, position, at_most)


KERNELS = {
    name: Kernel(name, (*states,), (*states.values(),), tuple(_input(*i) for i in inputs), *others)
    for name, pairs, inputs, *others in _C.rules()
    for states in [dict(pairs)]
}
OPS = {
    name: Op(name, schema, [*KERNELS.values()][rule] if rule >= 0 else None, action, meanings)
    for name, schema, rule, action, meanings in _C.optimizer_ops()
}
PACKED_OP = "_packed_step_"
"""It has native kernels only."""
COMPUTING_OPS = [name for name in OPS if not name.startswith("_")]
