"""State that a user edits, or whose options change, or that a checkpoint only partly has."""

import copy
import sys

import pytest
import torch
from torch import bfloat16, float32, int8
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.support.steps import assert_same_bits
from tests.support.training import (
    SEVEN_BYTES,
    Amsgrad,
    MomentumSGD,
    Muon,
    each_optimizer,
    ones,
    parameters,
    snapshot,
    state_of,
    through_a_file,
    train,
)
from torchops_ds.optim import FusedAdam, FusedLamb, FusedMuon


@pytest.fixture(params=["beside", "host", "file"])
def store(request, tmp_path):
    """The options that put the state there."""
    return {"beside": {}, "host": {"cpu_offload": True}, "file": {"swap_dir": tmp_path}}[
        request.param
    ]


def test_moments_that_are_assigned_replace_the_codes(device, prepare, store):
    (param,) = ones(device)
    optimizer = prepare(FusedAdam([param], lr=0.1, state_dtype=int8, **store))
    for _ in range(10):
        optimizer.step()
    optimizer.state[param].update(
        exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param)
    )
    before, param.grad = param.detach().clone(), -param.grad
    optimizer.step()
    exact = 0.1 * (0.1 / (1 - 0.9**11)) / (0.001 / (1 - 0.999**11)) ** 0.5
    torch.testing.assert_close(param - before, torch.full_like(param, exact))
    assert "exp_avg" not in optimizer.state[param]


@each_optimizer
def test_a_checkpoint_has_what_was_assigned(make):
    params = parameters("cpu")
    optimizer = train(make(params, state_dtype=int8), [0, 1])
    optimizer.state[params[0]].update(names := state_of(optimizer, params[0], 2.0))
    wide = make(params, keep_options=True)
    wide.load_state_dict(through_a_file(optimizer))
    assert all(wide.state[params[0]][name].eq(2).all() for name in names)


@each_optimizer
@pytest.mark.parametrize(
    "change",
    [
        {"master_weights": True, "state_dtype": float32},
        {"master_weights": True},
        {"state_dtype": float32},
    ],
    ids=str,
)
def test_options_that_change_in_a_run_convert_the_state(make, store, change):
    optimizer = train(make(parameters("cpu", bfloat16), rounding_seed=1, **store), [0, 1])
    params = copy.deepcopy(optimizer.param_groups[0]["params"])
    expected = make(params, keep_options=True, **change)
    expected.load_state_dict(through_a_file(optimizer))
    optimizer.param_groups[0].update(change)
    assert_same_bits(snapshot(train(optimizer, [2])), snapshot(train(expected, [2])))
    assert {x.dtype for key, x in expected.state[params[0]].items() if key != "p0"} == {float32}


def test_a_compiled_step_converts_too(fresh_compiler):
    ours, eager = (FusedAdam(parameters("cpu", bfloat16)) for _ in range(2))
    ours.step = torch.compile(ours.step, fullgraph=True, backend="aot_eager")
    for optimizer in (ours, eager):
        train(optimizer, [0, 1]).param_groups[0].update(master_weights=True, state_dtype=float32)
    assert_same_bits(snapshot(train(ours, [2])), snapshot(train(eager, [2])))


def linear(**options):
    torch.manual_seed(0)
    model = torch.nn.Linear(256, 256, bias=False).bfloat16()
    return model, FusedAdam(model.parameters(), **options)


def test_an_8_bit_state_dict_that_a_step_has_overtaken_is_refused():
    model, optimizer = linear(state_dtype=int8)
    held = get_optimizer_state_dict(model, train(optimizer, [0]))
    kept = copy.deepcopy(held)
    train(optimizer, [1])
    linear(state_dtype=int8)[1].load_state_dict(kept)
    with pytest.raises(ValueError, match="got those of an earlier step"):
        linear(state_dtype=int8)[1].load_state_dict(copy.deepcopy(held))


def test_float32_weights_and_then_the_state_give_the_same_whole_weights():
    model, optimizer = linear(**SEVEN_BYTES)
    weights = train(optimizer, range(3)).fp32_state_dict(model)
    other, resumed = linear(**SEVEN_BYTES)
    other.load_state_dict(weights)
    resumed.load_state_dict(through_a_file(optimizer))
    assert_same_bits(resumed.fp32_state_dict(other), weights)
    assert_same_bits(other.weight, model.weight)


@pytest.mark.parametrize("bits", [8, 16])
def test_extra_bits_become_masters_whichever_is_loaded_first(bits, store):
    model, optimizer = linear(extra_weight_bits=bits)
    weights, results = train(optimizer, range(3)).fp32_state_dict(model), []
    for order in (1, -1):
        other, resumed = linear(master_weights=True, keep_options=True, **store)
        for target, source in [(other, model), (resumed, optimizer)][::order]:
            target.load_state_dict(source.state_dict())
        if order == -1:
            torch.testing.assert_close(resumed.fp32_state_dict(other), weights, rtol=2e-7, atol=0)
        results.append(snapshot(train(resumed, [3])))
    assert_same_bits(*results)


@pytest.mark.parametrize(("ours", "theirs"), [(MomentumSGD, "SGD"), (Muon, "Muon")])
def test_torch_cannot_go_on_from_8_bit_momentum(ours, theirs):
    params = parameters("cpu")[:1]
    saved = through_a_file(train(ours(params, state_dtype=int8), [0]))
    before, peer = params[0].detach().clone(), getattr(torch.optim, theirs)(params)
    with pytest.raises((AttributeError, TypeError)):
        peer.load_state_dict(saved)
        peer.step()
    assert_same_bits(params[0].data, before)


@pytest.mark.parametrize(
    ("make", "name"), [(Amsgrad, "max_exp_avg_sq"), (MomentumSGD, "momentum_buffer")]
)
def test_a_state_that_a_checkpoint_lacks_is_told(make, name):
    saved = through_a_file(train(make(parameters("cpu")), [0]))
    del saved["state"][1][name]
    with pytest.warns(UserWarning, match=f"has no {name} for parameters that have taken steps"):
        make(parameters("cpu")).load_state_dict(saved)


@pytest.mark.parametrize("make", [FusedAdam, Amsgrad])
@pytest.mark.parametrize(
    ("dtype", "options"), [(float32, {"state_dtype": int8}), (bfloat16, {})], ids=str
)
def test_a_variance_that_is_rounded_to_zero_does_not_divide(device, make, dtype, options):
    (param,) = ones(device, dtype=dtype, size=256)
    optimizer = make([param], eps=0, betas=(0.9, 0.95), **options)
    for _ in range(2500):
        optimizer.step()
        param.grad.zero_()
    assert param.isfinite().all() and param.min() > 0.9


def test_weights_beside_a_far_larger_gradient_still_train(device):
    def distance_left(**options):
        generator = torch.Generator().manual_seed(0)
        param = torch.ones(64, device=device, requires_grad=True)
        optimizer = FusedAdam([param], lr=1e-2, **options)
        for _ in range(2000):
            noise = torch.randn(64, generator=generator).to(device)
            param.grad = param.detach() + 0.1 * noise
            param.grad[0] = 1e5 * noise[0]
            optimizer.step()
        return param[1:].abs().mean().item()

    assert distance_left() < 0.03 and distance_left(state_dtype=int8) < 0.1


def bytes_allocated_at_most(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max()


@pytest.mark.parametrize("bits", [8, 16])
def test_float32_weights_go_in_and_out_with_little_memory(bits):
    model = torch.nn.Linear(4096, 2048, bias=False)
    weights, count = model.state_dict(), model.weight.numel()
    optimizer = train(FusedAdam(model.bfloat16().parameters(), extra_weight_bits=bits), [0])
    assert bytes_allocated_at_most(lambda: optimizer.set_master_weights(model, weights)) < count
    assert (
        4 * count <= bytes_allocated_at_most(lambda: optimizer.fp32_state_dict(model)) < 5 * count
    )


def test_tensors_that_join_one_by_one_cost_no_more_than_their_number():
    def python_calls(count):
        params, calls = [torch.ones(8, requires_grad=True) for _ in range(count)], []
        optimizer = FusedAdam(params, state_dtype=int8)
        sys.setprofile(lambda _, event, __: calls.append(event == "call"))
        try:
            for param in params:
                param.grad = torch.ones(8)
                optimizer.step()
                param.grad = None
        finally:
            sys.setprofile(None)
        return sum(calls)

    assert python_calls(400) < 12 * python_calls(40)


def test_a_muon_step_that_runs_out_of_memory_leaves_no_checkpoint(monkeypatch, store):
    def no_memory(*_, **__):
        raise torch.OutOfMemoryError

    optimizer = train(FusedMuon(parameters("cpu")[:1], **store), [0])
    saved = through_a_file(optimizer)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "addmm", no_memory)
        optimizer.step()
    for call in (optimizer.state_dict, optimizer.step):
        with pytest.raises(RuntimeError, match="did not end"):
            call()
    optimizer.load_state_dict(saved)
    assert through_a_file(train(optimizer, [1]))["state"][0]["step"] == 2


@pytest.mark.parametrize(("name", "value"), [("grad_scale", 1024.0), ("found_inf", True)])
def test_loss_scaling_that_is_no_tensor_is_not_ignored(name, value):
    optimizer = FusedAdam(params := ones("cpu"))
    setattr(optimizer, name, value)
    with pytest.raises(RuntimeError, match=name):
        optimizer.step()
    assert (params[0] == 1).all()


def test_a_wrapper_that_takes_over_the_attributes():
    wrapper = FusedAdam.__new__(FusedAdam)
    vars(wrapper).update(vars(FusedAdam(params := ones("cpu"))))
    wrapper.load_state_dict(wrapper.state_dict())
    wrapper.param_groups[0]["lr"] = 0.5
    wrapper.step()
    torch.testing.assert_close(params[0], torch.full((5,), 0.5))


@pytest.mark.parametrize(
    ("kind", "options"), [(FusedLamb, {}), (FusedAdam, {"max_grad_norm": 1.0})]
)
def test_norms_of_zeros_partitions_are_refused(kind, options):
    optimizer = kind(ones("cpu", 2, size=(3, 4)), **options)
    optimizer.param_groups[0]["params"] = ones("cpu", size=12)
    with pytest.raises(ValueError, match="flat tensors, as DeepSpeed's ZeRO makes"):
        optimizer.step()
