"""The one op that steps all groups. See Note [The packed step]."""

import struct

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.steps import assert_same_bits
from tests.support.training import (
    build,
    each_mode,
    each_optimizer,
    give_grads,
    ones,
    params_of,
    snapshot,
    train,
)
from torchops_ds.optim import FusedAdam, FusedLamb

STEP = torch.ops.deepspeed._packed_step_.default


class ByLists(TorchDispatchMode):
    """Under a mode, a step calls the public ops."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op is not STEP
        return op(*arguments, **(options or {}))


def ops_of(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = [event.name for event in profile.events()]
    return [name.removeprefix("deepspeed::") for name in names if name.startswith("deepspeed::")]


def call_of(kind, device):
    optimizer = train(build(kind, "masters", device), [0])
    reports = torch.zeros(4, device=device) if kind is FusedLamb else None
    return optimizer, optimizer._executor.plan(), reports


@each_optimizer
@each_mode
def test_it_gives_the_bits_of_the_list_ops(device, make, mode):
    packed, listed = (build(make, mode, device) for _ in range(2))
    for seed in range(3):
        for optimizer in (packed, listed):
            give_grads(params_of(optimizer), seed)
            params_of(optimizer)[seed].grad = None
        packed.step()
        with ByLists():
            listed.step()
    assert_same_bits(snapshot(packed), snapshot(listed))


def test_a_group_for_each_tensor_is_one_call(device):
    params = ones(device, 150)
    groups = [{"params": [p], "lr": i / 256, "maximize": i % 2 == 1} for i, p in enumerate(params)]
    groups[7]["lr"] = torch.tensor(7 / 256, device=device)
    assert ops_of(FusedAdam(groups, eps=0).step) == ["_packed_step_"]
    expected = [1 - (-1) ** i * i / 256 for i in range(150)]
    assert [param[0].item() for param in params] == pytest.approx(expected, abs=1e-6)


GROUP, NUMBER, CODECS, STEP_AT, STATE_AT = 0, 4, 16, 24, 40  # bytes into a PackedRow
PACK, DTYPE, OFFSET = 0, 4, 8  # into a PackedArray


@pytest.mark.parametrize(
    ("at", "code", "value", "message"),
    [
        (GROUP, "i", 2, "a group of `settings`"),
        (NUMBER, "i", 0, "a rising number"),
        (CODECS, "b", 1, "codecs that the rule takes"),
        (CODECS + 2, "b", 99, "codecs that the rule takes"),
        (STEP_AT + PACK, "i", -1, r"steps\[3\]: expected a place in `packs`"),
        (STATE_AT + PACK, "i", 99, "a place in `packs`"),
        (STATE_AT + DTYPE, "i", 99, "a known dtype"),
        (STATE_AT + DTYPE, "i", 7, "float32, bfloat16"),
        (STATE_AT + OFFSET, "q", -4, "an aligned place"),
        (STATE_AT + OFFSET, "q", 2, "an aligned place"),
        (STATE_AT + OFFSET, "q", 2**62, "an aligned place"),
        (STATE_AT + OFFSET, "q", 0, "memory of its own"),
    ],
)
def test_a_bad_row_is_refused_and_nothing_moves(device, at, code, value, message):
    optimizer, call, _ = call_of(FusedAdam, device)
    before, last_row = snapshot(optimizer), len(call.layout) // 4 * 3
    struct.pack_into(code, call.layout.numpy(), last_row + at, value)
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        STEP(*call[:7], None)
    assert_same_bits(snapshot(optimizer), before)


def test_a_number_beyond_the_reports_is_refused(device):
    _, call, reports = call_of(FusedLamb, device)
    struct.pack_into("i", call.layout.numpy(), len(call.layout) // 4 * 3 + NUMBER, 2**31 - 1)
    with torch.no_grad(), pytest.raises(ValueError, match="2147483648 or more values"):
        STEP(*call[:7], reports)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("layout", lambda layout: layout[:-1], "layout: expected rows of"),
        ("layout", lambda layout: layout.repeat(2), "layout: expected 4 rows"),
        ("settings", lambda settings: settings.float(), "settings: expected rows of"),
        ("settings", lambda settings: torch.full_like(settings, 255), "lr: expected"),
        ("packs", lambda packs: [pack[:64] for pack in packs], "an aligned place"),
        ("packs", lambda packs: [pack[::2] for pack in packs], "a contiguous tensor"),
        ("kernel", lambda rule: "eve", "rule: expected"),
    ],
)
def test_bad_arguments_are_refused(device, name, change, message):
    _, call, _ = call_of(FusedAdam, device)
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        STEP(*call._replace(**{name: change(getattr(call, name))})[:7], None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda array: array.resize_(2), "shape"),
        (lambda array: setattr(array, "data", array.data.int()), "float32"),
        (lambda array: setattr(array, "data", array.data.view(-1)[:1].expand(70)), "separate"),
    ],
)
def test_a_state_that_changes_in_place_is_noticed(device, change, message):
    optimizer = train(build(FusedAdam, "float32", device), [0])
    change(optimizer.state[params_of(optimizer)[1]]["exp_avg"])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=rf"exp_avgs\[1\]: expected.* {message}"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_autograd_sees_that_a_step_changes_the_state(device):
    optimizer = train(build(FusedAdam, "float32", device), [0])
    param = params_of(optimizer)[0]
    loss = (torch.ones_like(param, requires_grad=True) * optimizer.state[param]["exp_avg"]).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
