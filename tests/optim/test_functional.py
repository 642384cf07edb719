"""`functional`: the class's bits, in eager mode and through each tracer, from public ops alone."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.steps import assert_same_bits
from tests.support.training import (
    MODES,
    SEVEN_BYTES,
    compiled,
    each_mode,
    each_optimizer,
    give_grads,
    parameters,
    snapshot,
)
from torchops_ds.optim import FusedAdam, FusedAdamW, FusedMuon, functional
from torchops_ds.zenflow import AdamWorker

RATES = [0.01, 0.02, 0.005]


def run(step, rule, params):
    """As `snapshot` gives it, after three steps."""
    state = rule.init(params)
    for seed, lr in enumerate(RATES):
        give_grads(holders := [param.detach() for param in params], seed)
        step(params, [each.grad for each in holders], state, torch.tensor(lr).double())
    return [{"p": p, **entries} for p, entries in zip(params, state["params"], strict=True)]


def by_the_class(make, options, params):
    optimizer = make(params, **options)
    for seed, lr in enumerate(RATES):
        give_grads(params, seed)
        optimizer.param_groups[0]["lr"] = torch.tensor(lr).double()
        optimizer.step()
    return snapshot(optimizer)


def weights(device, dtype, factor=1):
    return [param.detach() * factor for param in parameters(device, dtype)]


class Step(torch.nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, params, grads, state, lr):
        self.rule.step_(params, grads, state, lr=lr)


@each_optimizer
@each_mode
def test_it_gives_the_bits_of_the_class(device, make, mode):
    dtype, options = MODES[mode]
    rule = functional(make, **options)
    ours = run(Step(rule), rule, weights(device, dtype))
    assert_same_bits(ours, by_the_class(make, options, parameters(device, dtype)))


def traced(tracer, step, example):
    """What runs, and its graph."""
    if tracer == "make_fx":
        graph = make_fx(step, tracing_mode="fake")(*example)
        return graph, lambda: graph
    if tracer == "compile":
        function, counter = compiled(step)
        return function, lambda: counter.graphs[-1]
    file = io.BytesIO()
    torch.export.save(torch.export.export(step, example, strict=tracer == "strict"), file)
    file.seek(0)
    program = torch.export.load(file)
    return program.module(), lambda: program.graph_module


@each_optimizer
@pytest.mark.parametrize(
    "tracer", ["make_fx", "export", "compile", pytest.param("strict", marks=pytest.mark.slow)]
)
def test_a_graph_has_public_ops_alone_and_serves_other_weights(fresh_compiler, make, tracer):
    """Those get another seed, so it must not be a constant of the graph."""
    dtype, options = MODES["seven_bytes"]
    rule, others = functional(make, **options), weights("cpu", dtype, 2)
    example = others, [*map(torch.ones_like, others)], rule.init(others), torch.ones(()).double()
    step, graph = traced(tracer, Step(rule), example)
    ours = run(step, rule, weights("cpu", dtype))
    assert_same_bits(ours, by_the_class(make, options, parameters("cpu", dtype)))
    assert "deepspeed." in graph().code and "deepspeed._" not in graph().code


@pytest.mark.slow
@pytest.mark.parametrize("make", [FusedAdamW, FusedMuon])
def test_inductor_gives_those_bits_too(fresh_compiler, make):
    options = {**SEVEN_BYTES, **({"use_muon": True} if make is FusedMuon else {})}
    rule = functional(make, **options)
    ours = run(torch.compile(Step(rule), fullgraph=True), rule, weights("cpu", torch.bfloat16))
    assert_same_bits(ours, by_the_class(make, options, parameters("cpu", torch.bfloat16)))


def test_the_state_is_a_pytree_of_tensors_that_own_their_memory():
    params = dict(zip("abcd", weights("cpu", torch.bfloat16), strict=True))
    state = functional(FusedAdamW, **SEVEN_BYTES).init(params)
    assert list(state["params"]) == list(params)
    for leaf in tree_leaves(state):
        assert type(leaf) is torch.Tensor and leaf.untyped_storage().resizable()


def test_dicts_in_any_order_and_a_missing_gradient():
    rule, params = functional(FusedAdam, lr=0.25), {"a": torch.ones(2), "b": torch.ones(3)}
    state = rule.init(params)
    rule.step_(dict(reversed(params.items())), {"b": torch.ones(3), "a": None}, state)
    assert (params["a"].tolist(), params["b"].tolist()) == ([1] * 2, [0.75] * 3)
    assert [entries["step"].item() for entries in state["params"].values()] == [0, 1]


def test_loss_scaling_and_a_given_norm():
    rule, params = functional(FusedAdam, lr=0.25, eps=1.0, max_grad_norm=1.0), [torch.ones(1)]
    state, scale = rule.init(params), torch.tensor(8.0)
    rule.step_(params, [scale.view(1)], state, grad_scale=scale, found_inf=torch.ones(()))
    assert params[0] == 1
    rule.step_(params, [3 * scale.view(1)], state, grad_scale=scale, grad_norm=3.0)
    torch.testing.assert_close(params[0], torch.tensor([0.875]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": -1.0}, "lr: expected a finite number >= 0"),
        ({"learning_rate": 1.0}, "learning_rate: expected one of .*lr"),
        ({"state_dtype": torch.int8}, "state_dtype: expected one of"),
        ({"grads": [torch.ones(2)]}, "grads: expected the keys or length"),
        ({"grads": [torch.ones(2), torch.ones(4)]}, r"grads\[1\]: expected shape"),
        ({"params": [torch.ones(2).bfloat16(), torch.ones(3)]}, "state: expected that of init"),
        ({"state": None}, "state: expected what init"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(change, message):
    rule, params = functional(FusedAdam), [torch.ones(2), torch.ones(3)]
    given = {"params": params, "grads": [torch.ones(2), torch.ones(3)], "state": rule.init(params)}
    before = tree_map(torch.clone, given)
    with pytest.raises(ValueError, match=rf"functional\(FusedAdam\).step_: {message}"):
        rule.step_(**{**given, **change})
    assert_same_bits(given, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: functional(FusedAdam, cpu_offload=True), "cpu_offload: expected none"),
        (lambda: functional(torch.optim.Adam), "cls: expected a class of torchops_ds.optim"),
        (lambda: functional(AdamWorker), "cls: expected"),
        (lambda: functional(FusedAdam, lr=-1), "lr: expected"),
        (lambda: functional(FusedAdam).init([torch.ones(1).int()]), "a plain tensor of floats"),
    ],
)
def test_what_cannot_be_functional_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
