"""Split rows, Polar Express, NorMuon and cautious decay, against their papers in float64."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.support.steps import assert_same_bits
from tests.support.training import (
    MUON_VARIANTS,
    SEVEN_BYTES,
    compiled,
    give_grads,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from torchops_ds.optim import FusedMuon

# As the paper prints them, to fewer digits. It divides the input of each step by 1.01.
POLAR_EXPRESS = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]
LAYOUTS = {None: (12, 20), "flattened": (12, 2, 5), "stacked": (3, 12, 7), "transposed": (9, 12)}
LAYOUTS["stacked_transposed"] = (3, 7, 12)
VARIANTS = {
    "splits": {"row_splits": (6, 2, 4)},
    "polar_express": {"ns_coefficients": "polar_express"},
    "triples": {"ns_coefficients": [(3.0, -3.2, 1.2), (1.5, -0.5, 0)], "ns_steps": 2},
    "normuon": {"normuon_beta": 0.8},
    "cautious": {"cautious_decay": True},
    "all": {"row_splits": (6, 2, 4), **MUON_VARIANTS},
}


def orthogonalized(matrix, options):
    x, given = matrix / matrix.norm(), options.get("ns_coefficients")
    is_polar = given == "polar_express"
    x = x / 1.01 if is_polar else x
    for a, b, c in POLAR_EXPRESS if is_polar else given or [(3.4445, -4.775, 2.0315)] * 5:
        x = x / 1.01 if is_polar else x
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def by_the_papers(weight, grads, options, lr, decay):
    """One matrix, with a row for each neuron."""
    momentum, variance = 0, 0
    for grad in grads:
        momentum = 0.95 * momentum + 0.05 * grad
        update = orthogonalized(0.95 * momentum + 0.05 * grad, options)
        if beta := options.get("normuon_beta"):
            variance = beta * variance + (1 - beta) * update.square().mean(1, keepdim=True)
            evened = update / (variance.sqrt() + 1e-10)
            update = evened * update.norm() / evened.norm()
        update = update * max(1, weight.size(0) / weight.size(1)) ** 0.5
        decays = update * weight >= 0 if options.get("cautious_decay") else 1
        weight = weight - lr * (update + decay * decays * weight)
    return weight


def matrices_of(tensor, layout, options):
    whole = tensor.detach().cpu().double()
    whole = whole.mT if "transposed" in str(layout) else whole
    stack = whole if "stacked" in str(layout) else whole.flatten(1)[None]
    return [band for matrix in stack for band in matrix.split(options.get("row_splits", 12))]


def build(device="cpu", dtype=torch.float32, **options):
    """Every variant, on a tensor of each layout and a vector."""
    generator, groups = torch.Generator().manual_seed(0), []
    for layout, shape in LAYOUTS.items():
        values = [torch.randn(each, generator=generator).to(device, dtype) for each in (shape, 5)]
        params = [*map(nn.Parameter, values)]
        groups.append({"params": params, "matrices": layout, "row_splits": (6, 2, 4)})
    return FusedMuon(groups, lr=0.05, use_muon=True, **{**MUON_VARIANTS, **options})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_follows_its_paper(back_end, variant, layout):
    options, grads = VARIANTS[variant], []
    param = nn.Parameter(torch.randn(LAYOUTS[layout]).to(back_end))
    start = matrices_of(param, layout, options)
    optimizer = FusedMuon([{"params": [param], "matrices": layout, **options}], 0.1, 0.5)
    for seed in range(4):
        train(optimizer, [seed])
        grads.append(matrices_of(param.grad, layout, options))
    expected = [by_the_papers(w, g, options, 0.1, 0.5) for w, *g in zip(start, *grads, strict=True)]
    torch.testing.assert_close(matrices_of(param, layout, options), expected, rtol=0, atol=3e-5)


def test_polar_express_converges_as_its_steps_go_on():
    left, _, right = torch.linalg.svd(torch.randn(16, 40).double(), full_matrices=False)
    param = nn.Parameter(torch.zeros(16, 40).double())
    param.grad = left * torch.logspace(-2.5, 0, 16) @ right
    FusedMuon([param], 1, 0, ns_coefficients="polar_express", ns_steps=10).step()
    torch.testing.assert_close(-param.detach(), left @ right, rtol=0, atol=1e-12)


def test_normuon_leaves_rows_and_matrices_of_zeros_alone(device):
    params = [nn.Parameter(torch.ones(4, 6, device=device)) for _ in range(2)]
    give_grads(params, 0)
    params[0].grad.zero_(), params[1].grad[2].zero_()
    FusedMuon(params, 0.1, 0, normuon_beta=0.9).step()
    assert params[0].eq(1).all() and params[1].eq(1).all(1).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("store", ["cpu_offload", "swap_dir", "compiled", "inside backward"])
@pytest.mark.parametrize(("dtype", "mode"), [(torch.float32, {}), (torch.bfloat16, SEVEN_BYTES)])
def test_every_way_to_step_gives_the_same_bits(
    device, tmp_path, fresh_compiler, store, dtype, mode
):
    where = {"cpu_offload": {"cpu_offload": True}, "swap_dir": {"swap_dir": tmp_path}}
    plain, other = (
        build(device, dtype, **mode),
        build(device, dtype, **mode, **where.get(store, {})),
    )
    step, counter = compiled(other.step) if store == "compiled" else (other.step, None)
    for seed in range(3):
        train(plain, [seed])
        if store != "inside backward":
            train(other, [seed], step)
            continue
        pairs = zip(params_of(other), params_of(plain), strict=True)
        with other.step_in_backward():
            sum((ours * theirs.grad).sum() for ours, theirs in pairs).backward()
    assert_same_bits(snapshot(other), snapshot(plain))
    assert counter is None or counter.frame_count == 1


def test_a_skipped_step_changes_no_variance(device):
    optimizer = train(build(device, max_grad_norm=1.0), [0])
    before = snapshot(optimizer)
    params_of(optimizer)[0].grad.fill_(torch.inf)
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("distributed", [False, True])
def test_a_run_resumes_exactly(tmp_path, distributed):
    options = {**SEVEN_BYTES, "ns_coefficients": POLAR_EXPRESS}
    first = train(build("cpu", torch.bfloat16, **options), range(2))
    second = build("cpu", torch.bfloat16, **options)
    if distributed:
        models = [nn.ParameterList(params_of(each)) for each in (first, second)]
        dcp.save(get_optimizer_state_dict(models[0], first), checkpoint_id=tmp_path)
        dcp.load(saved := get_optimizer_state_dict(models[1], second), checkpoint_id=tmp_path)
        set_optimizer_state_dict(models[1], second, saved)
    else:
        second.load_state_dict(through_a_file(first))
    for ours, theirs in zip(params_of(second), params_of(first), strict=True):
        ours.detach().copy_(theirs)
    assert_same_bits(snapshot(train(second, [2])), snapshot(train(first, [2])))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "option",
    [{"matrices": "transposed"}, *(VARIANTS[name] for name in ("splits", "normuon", "cautious"))],
)
def test_a_distributed_checkpoint_loses_no_option_in_silence(tmp_path, option):
    models = [nn.Linear(12, 12, bias=False) for _ in range(2)]
    first = train(FusedMuon([{"params": [models[0].weight], **option}]), [0])
    second = FusedMuon([models[1].weight])
    dcp.save(get_optimizer_state_dict(models[0], first), checkpoint_id=tmp_path)
    dcp.load(saved := get_optimizer_state_dict(models[1], second), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=f"expected the {next(iter(option))} that it was saved"):
        set_optimizer_state_dict(models[1], second, saved)


def test_normuon_may_join_a_run_that_is_under_way():
    plain = train(build(normuon_beta=None), range(3))
    joined = copy.deepcopy(plain)
    joined.param_groups[0]["normuon_beta"] = 0.9
    ours, theirs = (snapshot(train(each, [3]))[0] for each in (joined, plain))
    assert ours["step"] == 4 and ours["row_variance"].shape == (12, 1)
    assert_same_bits(ours["momentum_buffer"], theirs["momentum_buffer"])


def test_a_group_has_their_keys_only_where_they_are_set():
    (group,) = FusedMuon([torch.ones(2, 2)]).state_dict()["param_groups"]
    assert not {"row_splits", "normuon_beta", "cautious_decay"} & group.keys()


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((5, 6), {"row_splits": [3, 3]}, r"6 rows, for row_splits=\[3, 3\], got 5"),
        ((6, 5, 2), {"row_splits": [3, 3], "matrices": "stacked"}, "6 rows, .* got 5"),
        ((6, 5, 2), {"matrices": "transposed"}, "2 dimensions"),
    ],
)
def test_options_that_do_not_fit_a_tensor_are_refused(shape, options, words):
    with pytest.raises(ValueError, match=rf"FusedMuon: params\[0\]: expected {words}"):
        FusedMuon([{"params": [torch.ones(shape)], **options}])
