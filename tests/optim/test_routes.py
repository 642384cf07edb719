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
from torchops_ds._step.packed import PackedCall
from torchops_ds.optim import AdamW8bit, FusedAdam, FusedSGD

from .test_packed_step import ops_of


def plan_of(optimizer):
    give_grads(params_of(optimizer), 0)
    with torch.no_grad():
        return optimizer._executor.packer.find()


@each_with_a_packed_step
@each_mode
def test_the_usual_step_is_packed(device, kind, mode):
    optimizer = build(kind, mode, device)
    assert type(plan_of(optimizer)) is PackedCall
    optimizer.load_state_dict(train(optimizer, [0]).state_dict())
    assert type(plan_of(optimizer)) is PackedCall


def test_so_is_one_with_tensors_that_are_empty_frozen_or_channels_last(device):
    values = torch.ones(0, 3), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    params = [value.to(device).requires_grad_() for value in values]
    optimizer = FusedAdam([*params, torch.ones(2, dtype=torch.int64)])
    for param in params:
        param.grad = torch.ones_like(param)
    assert ops_of(optimizer.step) == ["_packed_step_"]


def test_so_is_one_with_codes_beside_channels_last(device):
    def make(layout):
        weight = torch.linspace(-1, 1, 4 * 70 * 9).view(4, 70, 3, 3).bfloat16().to(device)
        return FusedAdam(
            [weight.contiguous(memory_format=layout).requires_grad_()],
            rounding_seed=0,
            **SEVEN_BYTES,
        )

    ours, twin = make(torch.channels_last), make(torch.contiguous_format)
    assert type(plan_of(ours)) is PackedCall
    assert_same_bits(snapshot(train(ours, range(3))), snapshot(train(twin, range(3))))


def test_state_on_the_host_is_packed_unless_it_is_in_a_file(tmp_path):
    assert type(plan_of(FusedAdam(ones("cpu"), cpu_offload=True))) is PackedCall
    with FusedAdam(ones("cpu"), swap_dir=tmp_path) as optimizer:
        assert plan_of(optimizer) == "the state is not beside the parameters"


def sharing_memory():
    (first,) = ones("cpu")
    return FusedAdam([{"params": [first]}, {"params": [first.detach().requires_grad_()]}])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Muon(ones("cpu", size=(4, 4))), "no one kernel serves every parameter"),
        (
            lambda: FusedAdam([{"params": ones("cpu")}, {"params": ones("cpu"), "amsgrad": True}]),
            "the groups have different rules",
        ),
    ],
)
def test_any_other_goes_by_buckets_and_says_why(make, reason):
    assert plan_of(make()) == reason


def test_one_call_takes_small_tensors_in_floats_beside_large_ones_in_codes(device):
    optimizer = AdamW8bit(params := [*ones(device, size=4096), *ones(device, size=4095)])
    assert ops_of(optimizer.step) == ["_packed_step_"]
    assert ["exp_avg_codes" in optimizer.state[param] for param in params] == [True, False]
    optimizer.param_groups[0]["min_8bit_size"] = 5000
    optimizer.step()
    assert not any("exp_avg_codes" in optimizer.state[param] for param in params)


def test_groups_that_share_memory_step_one_after_the_other():
    optimizer = sharing_memory()
    for param in params_of(optimizer):
        param.grad = torch.ones(5)
    optimizer.step()
    torch.testing.assert_close(params_of(optimizer)[0], torch.full((5,), 0.998))


def test_what_the_packed_op_refuses_may_still_step_by_buckets():
    optimizer = FusedAdam(params := ones("cpu"), lr=torch.tensor(0.25).bfloat16())
    optimizer.step()
    torch.testing.assert_close(params[0], torch.full((5,), 0.75))


def test_a_learning_rate_that_another_group_learns():
    weight, lr = ones("cpu")[0], torch.tensor(0.5, requires_grad=True)
    lr.grad = torch.ones(())
    FusedSGD([{"params": [weight], "lr": lr.detach()}, {"params": [lr], "lr": 0.25}]).step()
    assert (weight[0], lr) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("options", "op"),
    [({}, "fused_adam_"), (SEVEN_BYTES, "fused_step_"), ({"cpu_offload": True}, "_opaque_step_")],
)
def test_a_tracer_sees_the_public_op_wherever_that_can_take_the_step(options, op):
    optimizer = FusedAdam(ones("cpu", dtype=torch.bfloat16), **options)
    optimizer.step()
    assert f"deepspeed.{op}." in make_fx(lambda: optimizer.step())().code


@pytest.mark.parametrize(
    ("kind", "options", "op"),
    [
        (FusedAdam, {}, "fused_step_"),
        (Muon, {}, "fused_muon_keyed_"),
        (FusedAdam, {"cpu_offload": True}, "_opaque_step_"),
    ],
)
@pytest.mark.parametrize("stands_alone", [False, True])
def test_the_op_in_a_compiled_step(fresh_compiler, kind, options, op, stands_alone):
    ours, eager = (build(kind, "seven_bytes", "cpu", **options) for _ in range(2))

    def after_a_change():
        ours.param_groups[0]["lr"] = 0.01
        ours.step()

    step, counter = compiled(ours.step if stands_alone else after_a_change)
    assert_same_bits(snapshot(train(ours, range(3), step)), snapshot(train(eager, range(3))))
    op = "_opaque_step_" if stands_alone else op
    assert f"deepspeed.{op}." in counter.graphs[0].code


def test_a_refusal_of_the_packed_op_names_the_group():
    optimizer = train(build(FusedAdam, "float32", "cpu"), [0])
    optimizer.state[params_of(optimizer)[3]]["step"].fill_(-1)
    with pytest.raises(ValueError, match=r"FusedAdam: param_groups\[1\]: steps\[1\]: .* got -1"):
        optimizer.step()
