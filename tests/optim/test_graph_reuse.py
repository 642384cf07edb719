"""A compiled step keeps its graph through a run, and equals the eager one whatever is around it."""

import copy
import random
from unittest import mock

import pytest
import torch

from tests.support.steps import assert_same_bits
from tests.support.training import (
    build,
    compiled,
    each_optimizer_in_time,
    give_grads,
    params_of,
    snapshot,
    train,
)
from torchops_ds._step import upkeep
from torchops_ds.optim import FusedAdam, FusedLamb

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def graphs_of(run, backend="aot_eager"):
    """`run(prepare)` must give the same with functions that `prepare` compiles."""
    counters = []

    def prepare(function):
        function, counter = compiled(function, backend)
        counters.append(counter)
        return function

    assert_same_bits(run(prepare), run(lambda function: function))
    return sum(counter.frame_count for counter in counters)


def experts(kind, device, count=8, **options):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(3 + i % 3, 5, generator=generator) for i in range(count)]
    params = [torch.nn.Parameter(value.to(device, torch.bfloat16)) for value in values]
    groups = [{"params": params[:3], "lr": 0.1}, {"params": params[3:]}]
    return kind(groups, master_weights=True, **options), params


@each_optimizer_in_time
def test_fifty_loads_take_one_graph(device, kind):
    def run(prepare):
        optimizer = build(kind, "masters", device)
        step, saved = prepare(optimizer.step), []
        for seed in range(50):
            saved.append(copy.deepcopy(train(optimizer, [seed], step).state_dict()))
            optimizer.load_state_dict(saved[seed // 2])
        return snapshot(train(optimizer, [50], step))

    assert graphs_of(run) == 1


@each_optimizer_in_time
def test_fifty_sets_of_gradients_take_one_graph(device, kind):
    def run(prepare):
        optimizer, params = experts(kind, device, max_grad_norm=1.0)
        step, seen = prepare(optimizer.step), []
        for chosen in random.Random(0).sample(range(1, 256), 50):
            optimizer.zero_grad()
            give_grads([p for i, p in enumerate(params) if chosen >> i & 1], chosen)
            step()
            seen.append(optimizer.last_grad_norm)
            if kind is FusedLamb:
                seen.append(torch.tensor(optimizer.get_lamb_coeffs()))
        return [seen, snapshot(optimizer)]

    assert graphs_of(run, "inductor" if kind is FusedAdam else "aot_eager") == 1


def test_unfreezing_fifty_layers_one_by_one_takes_one_graph(device):
    def run(prepare):
        optimizer, params = experts(FusedAdam, device, 50)
        step = prepare(optimizer.step)
        for param in params:
            param.requires_grad_(False)
        for layer in range(50):
            params[-1 - layer].requires_grad_()
            give_grads(params[-1 - layer :], layer)
            step()
            assert not any(optimizer.state.get(param) for param in params[: -1 - layer])
        return snapshot(optimizer)

    assert graphs_of(run) == 1


def test_a_parameter_without_a_gradient_keeps_its_version(device):
    optimizer, params = experts(FusedAdam, device)
    step, _ = compiled(optimizer.step)
    for stepped in (params[:2], params[1:3]):
        optimizer.zero_grad()
        give_grads(stepped, 0)
        idle, moved = params[0].square().sum(), params[1].square().sum()
        step()
    idle.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        moved.backward()


def test_a_step_without_any_gradient_among_others(device):
    def run(prepare):
        optimizer, params = experts(FusedAdam, device, max_grad_norm=1.0)
        step = prepare(optimizer.step)
        for count in (1, 0, 2, 0, 3, 0, 8):
            optimizer.zero_grad()
            give_grads(params[:count], count)
            step()
        return snapshot(optimizer)

    assert graphs_of(run) <= 3


def test_zero_grad_in_the_graph_with_changing_sets(device):
    def run(prepare):
        optimizer, params = experts(FusedAdam, device)
        step = prepare(lambda: (optimizer.step(), optimizer.zero_grad()))
        for first in range(12):
            give_grads(params[first % 8 :][: 1 + first // 8], first)
            step()
            assert all(param.grad is None for param in params)
        return snapshot(optimizer)

    assert graphs_of(run) == 1


def halve_lr_first(optimizer):
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] / 2
    optimizer.step()


def replace_a_gradient_first(optimizer):
    param = params_of(optimizer)[0]
    param.grad = param.grad * 3
    optimizer.step()


def drop_a_gradient_first(optimizer):
    params_of(optimizer)[1].grad = None
    optimizer.step()


def scale_gradients_first(optimizer):
    for param in params_of(optimizer):
        if param.grad is not None:
            param.grad.mul_(0.5)
    optimizer.step()


def touch_state_around(optimizer):
    moment = optimizer.state[params_of(optimizer)[0]]["exp_avg"]
    moment.mul_(0.5)
    optimizer.step()
    return moment * 1


def read_weights_around(optimizer):
    before = params_of(optimizer)[0].detach() * 2
    optimizer.step()
    return params_of(optimizer)[0].detach() - before


def step_twice(optimizer):
    optimizer.step()
    optimizer.step()


@pytest.mark.parametrize("sets_change", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "function",
    [
        halve_lr_first,
        replace_a_gradient_first,
        drop_a_gradient_first,
        scale_gradients_first,
        touch_state_around,
        read_weights_around,
        step_twice,
    ],
)
def test_what_a_function_does_around_the_step_counts(device, function, sets_change):
    def run(prepare):
        optimizer = train(build(FusedAdam, "float32", device), [0])
        whole, results = prepare(function), []
        for seed in range(3):
            optimizer.zero_grad()
            give_grads(params_of(optimizer)[: 4 - seed * sets_change], seed)
            results.append(whole(optimizer))
        return [[result for result in results if result is not None], snapshot(optimizer)]

    assert graphs_of(run) <= 4


def test_loads_take_no_graph_with_backward_in_it(device):
    def run(prepare):
        optimizer, params = experts(FusedAdam, device)

        def training_step():
            sum(param.sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()

        whole = prepare(training_step)
        for _ in range(12):
            whole()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return snapshot(optimizer)

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert graphs_of(run) == 1


def test_state_that_the_user_replaces_is_noticed(device):
    def run(prepare):
        optimizer = build(FusedAdam, "float32", device)
        step, (first, second, *_) = prepare(optimizer.step), params_of(optimizer)
        train(optimizer, [0], step)
        optimizer.state[first]["exp_avg"] = torch.ones_like(first)
        train(optimizer, [1], step)
        optimizer.state[second]["exp_avg_sq"] = torch.ones_like(second, dtype=torch.bfloat16)
        train(optimizer, [2], step)
        del optimizer.state[first]
        second.data = second.data * 2
        return snapshot(train(optimizer, [3, 4], step))

    assert graphs_of(run) <= 4


@pytest.mark.parametrize("changes_an_object", [False, True])
def test_no_guard_begins_a_step_or_makes_state(device, changes_an_object):
    """The back end drops the graph, so only Dynamo's guards run."""
    optimizer, params = experts(FusedAdam, device, state_dtype=torch.int8)

    def step():
        if changes_an_object:
            params[0].grad = params[0].grad * 2
        optimizer.step()

    guards = torch.compile(
        step,
        backend=lambda graph, inputs: lambda *_: [params[0].grad] * changes_an_object,
        fullgraph=True,
    )
    give_grads(params[:2], 0)
    guards()
    if not changes_an_object:
        give_grads(params, 0)
    with (
        mock.patch.object(upkeep, "begin_step") as begin,
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        guards()
    begin.assert_not_called()
    assert not any(optimizer.state.get(param) for param in params[2:])
