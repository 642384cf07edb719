"""What each private name of torch must do for us. A failure here names the one that changed."""

import importlib
import warnings
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchops_ds._torch import (
    autograd,
    callers,
    compiler,
    dispatcher,
    optimizers,
    references,
    tensors,
)


def test_schemas():
    schema = dispatcher.find_schema("deepspeed::grad_norm")
    assert schema == dispatcher.parse_schema(str(schema))
    assert schema != dispatcher.parse_schema("deepspeed::grad_norm(Tensor[] grads) -> Tensor")
    assert dispatcher.find_schema("deepspeed::no_such_op") is None
    assert dispatcher.argument_defaults(torch.ops.aten.add_.Tensor) == {
        "self": None,
        "other": None,
        "alpha": 1,
    }
    assert dispatcher.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]


def test_kernels():
    assert dispatcher.has_kernel("deepspeed::grad_norm", "CPU")
    assert not dispatcher.has_kernel("deepspeed::grad_norm", "XLA")
    assert dispatcher.kernel_source("aten::abs", torch.device("cpu")).endswith(".cpp")


def test_versions():
    tensor = torch.ones(1)
    with dispatcher.below_inplace_or_view():
        tensor.add_(1)
    assert tensors.version(tensor) == 0
    assert tensors.version(tensor.add_(1)) == 1


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_storage_ids(where):
    a, b = torch.ones(4, device=where), torch.ones(4, device=where)
    assert tensors.storage_id(a) == tensors.storage_id(a[2:]) != tensors.storage_id(b)


def test_example_values_of_symbolic_sizes():
    seen = []

    def record(x):
        assert isinstance(x.shape[0], torch.SymInt)
        seen.extend(tensors.example_values(sizes) for sizes in (x.shape, x.nonzero().shape))

    make_fx(record, tracing_mode="symbolic")(torch.ones(3, 5))
    assert seen == [[3, 5], None]


def test_a_scheduler_leaves_step_alone_and_does_not_warn():
    class Optimizer(optimizers.OptimizerProtocols, torch.optim.SGD):
        @optimizers.keep_schedulers_from_wrapping
        def step(self):
            self.seen = getattr(self, "grad_scale", None)

    optimizer = Optimizer([param := torch.ones(1, requires_grad=True)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.optim.lr_scheduler.ConstantLR(optimizer).step()
    assert "step" not in vars(optimizer)

    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert optimizer.seen == 8


def test_what_dynamo_does_not_trace(fresh_compiler):
    compiling = []

    @compiler.run_while_tracing
    def once():
        compiling.append(torch.compiler.is_dynamo_compiling())

    def function(x):
        once()
        return x + 1

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    compiled(torch.ones(1)), compiled(torch.ones(1))
    assert compiling == [False]

    untraced = compiler.never_traced(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: untraced(x), backend="eager")(torch.ones(1)) == 1


def test_static_addresses_are_marked():
    compiler.mark_static_address(tensor := torch.ones(1))
    assert tensor._dynamo_static_input_type == "unguarded"


def test_modes_and_tracers_are_noticed():
    seen = [dispatcher.is_intercepted()]
    make_fx(lambda x: seen.append(dispatcher.is_intercepted()))(torch.ones(1))
    assert seen == [False, True]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_what_is_known_of_a_traced_function(fresh_compiler, mode):
    seen, box = [], {}

    @compiler.run_while_tracing
    def look():
        frame = compiler.TracedFrame()
        seen.append((frame.identity, frame.has_changed_objects(), frame.wants_cuda_graphs()))
        if len(seen) == 1:
            frame.restart_if(lambda inputs: [each.shape for each in inputs] == [(2, 3)])

    def function(x):
        look()
        box["changed"] = True
        look()
        return x.t()

    torch.compile(function, mode=mode, fullgraph=True)(torch.ones(2, 3))
    assert seen == [(seen[0][0], changed, mode != "default") for changed in (False, True) * 2]


def test_load_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.register_load_state_dict_pre_hook(min)
    optimizer.register_load_state_dict_pre_hook(max, prepend=True)
    optimizer.register_load_state_dict_post_hook(len)
    assert optimizers.load_hooks(optimizer) == ([max, min], [len])


def test_the_step_that_makes_state_for_a_checkpoint_is_known():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(callers.is_within_distributed_checkpoint())
    )
    optimizer.step()
    get_optimizer_state_dict(model, optimizer)
    assert seen == [False, True] and callers.enclosing_zero_redundancy_optimizer() is None


def test_set_state_dict_is_known():
    from torch.distributed.checkpoint import state_dict

    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_state_dict_pre_hook(
        lambda _: seen.append(callers.options_of_set_state_dict())
    )
    saved = state_dict.get_optimizer_state_dict(model, optimizer)
    options = state_dict.StateDictOptions(full_state_dict=True)
    state_dict.set_optimizer_state_dict(model, optimizer, saved, options=options)
    assert seen[0] is None and seen[-1] is options


def test_a_tracer_can_be_left_for_a_while():
    def function(x):
        with dispatcher.unintercepted():
            assert torch.ones(1).add(1).item() == 2
        return x

    assert "add" not in make_fx(function, tracing_mode="fake")(torch.ones(1)).code


def test_what_the_nodes_of_a_graph_have_saved():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    weight, factor = torch.ones(2, 2, requires_grad=True), torch.tensor(3.0)
    looked_up = torch.nn.functional.embedding(torch.tensor([0]), weight, sparse=True)
    nodes = [looked_up.grad_fn, (weight * factor).grad_fn, Custom.apply(weight).grad_fn]
    assert autograd.sparse_lookups(nodes) == nodes[:1]
    assert autograd.saved_factors(nodes) == [factor]
    assert [*map(autograd.function_of, nodes)] == [None, None, Custom]


def test_within_a_hook_a_parameter_has_no_native_owner_but_its_node():
    param, seen, views = torch.ones(2, requires_grad=True), [], []
    autograd.register_post_accumulate_hook(param, lambda _: seen.append(autograd.is_accumulating()))
    autograd.register_post_accumulate_hook(
        param, lambda p: seen.append(references.has_native_owner(p)), first=True
    )
    for _ in range(2):
        param.sum().backward()
        views.append(param.detach().requires_grad_().mul(param))
    assert seen == [False, True, True, True] and not autograd.is_accumulating()
    assert not references.has_aliases(tensor := torch.ones(2))
    assert references.has_aliases(tensor[1:])


def test_a_swap_ends_a_tensors_attributes():
    param = torch.nn.Parameter(torch.ones(1))
    attributes = weakref.ref(references.attributes_of(param))
    assert attributes() is vars(param)
    torch.utils.swap_tensors(param, torch.nn.Parameter(torch.ones(2)))
    assert attributes() is None


def test_a_loss_scale_is_found_wherever_its_scaler_is_kept():
    held = {"scaler": torch.amp.GradScaler("cpu", init_scale=8)}
    unused = torch.amp.GradScaler("cpu", init_scale=4)
    held["scaler"].scale(torch.ones(()))
    scales = {scale.item() for scale in optimizers.loss_scales()}
    assert unused.is_enabled() and 8 in scales and 4 not in scales


@pytest.mark.parametrize(
    ("module", "name", "use"),
    [
        (
            "torch.distributed.fsdp._common_utils",
            "_is_fsdp_flattened",
            lambda: tensors.is_flattened_by_fsdp1(torch.ones(1)),
        ),
        (
            "torch.distributed.checkpoint.state_dict",
            "get_state_dict",
            callers.is_within_distributed_checkpoint,
        ),
        (
            "torch.distributed.checkpoint.state_dict",
            "set_optimizer_state_dict",
            callers.options_of_set_state_dict,
        ),
        (
            "torch._dynamo.compiled_autograd",
            "compiled_autograd_enabled",
            autograd.is_autograd_compiled,
        ),
        (
            "torch.optim.optimizer",
            "_global_optimizer_pre_hooks",
            lambda: optimizers.has_step_pre_hooks(torch.optim.SGD([torch.ones(1)])),
        ),
    ],
)
def test_a_name_that_is_gone_is_an_error(monkeypatch, module, name, use):
    monkeypatch.delattr(importlib.import_module(module), name)
    with pytest.raises(AttributeError, match=name):
        use()


def test_so_is_a_dynamo_that_traces_what_it_should_run(fresh_compiler):
    function = compiler.run_while_tracing(lambda: None)
    del function._dynamo_marked_constant
    with pytest.raises(Exception, match="_dynamo_marked_constant"):
        torch.compile(lambda x: function() or x + 1, backend="eager", fullgraph=True)(torch.ones(1))
