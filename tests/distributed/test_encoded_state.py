"""8-bit state on shards that are uneven or empty, and that cut its blocks anywhere."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

from tests.support.training import SEVEN_BYTES, Muon, each_optimizer_in_time
from torchops_ds._conformance import formats
from torchops_ds.optim import FusedAdam

from .test_checkpoints import restore, state_of
from .training import assert_close, assert_same, whole, world

SHAPES = [(7, 301), (301,), (1, 200), (45, 2), (4, 256), (5, 3, 4)]


def build(kind, sharded, **options):
    torch.manual_seed(0)
    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList([torch.randn(shape).bfloat16() for shape in SHAPES])
    if sharded:
        columns = (
            (lambda p: Shard(1) if p.shape == (4, 256) else None) if sharded == "columns" else None
        )
        fully_shard(model, mesh=world(), shard_placement_fn=columns)
    group = {"params": model.parameters(), **({"matrices": "flattened"} if kind is Muon else {})}
    return model, kind([group], 0.01, **{**SEVEN_BYTES, **options})


def train(model, optimizer, steps):
    """Rows differ so much in size that a scale from the wrong block would show."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            sizes = torch.logspace(0, -1, param.numel()).view(param.shape)
            grad = ((1 + torch.rand(param.shape, generator=generator)) * sizes**2).bfloat16()
            if hasattr(param, "placements"):
                grad = torch.distributed.tensor.distribute_tensor(grad, world(), param.placements)
            param.grad = grad
        optimizer.step()


def values(model, optimizer):
    """The weights with their extra bits, and every state decoded, as whole tensors."""
    found = {name: whole(value) for name, value in optimizer.fp32_state_dict(model).items()}
    for number, param in enumerate(model.parameters()):
        state = optimizer.state[param]
        for name in (name for name in state if name.endswith("_codes")):
            wide, scales = state[name].double(), state[re.sub("(fine_)?codes", "scales", name)]
            codes, local = (getattr(x, "_local_tensor", x) for x in (state[name], wide))
            local.copy_((formats.decode_fine if "fine" in name else formats.decode)(codes, scales))
            found[f"{name} {number}"] = whole(wide)
    return found


def save(kind, sharded, folder, layout, options):
    model, optimizer = build(kind, sharded, **options)
    train(model, optimizer, range(3))
    dcp.save(state_of(model, optimizer, **layout), checkpoint_id=folder)
    saved = values(model, optimizer)
    train(model, optimizer, range(3, 5))
    return saved, values(model, optimizer)


def resume(kind, sharded, folder, layout, options):
    model, optimizer = build(kind, sharded, **options)
    state = state_of(model, optimizer, **layout)
    dcp.load(state, checkpoint_id=folder)
    restore(model, optimizer, state, **layout)
    loaded = values(model, optimizer)
    train(model, optimizer, range(3, 5))
    return loaded, values(model, optimizer)


def expect_same_but_for_fine_codes(actual, expected, share_of_matrices=0):
    """In another block, a value may move by half a step, which is 1/64 of the largest at most."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        share = 1 / 64 if "fine" in name else share_of_matrices * (value.dim() > 1)
        torch.testing.assert_close(
            actual[name], value, rtol=0, atol=share * value.abs().max().item()
        )


@each_optimizer_in_time
@pytest.mark.parametrize(
    ("ranks", "sharded"),
    [("one_rank", False), ("one_rank", True), ("two_ranks", True), ("four_ranks", True)],
)
def test_two_ranks_resume_at_any_world_size(request, two_ranks, tmp_path, kind, ranks, sharded):
    saved, end = two_ranks.run(save, kind, True, tmp_path, {}, {})[0]
    for loaded, their_end in request.getfixturevalue(ranks).run(
        resume, kind, sharded, tmp_path, {}, {}
    ):
        if kind is Muon and ranks != "two_ranks":
            expect_same_but_for_fine_codes(loaded, saved)
            expect_same_but_for_fine_codes(their_end, end, share_of_matrices=1 / 256)
            continue
        assert_same(loaded, saved)
        sums_in_another_order = kind.__name__ in ("FusedLamb", "MomentumAdafactor")
        assert_close(their_end, end, 1e-4 if sums_in_another_order and ranks != "two_ranks" else 0)


@pytest.mark.parametrize(
    ("sharded", "layout"),
    [
        (False, {}),
        (True, {"flatten_optimizer_state_dict": True}),
        (True, {"full_state_dict": True}),
        (True, {"cpu_offload": True}),
    ],
    ids=str,
)
def test_other_ways_to_save_resume_on_two_ranks(one_rank, two_ranks, tmp_path, sharded, layout):
    expected = one_rank.run(save, FusedAdam, sharded, tmp_path, layout, {})[0]
    assert_same(two_ranks.run(resume, FusedAdam, True, tmp_path, layout, {})[0], expected)


def test_shards_of_columns_and_state_in_a_file(one_rank, two_ranks, tmp_path):
    options = {"swap_dir": tmp_path / "swap"}
    saved, _ = two_ranks.run(save, FusedAdam, "columns", tmp_path, {}, options)[0]
    assert_same(one_rank.run(resume, FusedAdam, "columns", tmp_path, {}, options)[0][0], saved)


def load_whole(saved, weights):
    model, optimizer = build(FusedAdam, True)
    optimizer.set_master_weights(model, weights)
    optimizer.load_state_dict(saved)
    return values(model, optimizer)


def test_an_ordinary_checkpoint_loads_into_shards(two_ranks):
    model, optimizer = build(FusedAdam, False)
    train(model, optimizer, range(3))
    weights = {name: value.float() for name, value in model.state_dict().items()}
    assert_same(
        two_ranks.run(load_whole, optimizer.state_dict(), weights)[0], values(model, optimizer)
    )


def resume_without_extra_bits(folder):
    with pytest.warns(UserWarning, match="state that it lacks: extra bits"):
        resume(FusedAdam, True, folder, {}, {"extra_weight_bits": 0})


def test_extra_bits_are_not_dropped_silently(one_rank, tmp_path):
    one_rank.run(save, FusedAdam, True, tmp_path, {}, {})
    one_rank.run(resume_without_extra_bits, tmp_path)


FLOAT = {"state_dtype": None, "extra_weight_bits": 0, "master_weights": True}


def convert(before, after, **layout):
    model, optimizer = build(FusedAdam, False, **before)
    train(model, optimizer, range(3))
    expected, plain = build(FusedAdam, False, **after, keep_options=True)
    expected.load_state_dict(model.state_dict())
    plain.load_state_dict(optimizer.state_dict())
    ours = build(FusedAdam, True, **after, keep_options=True)
    restore(*ours, state_of(model, optimizer), full_state_dict=True, **layout)
    train(*ours, [3]), train(expected, plain, [3])
    assert_same(values(*ours), values(expected, plain))


@pytest.mark.parametrize(
    ("before", "after"), [(FLOAT, {}), ({"extra_weight_bits": 16}, {})], ids=str
)
def test_a_full_state_dict_is_converted(two_ranks, before, after):
    two_ranks.run(convert, before, after)


def convert_a_broadcast():
    model, optimizer = build(FusedAdam, False, extra_weight_bits=8, state_dtype=None)
    train(model, optimizer, [0])
    state = state_of(model, optimizer)
    state = state if torch.distributed.get_rank() == 0 else {"model": {}, "optimizer": {}}
    try:
        restore(*build(FusedAdam, True), state, full_state_dict=True, broadcast_from_rank0=True)
    except ValueError as error:
        return str(error)


def test_a_broadcast_that_would_reach_one_rank_only_is_refused(two_ranks):
    assert "encoding with broadcast_from_rank0" in two_ranks.run(convert_a_broadcast)[0]


def forget_set_state_dict(sharded, folder):
    model, optimizer = build(FusedAdam, sharded)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    with pytest.raises(RuntimeError, match="call set_state_dict"):
        train(model, optimizer, [3])
    restore(model, optimizer, state)
    train(model, optimizer, range(3, 5))
    return values(model, optimizer)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_load_that_is_not_handed_back_stops_the_next_step(one_rank, tmp_path, sharded):
    ((_, end),) = one_rank.run(save, FusedAdam, True, tmp_path, {}, {})
    assert_same(one_rank.run(forget_set_state_dict, sharded, tmp_path), [end])


def hold_a_state_dict_over_a_step(folder):
    model, optimizer = build(FusedAdam, True)
    train(model, optimizer, [0])
    held = state_of(model, optimizer)
    train(model, optimizer, [1])
    dcp.save(held, checkpoint_id=folder)
    with pytest.raises(ValueError, match="got those of an earlier step"):
        resume(FusedAdam, True, folder, {}, {})


def test_codes_beside_the_scales_of_an_earlier_step_are_refused(one_rank, tmp_path):
    one_rank.run(hold_a_state_dict_over_a_step, tmp_path)


def load_in_part(sharded, folder, layout, options):
    model, optimizer = build(FusedAdam, sharded, **options)
    state = state_of(model, optimizer, **layout)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises(ValueError, match="expected a checkpoint in this optimizer's encoding"):
        restore(model, optimizer, state, **layout)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "layout", [{}, {"flatten_optimizer_state_dict": True}], ids=["nested", "flat"]
)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"state_dtype": None}, {}),
        ({}, {"state_dtype": None}),
        ({"extra_weight_bits": 16}, {}),
        (FLOAT, {"state_dtype": None}),
    ],
    ids=str,
)
def test_a_partial_load_of_another_encoding_is_refused(
    one_rank, tmp_path, sharded, layout, before, after
):
    one_rank.run(save, FusedAdam, sharded, tmp_path, layout, before)
    one_rank.run(load_in_part, sharded, tmp_path, layout, after)


def load_a_full_state_dict(before, after):
    model, optimizer = build(FusedAdam, False, **before)
    train(model, optimizer, range(3))
    ours = build(FusedAdam, True, **after)
    restore(*ours, state_of(model, optimizer), full_state_dict=True)
    assert_same(values(*ours), values(model, optimizer))


@pytest.mark.filterwarnings("ignore:.*turn off")
@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"extra_weight_bits": 0, "state_dtype": None}), (FLOAT, {}), ({}, FLOAT)],
    ids=str,
)
def test_a_full_state_dict_brings_its_encoding(one_rank, before, after):
    one_rank.run(load_a_full_state_dict, before, after)


def step_under_fsdp1(options):
    model = torch.nn.Linear(4, 4).bfloat16()
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="can neither save nor load 8-bit state or extra bits"):
        FusedAdam(wrapped.parameters(), **options)


@pytest.mark.parametrize(
    "options", [{"state_dtype": torch.int8}, {"extra_weight_bits": 8}], ids=str
)
def test_fsdp1_is_refused(two_ranks, options):
    two_ranks.run(step_under_fsdp1, options)
