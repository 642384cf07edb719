"""What is Muon's own. The tests of every class cover its options, stores and checkpoints."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.support import products
from tests.support.steps import assert_same_bits
from tests.support.training import MODES, compiled, give_grads, snapshot, through_a_file, train
from torchops_ds._conformance import formats, reference
from torchops_ds._rules.muon import exchange, orthogonal, stages
from torchops_ds._rules.muon.iteration import Iteration
from torchops_ds._torch.dispatcher import argument_defaults
from torchops_ds.optim import FusedMuon

WIDE_TALL_AND_SQUARE = [(24, 96), (96, 24), (40, 40)]


def parameters(shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(s, generator=generator).to(device, dtype)) for s in shapes]


def distance(actual, expected):
    actual, expected = reference.exact(actual), reference.exact(expected)
    return float((actual - expected).norm() / expected.norm())


def expect_same_moves(ours, theirs, start):
    for mine, other, first in zip(ours, theirs, start, strict=True):
        assert distance(mine - first, other - first) < 0.04


def torch_has(adjust):
    """Asked while collecting, as `make gpu-check` takes a skip for a failure."""
    try:
        torch.optim.Muon([torch.zeros(1, 1)], adjust_lr_fn=adjust)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(
    "adjust", [None, "original", "match_rms_adamw", *filter(torch_has, ["spectral_unclamped"])]
)
def test_five_steps_move_a_matrix_as_torchs_muon_does(back_end, adjust, nesterov):
    start, ours, theirs = (parameters(WIDE_TALL_AND_SQUARE, back_end) for _ in range(3))
    options = {"lr": 0.02, "weight_decay": 0.01, "adjust_lr_fn": adjust, "nesterov": nesterov}
    optimizer = train(FusedMuon(ours, **options), range(5))
    peer = train(torch.optim.Muon(theirs, **options), range(5))
    expect_same_moves(ours, theirs, start)
    for mine, other in zip(ours, theirs, strict=True):
        buffers = (x["momentum_buffer"] for x in (optimizer.state[mine], peer.state[other]))
        torch.testing.assert_close(*buffers)


def test_the_other_tensors_get_adamw(back_end):
    def groups():
        params = parameters([(7,), (), (5, 6), (3,)], back_end)
        return [{"params": params[:2]}, {"params": params[2:], "use_muon": False, "lr": 0.05}]

    options = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.3}
    ours = train(FusedMuon(groups(), eps=0.5, adam_eps=0.01, **options), range(5))
    theirs = train(torch.optim.AdamW(groups(), eps=0.01, **options), range(5))
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), check_device=False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(6, 3, 2, 5), (40, 2, 2, 2)])
def test_a_kernel_is_the_matrix_of_its_output_channels(device, layout, shape):
    (kernel,) = parameters([shape], device)
    matrix = nn.Parameter(kernel.detach().flatten(1).clone())
    kernel.data = kernel.data.to(memory_format=layout)
    for param in (kernel, matrix):
        train(FusedMuon([param], lr=0.1, adjust_lr_fn="match_rms_adamw"), range(3))
    assert_same_bits(kernel.flatten(1), matrix)


@pytest.mark.parametrize("into_ours", [True, False])
def test_checkpoints_go_to_and_from_torchs_muon(into_ours):
    kinds = [torch.optim.Muon, FusedMuon][:: 1 if into_ours else -1]
    params = parameters(WIDE_TALL_AND_SQUARE)
    source = train(kinds[0](params, lr=0.02, momentum=0.9, ns_steps=4), range(3))
    start, resumed = copy.deepcopy(params), copy.deepcopy(params)
    target = kinds[1](resumed)
    target.load_state_dict(through_a_file(source))
    train(source, [3, 4])
    train(target, [3, 4])
    expect_same_moves(resumed, params, start)


@pytest.mark.parametrize(
    ("theirs", "group"),
    [(torch.optim.AdamW, {}), (torch.optim.SGD, {}), (torch.optim.Muon, {"use_muon": False})],
)
def test_a_checkpoint_of_another_rule_is_refused(theirs, group):
    params = parameters([(3, 4)])
    saved = train(theirs(params), [0]).state_dict()
    with pytest.raises(ValueError, match="expected a group of Muon's for matrices, or of AdamW's"):
        FusedMuon([{"params": params, **group}]).load_state_dict(saved)


@pytest.mark.parametrize("by_checkpoint", [False, True])
def test_eps_of_a_group_for_adamw_is_adamws(by_checkpoint):
    theirs = torch.optim.AdamW(parameters([(3, 4)]), weight_decay=0.1, eps=0.5)
    group = {"params": parameters([(3, 4)]), "use_muon": False}
    ours = FusedMuon([group if by_checkpoint else {**group, "eps": 0.5}])
    if by_checkpoint:
        ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(snapshot(train(ours, [0, 1])), snapshot(train(theirs, [0, 1])))


def test_a_group_that_changes_its_rule_starts_its_state_anew():
    optimizer = train(FusedMuon(params := parameters([(3, 4)])), [0, 1])
    for use_muon, names in [(False, {"exp_avg", "exp_avg_sq"}), (True, {"momentum_buffer"})]:
        optimizer.param_groups[0]["use_muon"] = use_muon
        optimizer.load_state_dict(through_a_file(optimizer))
        state = train(optimizer, [2]).state[params[0]]
        assert state.keys() == {"step", *names} and state["step"] == 1


def momentum_in(state):
    if "momentum_buffer_fine_codes" not in state:
        return state["momentum_buffer"].double().cpu()
    codes, scales = state["momentum_buffer_fine_codes"], state["momentum_buffer_scales"]
    return formats.decode_fine(codes.cpu(), scales.cpu())


def test_8_bit_momentum_stays_within_4_percent_of_float(back_end):
    """With 3 bits of mantissa it strays by 14%, and a model trains worse."""
    ours, wide = (
        train(FusedMuon(parameters([(24, 96)], back_end), state_dtype=dtype), range(60))
        for dtype in (torch.int8, None)
    )
    assert distance(*(momentum_in(*each.state.values()) for each in (ours, wide))) < 0.04


def test_a_float_momentum_loads_as_the_nearest_fine_codes(device):
    params = parameters([(9, 37)], device)
    saved = through_a_file(train(FusedMuon(params), range(3)))
    state = saved["state"][0]
    optimizer = FusedMuon(params, state_dtype=torch.int8, keep_options=True)
    optimizer.load_state_dict(saved)
    scales = formats.fine_scales(narrow := formats.rounded(momentum_in(state), 7, 0.5))
    expected = {
        "step": state["step"],
        "momentum_buffer_fine_codes": formats.encode_fine(narrow, scales, 0.5),
        "momentum_buffer_scales": scales,
    }
    torch.testing.assert_close(
        optimizer.state[params[0]], expected, rtol=0, atol=0, check_device=False
    )


def test_fine_codes_load_as_floats_exactly(device):
    params = parameters([(9, 37)], device)
    saved = through_a_file(train(FusedMuon(params, state_dtype=torch.int8), range(3)))
    optimizer = FusedMuon(params, keep_options=True)
    optimizer.load_state_dict(saved)
    assert optimizer.state[params[0]].keys() == {"step", "momentum_buffer"}
    assert_same_bits(momentum_in(optimizer.state[params[0]]), momentum_in(saved["state"][0]))


@pytest.fixture(params=products.DTYPES, ids=str)
def product_dtype(request):
    with products.products_in(request.param):
        yield request.param


def update_for(grad, **options):
    """The orthogonalized gradient."""
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    FusedMuon([param], lr=1, weight_decay=0, momentum=0, **options).step()
    return -param.detach() / math.sqrt(max(1, len(grad) / max(grad.size(1), 1)))


@pytest.mark.parametrize("shape", [(384, 1536), (1150, 390), (384, 384), (128, 200)])
def test_the_update_is_within_2_percent_of_float64(product_dtype, shape):
    grad = torch.randn(shape)
    exact = reference.orthogonalized(grad.double(), reference.Hyperparameters())
    bound = {torch.float32: 1e-4, torch.float16: 0.003, torch.bfloat16: 0.02}[product_dtype]
    assert distance(update_for(grad), exact) < bound


def test_so_is_it_in_the_devices_own_dtype(device):
    grad = torch.randn(256, 1024)
    exact = reference.orthogonalized(grad.double(), reference.Hyperparameters())
    with products.products_in(None), torch.autocast(device.type):
        assert distance(update_for(grad.to(device)), exact) < 0.02


@pytest.mark.parametrize("scale", [0, 1e-44, 1e-30, 1e-12, 1e25, 3e38])
@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_any_size_of_gradient_gives_the_update_of_float64(device, scale, eps):
    grad = (torch.rand(8, 40) * 2 - 1) * scale
    exact = reference.orthogonalized(grad.double(), reference.Hyperparameters(eps=eps or 1e-300))
    found = update_for(grad.to(device), eps=eps).cpu()
    torch.testing.assert_close(found, exact.float(), rtol=0, atol=1e-4)


each_polynomial = pytest.mark.parametrize(
    "options", [{}, {"ns_coefficients": "polar_express"}], ids=["torchs", "polar_express"]
)


@each_polynomial
@pytest.mark.parametrize("steps", [5, 8, 99])
def test_low_rank_gradients_give_bounded_updates(product_dtype, steps, options):
    for trial in range(3 if steps > 10 else 24):
        rank = [1, 2, 8, 64][trial % 4]
        left = torch.randn(128, rank) * torch.rand(rank)
        left = [left, left.sign(), left * (torch.rand(left.shape) < 0.05)][trial % 3]
        update = update_for(left @ torch.randn(rank, 400), ns_steps=steps, **options)
        assert torch.linalg.matrix_norm(update, 2) < 1.3


@each_polynomial
def test_so_do_a_few_rows_that_are_nearly_parallel(product_dtype, options):
    for trial in range(60):
        grad, rows = torch.zeros(128, 512), 2 + trial % 3
        grad[:rows] = torch.randn(rows, 1) * torch.randn(512) + 0.01 * torch.randn(rows, 512)
        assert torch.linalg.matrix_norm(update_for(grad, **options), 2) < 1.3


@pytest.mark.parametrize("shape", [(1, 1), (1, 70_000), (70_000, 1), (2, 3), (0, 4), (4, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_shape(device, shape, dtype):
    grad = torch.randn(shape, dtype=dtype)
    exact = reference.orthogonalized(grad.double(), reference.Hyperparameters())
    tolerance = 1e-12 if dtype == torch.float64 else 1e-4
    found = update_for(grad.to(device)).cpu().double()
    torch.testing.assert_close(found, exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_on_a_cpu_no_bit_depends_on_rounds(product_dtype, monkeypatch, mode):
    dtype, options = MODES[mode]

    def result():
        params = parameters([(9, 37), (37, 9), (130, 140), (3,)] * 3, "cpu", dtype)
        params[1].data = params[1].data.float()
        return snapshot(train(FusedMuon(params, use_muon=True, **options), range(2)))

    together = result()
    monkeypatch.setattr(stages, "_ELEMENTS_OF_A_RANK", 1)
    assert_same_bits(result(), together)


def test_a_round_is_bounded_and_ranks_get_equal_work():
    shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
    numels, costs = [*map(math.prod, shapes)], [exchange.cost(s, Iteration()) for s in shapes]
    for ranks in (1, 2, 4, 8):
        found = list(stages.rounds(numels, costs, ranks))
        assert sorted(index for members in found for index in members) == list(range(48))
        longest = 0
        for members in found:
            assert sum(numels[index] for index in members) <= ranks << 24
            hands = exchange.deal([costs[index] for index in members], ranks)
            longest += max(sum(costs[members[index]] for index in hand) for hand in hands)
        assert longest <= 1.1 * sum(costs) / ranks


def test_a_gpus_batches_hold_only_the_matrices_at_hand():
    def operations(count):
        matrices = [torch.empty(256, 1024, device="meta") for _ in range(count)]
        with FlopCounterMode(display=False) as counter:
            orthogonal.orthogonalize_(matrices, [Iteration()] * count)
        return counter.get_total_flops()

    one = 2 * 256**2 * (4 * 1024 + 14 * 256)  # two stretches, with 14 products of squares
    assert [operations(count) for count in (1, 3, 70)] == [one, 3 * one, 70 * one]


def test_a_gpus_batches_give_each_matrix_its_own_update(product_dtype, monkeypatch):
    def updates():
        matrices = [p.detach() for p in parameters([(130, 260), (37, 9), (4, 3, 5)] * 3)]
        orthogonal.orthogonalize_(matrices, [Iteration()] * 9)
        return matrices

    alone = updates()
    monkeypatch.setattr(orthogonal.products, "GPUS", ("cpu",))
    monkeypatch.setattr(orthogonal.products, "fast_dtype", lambda _: product_dtype)
    assert max(map(distance, updates(), alone)) < 0.02


@each_polynomial
def test_float16_products_need_no_subnormals(options):
    """Without a unit above 1, flushing them costs 2% here, and more on larger matrices."""
    grad = torch.randn(768, 3072)
    with products.products_in(torch.float32):
        exact = update_for(grad, **options)
    with products.products_in(torch.float16, flushes_subnormals=True):
        assert distance(update_for(grad, **options), exact) < 0.006


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ns_steps", 100),
        ("ns_steps", 2.5),
        ("ns_coefficients", (1.0, 2.0)),
        ("ns_coefficients", (1.0, 2.0, math.nan)),
        ("ns_coefficients", [(1.0, 2.0, 3.0)] * 4),
        ("ns_coefficients", "polar"),
        ("row_splits", (3, 0)),
        ("row_splits", 3),
        ("normuon_beta", 1.0),
        ("normuon_beta", True),
        ("cautious_decay", "maybe"),
        ("eps", -1.0),
        ("adam_eps", -1.0),
        ("momentum", -0.1),
        ("adjust_lr_fn", "rms"),
        ("use_muon", "maybe"),
        ("matrices", "experts"),
    ],
)
def test_a_bad_option_is_refused_before_anything_moves(name, value):
    params = parameters([(3,), (3, 4)])
    with pytest.raises(ValueError, match=f"FusedMuon: {name}: expected"):
        FusedMuon([{"params": params, name: value}], use_muon=True)
    optimizer = train(FusedMuon(params, use_muon=True), [0])
    before, optimizer.param_groups[0][name] = snapshot(optimizer), value
    with pytest.raises(ValueError, match=f"FusedMuon: {name}: expected"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def call_op(params, **options):
    buffers = [torch.zeros_like(param) for param in params]
    steps = [torch.zeros((), device=param.device) for param in params]
    scalars = [torch.tensor(value) for value in (0.1, 0.9, 0.0)]
    grads = [torch.ones_like(param) for param in params]
    torch.ops.deepspeed.fused_muon_(params, grads, buffers, steps, *scalars, **options)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_the_op_and_its_fake_refuse_under_their_own_name(where):
    matrix = torch.ones(2, 3, device=where)
    for params, options, words in [
        ([matrix, torch.ones(3, device=where)], {}, r"params\[1\]: expected 2 or more dim"),
        ([matrix, matrix], {}, r"params\[1\]: expected memory of its own"),
        ([matrix], {"max_grad_norm": 1.0}, "grad_norm: expected a tensor"),
        ([matrix], {"row_splits": [1, 2]}, r"params\[0\]: expected 3 rows, for row_splits"),
        ([matrix], {"normuon_beta": 0.9}, "statistics: expected 1 tensors, got 0"),
        ([matrix], {"normuon_beta": 0.9, "statistics": [matrix]}, r"statistics\[0\]: .*\[2, 1\]"),
        ([matrix], {"ns_steps": -1}, "ns_steps: expected an integer from 0 to 99, got -1"),
    ]:
        with pytest.raises(ValueError, match=f"^fused_muon_: {words}"):
            call_op(params, **options)
    assert where == "meta" or matrix.eq(1).all()


def test_the_schemas_defaults_are_the_classes():
    defaults = argument_defaults(torch.ops.deepspeed.fused_muon_.default)
    options = FusedMuon([torch.ones(1)]).defaults
    assert Iteration.read("", defaults) == Iteration.read("", options) == Iteration()


def test_a_compiled_step_is_one_graph(device, fresh_compiler):
    ours, eager = (FusedMuon(parameters([(8, 20), (20,)], device), use_muon=True) for _ in range(2))
    step, counter = compiled(ours.step)
    for seed in range(3):
        give_grads(ours.param_groups[0]["params"], seed)
        step()
    assert_same_bits(snapshot(ours), snapshot(train(eager, range(3))))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_inductor_hands_the_op_the_callers_memory(fresh_compiler):
    optimizer = FusedMuon(params := parameters(WIDE_TALL_AND_SQUARE))

    def step():  # it changes an object, so the graph holds the public op
        optimizer.param_groups[0]["lr"] = 0.01
        optimizer.step()

    with mock.patch("torchops_ds._step.muon_op.take_stages") as run:
        train(optimizer, [0], torch.compile(step, fullgraph=True))
    (bucket,) = run.call_args.args[1]
    given = [x for member in bucket.members for x in (member.weight, *member.state)]
    own = [x for p in params for x in (p, optimizer.state[p]["momentum_buffer"])]
    assert [x.data_ptr() for x in given] == [x.data_ptr() for x in own]
