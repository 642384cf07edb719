"""Steps on DTensors that are laid out by hand."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tests.support.steps import follow
from tests.support.training import OPTIMIZERS, each_optimizer_in_time
from torchops_ds._conformance import reference
from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion

from . import training
from .training import assert_ranks_match, assert_same, make_optimizer, snapshot, whole

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()

# Shape, the parameter's placements, and the gradient's. None is a plain tensor.
ONE_DIMENSION = [
    ((5, 3), [S0], [S0]),
    ((1, 4), [S0], [S0]),
    ((4, 5), [S1], [S1]),
    ((3, 3), [R], [R]),
    ((3, 2), None, None),
    ((7,), [R], [P]),
    ((), [R], [P]),
    ((2, 3), [R], [Partial("avg")]),
    ((3,), [S0], [R]),
    ((0,), [S0], [S0]),
]
TWO_DIMENSIONS = [
    ((5, 3), [R, S0], [R, S0]),
    ((5, 3), [S1, R], [S1, R]),
    ((3, 5), [S0, S1], [S0, S1]),
    ((3,), [S0, S0], [S0, S0]),
    ((4,), [R, R], [R, R]),
    ((4,), None, None),
    ((5,), [S0, R], [S0, P]),
    ((2, 3), [S0, R], [S0, P]),
    ((3,), [R, R], [P, P]),
]
RESHARDED = [((5, 2), [S0], [P]), ((5, 3), [S0], [S1]), ((5, 3), [R], [S0])]
LAYOUTS = {"1-D": ONE_DIMENSION + RESHARDED, "2-D": TWO_DIMENSIONS}


def values(shape, seed):
    """Multiples of 1/64: their parts add up exactly, in bfloat16 too."""
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.randint(-32, 32, shape, generator=generator) + 1) / 64


def place(tensor, placements):
    if placements is None or not dist.is_initialized():
        return tensor
    mesh = training.world() if len(placements) == 1 else training.mesh(rows=2, columns=2)
    settled = [R if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(tensor, mesh, settled, src_data_rank=None).to_local()
    for placement, coordinate in zip(placements, mesh.get_coordinate(), strict=True):
        if placement.is_partial():
            share = (2, -1) if placement.reduce_op == "sum" else (2, 0)
            local = local * share[coordinate]
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def make_params(layout, dtype=torch.float32):
    return [
        torch.nn.Parameter(place(values(shape, index).to(dtype), placements))
        for index, (shape, placements, _) in enumerate(layout)
    ]


def give_grads(params, layout, step):
    for index, (param, (shape, _, placements)) in enumerate(zip(params, layout, strict=True)):
        param.grad = place(values(shape, 100 * (step + 1) + index).to(param.dtype), placements)


def run(kind, layout, dtype=torch.float32, compiled=False, **options):
    params = make_params(layout, dtype)
    optimizer = make_optimizer(kind, params, **options)
    torch.compiler.reset()
    step = torch.compile(optimizer.step, fullgraph=True, backend=compiled) if compiled else None
    for number in range(3):
        give_grads(params, layout, number)
        grads = [whole(param.grad) for param in params]
        (step or optimizer.step)()
        assert_same([whole(param.grad) for param in params], grads)
    return snapshot(optimizer)


@pytest.fixture(params=LAYOUTS)
def case(request):
    ranks = request.getfixturevalue("two_ranks" if request.param == "1-D" else "four_ranks")
    return ranks, LAYOUTS[request.param]


@each_optimizer_in_time
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_grad_norm": 0.0},
        {"dtype": torch.float64},
        {"dtype": torch.bfloat16, "master_weights": True},
    ],
    ids=["clipped", "unclipped", "float64", "masters"],
)
def test_any_placement_equals_one_process(case, kind, options):
    ranks, layout = case
    assert_ranks_match(ranks.run(run, kind, layout, **options), run(kind, layout, **options))


def first_step(kind, layout):
    params = make_params(layout)
    give_grads(params, layout, 0)
    kind(params, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1, max_grad_norm=0.5).step()
    return [whole(param) for param in params]


@pytest.mark.parametrize("kind", [FusedAdam, FusedLion, FusedLamb])
def test_a_sharded_step_follows_the_formula(case, kind):
    ranks, layout = case
    params = make_params(layout, torch.float64)
    give_grads(params, layout, 0)
    factor = reference.clip_factor(reference.norm(param.grad for param in params), 0.5)
    settings = reference.Hyperparameters(eps=1e-8)
    expected = [
        follow(
            kind._rule_set.rules[0], p.detach(), p.grad * factor, [0 * p.grad] * 2, 1, settings
        ).param.float()
        for p in params
    ]
    assert_ranks_match(ranks.run(first_step, kind, layout), expected)


def count_collectives(kind, layout, apart=False, **options):
    params = make_params(layout)
    optimizer = kind([{"params": [param]} for param in params] if apart else params, **options)
    give_grads(params, layout, 0)
    with CommDebugMode() as mode:
        optimizer.step()
    return mode.get_total_counts()


@pytest.mark.parametrize(
    ("kind", "max_grad_norm", "expected"),
    [(FusedAdam, 0, 0), (FusedAdam, 1, 1), (FusedLion, 1, 1), (FusedLamb, 0, 1), (FusedLamb, 1, 2)],
)
def test_collectives_under_fsdp2(two_ranks, kind, max_grad_norm, expected):
    layout = [((5, 3), [S0], [S0])] * 8
    counts = two_ranks.run(count_collectives, kind, layout, apart=True, max_grad_norm=max_grad_norm)
    assert counts == [expected, expected]


@pytest.mark.parametrize(
    ("ranks", "layout"), [("two_ranks", ONE_DIMENSION), ("four_ranks", TWO_DIMENSIONS)]
)
def test_more_tensors_take_no_more_collectives(request, ranks, layout):
    few, many = (
        request.getfixturevalue(ranks).run(count_collectives, FusedLamb, tensors, max_grad_norm=1)
        for tensors in (layout, layout * 3)
    )
    assert few == many and few[0] > 0


def spoil_one_shard(kind, layout, poison):
    params = make_params(layout)
    optimizer = make_optimizer(kind, params)
    give_grads(params, layout, 0)
    optimizer.step()
    before = snapshot(optimizer)
    # A shard that no other rank holds.
    if dist.get_rank() == dist.get_world_size() - 1:
        params[2].grad.to_local()[0, 0] = poison
    optimizer.step()
    return before, snapshot(optimizer)


@each_optimizer_in_time
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_bad_gradient_on_one_rank_skips_the_step_on_all(case, kind, poison):
    ranks, layout = case
    for before, after in ranks.run(spoil_one_shard, kind, layout, poison):
        assert_same(after["tensors"], before["tensors"])
        assert before["norm"].isfinite() and not after["norm"].isfinite()


def round_ones(placements):
    """Equal weights and gradients everywhere: only the random bits tell elements apart."""
    param = torch.nn.Parameter(place(torch.ones(30, 64, dtype=torch.bfloat16), placements))
    param.grad = torch.ones_like(param)
    FusedAdam([param], lr=2**-9, stochastic_rounding=True).step()
    return param.detach().to_local() if placements else param.detach()


@pytest.mark.parametrize(
    ("placements", "distinct"),
    [([R, R], 1), ([R, S0], 2), ([S1, R], 2), ([S0, S1], 4), ([S1, S1], 4)],
    ids=str,
)
def test_replicas_round_alike_and_shards_differently(four_ranks, placements, distinct):
    shards = [tuple(shard.flatten().tolist()) for shard in four_ranks.run(round_ones, placements)]
    assert len(set(shards)) == distinct
    for shard in shards:
        assert set(shard) == {1, 1 - 2**-8}


def test_rounding_of_rows_does_not_depend_on_the_world_size(two_ranks, four_ranks):
    for ranks in (two_ranks, four_ranks):
        assert_same(torch.cat(ranks.run(round_ones, [S0])), round_ones(None))


def step_before_backward(kind):
    (param,) = make_params([((5, 3), [S0], None)])
    param.grad = torch.ones_like(param)
    loss = (param * param).sum()
    kind([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    return param._version


@each_optimizer_in_time
def test_autograd_notices_a_step_before_backward(two_ranks, kind):
    assert all(two_ranks.run(step_before_backward, kind))


def step_partial_parameter():
    params = make_params([((3,), [R], None), ((3,), [P], None)])
    for param in params:
        param.grad = place(torch.ones(3), [R])
    with pytest.raises(ValueError) as error:
        FusedAdam(params).step()
    return str(error.value), whole(params[0])


def test_a_partial_parameter_is_refused(two_ranks):
    for message, other in two_ranks.run(step_partial_parameter):
        assert message.startswith("FusedAdam: params[1]: expected a sharded or replicated DTensor")
        assert_same(other, values((3,), 0))


@pytest.mark.parametrize(
    ("kind", "backend", "options"),
    [
        (FusedAdam, "aot_eager", {"dtype": torch.bfloat16, "stochastic_rounding": True}),
        (FusedLion, "aot_eager", {"dtype": torch.bfloat16, "master_weights": True}),
        (FusedLamb, "aot_eager", {}),
        *(pytest.param(kind, "inductor", {}, marks=pytest.mark.slow) for kind in OPTIMIZERS),
    ],
)
def test_a_compiled_step_equals_the_eager_one(two_ranks, kind, backend, options):
    layout = [ONE_DIMENSION[index] for index in (0, 1, 4, 5)]
    eager, _ = two_ranks.run(run, kind, layout, **options)
    assert_ranks_match(two_ranks.run(run, kind, layout, compiled=backend, **options), eager)
