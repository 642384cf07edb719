"""torch.distributed.checkpoint, across world sizes."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

from tests.support.training import each_optimizer_in_time
from torchops_ds.optim import FusedAdam, FusedLamb, SwappedAdam

from .training import (
    assert_close,
    assert_ranks_match,
    assert_same,
    make_model,
    make_optimizer,
    shard,
    snapshot,
    train,
    whole,
)

MASTERS = {"master_weights": True, "state_dtype": torch.bfloat16}
BEFORE, AFTER = range(3), range(3, 6)


def options_of(optimizer):
    """Torch turns tuples into lists when it gathers a state."""
    return [
        {**group, "params": None, "betas": tuple(group.get("betas", ()))}
        for group in optimizer.param_groups
    ]


def build(kind, sharded, **options):
    model = make_model(torch.bfloat16)
    model = shard(model) if sharded else model
    return model, make_optimizer(kind, model.parameters(), **options)


def state_of(model, optimizer, **layout):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**layout))
    return dict(zip(("model", "optimizer"), states, strict=True))


def restore(model, optimizer, state, **layout):
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**layout),
    )


def start(kind, **options):
    """A run whose options and step counts differ from those of a fresh optimizer."""
    model, optimizer = build(kind, True, maximize=True, **options)
    for group in optimizer.param_groups:
        group.update({"betas": (0.8, 0.9)} if "betas" in group else {"weight_decay": 0.03})
        group.update(rounding_seed=7, max_grad_norm=options.get("max_grad_norm", 0.1))
    train(model, optimizer, BEFORE)
    model[0].bias.grad = None
    optimizer.step()
    return model, optimizer


def go_on(model, optimizer):
    return snapshot(optimizer)["tensors"], options_of(optimizer), train(model, optimizer, AFTER)


def save(kind, folder, layout, options, in_background=False):
    model, optimizer = start(kind, **options)
    state = state_of(model, optimizer, **layout)
    if in_background:
        dcp.async_save(state, checkpoint_id=folder).result()
    else:
        dcp.save(state, checkpoint_id=folder)
    return go_on(model, optimizer)


def resume(kind, folder, layout, options, sharded):
    model, optimizer = build(kind, sharded, **options)
    state = state_of(model, optimizer, **layout)
    dcp.load(state, checkpoint_id=folder)
    restore(model, optimizer, state, **layout)
    return go_on(model, optimizer)


def assert_resumed(resumed, straight, rtol=1e-4):
    tensors, options, end = straight[0]
    assert sorted(state["step"].item() for state in tensors) == [3, 4, 4, 4, 4, 4]
    for their_tensors, their_options, _ in resumed:
        assert_same(their_tensors, tensors)
        assert their_options == options
    assert_ranks_match([result[2] for result in resumed], end, rtol)


@each_optimizer_in_time
@pytest.mark.parametrize(
    ("ranks", "sharded"), [("one_rank", False), ("one_rank", True), ("four_ranks", True)]
)
def test_two_ranks_resume_at_another_world_size(request, two_ranks, tmp_path, kind, ranks, sharded):
    arguments = (kind, tmp_path, {}, {"master_weights": True})
    straight = two_ranks.run(save, *arguments)
    masters = [state["master_param"] for state in straight[0][0]]
    assert not any(master.equal(master.bfloat16().float()) for master in masters)
    assert_resumed(request.getfixturevalue(ranks).run(resume, *arguments, sharded), straight)


@pytest.mark.parametrize("kind", [FusedAdam, FusedLamb])
def test_files_on_two_ranks_resume_in_memory_on_one(one_rank, two_ranks, tmp_path, kind):
    swapped = partial(kind, swap_dir=tmp_path / "swap")
    arguments = (tmp_path / "checkpoint", {}, {"master_weights": True})
    straight = two_ranks.run(save, swapped, *arguments)
    assert_resumed(one_rank.run(resume, kind, *arguments, False), straight)
    for resuming in (kind, swapped):
        assert_resumed(two_ranks.run(resume, resuming, *arguments, True), straight, rtol=0)


def test_stochastic_rounding_resumes_on_one_rank_bit_for_bit(one_rank, two_ranks, tmp_path):
    arguments = (FusedAdam, tmp_path, {}, {"stochastic_rounding": True, "max_grad_norm": 0.0})
    straight = two_ranks.run(save, *arguments)
    assert_resumed(one_rank.run(resume, *arguments, False), straight, rtol=0)


@pytest.mark.parametrize(
    ("layout", "in_background"),
    [({}, True), ({"flatten_optimizer_state_dict": True}, False), ({"cpu_offload": True}, False)],
    ids=["async_save", "flattened", "cpu_offload"],
)
def test_other_ways_to_save(two_ranks, tmp_path, layout, in_background):
    arguments = (FusedAdam, tmp_path, layout, MASTERS)
    straight = two_ranks.run(save, *arguments, in_background)
    assert_resumed(two_ranks.run(resume, *arguments, True), straight, rtol=0)


def through_a_full_state_dict(path, **layout):
    model, optimizer = start(FusedAdam, **MASTERS)
    state = state_of(model, optimizer, full_state_dict=True)
    path = path / f"{torch.distributed.get_rank()}.pt"
    torch.save(state, path)
    fresh = build(FusedAdam, True, **MASTERS)
    restore(*fresh, torch.load(path), full_state_dict=True, **layout)
    return go_on(*fresh), go_on(model, optimizer)


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict(two_ranks, tmp_path, broadcast):
    results = two_ranks.run(through_a_full_state_dict, tmp_path, broadcast_from_rank0=broadcast)
    assert_resumed(*zip(*results, strict=True), rtol=0)


def load_across(sharded_source):
    model, source = build(FusedAdam, sharded_source, **MASTERS)
    saved = train(model, source, BEFORE)["tensors"]
    _, target = build(FusedAdam, not sharded_source)
    target.load_state_dict(source.state_dict())
    return [[{**state, "param": None} for state in x] for x in (saved, snapshot(target)["tensors"])]


def test_the_state_of_one_process_loads_into_shards(two_ranks):
    for saved, loaded in two_ranks.run(load_across, False):
        assert_same(loaded, saved)


def test_shards_do_not_load_into_plain_parameters(two_ranks):
    with pytest.raises(
        ValueError, match=r"\['exp_avg'\]: expected a plain tensor .* got a DTensor"
    ):
        two_ranks.run(load_across, True)


def load_from_another_class(model, optimizer, folder):
    """As docs/distributed.md has it."""
    state = state_of(model, optimizer)
    entries = state["optimizer"]["state"].items()
    common = {name: {k: v for k, v in s.items() if k != "master_param"} for name, s in entries}
    dcp.load({"model": state["model"], "optimizer": {"state": common}}, checkpoint_id=folder)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    groups = {"param_groups": state["optimizer"]["param_groups"]}
    dcp.load({"optimizer": groups}, checkpoint_id=folder, planner=planner)
    restore(model, optimizer, state)


def hand_over(folder, first, second, dtype):
    def fresh(kind, **options):
        model = shard(make_model(dtype))
        return model, kind(model.parameters(), **options)

    source, target = fresh(first, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1), fresh(second)
    saved = train(*source, BEFORE)["tensors"]
    dcp.save(state_of(*source), checkpoint_id=folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*load_state_dict")
        load_from_another_class(*target, folder)
    loaded = snapshot(target[1])["tensors"]
    return saved, loaded, *(train(*run, AFTER)["tensors"] for run in (source, target))


@pytest.mark.parametrize("order", [1, -1], ids=["from AdamW", "to AdamW"])
def test_between_adamw_and_ours(two_ranks, tmp_path, order):
    classes = [torch.optim.AdamW, FusedAdam][::order]
    saved, loaded, straight, resumed = two_ranks.run(hand_over, tmp_path, *classes, torch.float32)[
        0
    ]
    assert_same(loaded, saved)
    assert_close(resumed, straight, 2e-5)


def test_from_adamw_to_masters(two_ranks, tmp_path):
    ours = partial(FusedAdam, master_weights=True)
    saved, loaded, _, end = two_ranks.run(
        hand_over, tmp_path, torch.optim.AdamW, ours, torch.bfloat16
    )[0]
    for theirs, state, later in zip(saved, loaded, end, strict=True):
        assert_same(state["exp_avg_sq"], theirs["exp_avg_sq"].float())
        assert (later["master_param"] - theirs["param"]).abs().max() < 0.04  # three steps of 0.01


def warnings_of_resuming(folder, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resume(FusedAdam, folder, {}, options, True)
    return [str(each.message) for each in caught if "FusedAdam" in str(each.message)]


@pytest.mark.parametrize(
    ("saved", "built", "lost"),
    [
        ({"master_weights": True}, {}, "master weights, moments in float32"),
        ({"state_dtype": torch.float32}, {}, "moments in float32"),
        ({"master_weights": True}, {"keep_options": True}, None),
        (MASTERS, MASTERS, None),
    ],
    ids=str,
)
def test_state_that_finds_no_place_is_reported(two_ranks, tmp_path, saved, built, lost):
    two_ranks.run(save, FusedAdam, tmp_path, {}, saved)
    for messages in two_ranks.run(warnings_of_resuming, tmp_path, built):
        assert [f"state that it lacks: {lost}." in text for text in messages] == [True] * bool(lost)


def through_the_masters(kind, sharded_weights):
    weights = (shard(make_model()) if sharded_weights else make_model()).state_dict()
    model, optimizer = build(kind, True, master_weights=True)
    optimizer.set_master_weights(model, weights)
    return {name: whole(value) for name, value in optimizer.fp32_state_dict(model).items()}


@pytest.mark.parametrize("sharded_weights", [False, True])
def test_sharded_masters_in_and_out(two_ranks, tmp_path, sharded_weights):
    for kind in (FusedAdam, partial(SwappedAdam, swap_dir=tmp_path)):
        for result in two_ranks.run(through_the_masters, kind, sharded_weights):
            assert_same(result, dict(make_model().state_dict()))
