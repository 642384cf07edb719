"""`with optimizer.step_in_backward():` against backward, step and zero_grad."""

import contextlib
import signal
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.steps import assert_same_bits
from tests.support.training import MODES, STEP_IN_BACKWARD, holds_a_gradient, params_of
from torchops_ds._step import backward_pass
from torchops_ds._step.execute import Executor
from torchops_ds._step.packed import PackedCall
from torchops_ds.optim import FusedAdam, FusedLamb, FusedSGD
from torchops_ds.zenflow import AdamWorker

pytestmark = pytest.mark.filterwarnings("error:.*step_in_backward")


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """A matrix of the model fills one, and a vector does not."""
    monkeypatch.setattr(backward_pass, "_BYTES_AT_ONCE", 200)


class Model(nn.Module):
    """With a tied weight, a layer used twice, and frozen and unused ones."""

    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.call = call
        self.embedding, self.head = nn.Embedding(19, 12), nn.Linear(12, 19)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(3))
        self.layers[1].requires_grad_(False)
        self.sometimes, self.never = nn.Linear(12, 12), nn.Linear(2, 2)

    def forward(self, tokens, detour=False):
        x = self.embedding(tokens)
        for index in (0, 1, 2, 0):
            x = self.call(self.layers[index], x)
        return self.head(self.sometimes(x) if detour else x).float().square().mean()


def build(kind=FusedAdam, device="cpu", dtype=torch.float32, model=None, **options):
    torch.manual_seed(0)
    net = Model(*([model] if model else [])).to(device, dtype)
    params = list(net.parameters())
    groups = [{"params": params[::2], "weight_decay": 0.1}, {"params": params[1::2], "lr": 0.03}]
    return net, kind(groups, lr=0.01, **options)


def loss_at(model, seed, **options):
    tokens = torch.randint(19, (7,), generator=torch.Generator().manual_seed(seed))
    return model(tokens.to(next(model.parameters()).device), **options)


@contextlib.contextmanager
def step_after(optimizer):
    yield
    optimizer.step()
    optimizer.zero_grad()


def step_inside(optimizer):
    return optimizer.step_in_backward()


def contents(optimizer):
    return [
        {name: x.detach().clone() for name, x in {"p": p, **optimizer.state.get(p, {})}.items()}
        for p in params_of(optimizer)
    ]


def train(block, model, optimizer):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loss = loss_at(model, 0)
    with block(optimizer):
        loss.backward()
    schedule.step()
    loss_at(model, 1, detour=True).backward()  # it leaves gradients that the next does not add to
    with block(optimizer):
        torch.autograd.backward([loss_at(model, 2), loss_at(model, 3)])
    schedule.step()
    with block(optimizer):
        loss_at(model, 4).backward()
    assert not any(map(holds_a_gradient, model.parameters()))
    ratios = optimizer.get_lamb_coeffs() if isinstance(optimizer, FusedLamb) else []
    return contents(optimizer), torch.tensor(ratios)


def expect_as_plain(**options):
    assert_same_bits(train(step_inside, *build(**options)), train(step_after, *build(**options)))


@pytest.mark.parametrize("kind", [*STEP_IN_BACKWARD, FusedSGD])
@pytest.mark.parametrize("mode", MODES)
def test_the_bits_are_those_of_a_plain_step(device, kind, mode):
    dtype, options = MODES[mode]
    expect_as_plain(kind=kind, device=device, dtype=dtype, **{**options, "max_grad_norm": 0})


@pytest.mark.parametrize("kind", STEP_IN_BACKWARD)
@pytest.mark.parametrize(("offload", "in_file"), [(True, False), (False, True), (True, True)])
def test_so_are_they_in_each_store(device, tmp_path, kind, offload, in_file):
    options = {"state_dtype": torch.int8, "extra_weight_bits": 8, "dtype": torch.bfloat16}
    store = {"cpu_offload": offload, "swap_dir": tmp_path if in_file else None}
    expect_as_plain(kind=kind, device=device, **options, **store)


def gradients_held_at_the_end(model, optimizer):
    """When the pass reaches the first layer of all."""
    held = []

    def look(_):
        held.extend(name for name, p in model.named_parameters() if holds_a_gradient(p))

    with model.embedding.weight.register_post_accumulate_grad_hook(look), step_inside(optimizer):
        loss_at(model, 0).backward()
    return held


def without_reentry(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize("call", [None, without_reentry])
def test_gradients_are_freed_on_the_way(device, call):
    assert gradients_held_at_the_end(*build(device=device, model=call)) == ["embedding.weight"]
    expect_as_plain(device=device, model=call)


def test_reentrant_checkpoints_wait():
    with pytest.warns(RuntimeWarning, match="CheckpointFunction .* use_reentrant=False"):
        expect_as_plain(model=lambda layer, x: checkpoint(layer, x, use_reentrant=True))


def descend(output, grad):
    output.backward(grad)


class Hidden(torch.autograd.Function):
    """A checkpoint whose own pass no look at its `backward` can see."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            descend(ctx.layer(ctx.x), grad)
        return None, ctx.x.grad


def test_passes_that_hide_within_another_on_a_layer_that_is_used_twice():
    expect_as_plain(model=Hidden.apply)


def test_a_hidden_pass_over_a_weight_that_has_moved_is_an_error():
    layer = nn.Linear(12, 12)
    loss = layer(Hidden.apply(layer, torch.ones(12, requires_grad=True))).sum()
    with (
        pytest.warns(RuntimeWarning, match="an exception left the block"),
        pytest.raises(RuntimeError, match="expected one gradient, got a second"),
        step_inside(FusedAdam(layer.parameters())),
    ):
        loss.backward()


READS = {
    "data": lambda weight, x: x @ weight.data,
    "detach": lambda weight, x: x @ weight.detach().t(),
}


def read_early(block, read):
    """The first layer reads the weight that the last one trains."""
    torch.manual_seed(0)
    first, last = nn.Linear(12, 12), nn.Linear(12, 12)
    loss = last(read(last.weight, first(torch.ones(3, 12))).tanh()).square().sum()
    with block(optimizer := FusedSGD([*first.parameters(), *last.parameters()], lr=0.5)):
        loss.backward()
    return contents(optimizer)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_weight_that_an_earlier_layer_reads_waits(read, hooks):
    def reading(weight, x):
        with hooks():
            return READS[read](weight, x)

    with pytest.warns(RuntimeWarning, match="also read without one"):
        assert_same_bits(read_early(step_inside, reading), read_early(step_after, reading))


@pytest.mark.parametrize("read", [*READS.values(), lambda w, x: x @ torch.no_grad()(torch.abs)(w)])
def test_and_is_an_error_where_checkpointing_hides_that(read):
    def reading(weight, x):
        return checkpoint(lambda x: read(weight, x), x, use_reentrant=False)

    with (
        pytest.warns(RuntimeWarning, match="an exception left the block"),
        pytest.raises(RuntimeError, match="no use of a weight after its gradient is done"),
    ):
        read_early(step_inside, reading)
    assert not torch.overrides._get_current_function_mode_stack()


def test_compiled_layers_under_checkpointing(fresh_compiler):
    layers = {}

    def call(layer, x):
        if layer not in layers:
            layers[layer] = torch.compile(layer, backend="aot_eager", fullgraph=True)
        return without_reentry(layers[layer], x)

    expect_as_plain(model=call)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model(device, fresh_compiler, backend):
    results = []
    for block in (step_inside, step_after):
        model, optimizer = build(device=device)
        results.append(
            train(block, torch.compile(model, backend=backend, fullgraph=True), optimizer)
        )
    assert_same_bits(*results)


@pytest.mark.parametrize("whole_block", [False, True])
def test_backward_in_a_compiled_function(fresh_compiler, whole_block):
    (model, optimizer), (twin, plain) = build(), build()

    def passes(tokens):
        model(tokens).backward()

    def step(tokens):
        with optimizer.step_in_backward():
            passes(tokens)

    if whole_block:
        step = torch.compile(step, backend="eager")
    else:
        passes = torch.compile(passes, backend="eager")
    for seed in range(3):
        step(tokens := torch.arange(seed, 9))
        with step_after(plain):
            twin(tokens).backward()
    assert_same_bits(contents(optimizer), contents(plain))


def test_a_retained_graph_waits_for_the_later_passes():
    def two_passes(block):
        model, optimizer = build()
        loss = loss_at(model, 0)
        with block(optimizer):
            loss.backward(retain_graph=True)
            loss.square().backward()
        return contents(optimizer)

    with pytest.warns(RuntimeWarning, match="a retained graph"):
        assert_same_bits(two_passes(step_inside), two_passes(step_after))


def test_hooks_on_the_step_run_once_and_one_before_it_sees_all_gradients():
    model, optimizer = build()
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    gradients_held_at_the_end(model, optimizer)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.head.bias.grad is not None))
    with pytest.warns(RuntimeWarning, match="pre-hooks"):
        gradients_held_at_the_end(model, optimizer)
    assert seen == ["after", True, "after"]


def test_small_tensors_go_in_buckets_and_no_call_looks_at_the_rest(monkeypatch):
    monkeypatch.setattr(backward_pass, "_BYTES_AT_ONCE", 100 * 4)
    params = [nn.Parameter(torch.ones(1)) for _ in range(1000)]
    optimizer = FusedSGD(params, lr=0.25, momentum=0.5)
    with (
        mock.patch.object(optimizer._executor, "run", wraps=optimizer._executor.run) as update,
        mock.patch.object(
            optimizer._context.store, "compact", wraps=optimizer._context.store.compact
        ) as compact,
        step_inside(optimizer),
    ):
        torch.cat(params).sum().backward()
    routes = [type(call.args[0]) for call in update.call_args_list]
    assert routes[:10] == [PackedCall] * 10 and len(routes) == 11 and compact.call_count <= 2
    assert torch.cat(params).eq(0.75).all()


def clipping(model, optimizer):
    for group in optimizer.param_groups:
        group["max_grad_norm"] = 1.0


def sharing_memory(model, optimizer):
    model.layers[0][0].weight.data = model.layers[2][0].weight.data


def short_state(model, optimizer):
    optimizer.state[model.embedding.weight]["exp_avg"] = torch.zeros(3)


def sparse_gradient(model, optimizer):
    model.embedding.sparse = True


def negative_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] = -1.0


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (clipping, "step_in_backward: max_grad_norm: expected 0 or None"),
        (sharing_memory, r"step_in_backward: params\[\d\]"),
        (short_state, r"exp_avgs\[0\]: expected shape"),
        (sparse_gradient, "grads: expected dense tensors"),
        (negative_rate, "lr: expected"),
    ],
)
def test_a_refusal_comes_before_any_change(spoil, words):
    model, optimizer = build()
    gradients_held_at_the_end(model, optimizer)
    spoil(model, optimizer)
    before = contents(optimizer)
    with pytest.raises(ValueError, match=words), step_inside(optimizer):
        loss_at(model, 1).backward()
    assert_same_bits(contents(optimizer), before)


def test_a_grad_scaler_is_refused_and_other_factors_are_not(device):
    model, optimizer = build(device=device)
    before, scaler = contents(optimizer), torch.amp.GradScaler(device.type)
    for share in (1, 4):
        loss = scaler.scale(loss_at(model, 0)) / share
        with pytest.raises(ValueError, match="no GradScaler"), step_inside(optimizer):
            loss.backward()
    assert_same_bits(contents(optimizer), before)
    with step_inside(optimizer):
        (loss_at(model, 0) * torch.tensor(65536.0, device=device)).backward()
    assert optimizer.state[model.head.bias]["step"] == 1


def test_a_grad_scaler_that_no_variable_holds_is_refused():
    (model, optimizer), scalers = build(), {"of the model": torch.amp.GradScaler("cpu")}
    with pytest.raises(ValueError, match="no GradScaler"), step_inside(optimizer):
        scalers["of the model"].scale(loss_at(model, 0)).backward()


LATE_USES = {
    "clip_grad_norm_": lambda params: nn.utils.clip_grad_norm_(params, 1.0),
    "clip_grad_value_": lambda params: nn.utils.clip_grad_value_(params, 1.0),
    "clamp_": lambda params: [p.grad.clamp_(-1, 1) for p in params if p.grad is not None],
    "data": lambda params: params[0].grad.data.mul_(0.5),
    "add_": lambda params: params[0].grad.add_(torch.ones_like(params[0])),
    "log": lambda params: params[0].grad.norm().item(),
    "torch's step": lambda params: torch.optim.SGD(params).step(),
}


@pytest.mark.parametrize("use", LATE_USES)
@pytest.mark.parametrize("when", ["in the block", "after it"])
def test_a_late_use_of_a_gradient_is_an_error_that_names_the_ways_out(device, use, when):
    params = [nn.Parameter(torch.ones(100, device=device))]
    warnings.filterwarnings("ignore", ".*an exception left the block")
    with pytest.raises(RuntimeError, match=r"used and freed.*clip_grad_norm_.*offload_gradients"):
        with step_inside(FusedSGD(params, lr=1)):
            (100 * params[0]).sum().backward()
            if when == "in the block":
                LATE_USES[use](params)
        LATE_USES[use](params)


@pytest.mark.parametrize("reset", ["optimizer", "model", "zeros", "step", "next pass"])
def test_the_stand_ins_last_until_the_gradients_are_reset(reset):
    (model, optimizer), (twin, plain) = build(), build()
    for net, block in ((model, step_inside(optimizer)), (twin, step_after(plain))):
        with block:
            loss_at(net, 0, detour=True).backward()
    assert "used and freed" in repr(model.head.bias.grad)
    resets = {"optimizer": optimizer.zero_grad, "model": model.zero_grad, "step": optimizer.step}
    resets["zeros"] = lambda: model.zero_grad(set_to_none=False)
    if reset in resets:
        resets[reset]()
        assert all(param.grad is None for param in model.parameters())
    for net, each in ((model, optimizer), (twin, plain)):  # `sometimes` gets no gradient now
        loss_at(net, 1).backward()
        each.step()
    assert_same_bits(contents(optimizer), contents(plain))


@pytest.mark.parametrize("fused", [None, False])
def test_a_scaled_loss_that_the_graph_hides_makes_the_scalers_step_raise(fused):
    (model, optimizer), scaler = build(fused=fused), torch.amp.GradScaler("cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.clone()], lambda saved: saved[0]):
        loss = scaler.scale(loss_at(model, 0))
    with step_inside(optimizer):
        loss.backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)


def test_a_scaled_loss_is_seen_through_save_on_cpu():
    (model, optimizer), scaler = build(), torch.amp.GradScaler("cpu")
    with torch.autograd.graph.save_on_cpu():
        loss = scaler.scale(loss_at(model, 0))
    with pytest.raises(ValueError, match="no GradScaler"), step_inside(optimizer):
        loss.backward()


def test_a_scaler_that_joins_later_raises_in_its_first_step():
    (model, optimizer), scaler = build(), torch.amp.GradScaler("cpu")
    for scale in (lambda loss: loss, scaler.scale):
        with step_inside(optimizer):
            scale(loss_at(model, 0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)


def test_ctrl_c_as_the_block_begins_to_end_leaves_later_passes_alone():
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "__exit__" and "in_backward" in frame.f_code.co_filename:
            raise KeyboardInterrupt

    (model, optimizer), before = build(), sys.gettrace()
    try:
        with pytest.raises(KeyboardInterrupt) as kept, step_inside(optimizer):
            loss_at(model, 0).backward()
            sys.settrace(interrupt)
    finally:
        sys.settrace(before)
    assert kept.traceback  # as a notebook keeps it
    loss_at(model, 1).backward()
    optimizer.step()
    with step_inside(optimizer):
        loss_at(model, 2).backward()
    assert optimizer.state[model.head.bias]["step"] == 3


def test_a_step_that_is_overridden_sees_all_gradients_and_a_compiled_one_need_not(fresh_compiler):
    class Clipping(FusedAdam):
        def step(self):
            nn.utils.clip_grad_value_(params_of(self), 1e-3)
            super().step()

    with pytest.warns(RuntimeWarning, match="overridden"):
        expect_as_plain(kind=Clipping)
    model, optimizer = build()
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert gradients_held_at_the_end(model, optimizer) == ["embedding.weight"]


def test_compiled_autograd_waits(fresh_compiler):
    (model, optimizer), (twin, plain) = build(), build()
    with step_after(plain):
        loss_at(twin, 0).backward()
    loss = loss_at(model, 0)
    with (
        pytest.warns(RuntimeWarning, match="compiled autograd"),
        torch._dynamo.compiled_autograd._enable(lambda graph: graph),
        step_inside(optimizer),
    ):
        loss.backward()
    torch.testing.assert_close(contents(optimizer), contents(plain))


def test_one_block_has_one_pass_and_no_step():
    model, optimizer = build()
    with step_inside(optimizer):
        loss_at(model, 0).backward()
        before = contents(optimizer)
        with pytest.raises(RuntimeError, match="expected one backward pass"):
            loss_at(model, 1).backward()
        with pytest.raises(RuntimeError, match="no call inside step_in_backward"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="one block at a time"), step_inside(optimizer):
            pass
    assert_same_bits(contents(optimizer), before)


def test_the_worker_refuses():
    with pytest.raises(ValueError, match=r"AdamWorker\.step_in_backward"):
        build(AdamWorker)[1].step_in_backward()
    with pytest.raises(ValueError, match="AdamWorker: cpu_offload"):
        build(AdamWorker, cpu_offload=True)


def test_after_an_exception_each_parameter_has_stepped_or_not():
    (model, optimizer), (twin, plain) = build(), build()
    before = contents(optimizer)
    with step_after(plain):
        loss_at(twin, 0).backward()
    with (
        model.layers[0][0].weight.register_hook(lambda _: 1 / 0),
        pytest.warns(RuntimeWarning, match="after 3 parameters had taken the step"),
        pytest.raises(ZeroDivisionError),
        step_inside(optimizer),
    ):
        loss_at(model, 0).backward()
    for now, old, new in zip(contents(optimizer), before, contents(plain), strict=True):
        assert_same_bits(now, new if "step" in now else old)

    with warnings.catch_warnings():  # and no hook is left
        warnings.simplefilter("error")
        before = contents(optimizer)
        loss_at(model, 1).backward()
    assert_same_bits(contents(optimizer), before)


def test_ctrl_c_leaves_no_gradient_that_has_been_used(request):
    # A background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(*arguments):
        update(*arguments)
        signal.raise_signal(signal.SIGINT)

    (model, optimizer), update = build(), Executor.run
    with (
        mock.patch.object(Executor, "run", interrupted),
        pytest.warns(RuntimeWarning, match="an exception left the block"),
        pytest.raises(KeyboardInterrupt),
        step_inside(optimizer),
    ):
        loss_at(model, 0).backward()
    stepped = [param for param, state in optimizer.state.items() if state]
    assert stepped and not any(map(holds_a_gradient, stepped))
