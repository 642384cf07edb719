"""Which route a step takes. All give the same bits, so only these tests notice a slow one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.steps import assert_same_bits
from tests.support.training import (
    SEVEN_BYTES,
    Muon,
    build,
    compiled,
    each_mode,
    each_with_a_packed_step,
    give_grads,
    ones,
    params_of,
    snapshot,
    train,
)
from torchops_ds._rules.kernels import WHOLE_OP
from torchops_ds._rules.muon.stages import MUON
from torchops_ds._step.plan import Route
from torchops_ds.optim import FusedAdam, FusedLamb, FusedSGD

from .test_packed_step import ops_of


def plan_of(optimizer):
    give_grads(params_of(optimizer), 0)
    with torch.no_grad():
        return optimizer._planner.plan()


@each_with_a_packed_step
@each_mode
def test_the_usual_step_is_packed(device, kind, mode):
    optimizer = build(kind, mode, device)
    assert plan_of(optimizer).route is Route.PACKED
    optimizer.load_state_dict(train(optimizer, [0]).state_dict())
    assert plan_of(optimizer).route is Route.PACKED


def test_so_is_one_with_tensors_that_are_empty_frozen_or_channels_last(device):
    values = torch.ones(0, 3), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    params = [value.to(device).requires_grad_() for value in values]
    optimizer = FusedAdam([*params, torch.ones(2, dtype=torch.int64)])
    for param in params:
        param.grad = torch.ones_like(param)
    assert ops_of(optimizer.step) == ["_packed_step_"]


def sharing_memory():
    (first,) = ones("cpu")
    return FusedAdam([{"params": [first]}, {"params": [first.detach().requires_grad_()]}])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: FusedAdam(ones("cpu"), cpu_offload=True), "the state is on the host"),
        (lambda: Muon(ones("cpu", size=(4, 4))), "no one kernel serves every parameter"),
        (sharing_memory, "parameters of two groups may share memory"),
        (
            lambda: FusedAdam([{"params": ones("cpu")}, {"params": ones("cpu"), "amsgrad": True}]),
            "the groups have different rules",
        ),
        (
            lambda: FusedAdam([torch.ones(3, 5).t()], state_dtype=torch.int8),
            "a state is not laid out like its parameter",
        ),
        (
            lambda: FusedAdam(ones("cpu"), lr=torch.tensor(0.1).bfloat16()),
            "a group has an unusual value",
        ),
    ],
)
def test_any_other_goes_by_batches_and_says_why(make, reason):
    plan = plan_of(make())
    assert (plan.route, plan.reason) == (Route.BATCHES, reason)
    assert [phase.stages for phase in plan.phases] == [WHOLE_OP]


def test_groups_that_share_memory_step_one_after_the_other():
    optimizer = sharing_memory()
    for param in params_of(optimizer):
        param.grad = torch.ones(5)
    optimizer.step()
    torch.testing.assert_close(params_of(optimizer)[0], torch.full((5,), 0.998))


def test_a_learning_rate_that_another_group_learns():
    weight, lr = ones("cpu")[0], torch.tensor(0.5, requires_grad=True)
    lr.grad = torch.ones(())
    FusedSGD([{"params": [weight], "lr": lr.detach()}, {"params": [lr], "lr": 0.25}]).step()
    assert (weight[0], lr) == (0.5, 0.25)


def test_offloaded_muon_takes_its_stages_and_lamb_its_op():
    muon, lamb = (build(kind, "seven_bytes", "cpu", cpu_offload=True) for kind in (Muon, FusedLamb))
    assert [phase.stages for phase in plan_of(muon).phases] == [MUON.stages, WHOLE_OP]
    assert [phase.stages for phase in plan_of(lamb).phases] == [WHOLE_OP]


@pytest.mark.parametrize(
    ("options", "op"),
    [({}, "fused_adam_"), (SEVEN_BYTES, "_list_step_"), ({"cpu_offload": True}, "_opaque_step_")],
)
def test_a_tracer_sees_the_public_op_wherever_that_can_take_the_step(options, op):
    optimizer = FusedAdam(ones("cpu", dtype=torch.bfloat16), **options)
    optimizer.step()
    assert f"deepspeed.{op}." in make_fx(lambda: optimizer.step())().code


@pytest.mark.parametrize(
    ("kind", "options", "op"),
    [
        (FusedAdam, {}, "_packed_step_"),
        (Muon, {}, "fused_muon_"),
        (FusedAdam, {"cpu_offload": True}, "_opaque_step_"),
    ],
)
def test_the_op_in_a_compiled_step(fresh_compiler, kind, options, op):
    ours, eager = (build(kind, "seven_bytes", "cpu", **options) for _ in range(2))
    step, counter = compiled(ours.step)
    assert_same_bits(snapshot(train(ours, range(3), step)), snapshot(train(eager, range(3))))
    assert counter.frame_count == 1 and f"deepspeed.{op}." in counter.graphs[0].code


def test_a_refusal_of_the_packed_op_names_the_group():
    optimizer = train(build(FusedAdam, "float32", "cpu"), [0])
    optimizer.state[params_of(optimizer)[3]]["step"].fill_(-1)
    with pytest.raises(ValueError, match=r"FusedAdam: param_groups\[1\]: steps\[1\]: .* got -1"):
        optimizer.step()
