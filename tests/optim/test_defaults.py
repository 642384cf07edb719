"""The call that people type first trains a model rightly."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import bfloat16, float16, int8

from tests.support.steps import assert_same_bits
from tests.support.training import (
    CLASSES,
    SEVEN_BYTES,
    each_optimizer,
    ones,
    parameters,
    snapshot,
    through_a_file,
    train,
    two_groups,
)
from torchops_ds.optim import FusedAdam, FusedAdamW, FusedLion, FusedSGD

each_16_bit_dtype = pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)


def mean_of(tensor):
    return tensor.double().mean().item()


def after_steps(optimizer, count):
    for _ in range(count):
        optimizer.step()
    return optimizer.param_groups[0]["params"][0]


@each_16_bit_dtype
@pytest.mark.parametrize("make", [FusedAdam, FusedAdamW, FusedLion, FusedSGD])
@pytest.mark.parametrize("options", [{}, {"state_dtype": int8}], ids=["floats", "codes"])
def test_small_updates_of_16_bit_weights_count(device, prepare, make, dtype, options):
    optimizer = make(ones(device, dtype=dtype, size=4096), lr=1e-4, weight_decay=0, **options)
    assert mean_of(after_steps(prepare(optimizer), 100)) == pytest.approx(0.99, abs=5e-4)


@each_16_bit_dtype
def test_they_count_in_every_rule_and_store(any_class, dtype):
    def moved(dtype):
        generator = torch.Generator().manual_seed(0)
        (param,) = ones("cpu", dtype=dtype, size=(64, 64))
        param.grad = (1 + torch.rand(64, 64, generator=generator)).to(dtype)
        return 1 - after_steps(any_class([param], lr=1e-4), 50).detach().double().view(-1)

    exact = moved(torch.float32)
    assert float(moved(dtype) @ exact / (exact @ exact)) == pytest.approx(1, abs=0.15)


@each_16_bit_dtype
def test_false_asks_for_the_nearest_also_after_saving(device, dtype):
    def build(**options):
        return FusedAdam(ones(device, dtype=dtype, size=4096), lr=1e-4, **options)

    nearest, loaded = build(stochastic_rounding=False), build()
    assert mean_of(after_steps(nearest, 10)) == 1
    loaded.load_state_dict(through_a_file(nearest))
    for optimizer in (loaded, pickle.loads(pickle.dumps(nearest)), copy.deepcopy(nearest)):
        (param,) = optimizer.param_groups[0]["params"]
        param.grad = torch.ones_like(param)
        assert mean_of(after_steps(optimizer, 10)) == 1


def test_a_bfloat16_variance_decays(device):
    (param,) = ones(device, dtype=bfloat16, size=1024)
    optimizer = FusedAdam([param])
    after_steps(optimizer, 200)
    param.grad.fill_(0.01)
    after_steps(optimizer, 4800)
    exact = (1 - 0.999**200) * 0.999**4800 + 0.01**2 * (1 - 0.999**4800)
    assert mean_of(optimizer.state[param]["exp_avg_sq"]) == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}], ids=str)
def test_an_optimizer_that_is_built_anew_draws_other_bits(device, options):
    (param,) = ones(device, dtype=bfloat16, size=4096)
    for _ in range(400):
        after_steps(FusedSGD([param], lr=1e-4, **options), 5)
    assert mean_of(param) == pytest.approx(0.8, abs=0.003)
    assert param.double().std().item() == pytest.approx(0.028, abs=0.003)


def test_the_bits_depend_on_the_weights_and_not_on_torchs_generator(device):
    def run(torchs_seed, **options):
        torch.manual_seed(torchs_seed)
        before = torch.get_rng_state()
        optimizer = train(FusedAdam(parameters(device, bfloat16), **options), range(3))
        assert torch.equal(torch.get_rng_state(), before)
        return optimizer

    first = run(0)
    assert_same_bits(snapshot(run(1)), snapshot(first))
    seed = first.param_groups[0]["rounding_seed"]
    assert_same_bits(snapshot(run(2, rounding_seed=seed)), snapshot(first))
    assert not torch.equal(*(snapshot(x)[0]["p"] for x in (first, run(0, rounding_seed=seed + 1))))


@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}], ids=str)
def test_eight_extra_bits_show_an_update_from_the_first_step(device, options):
    (param,) = ones(device, dtype=bfloat16, size=1 << 16)
    param.data.fill_(1.5)
    optimizer = FusedAdam([param], lr=1e-4, **SEVEN_BYTES, **options)
    for total in (1e-3, 2e-3):  # both are under half of the last place
        assert 1.5 - mean_of(after_steps(optimizer, 10)) == pytest.approx(total, rel=0.1)


@pytest.mark.parametrize(
    "options", [{"master_weights": True}, {"extra_weight_bits": 16}, SEVEN_BYTES], ids=str
)
def test_what_starts_beside_a_weight_leaves_it_as_it_is(device, options):
    model = torch.nn.Linear(300, 7, bias=False, device=device, dtype=bfloat16)
    model.weight.data[0] = 0
    start, model.weight.grad = model.weight.detach().clone(), torch.zeros_like(model.weight)
    optimizer = FusedAdam(model.parameters(), lr=0, **options)
    optimizer.step()
    whole = optimizer.fp32_state_dict(model)["weight"]
    assert_same_bits(whole[0], start[0].float())
    assert torch.equal(whole, start.float()) is (options is not SEVEN_BYTES)
    assert_same_bits([model.weight.data, whole.bfloat16()], [start, start])


@each_optimizer
@pytest.mark.parametrize(
    "key", [{"cpu_offload": True}, {"swap_dir": "."}, {"keep_options": True}], ids=str
)
def test_an_option_of_the_whole_optimizer_is_refused_in_a_group(make, key):
    words = f"{next(iter(key))}: expected an argument of the constructor"
    with pytest.raises(ValueError, match=words):
        make([{"params": ones("cpu"), **key}])
    optimizer = make(ones("cpu"))
    with pytest.raises(ValueError, match=words):
        optimizer.add_param_group({"params": ones("cpu"), **key})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("make", CLASSES)
def test_every_class_leaves_rounding_to_us(make):
    assert inspect.signature(make).parameters["stochastic_rounding"].default is None


def test_adamw_has_the_signature_of_torchs():
    ours, theirs = (inspect.signature(x).parameters for x in (FusedAdamW, torch.optim.AdamW))
    assert [*ours][:6] == [*theirs][:6]
    for name, parameter in theirs.items():
        assert (ours[name].default, ours[name].kind) == (parameter.default, parameter.kind)


@pytest.mark.parametrize("arguments", [(), (0.02, (0.8, 0.9), 1e-3, 0.3, True)], ids=str)
def test_adamw_takes_the_steps_of_torchs(device, prepare, arguments):
    ours, theirs = (
        make(two_groups(parameters(device, dtype)), *arguments)
        for make, dtype in [(FusedAdamW, torch.float32), (torch.optim.AdamW, torch.float64)]
    )
    found, expected = snapshot(train(prepare(ours), range(5))), snapshot(train(theirs, range(5)))
    torch.testing.assert_close(
        found, expected, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("source", [torch.optim.Adam, torch.optim.AdamW])
def test_adamw_loads_a_checkpoint_as_torchs_does(source):
    saved = train(source(parameters("cpu"), weight_decay=0.5), range(2)).state_dict()
    ours, theirs = (make(parameters("cpu")) for make in (FusedAdamW, torch.optim.AdamW))
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(copy.deepcopy(saved))
    torch.testing.assert_close(snapshot(train(ours, [2])), snapshot(train(theirs, [2])))


def test_under_a_grad_scaler_adamw_leaves_the_gradients_as_torchs_does():
    results = []
    for make in (FusedAdamW, torch.optim.AdamW):
        param, scaler = torch.ones(3, requires_grad=True), torch.amp.GradScaler("cpu")
        scaler.scale(param.sum()).backward()
        scaler.step(make([param]))
        results.append([param, param.grad])
    torch.testing.assert_close(*results)
