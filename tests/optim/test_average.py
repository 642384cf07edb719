"""FusedEMA, in every store."""

import copy
import pickle

import pytest
import torch

from tests.optim.test_encoded_checkpoints import peak_bytes
from tests.support.steps import DTYPES, assert_same_bits
from tests.support.training import compiled, through_a_file
from tests.support.two_layers import model_in, weights_of
from torchops_ds.optim import FusedEMA

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(params=["device", "host", "file", "file and host"])
def store(request, tmp_path):
    folder = tmp_path / "é a" if "file" in request.param else None
    return {"cpu_offload": "host" in request.param, "swap_dir": folder}


@torch.no_grad()
def move(model, number):
    generator = torch.Generator().manual_seed(number)
    for param in model.parameters():
        param.add_(0.05 * torch.randn(param.shape, generator=generator).to(param))


def followed(model, ema, numbers, update=None):
    for number in numbers:
        move(model, number)
        ema.decay = 0.9 - 0.05 * (number % 3)
        (update or ema.update)()
    return ema


def averages(ema, model):
    return [*ema.fp32_state_dict(model, on_cpu=True).values()]


@each_dtype
def test_it_is_the_exact_average_with_a_changing_decay(device, dtype, store):
    model, twin = model_in(dtype, device), model_in(dtype, device)
    ema, exact = FusedEMA(model.parameters(), **store), [x.double() for x in weights_of(model)]
    for number in range(10):
        followed(model, ema, [number])
        exact = [
            x.lerp(y.double(), 1 - ema.decay) for x, y in zip(exact, weights_of(model), strict=True)
        ]
    tolerance = {torch.bfloat16: 4e-5, torch.float64: 1e-14}.get(dtype, 3e-7)
    found = averages(ema, model)
    torch.testing.assert_close([x.double() for x in found], exact, rtol=0, atol=tolerance)
    assert_same_bits(found, averages(followed(twin, FusedEMA(twin.parameters()), range(10)), twin))


def test_on_bfloat16_it_is_right_at_a_decay_of_four_nines():
    model = torch.nn.ParameterList([torch.linspace(1, 1.9, 4096).bfloat16()])
    ema, start = FusedEMA(model.parameters()), model[0].detach().double()
    model[0].data += 2**-6  # an update is then a twentieth of the last of the extra bits
    for _ in range(3000):
        ema.update()
    shares = (averages(ema, model)[0] - start) / 2**-6
    assert shares.mean().item() == pytest.approx(1 - 0.9999**3000, rel=0.01)
    assert shares.min() > 0.15 and shares.max() < 0.37


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 3), (torch.float16, 4), (torch.float32, 4)]
)
def test_its_bytes(dtype, size):
    (state,) = FusedEMA([torch.ones(1000, dtype=dtype)]).state_dict()["state"]
    assert sum(array.nbytes for array in state.values()) == size * 1000 + 4


@each_dtype
@pytest.mark.parametrize("fails", [False, True])
def test_applied_lends_the_average_and_gives_every_bit_back(device, dtype, store, fails):
    model = model_in(dtype, device)
    ema = followed(model, FusedEMA(model.parameters(), **store), range(3))
    before, wide = weights_of(model), averages(ema, model)
    with pytest.raises(KeyError) if fails else torch.no_grad(), ema.applied():
        assert_same_bits(weights_of(model), [x.to(dtype) for x in wide])
        if fails:
            raise KeyError
    assert_same_bits([weights_of(model), averages(ema, model)], [before, wide])


def test_it_makes_no_second_copy():
    ema = FusedEMA([torch.ones(8_000_000, dtype=torch.bfloat16)])

    def work():
        ema.update()
        with ema.applied():
            pass

    assert peak_bytes(work) < 5e6


def test_what_would_spoil_the_average_inside_the_block_raises():
    ema = FusedEMA([param := torch.ones(3)])
    with ema.applied():
        for call in (ema.update, ema.state_dict, ema.applied().__enter__):
            with pytest.raises(RuntimeError, match=r"no call inside applied\(\)"):
                call()
    with pytest.raises(RuntimeError, match="changed or cast inside the block"), ema.applied():
        param += 1
    assert param.tolist() == [1, 1, 1]


@each_dtype
def test_a_run_resumes_exactly(device, dtype, store):
    model = model_in(dtype, device)
    ema = followed(model, FusedEMA(model.parameters(), **store), range(3))
    resumed = FusedEMA((twin := copy.deepcopy(model)).parameters(), **store)
    resumed.load_state_dict(through_a_file(ema))
    assert resumed.decay == ema.decay
    ends = [averages(followed(*each, [3, 4]), each[0]) for each in [(model, ema), (twin, resumed)]]
    assert_same_bits(*ends)


def test_a_pickle_and_a_checkpoint_for_another_dtype_keep_the_average():
    model, wide = model_in(torch.bfloat16), model_in(torch.float32)
    ema = followed(model, FusedEMA(model.parameters()), range(3))
    (other := FusedEMA(wide.parameters())).load_state_dict(ema.state_dict())
    for each in [(other, wide), pickle.loads(pickle.dumps((ema, model)))]:
        assert_same_bits(averages(*each), averages(ema, model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_loads_the_state_of_diffusers_class(device, dtype, store):
    from diffusers.training_utils import EMAModel

    theirs = EMAModel((wide := model_in(torch.float32)).parameters(), decay=0.99)
    for number in range(5):
        move(wide, number)
        theirs.step(wide.parameters())
    ema = FusedEMA((model := model_in(dtype, device)).parameters(), **store)
    ema.load_state_dict(theirs.state_dict())
    assert ema.decay == 0.99
    tolerance = 2**-15 * (dtype == torch.bfloat16)
    torch.testing.assert_close(averages(ema, model), theirs.shadow_params, rtol=tolerance, atol=0)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    model = model_in(torch.float32)
    before = averages(ema := FusedEMA(model.parameters()), model)
    shadows = [torch.zeros_like(x) for x in before[:-1]]
    for last, words in [([], "a list of 4 averages"), ([torch.ones(9)], r"shape \[3\]")]:
        with pytest.raises(ValueError, match=words):
            ema.load_state_dict({"decay": 0.5, "shadow_params": shadows + last})
    assert_same_bits(averages(ema, model), before)
    assert ema.decay == 0.9999


def test_it_compiles_and_a_changing_decay_makes_no_new_graph(fresh_compiler):
    model, twin = model_in(torch.bfloat16), model_in(torch.bfloat16)
    ema, eager = FusedEMA(model.parameters()), FusedEMA(twin.parameters())
    update, counter = compiled(ema.update)
    followed(model, ema, range(6), update), followed(twin, eager, range(6))
    assert_same_bits(averages(ema, model), averages(eager, twin))
    assert counter.frame_count <= 2


def test_it_follows_a_model_to_another_layout(store):
    model, twin = model_in(torch.float32), model_in(torch.float32)
    ema, plain = FusedEMA(model.parameters(), **store), FusedEMA(twin.parameters())
    model[0].weight.data = model[0].weight.data.contiguous()
    assert_same_bits(*(averages(followed(x, y, [0]), x) for x, y in [(model, ema), (twin, plain)]))


TWICE = torch.ones(2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.nn.Linear(1, 1),), r"such as model\.parameters\(\), got Linear"),
        (([],), "at least one tensor"),
        (([torch.ones(1, dtype=torch.int64)],), r"params\[0\]: .* got int64"),
        (([TWICE, TWICE],), "memory"),
        (([torch.ones(1)], 1.5), r"decay: expected a number in \[0, 1\], got 1.5"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        FusedEMA(*arguments)


def test_values_from_a_config_work():
    assert FusedEMA([torch.ones(1)], "0.5", cpu_offload="true", swap_dir="None").decay == 0.5


@pytest.mark.parametrize("back", [torch.float32, torch.bfloat16], ids=str)
def test_a_cast_inside_the_block_raises_and_the_model_gets_its_weights(back):
    model = model_in(torch.float32)
    ema, before = followed(model, FusedEMA(model.parameters()), range(3)), weights_of(model)
    with pytest.raises(RuntimeError, match="cast inside the block"), ema.applied():
        model.bfloat16().to(back)
    assert_same_bits(weights_of(model), [x.to(back) for x in before])
