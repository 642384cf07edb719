"""One table of the ops that take a step, behind one way of calling them."""

import contextlib
import dataclasses

import pytest
import torch

from torchops_ds._conformance import reference
from torchops_ds._conformance.arguments import ENTRIES as OPS
from torchops_ds._conformance.arguments import FORMS, run
from torchops_ds._conformance.reference import Hyperparameters
from torchops_ds._rules.muon.stages import FIRST_PASS
from torchops_ds._torch.compiler import INDUCTOR_MISPLACES_VIEWS

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

# Parameters and gradients of 1 then give 1 - 0.1 n after n steps of Adam or Lion.
PLAIN = Hyperparameters(lr=0.1, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0)


ENTRIES = {
    name: op.rule
    for name, op in OPS.items()
    if op.action == "step" and op.rule and op.rule is not FIRST_PASS and not op.rule.factored
    if name not in ("adam_rollback", "average", "schedule_free")
    and not (name in FORMS and op.rule.op)
}
"""Each op that steps against the gradient, with state in the parameter's shape, and its rule."""
FUSED = [op for op, rule in ENTRIES.items() if op == rule.op or op in FORMS]


def follow(rule, weight, grad, states, step, h):
    """The reference's step. Of `states` it takes as many as the rule has."""
    if getattr(rule, "kernel", rule).factored:
        return _follow_adafactor(weight, grad, states, step, h)
    count = len(getattr(rule, "kernel", rule).states)  # of a class's rule, or of an op's
    return getattr(reference, rule.name)(weight, grad, states[:count], step, h)


def _follow_adafactor(weight, grad, states, step, h):
    """The states are its statistics, and then a momentum."""
    count, eps1 = min(max(weight.dim(), 1), 2), reference.adafactor_eps1(h, torch.float32)
    statistics, variance = reference.adafactor_statistics(grad, states[:count], step, h, eps1)
    u = reference.adafactor_direction(grad, variance, h, eps1)
    norms = [reference.norm([weight]), reference.norm([u])]
    result = reference.adafactor(weight, u, states[count:], step, h, norms)
    return result._replace(states=[*statistics, *result.states])


@dataclasses.dataclass
class Tensors:
    """A rule's states are `exp_avgs`, `exp_avg_sqs` and `thirds`, whatever it calls them."""

    params: list
    grads: list
    exp_avgs: list
    exp_avg_sqs: list
    steps: list
    thirds: list = None

    def __post_init__(self):
        if self.thirds is None:
            self.thirds = [torch.zeros_like(tensor) for tensor in self.exp_avg_sqs]

    def states(self):
        return [self.exp_avgs, self.exp_avg_sqs, self.thirds]

    @classmethod
    def fresh(cls, params, grads, state_dtype=None):
        """With the state that precedes the first step."""
        moments = ([torch.zeros_like(p, dtype=state_dtype) for p in params] for _ in range(2))
        return cls(params, grads, *moments, [torch.zeros((), device=p.device) for p in params])

    @classmethod
    def ones(cls, sizes, device, dtype=torch.float32, state_dtype=None):
        lists = ([torch.ones(n, dtype=dtype, device=device) for n in sizes] for _ in range(2))
        return cls.fresh(*lists, state_dtype)

    @classmethod
    def random(cls, sizes, device, dtype=torch.float32, state_dtype=None):
        lists = ([torch.randn(n).to(dtype).to(device) for n in sizes] for _ in range(2))
        return cls.fresh(*lists, state_dtype)

    def lists(self):
        return vars(self).values()

    def all(self):
        return [tensor for tensors in self.lists() for tensor in tensors]

    def clone(self):
        return Tensors(*([tensor.clone() for tensor in tensors] for tensors in self.lists()))


def statistic_shapes(shape):
    """Those of Adafactor."""
    return [shape] if len(shape) < 2 else [(*shape[:-1], 1), (*shape[:-2], 1, shape[-1])]


def arguments(op, tensors, h=PLAIN, step=1, index=0, **options):
    """Keyword arguments for `op`. One that takes single tensors gets those at `index`."""
    rule, meanings = OPS[op].rule, OPS[op].meanings
    values = {"params": tensors.params, "grads": tensors.grads, "steps": tensors.steps}
    values.update(
        zip([f"{name}s" for name in rule.states] if rule else [], tensors.states(), strict=False)
    )
    if rule and rule.two_passes:
        like = tensors.params[0] if tensors.params else torch.empty(0)
        wide = {"dtype": torch.promote_types(like.dtype, torch.float32), "device": like.device}
        values["squared_norms"] = torch.ones(len(tensors.params), 2, **wide)
        shapes = [shape for p in tensors.params for shape in statistic_shapes(p.shape)]
        values["statistics"] = [torch.ones(shape, **wide) for shape in shapes]
    if "grads" not in meanings:
        values = {name: each[index] for name, each in values.items()}
        values.update(copies=torch.empty(0), grad_scale=1.0)
    values.update(step=step, chunk_size=65536)
    for declared in rule.inputs if rule else ():
        values[declared.name] = value = getattr(h, declared.name)
        values[f"!{declared.name}"] = int(not value)
        if declared.kind == "scalar" and "step" not in meanings:
            values[declared.name] = torch.ones((), dtype=torch.float64, device="cpu") * value
    if "noop_flag" in meanings:
        values["found_inf"] = torch.zeros(1, dtype=torch.int32)
    return {**{name: values[m] for name, m in meanings.items() if m in values}, **options}


def take_step(op, tensors, h=PLAIN, step=1, **options):
    """`step` is for the ops that keep no count."""
    for index in range(1 if "grads" in OPS[op].meanings else len(tensors.params)):
        run(op, arguments(op, tensors, h, step, index, **options))


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def refused_by_old_inductor(applies=True):
    """A context for graphs whose written inputs are views of one buffer."""
    if applies and INDUCTOR_MISPLACES_VIEWS:
        return pytest.raises(Exception, match="views of one buffer")
    return contextlib.nullcontext()


def assert_all(tensor, value):
    """Every element is `value`, to the rounding of the tensor's dtype."""
    actual, tolerance = reference.exact(tensor), 2 * torch.finfo(tensor.dtype).eps
    torch.testing.assert_close(actual, torch.full_like(actual, value), rtol=tolerance, atol=1e-8)
