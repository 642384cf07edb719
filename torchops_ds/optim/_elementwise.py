"""The base class for a rule of the user's own."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._checks import refuse
from .._rules import user_rules
from .._state.specs import StateSpec
from .._values import Group
from ._base import FusedOptimizer


class State(NamedTuple):
    """Declares a tensor that an `ElementwiseOptimizer` keeps for each parameter.

    Args:
        never_negative: True for a variance. In 8 bits it then has twice the range, and never
            rounds to 0.
        precise: True keeps it in float32, whatever `state_dtype` says. That is for a state that
            holds weights, or that averages over thousands of steps: rounding would drown it.
        starts_as_weight: True starts it as a copy of the weight, not at 0. It implies `precise`.

    >>> states = {"mean": State(), "variance": State(never_negative=True)}
    """

    never_negative: bool = False
    precise: bool = False
    starts_as_weight: bool = False


class ElementwiseOptimizer(FusedOptimizer):
    """Subclass this to run a rule of your own with every option of the other classes.

    Declare `states`, and `hyperparameters` with their defaults, and write `update`.

    Args:
        params: tensors, or dicts that each define a group, as for any torch optimizer.
        lr: None stands for the default in `hyperparameters`.
        **options: the other hyperparameters, and the options of every class. See FusedOptimizer.

    >>> class SignMomentum(ElementwiseOptimizer):
    ...     states = {"momentum": State()}
    ...     hyperparameters = {"lr": 1e-3, "beta": 0.9}
    ...
    ...     @staticmethod
    ...     def update(weight, grad, state, step, lr, beta):
    ...         momentum = state["momentum"].lerp(grad, 1 - beta)
    ...         return weight - lr * momentum.sign(), {"momentum": momentum}
    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> p.sum().backward()
    >>> SignMomentum([p], lr=0.1).step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    states: ClassVar[Mapping[str, State]] = {}
    hyperparameters: ClassVar[Mapping[str, Any]] = {"lr": 1e-3}

    def __init__(self, params: ParamsT, lr: float | Tensor | None = None, **options: Any) -> None:
        if type(self).update is ElementwiseOptimizer.update:
            refuse(type(self).__name__, "update", "a static method of a subclass", "none")
        defaults = {name: options.pop(name, value) for name, value in self.hyperparameters.items()}
        super().__init__(params, defaults if lr is None else {**defaults, "lr": lr}, **options)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, state in cls.states.items():
            if not isinstance(state, State):
                refuse(cls.__name__, f"states[{name!r}]", "a State()", repr(state))
        specs = [
            StateSpec(
                name,
                state.never_negative,
                is_wide=state.precise or state.starts_as_weight,
                starts_as_weight=state.starts_as_weight,
            )
            for name, state in cls.states.items()
        ]
        texts = (name for name, default in cls.hyperparameters.items() if isinstance(default, str))
        cls.textual_arguments = FusedOptimizer.textual_arguments.union(texts)
        taken = [*inspect.signature(FusedOptimizer.__init__).parameters, "format_version"]
        cls._rule_set = user_rules.rule_set_of(
            cls.__name__, cls.update, specs, cls.hyperparameters, taken
        )

    @staticmethod
    def update(
        weight: Tensor, grad: Tensor, state: dict[str, Tensor], step: Tensor, **hyperparameters: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the new weight and the new states, for a piece of one parameter.

        Each element of the results must depend only on the same element of the inputs.

        Args:
            weight, grad: float32 tensors of one shape, or float64 ones for a float64 parameter. The
                gradient has been unscaled and clipped.
            state: such a tensor for each of `states`.
            step: a tensor with no dimensions, which counts from 1.
            **hyperparameters: those of the parameter's group. Numbers come as tensors with no
                dimensions, so that a schedule makes no new graph.

        >>> def update(weight, grad, state, step, lr):
        ...     return weight - lr * grad, {}
        """
        raise NotImplementedError

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self._context.rules.try_out(group)  # type: ignore[attr-defined]
