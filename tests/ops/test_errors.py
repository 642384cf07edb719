"""Bad input: the words of each error, the same from every kernel, and nothing changed."""

# ruff: noqa: E501  (expecttest writes the messages)

import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support.kernels import using
from tests.support.steps import ENTRIES, Tensors, arguments, assert_same_bits
from torchops_ds._conformance.arguments import FORMS, run


def last(spoil):
    return lambda value, given: [*value[:-1], spoil(value[-1])]


def same_as(other):
    return lambda value, given: [*value[:-1], given[other][-1]]


def to(replacement):
    return lambda value, given: replacement() if callable(replacement) else replacement


def number(value):
    return to(lambda: torch.tensor(value))


def refusal(op, changes, dtype):
    tensors = Tensors.ones([4, 4, 4], "cpu", dtype)
    given = arguments(op, tensors)
    for name, change in changes.items():
        given[name] = change(given.get(name), given)
    before = tensors.clone()
    with pytest.raises(ValueError) as error:
        run(op, given)
    if type(tensors.params[0]) is torch.Tensor:
        assert_same_bits(tensors.all(), before.all())
    return str(error.value)


def message(op, dtype=torch.float32, fake=True, **changes):
    """`fake=False` is for what only the values show."""
    text = refusal(op, changes, dtype)
    with using("portable"):
        assert refusal(op, changes, dtype) == text
    if fake:
        with FakeTensorMode():
            assert refusal(op, changes, dtype) == text
    return text


def lines(*messages):
    return "\n".join(messages)


def test_lengths_and_shapes():
    messages = lines(
        message("fused_adam_", exp_avg_sqs=last(lambda x: x[:3])),
        message("fused_adam_", grads=last(lambda x: x.view(2, 2))),
        message("multi_tensor_adam", exp_avgs=lambda value, _: value[:2]),
        message("fused_lion_", steps=to([])),
        message("fused_lion_", steps=last(lambda x: x.new_zeros(2))),
        message("fused_lamb_", rounding_keys=to([1])),
        message("fused_adam_", torch.bfloat16, master_params=to([])),
        message("fused_adam_", lr=to(lambda: torch.ones(2))),
        message("lamb", p_copy=to(lambda: torch.ones(5))),
        message("multi_tensor_lion", noop_flag=to(lambda: torch.zeros(0))),
    )
    assert_expected_inline(
        messages,
        """\
fused_adam_: exp_avg_sqs[2]: expected shape [4] (like params[2]), got [3]
fused_adam_: grads[2]: expected shape [4] (like params[2]), got [2, 2]
multi_tensor_adam: exp_avgs: expected length 3 (like params), got 2
fused_lion_: steps: expected length 3 (like params), got 0
fused_lion_: steps[2]: expected one element, got shape [2]
fused_lamb_: rounding_keys: expected length 3 (like params), got 1
fused_adam_: master_params: expected length 3 (one for each 16-bit parameter), got 0
fused_adam_: lr: expected one element, got shape [2]
lamb: p_copy: expected shape [4] (like p), got [5]
multi_tensor_lion: noop_flag: expected one element, got shape [0]""",
    )


def test_dtypes():
    messages = lines(
        message("multi_tensor_adam", grads=last(torch.Tensor.long)),
        message("fused_lion_", params=last(torch.Tensor.cfloat)),
        message("fused_lamb_", exp_avgs=last(torch.Tensor.double)),
        message("adam_update", torch.float64, grad=lambda value, _: value.float()),
        message("fused_adam_", steps=last(torch.Tensor.bfloat16)),
        message("fused_adam_", lr=lambda value, _: value.half()),
        message("grad_norm", grads=last(torch.Tensor.int)),
        message(
            "fused_adam_",
            torch.bfloat16,
            master_params=lambda _, given: [p.clone() for p in given["params"]],
        ),
    )
    assert_expected_inline(
        messages,
        """\
multi_tensor_adam: grads[2]: expected float32, bfloat16, float16 or float64, got int64
fused_lion_: params[2]: expected float32, bfloat16, float16 or float64, got complex64
fused_lamb_: exp_avgs[2]: expected float32, bfloat16 or float16 (like params[2]), got float64
adam_update: grad: expected float64 (like param), got float32
fused_adam_: steps[2]: expected float32, got bfloat16
fused_adam_: lr: expected float32 or float64, got float16
grad_norm: grads[2]: expected float32, bfloat16, float16 or float64, got int32
fused_adam_: master_params[0]: expected float32, got bfloat16""",
    )


def test_numbers():
    messages = lines(
        message("multi_tensor_adam", step=to(0)),
        message("multi_tensor_adam", adam_w_mode=to(2)),
        message("multi_tensor_lion", beta2=to(1)),
        message("adam_update", lr=to(-0.5)),
        message("adam_update", eps=to(math.nan)),
        message("adam_update", weight_decay=to(math.inf)),
        message("lamb", grad_scale=to(0)),
        message("lamb", min_coeff=to(11)),
        message("fused_lamb_", max_coeff=to(-1)),
        message("fused_adam_", max_grad_norm=to(1)),
        message("fused_adam_", grad_norm=number(1.0)),
        message("fused_adam_", fake=False, lr=number(-0.5)),
        message("fused_lion_", fake=False, beta1=number(1.0)),
        message("fused_lamb_", fake=False, grad_scale=number(0.0)),
    )
    assert_expected_inline(
        messages,
        """\
multi_tensor_adam: step: expected an integer >= 1, got 0
multi_tensor_adam: adam_w_mode: expected 0 or 1, got 2
multi_tensor_lion: beta2: expected a number in [0, 1), got 1
adam_update: lr: expected a finite number >= 0, got -0.5
adam_update: eps: expected a finite number >= 0, got nan
adam_update: weight_decay: expected a finite number >= 0, got inf
lamb: grad_scale: expected a finite number > 0, got 0
lamb: min_coeff: expected at most max_coeff (10), got 11
fused_lamb_: max_coeff: expected a number >= 0, got -1
fused_adam_: grad_norm: expected a tensor beside max_grad_norm, got None
fused_adam_: max_grad_norm: expected a number > 0 beside grad_norm, got 0
fused_adam_: lr: expected a finite number >= 0, got -0.5
fused_lion_: beta1: expected a number in [0, 1), got 1
fused_lamb_: grad_scale: expected a finite number > 0, got 0""",
    )


def test_shared_memory():
    messages = lines(
        message("fused_adam_", params=lambda value, _: [*value[:2], value[0]]),
        message("fused_adam_", steps=lambda value, _: [value[0]] * 3),
        message("multi_tensor_adam", exp_avg_sqs=same_as("exp_avgs")),
        message("multi_tensor_lion", grads=same_as("params")),
        message("fused_lamb_", exp_avgs=last(lambda x: x[:1].expand(4))),
        message("lamb", p_copy=lambda _, given: given["p"]),
        message("fused_lion_", lr=lambda _, given: given["params"][1][3]),
    )
    assert_expected_inline(
        messages,
        """\
fused_adam_: params[2]: expected memory of its own, got an overlap with params[0]
fused_adam_: steps[1]: expected memory of its own, got an overlap with steps[0]
multi_tensor_adam: exp_avg_sqs[2]: expected memory of its own, got an overlap with exp_avgs[2]
multi_tensor_lion: grads[2]: expected memory of its own, got an overlap with params[2]
fused_lamb_: exp_avgs[2]: expected a separate address for each element, got strides [0]
lamb: p_copy: expected memory of its own, got an overlap with p
fused_lion_: lr: expected memory of its own, got an overlap with params[1]""",
    )


def test_what_cannot_be_rolled_back():
    messages = lines(
        message("adam_rollback", beta1=to(0)),
        message("adam_rollback", beta2=to(1e-60)),
        message("adam_rollback", lr=to(0.1), weight_decay=to(10)),
        message("adam_rollback", torch.bfloat16),
        message("adam_rollback", exp_avg_sq=lambda value, _: value.half()),
        message("adam_rollback", fake=False, grad=lambda value, _: value / 0),
    )
    assert_expected_inline(
        messages,
        """\
adam_rollback: beta1: expected a number > 0 (a beta of 0 erases the moment), got 0
adam_rollback: beta2: expected a number > 0 (a beta of 0 erases the moment), got 1e-60
adam_rollback: weight_decay: expected lr * weight_decay other than 1 (it erases the parameter), got 1
adam_rollback: param: expected float32 or float64 (a step in 16 bits cannot be undone), got bfloat16
adam_rollback: exp_avg_sq: expected float32 or float64 (a step in 16 bits cannot be undone), got float16
adam_rollback: grad, param and moments: expected finite values (a step that met inf or NaN cannot be undone), got inf or NaN""",
    )


def test_devices_and_layouts():
    messages = lines(
        message("fused_adam_", fake=False, grads=last(lambda x: x.to("meta"))),
        message("multi_tensor_lion", fake=False, grads=last(torch.Tensor.to_sparse)),
    )
    assert_expected_inline(
        messages,
        """\
fused_adam_: grads[2]: expected device cpu (like params[0]), got meta
multi_tensor_lion: grads[2]: expected a dense tensor, got sparse_coo""",
    )


def test_limits_of_the_cpu_kernels():
    def freed(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(0)
        return tensor

    def tangled(value, given):
        return torch.ones([2] * 17).permute(*reversed(range(17)))

    dense = to(lambda: torch.ones([2] * 17))
    deep = {"param": dense, "grad": tangled, "exp_avg": dense, "exp_avg_sq": dense}
    messages = lines(
        refusal("fused_adam_", {"params": last(freed)}, torch.float32),
        refusal("fused_adam_", {"steps": last(lambda x: x - 1)}, torch.float32),
        refusal("adam_update", deep, torch.float32),
    )
    assert_expected_inline(
        messages,
        """\
fused_adam_: params[2]: expected a storage of 16 bytes, got 0
fused_adam_: steps[2]: expected a finite number >= 0, got -1
adam_update: param: expected at most 16 dimensions in a non-contiguous layout, got shape [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2]""",
    )


@pytest.mark.parametrize("op", ENTRIES)
def test_every_tensor_argument_is_checked(op):
    called = "fused_step_" if op in FORMS else op
    for name, value in arguments(op, Tensors.ones([4], "cpu")).items():
        if isinstance(value, list):
            assert f"{called}: {name}[2]: " in message(op, **{name: last(torch.Tensor.short)})
        elif isinstance(value, torch.Tensor):
            text = message(op, **{name: to(lambda: torch.ones(4, dtype=torch.int16))})
            assert f"{called}: {name}: " in text
