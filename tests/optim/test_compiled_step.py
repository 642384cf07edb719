"""torch.compile of whole steps. Most use aot_eager, which traces as Inductor does but is quick."""

import copy
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import lr_scheduler as schedulers

from tests.support.steps import assert_same_bits, refused_by_old_inductor
from tests.support.training import (
    MODES,
    build,
    compiled,
    each_optimizer,
    each_optimizer_in_time,
    each_with_a_packed_step,
    give_grads,
    ones,
    parameters,
    params_of,
    snapshot,
    train,
)
from torchops_ds.optim import FusedAdam, FusedLamb

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@each_optimizer
@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(m, marks=[] if m in ("masters", "seven_bytes") else pytest.mark.slow)
        for m in MODES
    ],
)
def test_one_graph_from_the_first_step_equals_eager(device, make, mode):
    ours, eager = build(make, mode, device), train(build(make, mode, device), range(3))
    step, counter = compiled(
        ours.step,
        "inductor" if mode == "masters" and make in (FusedAdam, FusedLamb) else "aot_eager",
    )
    assert_same_bits(snapshot(train(ours, range(3), step)), snapshot(eager))
    assert_same_bits(ours.last_grad_norm, eager.last_grad_norm)
    assert make is not FusedLamb or ours.get_lamb_coeffs() == eager.get_lamb_coeffs()
    assert counter.frame_count == 1


def warm_up_then_decay(optimizer):
    parts = [
        schedulers.LinearLR(optimizer, total_iters=3),
        schedulers.ExponentialLR(optimizer, 0.9),
    ]
    return schedulers.SequentialLR(optimizer, parts, [3])


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: min(step / 3, 1 / (step + 1))),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 4, 6, 8]),
    "ConstantLR": schedulers.ConstantLR,
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.001, 0.1, step_size_up=3),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(
        o, 0.1, total_steps=13, cycle_momentum=bool({"betas", "momentum"} & o.defaults.keys())
    ),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=0),
    "SequentialLR": warm_up_then_decay,
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.9)]
    ),
}


def assert_schedule_compiles_thrice_at_most(make, name, device, backend):
    ours, eager = build(make, "float32", device), build(make, "float32", device)
    schedules = [SCHEDULERS[name](optimizer) for optimizer in (ours, eager)]
    step, counter = compiled(ours.step, backend)
    for seed in range(12):
        train(ours, [seed], step)
        train(eager, [seed])
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # such as that the scheduler stepped first
            for schedule in schedules:
                schedule.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert_same_bits(snapshot(ours), snapshot(eager))
    assert counter.frame_count <= 3


QUICK_SCHEDULERS = ("LambdaLR", "CyclicLR", "ReduceLROnPlateau", "SequentialLR")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK_SCHEDULERS else pytest.mark.slow) for n in SCHEDULERS],
)
def test_every_scheduler(device, name):
    assert_schedule_compiles_thrice_at_most(FusedAdam, name, device, "aot_eager")


@each_optimizer_in_time
def test_a_schedule_of_lr_and_beta_under_inductor(device, kind):
    assert_schedule_compiles_thrice_at_most(kind, "OneCycleLR", device, "inductor")


def test_a_tensor_lr_compiles_once(device):
    ours, eager = (FusedAdam(parameters(device), lr=torch.tensor(0.1)) for _ in range(2))
    step, counter = compiled(ours.step)
    for optimizer, take_step in ((ours, step), (eager, None)):
        schedule = schedulers.ExponentialLR(optimizer, 0.5)
        for seed in range(4):
            train(optimizer, [seed], take_step)
            schedule.step()
    assert_same_bits(snapshot(ours), snapshot(eager))
    assert counter.frame_count == 1


@each_optimizer_in_time
def test_forward_backward_and_step_are_one_graph(device, kind):
    def training_step(model, optimizer, inputs):
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    models = [model.to(device), copy.deepcopy(model)]
    ours, eager = ((each, kind(each.parameters(), max_grad_norm=0.1)) for each in models)
    whole, _ = compiled(training_step, "inductor" if kind is FusedAdam else "aot_eager")
    # Dynamo starts over once when an input is a float64 scalar on the host, as Prodigy's `d` is.
    # So this counts the graphs that it finishes, and not the calls of the back end.
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for inputs in torch.randn(4, 16, 8, device=device):
            torch.testing.assert_close(whole(*ours, inputs), training_step(*eager, inputs))
    torch.testing.assert_close(snapshot(ours[1]), snapshot(eager[1]))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@each_with_a_packed_step
@pytest.mark.parametrize("sets_change", [False, True])
def test_inductor_hands_the_kernel_the_callers_memory(kind, sets_change):
    params = ones("cpu", 4, size=(1024, 1024))
    optimizer = kind(params)
    step = torch.compile(optimizer.step, fullgraph=True)
    step()
    if sets_change:
        params[1].grad = None
    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    assert any(event.name == "deepspeed::_packed_step_" for event in profile.events())
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1000
    assert optimizer.state[params[0]]["step"] == 3


def test_a_compiled_step_follows_all_that_changes_around_it(device):
    def run(prepare):
        optimizer = build(FusedAdam, "masters", device)
        step, params = prepare(optimizer.step), params_of(optimizer)
        give_grads(params[:3], 0)
        step()
        saved = copy.deepcopy(optimizer.state_dict())
        train(optimizer, [1], step)  # the last parameter gets its first gradient
        optimizer.load_state_dict(saved)
        train(optimizer, [2], step)
        optimizer.add_param_group({"params": ones(device)})
        train(optimizer, [3], step)
        optimizer.state.clear()
        return snapshot(train(optimizer, [4, 5], step))

    assert_same_bits(run(lambda step: compiled(step)[0]), run(lambda step: step))


@each_optimizer_in_time
def test_two_optimizers_of_one_shape_keep_their_own_state(device, kind):
    optimizers = [build(kind, "float32", device) for _ in range(3)]
    for optimizer in optimizers[:2]:
        train(optimizer, range(2), compiled(optimizer.step)[0])
    train(optimizers[2], range(2))
    assert_same_bits([*map(snapshot, optimizers[:2])], [snapshot(optimizers[2])] * 2)


def test_a_compiled_step_between_forward_and_backward_is_noticed(device):
    (param,) = ones(device)
    loss = param.square().sum()
    torch.compile(FusedAdam([param]).step, fullgraph=True)()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_lr_is_refused_by_a_graph_that_was_already_compiled(device):
    optimizer = FusedAdam(ones(device))
    step, _ = compiled(optimizer.step)
    for lr in (0.1, 0.2, 0.3):
        optimizer.param_groups[0]["lr"] = lr
        step()
    before = snapshot(optimizer)
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(Exception, match="lr: expected a finite number >= 0"):
        step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("flat", ["params", "grads"])
def test_views_of_one_flat_buffer_equal_eager_or_raise(device, flat):
    def run(prepare):
        buffer = torch.linspace(1, 2, 40, device=device)
        views = list(buffer[1:].split([13, 7, 19]))
        params = [torch.nn.Parameter(view if flat == "params" else view * 2) for view in views]
        for param, view in zip(params, views, strict=True):
            param.grad = view if flat == "grads" else view.cos()
        optimizer = FusedAdam(params, lr=0.1)
        step = prepare(optimizer.step)
        step(), step()
        return [buffer, snapshot(optimizer)]

    expected = run(lambda step: step)
    # A cached graph for tensors of their own would serve, and rightly so.
    uncached = torch._inductor.config.patch(fx_graph_cache=False)
    with uncached, refused_by_old_inductor(flat == "params"):
        assert_same_bits(run(lambda step: torch.compile(step, fullgraph=True)), expected)


@each_optimizer
def test_make_fx_records_a_step_that_can_be_replayed(device, make):
    ours, eager = (train(build(make, "masters", device), [0]) for _ in range(2))

    def step(grads):
        for param, grad in zip(params_of(ours), grads, strict=True):
            param.grad = grad
        ours.step()

    graph = make_fx(step)([param.grad for param in params_of(train(eager, [1]))])
    graph([param.grad for param in params_of(train(eager, [2]))])
    assert_same_bits(snapshot(ours), snapshot(eager))
