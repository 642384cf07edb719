"""SwappedAdam against FusedAdam, bit for bit."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.steps import refused_by_old_inductor
from tests.swap.support import MIB, status_kib
from tests.swap.twins import SMALLEST, Twins, mixed_params
from torchops_ds.optim import FusedAdam, SwappedAdam

BF16, FP16 = torch.bfloat16, torch.float16
MODES = {
    "fp32": (torch.float32, {}),
    "fp64": (torch.float64, {"weight_decay": 0.1}),
    "fp16": (FP16, {}),
    "l2": (torch.float32, {"adam_w_mode": False, "weight_decay": 0.1, "bias_correction": False}),
    "clipping": (torch.float32, {"max_grad_norm": 0.5, "maximize": True}),
    "narrow_state": (torch.float32, {"state_dtype": BF16}),
    "masters": (FP16, {"master_weights": True, "max_grad_norm": 1.0}),
    "stochastic": (BF16, {"stochastic_rounding": True, "weight_decay": 0.1}),
    "everything": (
        BF16,
        {"stochastic_rounding": True, "master_weights": True, "state_dtype": BF16},
    ),
}


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("budget", [SMALLEST, 300_000, 64 * MIB])
@pytest.mark.parametrize("mode", MODES)
def test_equals_fused_adam(disk, device, mode, budget):
    dtype, options = MODES[mode]
    twins = Twins(disk, lambda: mixed_params(dtype, device), budget, **options)
    for step in range(3):
        twins.step(without={1} if step == 0 else {3} if step == 1 else ())
    assert [float(twins.swapped.state[p]["step"]) for p in twins.params[:4]] == [3, 2, 3, 2]


def test_known_values(folder):
    param = torch.nn.Parameter(torch.ones(100_001))
    optimizer = SwappedAdam(params=[param], lr=0.1, swap_dir=str(folder), buffer_bytes=1e5)
    for _ in range(3):
        param.grad = torch.ones_like(param)
        optimizer.step()
    torch.testing.assert_close(param.detach(), torch.full_like(param, 0.7))
    exp_avg = optimizer.state[param]["exp_avg"]
    torch.testing.assert_close(exp_avg, torch.full_like(param, 1 - 0.9**3))
    (file,) = folder.iterdir()
    assert file.read_bytes()[: exp_avg.nbytes] == exp_avg.numpy().tobytes()


def test_masters_for_some_parameters_only(disk):
    twins = Twins(disk, lambda: mixed_params(BF16) + mixed_params(), master_weights=True)
    twins.step()
    twins.each(lambda _, params: params[0].data.fill_(2))
    twins.step()


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler(disk, unscale):
    twins = Twins(disk, max_grad_norm=1.0)
    scalers = {optimizer: torch.amp.GradScaler("cpu", 1024) for optimizer in twins.optimizers}

    def train(optimizer, params, factor):
        scaler = scalers[optimizer]
        optimizer.zero_grad()
        scaler.scale(sum(p.square().sum() for p in params) * factor).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    for factor in (1, math.inf, 1):
        twins.each(train, factor)
    assert twins.swapped.state[twins.params[0]]["step"] == 2
    assert twins.swapped.last_grad_norm == twins.fused.last_grad_norm


@pytest.mark.parametrize("mode", ["fp32", "masters", "stochastic"])
def test_checkpoints_go_both_ways(disk, mode):
    dtype, options = MODES[mode]
    twins = Twins(disk, lambda: mixed_params(dtype), **options)
    twins.step(without={2})
    from_fused, from_swapped = saved(twins.fused), saved(twins.swapped)
    assert from_fused["param_groups"] == from_swapped["param_groups"]
    twins.step()
    twins.fused.load_state_dict(from_swapped)
    twins.swapped.load_state_dict(from_fused)
    assert twins.params[2] not in twins.swapped.state
    assert len(list(disk.iterdir())) == 1
    twins.step()
    files = set(disk.iterdir())
    twins.each(lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict()))
    assert set(disk.iterdir()) == files
    twins.step()


def test_resuming_uses_the_space_that_was_reserved(disk):
    params = mixed_params()
    adamw = torch.optim.AdamW(params)
    sum(p.square().sum() for p in params).backward()
    adamw.step()
    optimizer = SwappedAdam(params, swap_dir=disk)
    reserved = list(disk.iterdir())
    optimizer.load_state_dict(adamw.state_dict())
    assert list(disk.iterdir()) == reserved
    torch.testing.assert_close(saved(optimizer)["state"], saved(adamw)["state"], rtol=0, atol=0)


def test_a_parameter_that_is_never_stepped_keeps_no_old_file(disk):
    twins = Twins(disk)
    twins.step(without={1})
    twins.swapped.load_state_dict(saved(twins.fused))
    assert len(list(disk.iterdir())) == 1
    twins.step()


def test_a_checkpoint_brings_its_own_options(disk):
    other = Twins(disk, lambda: mixed_params(BF16), master_weights=True)
    other.step()
    twins = Twins(disk, lambda: mixed_params(BF16))
    twins.each(lambda optimizer, _: optimizer.load_state_dict(other.swapped.state_dict()))
    twins.step()
    assert twins.swapped.state[twins.params[0]]["master_param"].dtype == torch.float32


def test_a_checkpoint_that_does_not_fit_changes_nothing(disk):
    twins = Twins(disk)
    twins.step()
    checkpoint = saved(twins.fused)
    checkpoint["state"][3]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"SwappedAdam: state_dict\['state'\]\[3\]"):
        twins.swapped.load_state_dict(checkpoint)
    twins.step()


def test_stepping_and_saving_stay_out_of_memory(disk):
    param = torch.nn.Parameter(torch.ones(8 * MIB))
    param.grad = torch.ones_like(param)
    optimizer = SwappedAdam([param], swap_dir=disk, buffer_bytes=MIB)
    before = status_kib("RssAnon") + status_kib("RssFile")
    optimizer.step()
    assert status_kib("RssAnon") + status_kib("RssFile") - before < 16 * 1024
    before, state = status_kib("RssAnon"), optimizer.state_dict()
    torch.save(state, disk / "checkpoint")
    assert status_kib("RssAnon") - before < 16 * 1024
    assert 64 * MIB < (disk / "checkpoint").stat().st_size < 65 * MIB


def replace_moment(optimizer, params):
    optimizer.state[params[0]]["exp_avg"] = torch.ones_like(params[0])


def rebind_moment(optimizer, params):
    optimizer.state[params[0]]["exp_avg_sq"].data = torch.ones_like(params[0])


def change_layout(_, params):
    params[3].data = params[3].data.contiguous()


def narrow_weights(_, params):
    params[0].data, params[0].grad = params[0].data.bfloat16(), None


EDITS = {
    "in_place": lambda optimizer, params: optimizer.state[params[0]]["exp_avg"].mul_(0.5),
    "replace": replace_moment,
    "rebind": rebind_moment,
    "forget_one": lambda optimizer, params: optimizer.state.pop(params[0]),
    "forget_all": lambda optimizer, _: optimizer.state.clear(),
    "change_layout": change_layout,
    "narrow_weights": narrow_weights,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_steps_count(folder, edit):
    twins = Twins(folder, master_weights=True)
    for _ in range(2):
        twins.step()
        twins.each(EDITS[edit])
    twins.step()


def test_a_state_dict_outlives_reset_load_and_close(disk):
    twins = Twins(disk)
    for drop in (
        twins.swapped.state.clear,
        lambda: twins.swapped.load_state_dict(saved(twins.swapped)),
    ):
        twins.swapped.step()
        twins.give_gradients()
        twins.swapped.step()
        live, expected = twins.swapped.state_dict(), saved(twins.swapped)
        drop()
        twins.swapped.step()
        torch.testing.assert_close(live["state"], expected["state"], rtol=0, atol=0)
    live, expected = twins.swapped.state_dict(), saved(twins.swapped)
    twins.swapped.close()
    torch.testing.assert_close(live["state"], expected["state"], rtol=0, atol=0)


def test_added_and_unfrozen_parameters(disk):
    def make():
        params = mixed_params()
        params[0].requires_grad_(False)
        return params

    def grow(optimizer, params):
        params[0].requires_grad_(True)
        params.append(torch.nn.Parameter(torch.ones(9000)))
        optimizer.add_param_group({"params": params[-1], "adam_w_mode": False})

    twins = Twins(disk, make, weight_decay=0.1)
    twins.step(without={0})
    twins.each(grow)
    twins.step()


def test_lazy_modules(disk):
    model = torch.nn.LazyLinear(3)
    optimizer = SwappedAdam(model.parameters(), swap_dir=disk)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[model.weight]["exp_avg"], torch.full((3, 5), 0.1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_file_of_its_own(disk, clone):
    twins = Twins(disk, lambda: mixed_params()[:3])
    twins.step()
    original, expected = twins.swapped, saved(twins.swapped)
    twins.params, twins.swapped = clone((twins.params, original))
    assert len(list(disk.iterdir())) == 2
    twins.step()
    torch.testing.assert_close(saved(original)["state"], expected["state"], rtol=0, atol=0)


def test_a_step_between_forward_and_backward_is_noticed(disk):
    param = torch.nn.Parameter(torch.ones(3))
    loss, param.grad = param.square().sum(), torch.ones(3)
    SwappedAdam([param], swap_dir=disk).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_fullgraph_step(disk, fresh_compiler, backend):
    options = {"master_weights": True, "state_dtype": BF16, "stochastic_rounding": True}
    twins = Twins(disk, lambda: mixed_params(BF16)[:4], max_grad_norm=1.0, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in twins.optimizers]
    counter = CompileCounterWithBackend(backend)
    step = torch.compile(twins.swapped.step, backend=counter, fullgraph=True)
    for number in range(6):
        twins.step(swapped_step=step)
        for scheduler in schedulers:
            scheduler.step()
        if number == 3:
            twins.each(lambda optimizer, params: replace_moment(optimizer, params))
    assert counter.frame_count <= 2
    twins.each(lambda optimizer, _: optimizer.load_state_dict(saved(twins.fused)))
    twins.step(swapped_step=step)


def test_compiled_step_on_views_of_one_buffer(disk, fresh_compiler):
    def make():
        return [torch.nn.Parameter(part) for part in torch.arange(40.0)[3:].split([7, 9, 21])]

    twins = Twins(disk, make)
    step = torch.compile(twins.swapped.step, fullgraph=True)
    for _ in range(2):
        grads = torch.randn(37).split([7, 9, 21])
        for ours, theirs, grad in zip(twins.params, twins.fused_params, grads, strict=True):
            ours.grad = theirs.grad = grad
        with refused_by_old_inductor():
            step()
            twins.fused.step()
            twins.check()


def test_forward_backward_and_step_in_one_graph(disk, fresh_compiler):
    def train(optimizer, params):
        sum(p.square().sum() for p in params).backward()
        optimizer.step()
        optimizer.zero_grad()

    twins = Twins(disk, lambda: mixed_params()[:3])
    compiled = torch.compile(train, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for _ in range(2):
            train(twins.fused, twins.fused_params)
            compiled(twins.swapped, twins.params)
            twins.check()


def test_opcheck(disk):
    param = torch.nn.Parameter(torch.ones(5, 7))
    param.grad = torch.ones(5, 7)
    optimizer = SwappedAdam([param], swap_dir=disk)
    optimizer.step()
    scalars = [torch.tensor(value) for value in (0.1, 0.9, 0.999, 1e-8, 0.0)]
    lists = [1, 0], [param.detach()], [param.grad], scalars
    # The state is hidden, so only a skipped step gives the same result twice.
    results = torch.library.opcheck(
        torch.ops.deepspeed._opaque_step_.default,
        (optimizer._tracer.token, *lists, []),
        {"found_inf": torch.ones(())},
    )
    assert set(results.values()) == {"SUCCESS"}


def test_it_is_a_fused_adam(disk):
    optimizer = SwappedAdam(mixed_params(), 0.5, False, (0.1, 0.2), swap_dir=disk / "new" / "dir")
    assert isinstance(optimizer, FusedAdam)
    assert optimizer.defaults == FusedAdam(mixed_params(), 0.5, False, (0.1, 0.2)).defaults
