"""A rule of the user's own. The tests of every class also run one: see ElementwiseAdam."""

from typing import ClassVar
from unittest import mock

import pytest
import torch

from tests.optim.test_encoded_checkpoints import peak_bytes
from tests.support.steps import assert_same_bits
from tests.support.training import (
    MODES,
    SEVEN_BYTES,
    ElementwiseAdam,
    build,
    each_mode,
    ones,
    params_of,
    snapshot,
    train,
)
from tests.support.two_layers import model_in, weights_of
from torchops_ds._rules import elementwise
from torchops_ds.optim import ElementwiseOptimizer, FusedAdam, State


def rule(update, states=("m",), **hyperparameters):
    declared = {"states": dict.fromkeys(states, State()), "update": staticmethod(update)}
    declared["hyperparameters"] = {"lr": 0.1, **hyperparameters}
    return type("Mine", (ElementwiseOptimizer,), declared)


def whole_weights(optimizer):
    model = torch.nn.ParameterList(params_of(optimizer))
    return list(optimizer.fp32_state_dict(model).values())


def assert_mostly_close(actual, expected):
    """Another order of the arithmetic tips a rare rounding the other way."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ((ours - theirs).abs() > 2e-5).sum() <= 1 + theirs.numel() // 100
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_adam_written_in_torch_is_fused_adam(device, mode):
    options = {"weight_decay": 0.1, "rounding_seed": 0}
    ours, fused = (build(kind, mode, device, **options) for kind in (ElementwiseAdam, FusedAdam))
    assert_mostly_close(*(whole_weights(train(each, range(4))) for each in (ours, fused)))


def large(mode, layout=torch.contiguous_format):
    dtype, options = MODES[mode]
    torch.manual_seed(0)
    values = [torch.randn(5, 7, 11, 13).contiguous(memory_format=layout), torch.randn(1024)]
    params = [torch.nn.Parameter(value.to(dtype)) for value in values]
    return ElementwiseAdam(params, lr=0.01, **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["float32", "stochastic", "seven_bytes"])
def test_pieces_give_the_bits_of_the_whole(mode, layout):
    expected = snapshot(train(large(mode, layout), range(3)))
    with mock.patch.object(elementwise, "_EAGER_ON_A_CPU", 256):
        assert_same_bits(snapshot(train(large(mode, layout), range(3))), expected)


def test_update_never_sees_more_than_a_piece():
    sizes = []
    mine = rule(lambda w, g, state, step, lr: (sizes.append(w.numel()) or w - lr * g, state))
    optimizer = mine(ones("cpu", size=1 << 20))
    sizes.clear()
    optimizer.step()
    assert sum(sizes) == 1 << 20 and max(sizes) <= 1 << 17


@pytest.mark.parametrize("mode", ["float32", pytest.param("seven_bytes", marks=pytest.mark.slow)])
def test_a_compiled_step_fuses_it_in_one_graph_for_all_sizes_and_rates(fresh_compiler, mode):
    from torch._dynamo.utils import counters

    counters.clear()
    fused, eager = large(mode), large(mode)
    step = torch.compile(fused.step, fullgraph=True, backend="eager")
    graphs = []
    for seed in range(4):
        for group in (*fused.param_groups, *eager.param_groups):
            group["lr"] *= 0.9
        with mock.patch.object(
            elementwise, "_compiled_step", wraps=elementwise._compiled_step
        ) as m:
            train(fused, [seed], step)
        assert m.call_count == 2
        train(eager, [seed])
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[1] == graphs[3] and not counters["graph_break"]
    assert_mostly_close(whole_weights(fused), whole_weights(eager))


def test_it_may_work_in_place_and_hand_a_state_on(device):
    def update(weight, grad, state, step, lr, flag, name):
        assert flag is True and name == "text" and step.dim() == lr.dim() == 0
        last = state["m"].clone()
        return weight.sub_(lr * grad.mul_(step)), {"m": state["m"].add_(1), "last": last}

    (param,) = params = ones(device)
    optimizer = rule(update, ("m", "last"), flag=True, name="text")(params, max_grad_norm=9.0)
    for scale in (1, torch.inf, 1):  # the second step is skipped
        param.grad = torch.full_like(param, scale)
        optimizer.step()
    assert param.grad.tolist() == [1] * 5
    assert param.tolist() == pytest.approx([0.7] * 5)
    assert [optimizer.state[param][key].mean() for key in ("m", "last", "step")] == [2, 1, 2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w, g: w, "the result of update: expected a pair"),
        (lambda w, g: (w, {"n": g}), r"expected the states \['m'\], got \['n'\]"),
        (lambda w, g: (w, {"m": g.sum()}), r"'m' from update: expected shape \[256\].*got \[\]"),
        (lambda w, g: (w > 0, {"m": g}), "the weight from update: expected a tensor of floats"),
        (lambda w, g: (w - g / g.norm(), {"m": g}), "depend on each element alone"),
        (lambda w, g: (w, {"m": g - g.mean()}), "depend on each element alone"),
        (lambda w, g: (w - g if w.dim() > 1 else w, {"m": g}), "change with the shape"),
        (lambda w, g: (w - g.cumsum(0), {"m": g}), "depend on each element alone"),
        (lambda w, g: (w - g / g.abs().max(), {"m": g}), "depend on each element alone"),
        (lambda w, g: (w, {"m": g.maximum(g.sum() / g.abs().sum() - 99)}), "a call of aten::sum"),
        (lambda w, g: (w - max(float(g.norm()), 1e9) * g, {"m": g}), "a call of aten::linalg"),
        (lambda w, g: (w, {"m": g.clamp_(min=g[0] - 99)}), "a call of aten::select"),
    ],
)
def test_a_faulty_update_is_refused_when_the_optimizer_is_built(result, message):
    with pytest.raises(ValueError, match=f"Mine: .*{message}"):
        rule(lambda w, g, state, step, lr: result(w, g))(ones("cpu"), lr=0)


def test_so_is_a_reduction_at_every_hundredth_step():
    def update(weight, grad, state, step, lr):
        return weight - lr * torch.where(step % 100 == 0, grad / grad.norm(), grad), state

    with pytest.raises(ValueError, match="depend on each element alone"):
        rule(update)(ones("cpu"))


def test_stacks_masks_and_checks_are_no_reductions():
    def update(weight, grad, state, step, lr):
        assert grad.isfinite().all()
        largest = torch.stack([grad, state["m"], grad.new_ones(()).expand_as(grad)]).amax(0)
        weight[grad > 0] -= lr * largest[grad > 0]
        return weight, {"m": largest}

    rule(update)(params := ones("cpu"), lr=0.5).step()
    assert params[0].tolist() == [0.5] * 5


def lookahead(state):
    def update(weight, grad, state, step, lr, k):
        slow, fast = torch.where(step == 1, weight, state["slow"]), weight - lr * grad
        slow = torch.where(step % k == 0, slow.lerp(fast, 0.5), slow)
        return torch.where(step % k == 0, slow, fast), {"mean": grad, "slow": slow}

    declared = {"states": {"mean": State(), "slow": state}, "update": staticmethod(update)}
    return type("Mine", (ElementwiseOptimizer,), {**declared, "hyperparameters": {"lr": 1, "k": 5}})


@pytest.mark.parametrize("k", [5, 100])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, SEVEN_BYTES), (torch.float32, {"state_dtype": torch.bfloat16})],
)
def test_a_state_that_holds_weights_must_be_precise(device, dtype, options, k):
    param = torch.nn.Parameter(torch.randn(300).to(device, dtype))
    param.grad, start = torch.zeros_like(param), param.detach().clone()
    with pytest.raises(ValueError, match=r"states\['slow'\]: expected State\(precise=True\)"):
        lookahead(State())([param], k=k, **options)
    optimizer = lookahead(State(precise=True))([param], k=k, **options)
    for _ in range(k + 1):
        optimizer.step()
    assert param.equal(start)


def test_it_need_not_be_where_it_has_the_weights_dtype_until_the_options_change():
    optimizer = lookahead(State())(ones("cpu", dtype=torch.bfloat16))
    optimizer.step()
    optimizer.param_groups[0]["state_dtype"] = torch.int8
    with pytest.raises(ValueError, match="precise=True"):
        optimizer.step()


def two_averages(precise):
    def update(weight, grad, state, step, lr):
        new = {"slow": state["slow"].lerp(grad, 1e-4), "fast": state["fast"].lerp(grad, 0.1)}
        return weight - lr * (new["slow"] + new["fast"]), new

    declared = {"states": {"slow": State(precise=precise), "fast": State()}}
    return type("Mine", (ElementwiseOptimizer,), {**declared, "update": staticmethod(update)})


@pytest.mark.parametrize("store", ["memory", "cpu_offload", "swap_dir"])
def test_a_precise_state_is_float32_beside_codes(device, prepare, tmp_path, store):
    options = {"memory": {}, "cpu_offload": {store: True}, "swap_dir": {store: tmp_path}}[store]
    param = torch.nn.Parameter(torch.ones(3, 300, dtype=torch.bfloat16, device=device))
    expected = torch.zeros(3, 300, dtype=torch.float64)
    with prepare(two_averages(True)([param], **SEVEN_BYTES, **options)) as optimizer:
        for seed in range(20):
            expected.lerp_(train(optimizer, [seed]) and param.grad.cpu().double(), 1e-4)
        state = optimizer.state_dict()["state"][0]
        assert state.keys() == {"step", "slow", "fast_codes", "fast_scales", "extra_8_bits"}
        torch.testing.assert_close(state["slow"].cpu().double(), expected, rtol=0, atol=1e-9)


def test_a_checkpoint_from_before_a_state_was_precise_is_converted():
    old, new = (two_averages(each)(ones("cpu"), state_dtype=torch.int8) for each in (False, True))
    old.step()
    new.load_state_dict(old.state_dict())
    assert new.state[params_of(new)[0]]["slow"].tolist() == pytest.approx([1e-4] * 5, rel=0.13)


def test_noise_is_allowed_and_the_trial_leaves_the_generator_alone():
    mine, before = (
        rule(lambda w, g, state, step, lr: (w + torch.randn_like(w), state)),
        torch.get_rng_state(),
    )
    optimizer = mine(params := ones("cpu"))
    assert torch.get_rng_state().equal(before)
    optimizer.step()
    assert len(params[0].unique()) == 5


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"states": ["step"]}, "states: expected names whose keys nothing else uses"),
        ({"states": ["m", "m_scales"]}, "got 'm_scales'"),
        ({"maximize": False}, "names that no option or argument has"),
        ({"lr": None}, r"hyperparameters\['lr'\]: expected a number"),
    ],
)
def test_a_faulty_declaration_is_refused(declared, message):
    with pytest.raises(ValueError, match=message):
        rule(lambda *_, **__: None, **declared)


def test_bad_hyperparameters_and_states_are_refused_and_change_nothing():
    with pytest.raises(ValueError, match="betas: expected 2 numbers"):
        ElementwiseAdam(ones("cpu"), betas=0.9)
    with pytest.raises(ValueError, match="update: expected a static method"):
        ElementwiseOptimizer(ones("cpu"))
    optimizer = train(ElementwiseAdam(params := ones("cpu", 2)), [0])
    optimizer.state[params[1]]["exp_avg"] = torch.zeros(1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"'exp_avg': expected shape \[5\], got \[1\]"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("mode", [{}, SEVEN_BYTES])
def test_a_parameter_with_no_dimensions(device, mode):
    def update(weight, grad, state, step, lr):
        mean = state["m"].lerp(grad, 0.5)
        assert (weight - lr * mean).dtype == torch.float32
        return weight - lr * mean, {"m": mean}

    dtype = torch.bfloat16 if mode else torch.float32
    param = torch.nn.Parameter(torch.ones((), dtype=dtype).to(device))
    param.grad = torch.ones_like(param)
    rule(update)([param], lr=0.5, **mode).step()
    assert param.item() == 0.75


def test_a_hyperparameter_that_is_changed_in_place_reaches_no_other_piece():
    def update(weight, grad, state, step, lr, pair):
        lr *= pair[0].mul_(0.5) * step.add_(1)
        return weight - lr * grad, {}

    rate = torch.tensor(0.25, dtype=torch.float64)
    optimizer = rule(update, (), pair=(0.5, 0.5))(params := ones("cpu", 3), lr=rate)
    optimizer.step()
    assert torch.cat(params).unique().tolist() == [0.875] and rate == 0.25


@pytest.mark.parametrize("good_pieces", [0, 1])
def test_an_update_that_raises_halfway_spoils_no_run_in_silence(good_pieces):
    function = mock.Mock(side_effect=lambda w, g, state, step, lr: (w - lr * g, state))
    optimizer = rule(function)(ones("cpu", 2))
    good, saved = function.side_effect, optimizer.state_dict()
    function.side_effect = [(torch.zeros(5), {"m": torch.zeros(5)})] * good_pieces + [KeyError]
    with pytest.raises(KeyError):
        optimizer.step()
    function.side_effect = good
    if good_pieces:
        for call in (optimizer.step, optimizer.state_dict):
            with pytest.raises(RuntimeError, match="checkpoint"):
                call()
        optimizer.load_state_dict(saved)
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


class Lookahead(ElementwiseOptimizer):
    """Each second step, the weight goes halfway back to where it was."""

    states: ClassVar = {"slow": State(starts_as_weight=True), "mean": State()}

    @staticmethod
    def update(weight, grad, state, step, lr):
        mean = state["mean"].lerp(grad, 0.5)
        fast, slow = weight - lr * mean, state["slow"]
        slow = torch.where(step % 2 == 0, slow.lerp(fast, 0.5), slow)
        return torch.where(step % 2 == 0, slow, fast), {"slow": slow, "mean": mean}


@each_mode
@pytest.mark.parametrize("store", ["cpu_offload", "swap_dir", None])
def test_a_state_may_start_as_the_weight(device, mode, store, tmp_path):
    dtype, options = MODES[mode]
    options = {**options, **({store: store == "cpu_offload" or tmp_path} if store else {})}
    model = model_in(dtype, device)
    optimizer, before = Lookahead(model.parameters(), **options), weights_of(model)
    for _ in range(4):
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()
        slow = [optimizer.state[param]["slow"] for param in model.parameters()]
        assert_same_bits(weights_of(model), before)
        torch.testing.assert_close(
            slow,
            [*optimizer.fp32_state_dict(model).values()],
            rtol=2e-7,
            atol=0,
            check_device=False,
        )


def test_codes_beside_a_strided_tensor_take_no_memory_of_its_size():
    (param := torch.ones(4000, 2000).t()).grad = torch.ones(4000, 2000).t()
    (optimizer := ElementwiseAdam([param], state_dtype=torch.int8)).step()
    assert peak_bytes(optimizer.step) < 1.5 * param.numel()
