"""What a rule declares."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .._declarations import KERNELS, Input, Kernel
from .._state.specs import StateSpec, specs_of

if TYPE_CHECKING:
    from .bucket import Bucket
    from .step import Step

Results = list[Tensor | None]
"""For each bucket, a tensor with a row for each of its parameters, if a kernel returns one."""
Update = Callable[["Step", "list[Bucket]"], Results]
"""Steps all buckets that have one rule and one place."""


class Rule(NamedTuple):
    name: str
    states: tuple[StateSpec, ...]
    """Any statistics of a factored kernel come first."""
    inputs: tuple[Input, ...]
    """Its hyperparameters, and where a group keeps them."""
    kernel: Kernel
    """The one whose checks its tensors must pass before the step begins."""
    update: Update | None = None
    """None stands for one call of the kernel."""
    update_shards: Update | None = None
    """Takes its place for DTensors."""
    own_states: tuple[str, ...] = ()
    """The names of those that a stage keeps beside the kernel's."""
    reports: bool = False
    """Whether its results are kept, as a number for each parameter."""
    has_matrices: bool = False
    """Whether it multiplies whole matrices, which it does on the parameters' device."""
    is_traceable: bool = True
    """Whether a graph of the optimizer's step may hold its ops."""
    shards_are_traceable: bool = True


def rule_of_kernel(name: str) -> Rule:
    """The rule that is one call of a kernel in csrc/ops/rules."""
    kernel = KERNELS[name]
    return Rule(name, specs_of(kernel), kernel.inputs, kernel)
