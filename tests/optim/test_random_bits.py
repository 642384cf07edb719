"""The random bits never repeat, whatever happens to the state or to its step counts."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.support.steps import assert_same_bits
from tests.support.training import (
    SEVEN_BYTES,
    build,
    each_optimizer,
    ones,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from torchops_ds.optim import FusedAdagrad, FusedAdamW, FusedSGD

LAST_PLACE = 2**-7


def _to_each_count(edit):
    return lambda optimizer: [edit(state) for state in optimizer.state.values()]


SETBACKS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "clear an entry": _to_each_count(dict.clear),
    "pop": _to_each_count(lambda state: state.pop("step")),
    "zero_": _to_each_count(lambda state: state["step"].zero_()),
    "replace": _to_each_count(lambda state: state.update(step=torch.zeros_like(state["step"]))),
}


def moves(setback, device="cpu", every=2, prepare=lambda optimizer: optimizer, **options):
    """Of each weight in last places, after 400 steps of 0.05 of one. So 20 is right."""
    param = nn.Parameter(torch.full((2000,), 1.5, dtype=torch.bfloat16).to(device))
    param.grad = torch.ones_like(param)
    with prepare(FusedSGD([param], lr=0.05 * LAST_PLACE, **options)) as optimizer:
        for step in range(1, 401):
            optimizer.step()
            if step % every == 0:
                setback(optimizer)
    return (1.5 - param.detach().cpu().float()) / LAST_PLACE


def assert_binomial(moved):
    """With bits that repeat, most weights stay, and the rest move ten times too far."""
    assert moved.mean() == pytest.approx(20, abs=0.5) and moved.std() < 5 and moved.min() > 2


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("setback", SETBACKS)
def test_counts_that_go_back(device, prepare, setback, every):
    assert_binomial(moves(SETBACKS[setback], device, every, prepare))


@pytest.mark.parametrize("setback", ["clear", "zero_"])
@pytest.mark.parametrize(
    "option", ["rounding_seed", "extra_weight_bits", "cpu_offload", "swap_dir"]
)
def test_with_other_options(tmp_path, setback, option):
    values = {"rounding_seed": 0, "extra_weight_bits": 8, "cpu_offload": True, "swap_dir": tmp_path}
    assert_binomial(moves(SETBACKS[setback], **{option: values[option]}))


def test_an_edit_through_data_on_the_cpu():
    assert_binomial(moves(_to_each_count(lambda state: state["step"].data.zero_()), every=1))


@pytest.mark.parametrize("setback", ["clear", "zero_"])
def test_inside_backward(device, setback):
    def inside_backward(optimizer):
        def step():
            del optimizer.step  # the block ends with the real one
            optimizer.zero_grad()
            with optimizer.step_in_backward():
                params_of(optimizer)[0].sum().backward()
            optimizer.step = step

        optimizer.step = step
        return optimizer

    assert_binomial(moves(SETBACKS[setback], device, prepare=inside_backward))


def test_a_state_that_is_loaded_again_and_again_while_the_weights_go_on(device):
    saved = []

    def load_the_first(optimizer):
        saved.append(copy.deepcopy(optimizer.state_dict()))
        optimizer.load_state_dict(saved[0])

    assert_binomial(moves(load_the_first, device))


def test_so_does_one_that_each_round_loads_into_a_new_optimizer(device):
    param = nn.Parameter(torch.full((2000,), 1.5, dtype=torch.bfloat16, device=device))
    param.grad, saved = torch.ones_like(param), None
    for _ in range(400):
        optimizer = FusedSGD([param], lr=0.05 * LAST_PLACE)
        optimizer.load_state_dict(saved or optimizer.state_dict())
        optimizer.step()
        saved = saved or copy.deepcopy(optimizer.state_dict())
    assert_binomial((1.5 - param.detach().cpu().float()) / LAST_PLACE)


def test_adamw_whose_state_is_cleared_every_ten_steps(device):
    param = nn.Parameter(torch.full((100_000,), 1.5, dtype=torch.bfloat16, device=device))
    param.grad, optimizer = torch.ones_like(param), FusedAdamW([param], lr=1e-4, weight_decay=0)
    for step in range(1, 2001):
        optimizer.step()
        if step % 10 == 0:
            optimizer.state.clear()
    moved = 1.5 - param.detach().float()
    assert moved.mean().item() == pytest.approx(0.2, abs=0.002)
    assert moved.min() > 0.02 and moved.max() < 0.45


@pytest.mark.parametrize("count", [2**24 - 3, 2**25 - 6, 2**40])
def test_counts_beyond_float32s_integers(back_end, count):
    def once(optimizer):
        for state in optimizer.state.values():
            if state["step"] == 1:
                state["step"].fill_(count)
            assert count / 2 <= state["step"] <= count * 2

    assert_binomial(moves(once, back_end, every=1))


@each_optimizer
def test_every_rule_takes_such_a_step(device, make):
    optimizer = train(build(make, "seven_bytes", device), [0])
    for state in optimizer.state.values():
        state["step"].fill_(2**24)
    counts = {state["step"].item() for state in train(optimizer, [1, 2]).state.values()}
    assert counts == {2**24 + 4} and all(p.isfinite().all() for p in params_of(optimizer))


@each_optimizer
@pytest.mark.parametrize("setback", ["clear", "zero_"])
def test_a_run_that_is_saved_after_a_setback_resumes_exactly(device, make, setback):
    def set_back():
        SETBACKS[setback](optimizer := train(build(make, "seven_bytes", device), [0, 1]))
        return optimizer

    saving, resumed = set_back(), build(make, "seven_bytes", device)
    for ours, theirs in zip(params_of(resumed), params_of(saving), strict=True):
        ours.data.copy_(theirs)
    resumed.load_state_dict(through_a_file(saving))
    runs = [saving, resumed, pickle.loads(pickle.dumps(saving))]
    assert_same_bits(
        [snapshot(train(run, [2, 3])) for run in runs], [snapshot(train(set_back(), [2, 3]))] * 3
    )


def test_a_run_that_is_rolled_back_with_its_weights_repeats_exactly(device):
    optimizer = train(build(FusedAdamW, "seven_bytes", device), [0])
    saved, weights = through_a_file(optimizer), [p.detach().clone() for p in params_of(optimizer)]
    expected = snapshot(train(optimizer, [1, 2]))
    for _ in range(3):
        optimizer.load_state_dict(saved)
        torch._foreach_copy_([p.data for p in params_of(optimizer)], weights)
        assert_same_bits(snapshot(train(optimizer, [1, 2])), expected)


def test_state_that_is_moved_away_and_back_keeps_its_bits(device):
    moved, twin = (train(build(FusedAdamW, "seven_bytes", device), [0]) for _ in range(2))
    for state in moved.state.values():
        state.update({key: value.to("cpu", copy=True).to(device) for key, value in state.items()})
    assert_same_bits(snapshot(train(moved, [1])), snapshot(train(twin, [1])))


def test_adagrads_state_dict_before_the_first_step_changes_no_bit(device):
    asked, loaded, twin = (build(FusedAdagrad, "seven_bytes", device) for _ in range(3))
    loaded.load_state_dict(through_a_file(asked))
    runs = [snapshot(train(optimizer, [0, 1])) for optimizer in (asked, loaded, twin)]
    assert_same_bits(runs[:2], runs[2:] * 2)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_largest_weight_stays_finite_where_the_nearest_would(every_kernel, dtype, sign):
    largest = torch.finfo(dtype).max
    last_place = largest * torch.finfo(dtype).eps / 2
    for places, expected in {0.4: largest, 1.1: torch.inf}.items():
        param = torch.full((500,), sign * largest, dtype=dtype, device=every_kernel)
        param.grad = torch.full_like(param, -sign)
        FusedSGD([param], lr=places * last_place).step()
        assert param.unique().tolist() == [sign * expected]


@pytest.mark.parametrize("options", [SEVEN_BYTES, {"extra_weight_bits": 16}], ids=str)
def test_pruned_weights_are_exported_as_zeros(device, options):
    model = nn.Linear(30, 30, bias=False).to(device, torch.bfloat16)
    optimizer = train(FusedAdamW(model.parameters(), **options), [0])
    mask = torch.rand(30, 30).to(device) < 0.5
    model.weight.data *= mask
    for _ in range(2):  # and once the bits have become masters
        assert optimizer.fp32_state_dict(model)["weight"].ne(0).equal(mask)
        optimizer.param_groups[0].update(extra_weight_bits=0, master_weights=True)


def test_the_seed_does_not_depend_on_where_a_new_parameter_is_allocated():
    seeds = set()
    for keeps_the_old in (False, True) * 5:
        optimizer = FusedAdamW(ones("cpu", 2, torch.bfloat16), rounding_seed=1)
        optimizer.step()
        params = optimizer.param_groups[0]["params"]
        old = [params.pop()]
        del optimizer.state[old[0]]
        if not keeps_the_old:
            old.clear()
        params += ones("cpu", 3, torch.bfloat16)
        optimizer.step()
        seeds.add(optimizer.param_groups[0]["rounding_seed"])
    assert seeds == {1}
