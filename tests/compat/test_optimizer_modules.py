"""The five optimizer modules, called directly and by DeepSpeed's own classes."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from tests.support.process import ROOT
from torchops_ds._conformance import reference
from torchops_ds._declarations import KERNELS
from torchops_ds.compat import cpu_adam, cpu_lion, fused_adam, fused_lamb, fused_lion

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
H = reference.Hyperparameters()
ID = 7002
NUMBERS = (H.lr, H.beta1, H.beta2, H.eps, H.weight_decay)

# DeepSpeed's class, its options, and the formula with its options.
CLASSES = [
    ("FusedAdam", {"eps": H.eps}, reference.adam, {}),
    ("FusedAdam", {"eps": H.eps, "adam_w_mode": False}, reference.adam, {"adam_w_mode": False}),
    ("DeepSpeedCPUAdam", {"eps": H.eps}, reference.adam, {}),
    (
        "DeepSpeedCPUAdam",
        {"eps": H.eps, "adamw_mode": False, "bias_correction": False},
        reference.adam,
        {"adam_w_mode": False, "bias_correction": False},
    ),
    ("FusedLion", {}, reference.lion, {}),
    ("DeepSpeedCPULion", {}, reference.lion, {}),
    ("FusedLamb", {"eps": H.eps}, reference.lamb, {}),
    (
        "FusedLamb",
        {"eps": H.eps, "eps_inside_sqrt": True},
        reference.lamb,
        {"eps_inside_sqrt": True},
    ),
]


def operands(dtype=F32, state_dtype=F32):
    p, g = torch.randn(2, 100).to(dtype)
    return [p.clone(), g, *torch.rand(2, 100).to(state_dtype)]


@pytest.mark.parametrize("name, options, rule, changes", CLASSES)
@pytest.mark.parametrize("lr", [H.lr, torch.tensor(H.lr, dtype=torch.float64)], ids=type)
def test_deepspeeds_classes_follow_the_formulas(theirs, name, options, rule, changes, lr):
    layout = {"memory_format": torch.channels_last}  # which DeepSpeed's kernels leave unchanged
    params = [nn.Parameter(torch.randn(33)), nn.Parameter(torch.randn(2, 3, 4, 5).to(**layout))]
    optimizer = getattr(theirs, name)(
        params, lr=lr, betas=(H.beta1, H.beta2), weight_decay=H.weight_decay, **options
    )
    count = len(KERNELS[rule.__name__].states)
    exact = [(reference.exact(p), [reference.exact(p).zero_()] * count) for p in params]
    for step in range(1, 5):
        for index, param in enumerate(params):
            param.grad = torch.randn(param.shape)
            p, states = exact[index]
            settings = dataclasses.replace(H, **changes)
            exact[index] = rule(p, param.grad.double(), states, step, settings)[:2]
        optimizer.step()
    for param, (p, (m, *_)) in zip(params, exact, strict=True):
        torch.testing.assert_close(
            [param, optimizer.state[param]["exp_avg"]], [p.float(), m.float()]
        )


@pytest.mark.parametrize("sparse", [False, True])
def test_deepspeeds_adagrad_follows_torchs(theirs, sparse):
    start, results = torch.randn(6, 5), []
    for make, name in ((theirs.DeepSpeedCPUAdagrad, "exp_avg_sq"), (torch.optim.Adagrad, "sum")):
        param = nn.Parameter(start.clone())
        optimizer = make([param], lr=0.1, eps=0.01, weight_decay=0 if sparse else 0.1)
        for step in range(3):
            grad = (start + step).cos()
            rows = torch.sparse_coo_tensor([[step, 4]], grad[:2], grad.shape).coalesce()
            param.grad = rows if sparse else grad
            optimizer.step()
        results.append([param, optimizer.state[param][name]])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtypes", [(F32, F32), (F16, F32), (F16, F16), (BF16, F32), (BF16, BF16)])
def test_cpu_adam_in_each_dtype_with_grad_mode_on(dtypes):
    p, g, m, v = operands(*dtypes)
    expected = reference.adam(p.double(), g.double(), [m.double(), v.double()], 3, H)
    assert cpu_adam.create_adam(ID, 1, 0, 0, 1, 0, 1, False) == 0
    assert (
        cpu_adam.adam_update(ID, torch.tensor(3.0), *NUMBERS, 1, p.requires_grad_(), g, m, v) == 0
    )
    assert p._version == 1
    for got, wanted in zip((p, m, v), [expected.param, *expected.states], strict=True):
        torch.testing.assert_close(got, wanted.to(got.dtype))


@pytest.mark.parametrize("adamw_mode", [True, False])
def test_deepspeed_rolls_a_subgroup_back(theirs, adamw_mode):
    param = nn.Parameter(torch.randn(100))
    optimizer = theirs.DeepSpeedCPUAdam([param], lr=0.1, weight_decay=0.1, adamw_mode=adamw_mode)
    param.grad = torch.randn(100)
    optimizer.step_subgroup(0)
    before = copy.deepcopy([param.data, optimizer.state[0]])
    param.grad = torch.randn(100)
    optimizer.step_subgroup(0)
    assert not torch.allclose(param, before[0])
    optimizer.rollback_subgroup(0)
    torch.testing.assert_close([param.data, optimizer.state[0]], before)


def test_a_bfloat16_rollback_is_refused_and_listed_as_a_difference(theirs):
    param = nn.Parameter(torch.ones(9, dtype=BF16))
    optimizer = theirs.DeepSpeedCPUAdam([param], lr=0.5, fp32_optimizer_states=False)
    param.grad = torch.ones_like(param)
    optimizer.step_subgroup(0)
    with pytest.raises(ValueError, match="a step in 16 bits cannot be undone"):
        optimizer.rollback_subgroup(0)
    assert (param == 0.5).all() and optimizer.state[0]["step"] == 1
    assert (
        "| `rollback_subgroup` in 16 bits |"
        in (ROOT / "docs/reference/deepspeed-modules.md").read_text()
    )


@pytest.mark.parametrize("factor", [0.3, 1, 0.0, -2.0])
def test_the_scaled_updates_of_deepspeed_0_20(factor):
    p, g, m, v = operands()
    gradient, narrow = g.clone(), torch.empty(100, dtype=BF16)
    settings = dataclasses.replace(H, adam_w_mode=False)
    expected = reference.adam(
        p.double(), g.double() * factor, [m.double(), v.double()], 3, settings
    )
    cpu_adam.create_adam(ID, adamw_mode=False)
    with pytest.raises(ValueError, match=r"params_copy: expected shape \[100\]"):
        cpu_adam.adam_update_scaled_copy(ID, 3, *NUMBERS, True, p, g, m, v, factor, narrow[1:])
    cpu_adam.adam_update_scaled_copy(ID, 3, *NUMBERS, True, p, g, m, v, factor, narrow)
    torch.testing.assert_close(
        [p, m, v], [value.float() for value in (expected.param, *expected.states)]
    )
    assert torch.equal(narrow, p.bfloat16()) and torch.equal(g, gradient)


def test_lamb_with_a_scaled_16_bit_gradient_and_a_copy(device):
    p, g, m, v = (tensor.to(device) for tensor in operands())
    g, narrow = (g * 8).half(), torch.empty_like(p, dtype=F16)
    weight, grad, *states = map(reference.exact, (p, g / 8, m, v))
    expected = reference.lamb(weight, grad, states, 2, H)
    numbers = (H.lr, H.beta1, H.beta2, 10, 0.01, H.eps, torch.tensor(8.0), 2, 1, True, 0.1)
    ratio = fused_lamb.lamb(p, narrow, m, v, g, *numbers)
    assert ratio.item() == pytest.approx(expected.report, rel=1e-5)
    torch.testing.assert_close(p.cpu(), expected.param.float())
    assert torch.equal(narrow, p.half())


def test_the_modules_compile_without_a_break_or_a_graph_for_each_step(fresh_compiler):
    cpu_adam.create_adam(ID), cpu_lion.create_lion(ID)
    flag, none, graphs = torch.zeros(1, dtype=torch.int32), torch.empty(0), []

    def update(step, p, g, m, v):
        cpu_adam.adam_update(ID, step, *NUMBERS, True, p, g, m, v)
        cpu_lion.lion_update(ID, step, 0.1, 0.9, 0.99, 0, p, g, m)
        fused_adam.multi_tensor_adam(1, flag, [[g], [p], [m], [v]], *NUMBERS[:4], step, 1, 1, 0)
        fused_lion.multi_tensor_lion(1, flag, [[g], [p], [m]], 0.1, 0.9, 0.99, step, 0)
        fused_lamb.lamb(p, none, m, v, g, 0.1, 0.9, 0.99, 10, 0.01, 1e-8, 1, step, 1, 1, 0)

    compiled = torch.compile(update, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    eager = [tensor.clone() for tensor in operands()]
    traced = copy.deepcopy(eager)
    for step in range(1, 7):
        update(step, *eager)
        compiled(step, *traced)
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)
    assert len(graphs) <= 2


def test_bad_input_changes_nothing():
    p, g, m, v = tensors = operands()
    before, flag = copy.deepcopy(tensors), torch.zeros(1, dtype=torch.int32)
    cpu_adam.create_adam(ID), cpu_adam.create_adam(-1), cpu_lion.create_lion(-1)
    for _ in range(2):  # an unknown id is fine here
        assert cpu_adam.destroy_adam(-1) == cpu_lion.destroy_lion(-1) == 0
    for argument, function, *arguments in [
        ("optimizer_id", cpu_adam.adam_update, -1, 1, *NUMBERS, True, *tensors),
        ("optimizer_id", cpu_adam.adam_rollback, -1, 1, *NUMBERS, True, *tensors),
        ("optimizer_id", cpu_lion.lion_update, -1, 1, 0.1, 0.9, 0.99, 0, p, g, m),
        ("step", cpu_adam.adam_update, ID, 1.5, *NUMBERS, True, *tensors),
        ("step", cpu_adam.adam_update_scaled, ID, 0, *NUMBERS, True, *tensors, 0.5),
        ("exp_avg_sq", cpu_adam.adam_update, ID, 1, *NUMBERS, True, p, g, m, v[1:]),
        ("tensor_lists", fused_adam.multi_tensor_adam, 1, flag, [[g]], *NUMBERS[:4], 1, 1, 1, 0),
        ("tensor_lists", fused_lion.multi_tensor_lion, 1, flag, [[g]] * 4, 0.1, 0.9, 0.9, 1, 0),
    ]:
        with pytest.raises(ValueError, match=f"{function.__name__}: {argument}: expected"):
            function(*arguments)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
