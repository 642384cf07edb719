"""Muon on DTensors equals Muon in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.support import experts
from tests.support.training import MUON_VARIANTS, Muon
from torchops_ds._rules.muon import exchange, stages
from torchops_ds._step import backward_pass
from torchops_ds.optim import FusedMuon

from . import training
from .training import assert_ranks_match, assert_same, make_model, make_optimizer, shard, train

SHAPES = [(7, 6), (1, 5), (9, 3, 2), (5,), (6, 7), (0, 4)]


def alone(steps, **options):
    model = make_model()
    return train(model, make_optimizer(Muon, model.parameters(), **options), steps)


def fsdp(steps, load=None, save=None, compiled=False, **options):
    model = shard(make_model())
    optimizer = make_optimizer(Muon, model.parameters(), **options)
    if compiled:
        torch.compiler.reset()
        optimizer.step = torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")
    if load:
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    result = train(model, optimizer, steps, dist.get_rank(), dist.get_world_size())
    if save:
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.save(saved, checkpoint_id=save)
    return result


@pytest.mark.parametrize("options", [{}, {"compiled": True}, {"cpu_offload": True}], ids=str)
def test_two_ranks_equal_one_with_clipping(two_ranks, options):
    expected = alone(range(4))
    assert expected["norm"] > 10 * training.MAX_GRAD_NORM
    assert_ranks_match(two_ranks.run(fsdp, range(4), **options), expected, rtol=2e-4)


@pytest.mark.parametrize("options", [{}, MUON_VARIANTS], ids=["plain", "variants"])
def test_a_checkpoint_from_two_ranks_resumes_on_one(one_rank, two_ranks, tmp_path, options):
    two_ranks.run(fsdp, range(2), save=tmp_path, **options)
    resumed = one_rank.run(fsdp, range(2, 4), load=tmp_path, **options)
    assert_ranks_match(resumed, alone(range(4), **options), rtol=2e-4)


def stepped(shapes, placements=None, sizes=None, round_size=1 << 24, matrices="flattened", **more):
    """With the number of collectives in a step, and the shapes that this rank orthogonalized."""
    torch.manual_seed(0)

    def noise(shape):
        whole = torch.randn(shape)
        if placements is None:
            return whole
        here = [Shard(0) if len(shape) == 1 and p.is_shard() else p for p in placements]
        return distribute_tensor(whole, training.mesh(**sizes), here, src_data_rank=None)

    params = [nn.Parameter(noise(shape)) for shape in shapes]
    groups = [{"params": [p], "matrices": matrices, **more} for p in params]
    optimizer = FusedMuon(groups, use_muon=True)
    for _ in range(2):
        for param in params:
            param.grad = noise(param.shape)
        with (
            torch.profiler.profile() as profile,
            mock.patch.object(stages, "_ELEMENTS_OF_A_RANK", round_size),
            mock.patch.object(exchange, "orthogonalize_", wraps=exchange.orthogonalize_) as work,
        ):
            optimizer.step()
    own = [tuple(whole.shape) for call in work.call_args_list for whole in call.args[0]]
    collectives = [event for event in profile.events() if event.name.startswith("c10d::")]
    return [*map(training.whole, params)], len(collectives), own


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize("round_size", [1, 1 << 24])
def test_uneven_and_empty_shards_give_the_same_bits(two_ranks, placement, round_size):
    for result in two_ranks.run(stepped, SHAPES, [placement], {"world": 2}, round_size):
        assert_same(result[0], stepped(SHAPES)[0])


@pytest.mark.parametrize("placements", [[Replicate(), Shard(0)], [Shard(0), Shard(1)]], ids=str)
def test_so_does_a_mesh_of_two_axes(four_ranks, placements):
    for result in four_ranks.run(stepped, SHAPES[:-1], placements, {"replicas": 2, "shards": 2}):
        assert_same(result[0], stepped(SHAPES[:-1])[0])


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Shard(2)], ids=str)
def test_so_do_stacks_and_whole_experts_stay_on_their_rank(two_ranks, placement):
    shapes, stacked = [(3, 4, 9), (1, 6, 2)], {"matrices": "stacked"}
    for weights, collectives, _ in two_ranks.run(
        stepped, shapes, [placement], {"world": 2}, **stacked
    ):
        assert_same(weights, stepped(shapes, **stacked)[0])
        assert (collectives == 0) is (placement == Shard(0))


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize(
    ("matrices", "shapes"),
    [
        ("flattened", [(7, 6), (7, 1, 4)]),
        ("stacked", [(3, 7, 5), (1, 7, 2), (7, 3)]),
        ("transposed", [(5, 7), (1, 7)]),
    ],
)
def test_the_variants_match_too_for_one_more_collective(two_ranks, placement, matrices, shapes):
    options = {"matrices": matrices, "row_splits": (5, 2), "lr": 0.1, **MUON_VARIANTS}
    for weights, collectives, _ in two_ranks.run(
        stepped, shapes, [placement], {"world": 2}, **options
    ):
        torch.testing.assert_close(weights, stepped(shapes, **options)[0])
        assert collectives == (0 if placement.is_replicate() else 3)


def mixture_of_experts(sharded):
    model = experts.Model()
    for module in (model.experts, model) if sharded else ():
        fully_shard(module, mesh=training.world())
    experts.train(model, [FusedMuon(model, lr=0.02)], range(3))
    return [*map(training.whole, model.parameters())]


def test_a_model_with_experts_under_fsdp2(two_ranks):
    assert_ranks_match(two_ranks.run(mixture_of_experts, True), mixture_of_experts(False))


@pytest.mark.parametrize("layers", [2, 20])
def test_two_collectives_serve_any_number_and_each_rank_takes_half(two_ranks, layers):
    shapes = [(8, 24), (8, 8)] * layers
    for _, collectives, own in two_ranks.run(stepped, shapes, [Shard(0)], {"world": 2}):
        assert collectives == 2
        assert sorted(own) == sorted(shapes[:layers])


@mock.patch.object(backward_pass, "_BYTES_AT_ONCE", 1)
def matrices_taken_inside_backward():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    for module in (*model, model):
        fully_shard(module, mesh=training.world())
    loss = training.loss_at(model, 0)
    with (
        mock.patch.object(exchange, "orthogonalize_", wraps=exchange.orthogonalize_) as work,
        Muon(model.parameters()).step_in_backward(),
    ):
        loss.backward()
    return [len(call.args[0]) for call in work.call_args_list if call.args[0]]


def test_inside_backward_too_each_rank_takes_half(two_ranks):
    assert two_ranks.run(matrices_taken_inside_backward) == [[1, 1, 1]] * 2


def with_a_bad_moment():
    model = shard(make_model())
    optimizer = Muon(model.parameters())
    before, state = train(model, optimizer, [0]), optimizer.state[model[0].bias]
    with (
        mock.patch.dict(state, exp_avg=state["exp_avg"].int()),
        pytest.raises(ValueError, match=r"exp_avgs\[0\]: expected"),
    ):
        optimizer.step()
    assert_same(training.snapshot(optimizer), before)


def test_a_refusal_comes_before_any_matrix_has_moved(one_rank):
    one_rank.run(with_a_bad_moment)
