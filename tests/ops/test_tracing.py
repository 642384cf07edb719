"""The ops under opcheck, torch.compile, make_fx and export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.kernels import OPTIMIZER_OPS
from tests.support.steps import (
    DTYPES,
    ENTRIES,
    PLAIN,
    Tensors,
    arguments,
    assert_same_bits,
    refused_by_old_inductor,
)
from torchops_ds import _library
from torchops_ds._conformance.arguments import run

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ops = torch.ops.deepspeed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", OPTIMIZER_OPS)
def test_opcheck(device, op, dtype):
    tensors = Tensors.random([(3, 5), 4], device, dtype)
    if op == "adam_rollback" and dtype.itemsize == 2:  # only its gradient may be that narrow
        tensors = Tensors.fresh([param.float() for param in tensors.params], tensors.grads)
    results = torch.library.opcheck(_library.overload(op), (), arguments(op, tensors, step=2))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", OPTIMIZER_OPS)
def test_meta_tensors_give_the_real_output_shape(op):
    real, meta = (
        _library.overload(op)(**arguments(op, Tensors.ones([(3, 5), 4], where), step=2))
        for where in ("cpu", "meta")
    )
    assert real is meta is None or (meta.is_meta, meta.shape, meta.dtype) == (
        True,
        real.shape,
        real.dtype,
    )


class Step(torch.nn.Module):
    """A call of `op` on the tensors of `given`, which become inputs; the rest are constants."""

    def __init__(self, op, given):
        super().__init__()
        self.op = op
        self.constants = {k: v for k, v in given.items() if k not in self.inputs(given)}

    @staticmethod
    def inputs(given):
        return {k: v for k, v in given.items() if isinstance(v, list | torch.Tensor)}

    def forward(self, inputs):
        return run(self.op, {**inputs, **self.constants})


def assert_like_eager(op, traced, tensors):
    expected = tensors.clone()
    result = run(op, arguments(op, expected))
    assert_same_bits(traced(Step.inputs(arguments(op, tensors))), result)
    assert_same_bits(tensors.all(), expected.all())


def example(op, device):
    given = arguments(op, Tensors.random([6, 9], device))
    return Step(op, given), Step.inputs(given)


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[] if "lamb" in op else pytest.mark.slow) for op in ENTRIES]
)
def test_inductor_serves_all_sizes_with_one_graph(device, op):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(example(op, device)[0], backend=counter, fullgraph=True, dynamic=True)
    for sizes in ([6, 9], [70, 33]):
        assert_like_eager(op, compiled, Tensors.random(sizes, device))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("op", ENTRIES)
def test_make_fx(device, op, mode):
    module, inputs = example(op, device)
    graph = make_fx(module, tracing_mode=mode)(inputs)
    assert_like_eager(op, graph, Tensors.random([70, 33] if mode == "symbolic" else [6, 9], device))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("op", ENTRIES)
def test_export(device, op, functional):
    module, inputs = example(op, device)
    program = torch.export.export(module, (inputs,))
    if functional:
        program = program.run_decompositions()
    assert_like_eager(op, program.module(), Tensors.random([6, 9], device))


def test_a_changing_step_number_compiles_twice(device):
    counter = CompileCounterWithBackend("aot_eager")

    def update(step, p, g, m, v):
        ops.adam_update(step, 0.1, 0.9, 0.999, 1e-8, 0.0, True, p, g, m, v)

    compiled = torch.compile(update, backend=counter, fullgraph=True)
    ours = Tensors.random([5], device)
    eager = ours.clone()
    for step in range(1, 13):
        compiled(step, *ours.all()[:4])
        update(step, *eager.all()[:4])
    assert_same_bits(ours.all(), eager.all())
    assert counter.frame_count == 2


def lion(params, grads, exp_avgs):
    flag = torch.zeros(1, dtype=torch.int32)
    ops.multi_tensor_lion(0, flag, grads, params, exp_avgs, PLAIN.lr, 0.9, 0.99, 1, 0.1)


def adam(params, grads, exp_avgs):
    for p, g, m in zip(params, grads, exp_avgs, strict=True):
        ops.adam_update(1, PLAIN.lr, 0.9, 0.99, 1e-8, 0.1, True, p, g, m, torch.zeros_like(m))


def sliced_inside(update, a, b, c):
    update([a[:4], a[4:]], [b[:4], b[4:]], [c[:4], c[4:]])


def interleaved(update, a, b, c):
    update([a[::2]], [b[:4]], [a[1::2]])


def clone_beside_its_source(update, a, b, c):
    update([a], [a.clone()], [c])


def read_after(update, a, b, c):
    before = a + 0
    update([a], [b], [c])
    b.copy_(a - before)


@pytest.mark.parametrize("update", [lion, adam])
@pytest.mark.parametrize(
    "program", [sliced_inside, interleaved, clone_beside_its_source, read_after]
)
def test_aliases_inside_a_graph_equal_eager_or_raise(device, program, update):
    ours = [torch.randn(8, device=device) for _ in range(3)]
    eager = [tensor.clone() for tensor in ours]
    program(update, *eager)
    try:
        torch.compile(program, fullgraph=True)(update, *ours)
    except (ValueError, RuntimeError) as error:  # the second if it is found while compiling
        assert program is clone_beside_its_source and "memory of its own" in str(error)
    else:
        assert_same_bits(ours, eager)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("op", ["fused_adam_", "multi_tensor_lion", "lamb"])
def test_inputs_that_are_views_of_one_buffer_equal_eager_or_raise(device, op, backend):
    compiled = torch.compile(example(op, device)[0], backend=backend, fullgraph=True)
    for offset in (0, 3):
        tensors = Tensors.random([6, 9], device)
        buffer = torch.rand(80, device=device)[offset:]
        views = buffer[:60].split([6, 9] * 4)
        tensors.params, tensors.grads = list(views[:2]), list(views[2:4])
        tensors.exp_avgs, tensors.exp_avg_sqs = list(views[4:6]), list(views[6:])
        with refused_by_old_inductor(backend == "inductor"):
            assert_like_eager(op, compiled, tensors)


def test_a_tensor_written_twice_is_refused_when_compiled(device):
    param, grad, exp_avg = (torch.ones(4, device=device) for _ in range(3))
    with pytest.raises(Exception, match=r"params\[1\]: expected memory of its own"):
        torch.compile(lion, fullgraph=True)(
            [param, param], [grad, grad], [exp_avg, exp_avg.clone()]
        )
    assert (param == 1).all()
