"""Ranks that step different parameters clip by the norm of all."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.support.training import OPTIMIZERS, state_names
from torchops_ds.optim import FusedAdam, SwappedAdam

from .training import (
    MAX_GRAD_NORM,
    assert_close,
    loss_at,
    make_model,
    mesh,
    shard,
    whole,
)

OPTIONS = {"lr": 0.01, "max_grad_norm": MAX_GRAD_NORM}


def run(model, optimizer, own, step=None):
    """Three steps. In the second, only the first layer's gradient is NaN."""
    norms = []
    for number in range(3):
        model.zero_grad()
        loss_at(model, number).backward()
        if number == 1:
            model[0].weight.grad *= math.nan
        (step or optimizer.step)()
        norms.append(own.last_grad_norm)
    assert own.skipped_steps == 1
    return norms, [whole(param) for param in model.parameters()]


def alone(kind):
    model = make_model()
    optimizer = kind(model.parameters(), **OPTIONS)
    return run(model, optimizer, optimizer)


def under_zero(kind, only_first=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = make_model()
    params = [model[0].weight] if only_first else model.parameters()
    optimizer = ZeroRedundancyOptimizer(params, kind, **OPTIONS)
    return run(model, optimizer, optimizer.optim)


@pytest.mark.parametrize("kind", [*OPTIMIZERS, SwappedAdam])
def test_zero_redundancy_optimizer_needs_no_argument(two_ranks, kind, tmp_path):
    kind = partial(kind, swap_dir=tmp_path) if kind is SwappedAdam else kind
    for result in two_ranks.run(under_zero, kind):
        assert_close(list(result), list(alone(kind)), 2e-5)


def test_a_rank_without_parameters_takes_part(two_ranks):
    first, second = two_ranks.run(under_zero, FusedAdam, only_first=True)
    assert_close(list(first), list(second), 0)
    assert first[0][0] > 0


def as_stages(kind, compiled=False, sharded=False):
    """Each stage steps its own layers. All run the whole model, so only the first step agrees."""
    model, group = make_model(), dist.group.WORLD
    if sharded:
        grid = mesh(stage=2, data=2)
        model, group = shard(model, grid["data"]), grid.get_group("stage")
    own = list((model[:2] if group.rank() == 0 else model[2:]).parameters())
    optimizer = kind(own, norm_group=group, **OPTIONS)
    loss_at(model, 0).backward()
    step = optimizer.step
    (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)()
    return optimizer.last_grad_norm, [
        whole(optimizer.state[param][state_names(optimizer, param)[0]]) for param in own
    ]


def assert_stages_make_the_whole(results, kind):
    model = make_model()
    optimizer = kind(model.parameters(), **OPTIONS)
    loss_at(model, 0).backward()
    optimizer.step()
    moments = [
        optimizer.state[param][state_names(optimizer, param)[0]] for param in model.parameters()
    ]
    assert_close([norm for norm, _ in results], [optimizer.last_grad_norm] * len(results), 2e-5)
    assert_close(results[0][1] + results[-1][1], moments, 2e-5)


@pytest.mark.parametrize(
    ("kind", "compiled"), [*((k, False) for k in OPTIMIZERS), (FusedAdam, True)]
)
def test_pipeline_stages(two_ranks, kind, compiled):
    assert_stages_make_the_whole(two_ranks.run(as_stages, kind, compiled), kind)


def test_stages_that_are_sharded(four_ranks):
    assert_stages_make_the_whole(four_ranks.run(as_stages, FusedAdam, sharded=True), FusedAdam)


def test_what_is_no_process_group():
    with pytest.raises(ValueError, match=r"norm_group: expected a ProcessGroup .* got \[0, 1\]"):
        FusedAdam(make_model().parameters(), norm_group=[0, 1])


def with_a_frozen_stage():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    own = model[0] if dist.get_rank() == 0 else model[2].requires_grad_(False)
    optimizer = FusedAdam(own.parameters(), norm_group=dist.group.WORLD, **OPTIONS)
    scaler.scale(loss_at(model, 0)).backward()
    optimizer.grad_scale = torch.tensor(scaler.get_scale())
    optimizer.found_inf = torch.zeros(()) if dist.get_rank() == 0 else 0  # as GradScaler sums them
    optimizer.step()
    norm = optimizer.last_grad_norm
    twin = copy.deepcopy(optimizer)
    optimizer.zero_grad()
    saved = get_optimizer_state_dict(own, optimizer)  # steps only where there is no state
    twin.step()  # the ranks are still in step
    with pytest.raises(TypeError, match="clips across ranks cannot be pickled"):
        pickle.dumps(optimizer)
    optimizer.param_groups[0]["max_grad_norm"] = 0
    pickle.dumps(optimizer)
    return norm.item(), twin.last_grad_norm.item(), len(saved["state"])


def test_a_frozen_stage_steps_saves_and_is_copied(two_ranks):
    first, second = two_ranks.run(with_a_frozen_stage)
    assert first[:2] == second[:2] and first[0] > 0 and (first[2], second[2]) == (2, 0)
