"""Tracing for a GPU, without one."""

import math

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.kernels import OPTIMIZER_OPS
from tests.support.steps import Tensors, arguments
from tests.support.training import each_optimizer_in_time
from torchops_ds import _library
from torchops_ds._rules import bucket
from torchops_ds._torch.compiler import TracedFrame
from torchops_ds.optim import FusedAdam

from .optimizers import with_all_widths

GPU = torch.device("cuda", 0)


def fake_tensors(device=GPU):
    lists = [[torch.empty(size, device=device) for size in (5, 0, 7)] for _ in range(4)]
    return Tensors(*lists, [torch.empty((), device=device) for _ in range(3)])


@pytest.mark.parametrize("op", OPTIMIZER_OPS)
def test_each_op_traces_as_one_node_on_fake_cuda_tensors(op):
    overload = _library.overload(op)
    with FakeTensorMode():
        given = arguments(op, fake_tensors())
        if isinstance(given.get("lr"), torch.Tensor):
            given["lr"] = torch.empty((), device=GPU)
        tensors = {name: x for name, x in given.items() if isinstance(x, list | torch.Tensor)}
        graph = make_fx(lambda tensors: overload(**given | tensors))(tensors).graph
    (node,) = [node for node in graph.nodes if node.op == "call_function"]
    assert node.target is overload
    if overload._schema.returns:
        assert node.meta["val"].device == GPU


def test_a_tensor_on_another_gpu_is_refused_while_tracing():
    with FakeTensorMode():
        tensors = fake_tensors()
        tensors.grads[2] = torch.empty(7, device="cuda:1")
        with pytest.raises(ValueError, match=r"grads\[2\]: expected device cuda:0 .*got cuda:1"):
            torch.ops.deepspeed.fused_adam_(**arguments("fused_adam_", tensors))


@each_optimizer_in_time
def test_a_compiled_step_writes_only_to_static_addresses(kind, fresh_compiler, monkeypatch):
    """Or mode="reduce-overhead" would quietly do without a CUDA graph."""
    monkeypatch.setattr(bucket, "GRAPHED_DEVICE", "cpu")
    seen = []

    def inspect(graph, inputs):
        facts = torch._guards.TracingContext.get().fw_metadata
        written = {index for index, info in enumerate(facts.input_info) if info.mutates_data}
        seen.append((written, set(facts.static_input_indices)))
        return lambda *inputs: graph(*inputs)

    optimizer = with_all_widths(kind, "cpu", lr=torch.tensor(0.1))
    backend = aot_autograd(fw_compiler=inspect, keep_inference_input_mutations=True)
    monkeypatch.setattr(TracedFrame, "wants_cuda_graphs", lambda frame: True)
    torch.compile(optimizer.step, backend=backend, fullgraph=True)()
    ((written, static),) = seen
    # A rule in Python is one opaque op, which a CUDA graph must not replay.
    assert written and (written <= static) == (kind.__name__ != "ElementwiseAdam")


@pytest.mark.parametrize("bad", [-1.0, math.inf, math.nan])
def test_numbers_bound_for_the_device_are_checked(bad, fresh_compiler, monkeypatch):
    monkeypatch.setattr(bucket, "GRAPHED_DEVICE", "cpu")
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    monkeypatch.setattr(TracedFrame, "wants_cuda_graphs", lambda frame: True)
    optimizer = FusedAdam([param])
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(optimizer.step, backend=counter, fullgraph=True)
    for rate in (0.1, 0.2, 0.3, 0.4, 0.0, 0.5):
        optimizer.param_groups[0].update(lr=rate, betas=(rate, 0.9))
        step()
    assert param.tolist() == pytest.approx([-1.5] * 3, rel=0.1) and counter.frame_count <= 3
    optimizer.param_groups[0]["lr"] = bad
    with pytest.raises(Exception, match="FusedAdam: lr: expected a finite number >= 0"):
        step()


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_compiled_step_hands_the_op_no_cpu_tensor(shape, fresh_compiler, monkeypatch):
    """Inductor would capture the op all the same, and replay it with the first value for ever."""
    monkeypatch.setattr(bucket, "GRAPHED_DEVICE", "meta")
    monkeypatch.setattr(TracedFrame, "wants_cuda_graphs", lambda frame: True)
    devices = set()

    def inspect(graph, inputs):
        op = torch.ops.deepspeed.fused_adam_.default
        (node,) = graph.graph.find_nodes(op="call_function", target=op)
        devices.update(x.meta["example_value"].device.type for x in node.all_input_nodes)
        return graph

    param = torch.zeros(3, device="meta")
    param.grad = torch.ones_like(param)
    optimizer = FusedAdam([param], lr=torch.full(shape, 0.1))
    torch.compile(optimizer.step, backend=inspect, fullgraph=True)()
    assert devices == {"meta"}


@pytest.mark.parametrize("op", OPTIMIZER_OPS)
def test_only_the_op_that_waits_is_kept_out_of_cuda_graphs(op):
    assert (torch.Tag.cudagraph_unsafe in _library.overload(op).tags) == (op == "adam_rollback")


@pytest.mark.parametrize("op", ["multi_tensor_adam", "multi_tensor_lion"])
def test_a_flag_on_another_gpu_traces(op):
    with FakeTensorMode():
        lists = ([torch.empty(5, device="cuda:1")] for _ in range(5))
        flag = torch.empty(1, dtype=torch.int32, device="cuda:0")
        assert _library.overload(op)(**arguments(op, Tensors(*lists), noop_flag=flag)) is None
