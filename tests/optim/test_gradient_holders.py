"""We take a gradient only when nobody else holds it, and our hooks follow the parameters."""

import contextlib
import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

from tests.support.steps import assert_same_bits
from tests.support.training import holds_a_gradient
from torchops_ds._step import backward_pass
from torchops_ds.optim import FusedAdam, FusedMuon, FusedSGD

from .test_stand_ins import OFFLOAD, swapping


@pytest.fixture(autouse=True)
def no_buckets(monkeypatch):
    monkeypatch.setattr(backward_pass, "_BYTES_AT_ONCE", 1)


def _flat_buffer(param, kept, part=lambda flat: flat[2:]):
    kept.append(torch.zeros(6, device=param.device))
    param.grad = part(kept[0])


def _hook(alias):
    return lambda param, kept: param.register_post_accumulate_grad_hook(
        lambda param: kept.append(alias(param.grad))
    )


HOLDERS = {
    "a view of a flat buffer": _flat_buffer,
    "its data": lambda param, kept: _flat_buffer(param, kept, lambda flat: flat[2:].data),
    "an assigned tensor": lambda param, kept: (
        kept.append(torch.zeros_like(param)),
        setattr(param, "grad", kept[0]),
    ),
    "an older hook": _hook(lambda grad: grad),
    "its view": _hook(lambda grad: grad.view(2, 2)),
    "its alias": _hook(lambda grad: grad.data),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("way", ["offloaded", "inside backward", "both"])
def test_an_edit_by_whoever_holds_a_gradient_reaches_the_step(device, holder, way):
    held, free = (nn.Parameter(torch.zeros(4, device=device)) for _ in range(2))
    HOLDERS[holder](held, kept := [])
    optimizer = FusedSGD([held, free], lr=1, **({} if way == "inside backward" else OFFLOAD))
    with contextlib.ExitStack() as stack:
        if way != "offloaded":
            stack.enter_context(pytest.warns(RuntimeWarning, match="something else holds"))
            stack.enter_context(optimizer.step_in_backward())
        (100 * held).sum().add((2 * free).sum()).backward()
        assert not holds_a_gradient(free)
        kept[0].clamp_(-1, 1)
        if way == "offloaded":
            optimizer.step()
    assert (held.tolist(), free.tolist()) == ([-1] * 4, [-2] * 4)


def test_a_hook_that_only_looks_sees_the_real_gradient_and_does_not_keep_it(device):
    param, seen = nn.Parameter(torch.zeros(4, device=device)), []
    param.register_post_accumulate_grad_hook(lambda p: seen.append(holds_a_gradient(p)))
    with FusedSGD([param], **OFFLOAD):
        param.register_hook(lambda grad: grad.t() * 2)
        param.sum().backward()
    assert seen == [True] and not holds_a_gradient(param)


def test_new_gradients_that_share_a_storage_are_taken(device):
    params = [nn.Parameter(torch.zeros(4, device=device)) for _ in range(3)]
    with FusedSGD(params, **OFFLOAD):
        (torch.cat(params) * 2).sum().backward()
    assert not any(map(holds_a_gradient, params))


@pytest.mark.parametrize("change", ["double", "bfloat16", "load"])
def test_the_hooks_follow_a_swap_at_once(device, change):
    model = nn.Linear(2, 2, device=device, dtype=torch.bfloat16)
    with FusedSGD(model.parameters(), **OFFLOAD), swapping():
        for _ in range(2):
            model.load_state_dict(model.state_dict()) if change == "load" else getattr(
                model, change
            )()
            model.zero_grad()
            model(torch.ones(2).to(model.weight)).sum().backward()
            assert model.bias.grad.tolist() == [1, 1] and not holds_a_gradient(model.bias)


@pytest.mark.parametrize("kind", [FusedAdam, FusedMuon])
def test_a_parameter_that_is_replaced_is_freed_and_the_new_one_offloads_at_once(kind):
    model = nn.Linear(2, 2, bias=False)
    optimizer = kind(model if kind is FusedMuon else model.parameters(), **OFFLOAD)
    with optimizer.step_in_backward():
        model.weight.sum().backward()
    optimizer.state.clear()
    gc.collect()
    old, params = weakref.ref(model.weight), optimizer.param_groups[0]["params"]
    params[0] = torch.empty(1)  # as Accelerate does while it shards the model
    model.weight = nn.Parameter(torch.ones(1, 2))
    params[0] = model.weight
    assert old() is None
    model.weight.sum().backward()
    assert not holds_a_gradient(model.weight)


def test_a_parameter_that_has_left_the_groups_keeps_its_gradient():
    optimizer = FusedSGD([param := nn.Parameter(torch.ones(2))], **OFFLOAD)
    optimizer.param_groups[0]["params"] = [param.detach().clone()]  # as DeepSpeed's ZeRO does
    param.sum().backward()
    assert holds_a_gradient(param)


def train_a_gan(in_backward, reset, **options):
    torch.manual_seed(0)
    maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    optimizers = {net: FusedAdam(net.parameters(), lr=0.1, **options) for net in (maker, critic)}
    for noise, real in torch.randn(5, 2, 3):
        losses = {
            critic: lambda: (critic(maker(noise).detach()) - critic(real)).sum(),  # noqa: B023
            maker: lambda: -critic(maker(noise)).sum(),  # noqa: B023
        }
        for net, loss in losses.items():
            reset(net, optimizers[net])
            with optimizers[net].step_in_backward() if in_backward else contextlib.nullcontext():
                loss().backward()
            if not in_backward:
                optimizers[net].step()
    return [*maker.parameters(), *critic.parameters()]


@pytest.mark.parametrize("options", [{}, OFFLOAD], ids=str)
def test_a_gan_needs_zero_grad_and_is_told_so(options):
    expected = train_a_gan(False, lambda net, optimizer: optimizer.zero_grad())
    for reset in (
        lambda net, optimizer: optimizer.zero_grad(),
        lambda net, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda net, optimizer: net.zero_grad(),
        lambda net, optimizer: net.zero_grad(set_to_none=False),
    ):
        assert_same_bits(train_a_gan(True, reset, **options), expected)
    with pytest.raises(RuntimeError, match=r"another optimizer's block.*call zero_grad\(\)"):
        train_a_gan(True, lambda net, optimizer: None, **options)


def test_two_optimizers_may_share_one_pass():
    params = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
    first, second, plain = (FusedSGD([param], lr=1) for param in params)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with first.step_in_backward(), second.step_in_backward():
                sum(params).sum().backward()
            plain.step(), plain.zero_grad()
    assert torch.cat(params).tolist() == [-2] * 6


def test_dynamo_in_another_thread_changes_no_count(fresh_compiler):
    param, inside, done = nn.Parameter(torch.zeros(4)), threading.Event(), threading.Event()
    waits = torch.compile(lambda: torch.compiler.disable(lambda: (inside.set(), done.wait()))())
    with FusedSGD([param], **OFFLOAD) as optimizer:
        for is_running in (False, True):
            if is_running:
                (thread := threading.Thread(target=waits)).start()
                assert inside.wait(60)
            optimizer.zero_grad(), (2 * param).sum().backward()
            was_kept = holds_a_gradient(param)
        done.set(), thread.join()
    assert not was_kept
