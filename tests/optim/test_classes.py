"""The classes behave as torch.optim.Optimizer."""

# ruff: noqa: E501  (expecttest writes the messages)

import copy
import doctest
import inspect
import pickle
import sys

import pytest
import torch
from expecttest import assert_expected_inline

from tests.support.steps import assert_all, assert_same_bits, follow
from tests.support.training import (
    OPTIMIZERS,
    ElementwiseAdam,
    MomentumSGD,
    Prodigy,
    ScheduleFree,
    build,
    each_mode,
    each_optimizer,
    ones,
    params_of,
    rule_of,
    snapshot,
    state_names,
    state_of,
    train,
)
from torchops_ds import optim
from torchops_ds._conformance.reference import Hyperparameters, exact
from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion, FusedSGD


@pytest.mark.parametrize(
    ("make", "options"),
    [
        # The files of these two hold them to their authors' packages.
        *((make, {}) for make in OPTIMIZERS if make not in (Prodigy, ScheduleFree)),
        (FusedSGD, {}),
        (MomentumSGD, {"dampening": 0.3}),
        (MomentumSGD, {"nesterov": True}),
        (FusedAdam, {"adam_w_mode": False, "bias_correction": False, "eps": 0.1}),
        (FusedLamb, {"eps_inside_sqrt": True, "eps": 0.1, "bias_correction": False}),
        (FusedLamb, {"max_coeff": 0.3, "min_coeff": 0.25}),
    ],
)
def test_each_group_follows_the_reference(back_end, make, options):
    optimizer = build(make, "float32", back_end, **options)
    params = params_of(optimizer)
    # A rule that is written in Python must follow the same formula as our own.
    native = build(FusedAdam, "float32", back_end) if make is ElementwiseAdam else optimizer
    rules = [rule_of(native, param) for param in params]
    settings = [
        Hyperparameters(**{each.name: each.read(group) for each in rule_of(native, p).inputs})
        for group in native.param_groups
        for p in group["params"]
    ]
    assert {**vars(settings[0]), **options} == vars(settings[0])
    assert [(h.lr, h.weight_decay) for h in settings[1:3]] == [(0.01, 0.1), (0.03, 0)]
    results = [(exact(p), [*map(exact, state_of(optimizer, p, 0.0).values())]) for p in params]
    for step in range(1, 11):
        train(optimizer, [step])
        results = [
            follow(rule, old[0], exact(param.grad), old[1], step, setting)
            for rule, old, param, setting in zip(rules, results, params, settings, strict=True)
        ]
    for rule, param, result in zip(rules, params, results, strict=True):
        ours = [exact(param), [exact(optimizer.state[param][b.name]) for b in rule.states]]
        torch.testing.assert_close(ours, result[:2], rtol=1e-5, atol=1e-6)
    if make is FusedLamb:
        assert optimizer.get_lamb_coeffs() == pytest.approx([r.report for r in results], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_parameter_counts_its_own_steps(back_end, dtype):
    (a,), (b,) = ones(back_end), ones(back_end, dtype=dtype)
    optimizer = FusedAdam([a, b], lr=0.1)
    for step in (1, 2, 3):
        b.grad = torch.ones_like(b) if step == 3 else None
        optimizer.step()
    assert_all(a, 0.7)
    assert_all(b, 0.9)
    assert [optimizer.state[param]["step"].item() for param in (a, b)] == [3, 1]


def test_lamb_reports_only_the_parameters_of_the_last_step(device):
    params = [
        torch.full((4,), value, device=device, requires_grad=True) for value in (1.0, 2.0, 3.0, 4.0)
    ]
    optimizer = FusedLamb(params, lr=0, betas=(0, 0))
    assert optimizer.get_lamb_coeffs() == []
    for stepped in ([0, 1, 2, 3], [0, 2, 3], [1]):
        for index, param in enumerate(params):
            param.grad = torch.ones_like(param) if index in stepped else None
        optimizer.step()
        assert optimizer.get_lamb_coeffs() == pytest.approx([index + 1 for index in stepped])


@each_optimizer
def test_keywords_frozen_parameters_and_later_groups(device, make):
    first, frozen, later = ones(device, 3)
    frozen.requires_grad_(False).grad = None
    optimizer = make(params=[("first", first), ("frozen", frozen)], lr=0.1)
    optimizer.step()
    optimizer.add_param_group({"params": [("later", later)], "lr": 0})
    optimizer.step()
    assert (first < 1).all() and (frozen == 1).all() and (later == 1).all()
    assert frozen not in optimizer.state and optimizer.state[later]["step"] == (make is not Prodigy)


@each_optimizer
def test_zero_grad(device, make):
    (param,) = ones(device)
    optimizer = make([param])
    optimizer.zero_grad(set_to_none=False)
    assert not param.grad.any()
    optimizer.zero_grad()
    assert param.grad is None


@pytest.mark.parametrize("make", [FusedAdam, FusedLion])
def test_set_grad_none_is_the_default_of_zero_grad(device, make):
    (param,) = ones(device)
    optimizer = make([param], set_grad_none=False)
    optimizer.zero_grad()
    assert not param.grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert param.grad is None


@each_optimizer
def test_closure_and_hooks(device, make):
    (param,) = ones(device)
    optimizer, events = make([param], lr=0.1), []
    optimizer.zero_grad()
    optimizer.register_step_pre_hook(lambda *_: events.append(("pre", bool(param[0] < 1))))
    optimizer.register_step_post_hook(lambda *_: events.append(("post", bool(param[0] < 1))))

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 5
    assert events == [("pre", False), ("post", True)]


@each_optimizer
@each_mode
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_like_the_original(device, make, mode, duplicate):
    original = train(build(make, mode, device), [0, 1])
    twin = duplicate(original)
    assert_same_bits(snapshot(train(twin, [2, 3])), snapshot(train(original, [2, 3])))
    assert_same_bits(twin.last_grad_norm, original.last_grad_norm)


def test_a_pickle_that_names_the_first_releases_module():
    stored = pickle.dumps(FusedLion(ones("cpu")), 2).replace(b"optim._classes", b"optim._lion")
    assert b"optim._lion" in stored and type(pickle.loads(stored)) is FusedLion


@each_optimizer
def test_a_step_bumps_every_version(device, make):
    optimizer = train(build(make, "masters", device), [0])
    param = params_of(optimizer)[0]
    # A count keeps its version for the edits of others, which is how those are noticed.
    written = [param, *(value for key, value in optimizer.state[param].items() if key != "step")]
    versions, loss = [tensor._version for tensor in written], param.square().sum()
    optimizer.step()
    assert all(tensor._version > old for tensor, old in zip(written, versions, strict=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_optimizer
def test_replaced_data_and_state_are_followed(device, make):
    ours, theirs = (train(build(make, "float32", device), [0]) for _ in range(2))
    for optimizer, replace in ((ours, True), (theirs, False)):
        first, second = params_of(optimizer)[:2]
        name = state_names(optimizer, second)[0]
        if replace:
            first.data = first.data * 2
            optimizer.state[second][name] = torch.zeros_like(second)
        else:
            first.data *= 2
            optimizer.state[second][name].zero_()
    assert_same_bits(snapshot(train(ours, [1])), snapshot(train(theirs, [1])))


@each_optimizer
def test_a_step_allocates_nothing_like_a_parameter(make):
    in_pieces = make is ElementwiseAdam
    params = ones("cpu", 2, torch.bfloat16, 1_000_000)
    optimizer = train(make(params, master_weights=True, max_grad_norm=1.0), [0])
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < (1_100_000 if in_pieces else 1000)


def test_what_the_constructors_refuse():
    def refusal(make, dtype=torch.float32, **options):
        with pytest.raises(ValueError) as error:
            make(options.pop("params", ones("cpu", dtype=dtype)), **options)
        return str(error.value)

    groups = [{"params": ones("cpu")}, {"params": ones("cpu"), "max_grad_norm": 2}]
    messages = [
        refusal(FusedSGD, nesterov=True),
        refusal(FusedSGD, momentum=-1),
        refusal(FusedLamb, amsgrad=True),
        refusal(FusedLion, torch.complex64),
        refusal(FusedAdam, params=[torch.eye(2).to_sparse().requires_grad_()]),
        refusal(lambda params: FusedAdam(params, 1e-3, (0.9, 0.95))),
        refusal(FusedAdam, adam_w_mode=0.01),
        refusal(FusedLion, maximize="maybe"),
        refusal(FusedAdam, lr=-1),
        refusal(FusedAdam, lr="1,e-3"),
        refusal(FusedAdam, lr=torch.ones(2)),
        refusal(FusedLion, betas=(0.9, 1)),
        refusal(FusedLion, betas=0.9),
        refusal(FusedLamb, min_coeff=20),
        refusal(FusedAdam, max_grad_norm=-1),
        refusal(FusedAdam, params=groups),
        refusal(FusedAdam, state_dtype="float8"),
        refusal(FusedAdam, state_dtype=torch.float64),
        refusal(FusedAdam, torch.bfloat16, stochastic_rounding=True, master_weights=True),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
FusedSGD: nesterov: expected a momentum and no dampening beside it, got momentum=0 and dampening=0
FusedSGD: momentum: expected a finite number >= 0, got -1
FusedLamb: amsgrad: expected False (LAMB has no AMSGrad), got True
FusedLion: params[0]: expected float32, bfloat16, float16 or float64, got complex64
FusedAdam: params[0]: expected a dense tensor, got sparse_coo
FusedAdam: bias_correction: expected True or False, got (0.9, 0.95)
FusedAdam: adam_w_mode: expected True or False, got 0.01
FusedLion: maximize: expected True or False, got 'maybe'
FusedAdam: lr: expected a finite number >= 0, got -1
FusedAdam: lr: expected a finite number >= 0, got '1,e-3'
FusedAdam: lr: expected a number or a one-element float tensor, got float32 of shape [2]
FusedLion: betas[1]: expected a number in [0, 1), got 1
FusedLion: betas: expected two numbers, got 0.9
FusedLamb: min_coeff: expected at most max_coeff (10), got 20
FusedAdam: max_grad_norm: expected a number >= 0, got -1
FusedAdam: max_grad_norm: expected one value for all groups (0.0 in the first), as the norm spans them, got 2
FusedAdam: state_dtype: expected None, or bfloat16, float16, float32, float64 or int8, as torch's dtype or by name, got 'float8'
FusedAdam: params[0]: expected float64 if and only if state_dtype is (it is float64), got float32
FusedAdam: stochastic_rounding: expected None with master_weights, unless state_dtype has 16 bits (nothing to round), got True""",
    )


@each_optimizer
def test_a_sparse_embedding_is_refused_by_name(device, make):
    embedding = torch.nn.Embedding(4, 2, sparse=True, device=device)
    embedding(torch.tensor([1], device=device)).sum().backward()
    with pytest.raises(ValueError, match="expected a dense tensor, got sparse_coo"):
        make(embedding.parameters()).step()


@pytest.mark.parametrize("module", ["_base", "_classes", "_elementwise", "_functional", "_muon"])
def test_the_docstring_examples(module):
    names = {**vars(optim), "torch": torch}
    outcome = doctest.testmod(sys.modules[f"{optim.__name__}.{module}"], extraglobs=names)
    assert outcome.attempted > 0 and outcome.failed == 0


@pytest.mark.parametrize("name", optim.__all__)
def test_each_public_class_and_method_has_an_example_and_names_its_arguments(name):
    kind = getattr(optim, name)
    ours = [
        base
        for base in getattr(kind, "__mro__", [kind])
        if base.__module__.startswith(optim.__name__)
    ]
    methods = {key for base in ours for key in vars(base) if not key.startswith("_")}
    members = [getattr(kind, key) for key in methods]
    for subject in (kind, *(x for x in members if callable(x) or isinstance(x, property))):
        assert ">>>" in inspect.getdoc(subject), subject
    described = inspect.getdoc(kind) + inspect.getdoc(ours[-1])
    for argument in inspect.signature(kind).parameters:
        assert argument in described
