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

    number: int
    name: str
    states: tuple[str, ...]
    never_negative: tuple[bool, ...]
    fine_codes: bool
    inputs: tuple[Input, ...]
    op: str
    measure_op: str | None
    """With `finish_op`, the halves of a step that needs sums over each whole tensor."""
    finish_op: str | None
    factored: bool
    """Whether its ops take `statistics`. See Note [Factored rules] in csrc/ops/common/factors.h."""


class Op(NamedTuple):
    name: str
    schema: str
    rule: Kernel | None
    action: str
    meanings: dict[str, str]
    """For each argument, its name in the rule's own op. A leading "!" inverts a switch."""


def _input(name: str, kind: str, valid: Any, preset: float, label: str, at_most: Any) -> Input:
    key, _, index = label.removesuffix("]").partition("[")
    position = int(index) if index else None
    return Input(name, kind, Range(*valid), preset, label, key, position, at_most)


KERNELS = {
    name: Kernel(number, name, (*states,), (*signs,), fine, tuple(_input(*i) for i in inputs), *ops)
    for number, (name, states, signs, fine, inputs, *ops) in enumerate(_C.rules())
}
OPS = {
    name: Op(name, schema, [*KERNELS.values()][rule] if rule >= 0 else None, action, meanings)
    for name, schema, rule, action, meanings in _C.optimizer_ops()
}
PACKED_OPS = [name for name, op in OPS.items() if "layout" in op.meanings]
"""The ops of the packed step, which have native kernels only."""
COMPUTING_OPS = [
    name for name, op in OPS.items() if op.action != "check" and name not in PACKED_OPS
]
LIST_OPS = [name for name, op in OPS.items() if op.rule and "steps" in op.meanings]
"""The ops that the kernels declare. `_list_step_` knows each by its index here."""
LIST_STEP = "_list_step_"
