"""Random lives of an optimizer: each store against memory, to the bit, and that against torch."""

import copy
import functools
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.optim.conftest import PromptWorker
from tests.support.steps import assert_same_bits
from tests.support.training import (
    OPTIMIZERS,
    SEVEN_BYTES,
    Muon,
    Prodigy,
    params_of,
    through_a_file,
    torchs_class,
)
from tests.swap.twins import SMALLEST
from torchops_ds._step import backward_pass
from torchops_ds.optim import FusedAdam, FusedSGD

shapes = st.sampled_from([(3,), (), (0, 2), (5, 7), (70, 131)])
places = st.integers(0, 11)
seeds = st.integers(0, 1000)
MODES = [
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
    (torch.bfloat16, {"extra_weight_bits": 16}),
    (torch.float32, {"state_dtype": torch.int8, "max_grad_norm": 1.0}),
    (torch.bfloat16, SEVEN_BYTES),
]
"""The dtype that parameters start in, and the options."""


def values(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def contents(optimizer):
    return [
        {"p": p.detach().clone(), **copy.deepcopy(optimizer.state.get(p, {}))}
        for p in params_of(optimizer)
    ]


def step_inside_backward(optimizer):
    """With the gradients that its parameters have now."""
    params = [param for param in params_of(optimizer) if param.grad is not None]
    grads = [param.grad for param in params]
    optimizer.zero_grad()
    with mock.patch.object(backward_pass, "_BYTES_AT_ONCE", 100), optimizer.step_in_backward():
        torch.autograd.backward([param.clone() for param in params], grads)


class Life(RuleBasedStateMachine):
    def __init__(self, kind, stored, modes, seen):
        super().__init__()
        self.kind, self.make_stored, self.seen, self.all = kind, stored, seen, []
        self.modes, self.may_have_stale_state = modes, False

    @initialize(data=st.data(), first=st.lists(shapes, min_size=1, max_size=3))
    def build(self, data, first):
        self.dtype, precision = mode = data.draw(st.sampled_from(self.modes))

        def params():
            return [self.parameter(shape, n) for n, shape in enumerate(first)]

        options = {"lr": 0.01, "weight_decay": 0.1}
        self.all = [
            make(params(), **options, **precision) for make in (self.kind, self.make_stored)
        ]
        if mode == MODES[0] and torchs_class(self.kind):
            self.all.append(torchs_class(self.kind)(params(), **options))

    def parameter(self, shape, seed):
        return torch.nn.Parameter(values(shape, seed).to(self.dtype))

    def teardown(self):
        for optimizer in self.all[:2]:
            optimizer.close()

    def each(self, place):
        """Each optimizer, with the list and the index of its parameter at `place`."""
        for optimizer in self.all:
            groups = [group["params"] for group in optimizer.param_groups]
            slots = [(members, index) for members in groups for index in range(len(members))]
            yield optimizer, *slots[place % len(slots)]

    @rule(seed=seeds, missing=st.sets(places, max_size=2), inside=st.booleans())
    def step(self, seed, missing, inside=False):
        for optimizer in self.all:
            for number, param in enumerate(params_of(optimizer)):
                param.grad = (
                    None if number in missing else values(param.shape, seed + number).to(param)
                )
        memory, stored, *others = self.all
        inside = inside and not (
            memory.defaults["max_grad_norm"] or isinstance(stored, PromptWorker | Prodigy)
        )
        # Inside backward, a state is checked and converted even if no gradient comes for it.
        inside = inside and not (missing and self.may_have_stale_state)
        step_stored = functools.partial(step_inside_backward, stored) if inside else stored.step
        before = [param.detach().clone() for param in params_of(memory)]
        try:
            memory.step()
        except ValueError:  # state of another shape or width than its parameter
            with pytest.raises(ValueError):
                stored.step()
            assert_same_bits(params_of(memory), before)
            self.seen.add("refusal")
            del self.all[2:]
            return
        step_stored()
        self.seen.update(key for each in stored.state.values() for key in each)
        self.seen.add("inside backward" if inside else "plain step")
        for theirs in others:
            for param in params_of(theirs):  # torch's Adagrad makes state only as it is built
                fresh = torchs_class(self.kind)([param]).state[param]
                theirs.state[param] = theirs.state[param] or fresh
            theirs.step()
            self.seen.add("torch")

    @rule(seed=seeds)
    def step_all(self, seed):
        self.step(seed, set())

    @rule(shape=shapes, seed=seeds)
    def add_group(self, shape, seed):
        for optimizer in self.all:
            optimizer.add_param_group({"params": [self.parameter(shape, seed)], "lr": 0.03})

    @rule(place=places, seed=seeds, with_state=st.booleans())
    def replace(self, place, seed, with_state):
        for optimizer, members, index in self.each(place):
            state = optimizer.state.pop(members[index], None)
            members[index] = torch.nn.Parameter(
                values(members[index].shape, seed).to(members[index])
            )
            if state and with_state:
                optimizer.state[members[index]] = state

    @rule(
        place=places, how=st.sampled_from([torch.Tensor.clone, torch.Tensor.abs, torch.zeros_like])
    )
    def replace_state(self, place, how):
        for optimizer, members, index in self.each(place):
            state = optimizer.state.get(members[index], {})
            state.update({name: how(state[name]) for name in state.keys() - {"step"}})

    @rule(
        place=places,
        dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
        keep=st.booleans(),
    )
    def cast(self, place, dtype, keep):
        del self.all[2:]  # torch computes in the parameter's dtype
        if dtype == torch.float64 and self.all[0].defaults["state_dtype"]:
            return  # 8-bit state is refused for it
        self.change(place, keep, lambda data: data.to(dtype))

    @rule(place=places, shape=shapes, keep=st.booleans())
    def resize(self, place, shape, keep):
        if keep:
            del self.all[2:]  # torch would broadcast
        self.change(place, keep, lambda data: values(shape, 0).to(data))

    @rule(place=places)
    def change_memory_order(self, place):
        self.change(place, True, lambda data: data.t().contiguous().t())

    def change(self, place, keep, how):
        self.may_have_stale_state |= keep
        for optimizer, members, index in self.each(place):
            members[index].grad, members[index].data = None, how(members[index].data)
            if not keep:
                optimizer.state.pop(members[index], None)

    @rule(live=st.booleans())
    def save_and_load(self, live):
        """Through files, each loads the other's."""
        memory, stored = self.all[:2]
        try:
            memory.state_dict()
        except ValueError:  # Adagrad first completes its state, which may be of another shape
            assert self.may_have_stale_state
            with pytest.raises(ValueError):
                stored.state_dict()
            return
        saved = (
            [o.state_dict() for o in (memory, stored)]
            if live
            else [*map(through_a_file, (stored, memory))]
        )
        try:
            memory.load_state_dict(saved[0])
        except ValueError:  # state of another shape than its parameter
            with pytest.raises(ValueError):
                stored.load_state_dict(saved[1])
        else:
            stored.load_state_dict(saved[1])
            self.seen.add("load")

    @invariant()
    def all_agree(self):
        if self.all:
            memory, stored, *others = map(contents, self.all)
            assert_same_bits(stored, memory)
            for theirs in others:
                weights = [[entry["p"] for entry in each] for each in (memory, theirs)]
                torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def live(kind, stored, examples, steps, modes=MODES):
    seen = set()
    options = settings(
        max_examples=examples, stateful_step_count=steps, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(lambda: Life(kind, stored, modes, seen), settings=options)
    return seen


@pytest.mark.filterwarnings("ignore:.*load_state_dict")
@pytest.mark.parametrize("examples", [6, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedSGD], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("store", ["file", "host"])
def test_a_store(disk, store, kind, examples):
    where = {"swap_dir": disk} if store == "file" else {"cpu_offload": True}
    stored, seen = functools.partial(kind, **where, buffer_bytes=SMALLEST), set()
    for modes in (MODES[:1], MODES[1:-1], MODES[-1:]):  # so that the first and the last do come
        seen |= live(kind, stored, examples, 25, modes)
    assert {"load", "extra_8_bits"} <= seen and ("inside backward" in seen) == (kind is not Prodigy)
    assert ("torch" in seen) == bool(torchs_class(kind))
    assert kind is FusedSGD or any(key.endswith("_codes") for key in seen)
    assert kind is not Muon or "momentum_buffer_fine_codes" in seen


@pytest.mark.parametrize("another_follows", [False, True])
def test_a_count_that_a_new_rule_restarts_changes_the_seed_alike_inside_backward(another_follows):
    life = Life(Muon, Muon, MODES[1:2], set())
    life.build(data=mock.Mock(draw=lambda _: MODES[1]), first=[(70, 131), (3,)])
    life.step_all(seed=0)
    life.resize(place=1, shape=(5, 7), keep=True)
    life.step(seed=1, missing=set(), inside=True)
    if another_follows:
        life.replace(place=1, seed=0, with_state=False)
    life.step_all(seed=2)
    assert_same_bits(*map(contents, life.all))


@pytest.mark.filterwarnings("ignore:.*load_state_dict")
@pytest.mark.slow
def test_the_worker():
    """Most changes take a new process, and that seconds."""
    assert {"load", "torch"} <= live(FusedAdam, PromptWorker, 25, 15)
