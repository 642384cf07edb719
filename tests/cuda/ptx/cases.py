"""What test_on_ptx.py runs on the PTX. Not collected by an ordinary run."""

import mmap
import re

import pytest
import torch

from tests.cuda import limits, shapes
from tests.cuda.optimizers import everything, with_all_widths
from tests.ops import test_encodings
from tests.support.steps import Tensors, assert_all, assert_same_bits, take_step
from tests.support.training import OPTIMIZERS, SEVEN_BYTES, WITH_A_PACKED_STEP, ScheduleFree
from torchops_ds._conformance import suite
from torchops_ds._conformance.check import Mismatch
from torchops_ds._declarations import COMPUTING_OPS
from torchops_ds._step.execute import find_controls
from torchops_ds.optim import FusedAdam, FusedLamb

from .assembler import UnknownPtx
from .library import built_ptx, controlled, library, load

CPU = torch.device("cpu")
NO_RESERVE = 0x4000  # MAP_NORESERVE, which the mmap module has from Python 3.13 on

# The other steps have ops of torch's too, which no capture here keeps.
each_of_one_op = pytest.mark.parametrize(
    "kind", [x for x in WITH_A_PACKED_STEP if x is not ScheduleFree]
)


@pytest.mark.parametrize("op", COMPUTING_OPS)
def test_conformance(op):
    for check in suite.checks(op, CPU, suite.supported_dtypes(CPU)):
        if check.topic in ("dtypes", "options", "layouts") or re.search(
            "empty|blocks|chunks", check.name
        ):
            with controlled(scalars_on_device=check.topic == "options") as seen:
                check.run()
                assert seen.launches > 0 or check.name.endswith("empty list"), check.name
                assert seen.waits == 0 or op == "adam_rollback"


@pytest.mark.parametrize("extra_weight_bits", [0, 8])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_kernels_with_a_fixed_format(kind, extra_weight_bits):
    same_bits = test_encodings.test_aligned_whole_blocks_give_the_bits_of_any_other_tensor
    same_bits(CPU, kind, extra_weight_bits)


def test_the_usual_tensor_takes_the_kernel_with_fewer_instructions():
    counts = []
    for size in (8192, 8191):
        optimizer = FusedAdam([param := torch.ones(size).bfloat16()], **SEVEN_BYTES)
        param.grad = torch.ones_like(param)
        with controlled() as seen:
            optimizer.step()
            counts.append(seen.instructions)
    assert counts[0] < 0.7 * counts[1]


@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "Schedule-Free"])
def test_the_shapes_of_real_models_take_the_wide_path(kind):
    counts = {name: shapes.counts(controlled, kind, name) for name in shapes.SHAPES}
    instructions, accesses = counts[shapes.PLAIN]
    assert instructions < 120 and accesses < 2.5
    for name, found in counts.items():
        most = 5.5 if "channels_last" in name else 1.02
        assert found[0] < most * instructions and found[1] < most * accesses, name


@pytest.mark.parametrize("name", limits.CASES)
def test_launch_limits(name):
    # The rules differ at a chunk's edges only. Tables and accesses are the same for all.
    for op in limits.LIST_OPS if "edges" in name else ["fused_lamb_", "grad_norm"]:
        limits.check(op, name, CPU)


def test_tables_of_several_uploads():
    with controlled() as seen:
        limits.check_several_uploads(CPU)
        assert seen.launches > 3


# A pattern in the PTX, what replaces it, and what must give that away.
MISTAKES = {
    "a missing barrier": (r"bar\.sync\s+0;", "", "is a barrier missing"),
    "a barrier in a branch": (
        r"(@%p\d+ bra\s+\S+;)(\s+[^$]*?st\.shared)",
        r"\1 bar.sync 0;\2",
        "one barrier",
    ),
    "a misaligned load": (r"(ld\.global\.v4\.\w32\s+{.*}, \[%rd\d+)\]", r"\1+8]", "misaligned"),
    "a misaligned store": (r"(st\.global\.v4\.\w32\s+\[%rd\d+)\]", r"\1+4]", "misaligned"),
    "a load before the start": (
        r"(ld\.global\.v4\.\w32\s+{.*}, \[%rd\d+)\]",
        r"\1+-16]",
        "illegal address in a load",
    ),
    "a store past the end": (
        r"(st\.global\.v4\.\w32\s+\[%rd\d+)\]",
        r"\1+16]",
        "illegal address in a store",
    ),
    "a shuffle that names half a warp": (r"(shfl\.sync.*), \S+;", r"\1, 65535;", "shuffle"),
    "a shuffle the wrong way": (r"shfl\.sync\.down", "shfl.sync.up", "expected"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(mistake):
    pattern, replacement, words = MISTAKES[mistake]
    right = "\n".join(
        text
        for text in re.split(r"\n(?=\.)(?=.*\.(?:entry|func) )", built_ptx())
        if re.match(r".*(\.func|Pass.*Lamb)", text)
    )
    wrong, count = re.subn(pattern, replacement, right)
    assert count > 0
    try:
        load(wrong)
        with pytest.raises((RuntimeError, Mismatch), match=words):
            limits.check("fused_lamb_", "chunk edges, 32 bits", CPU)
    finally:
        load(right)


@pytest.mark.parametrize(
    "line", ["add.f32 %f1, %f1, %f1;", "ld.local.u32 %r1, [%rd1];", "mov.u32 %r1, %tid.y;"]
)
def test_what_the_machine_does_not_know_is_refused(line):
    with pytest.raises(UnknownPtx):
        load(f".entry k(.param .align 8 .b8 k_0[8])\n{{\n{line}\nret;\n}}")


@pytest.mark.parametrize("groups", [1, 100])
@pytest.mark.parametrize("tensors", [100, 1000])
def test_a_whole_list_takes_one_upload(tensors, groups):
    params = list(torch.zeros(tensors, 128))  # spaced as a GPU's allocator would
    for param, grad in zip(params, torch.ones(tensors, 128), strict=True):
        param.grad = grad
    for optimizer, others in [(FusedAdam, 2), (FusedLamb, 5)]:
        step = optimizer([{"params": params[i::groups], "lr": i} for i in range(groups)]).step
        with controlled(dry=True) as seen:
            step()
            assert seen.launches == 1 + others


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_order_of_blocks_and_warps_changes_no_bit(kind):
    forwards, backwards = (with_all_widths(kind, CPU) for _ in range(2))
    forwards.step()
    with controlled(backwards=True):
        backwards.step()
    assert_same_bits(everything(backwards), everything(forwards))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_addresses_change_no_bit(kind):
    aligned, shifted = (with_all_widths(kind, CPU, offset=offset) for offset in (0, 1))
    aligned.step()
    shifted.step()
    assert_same_bits(everything(shifted), everything(aligned))


@each_of_one_op
def test_a_replay_reads_the_scalars_and_counts_of_its_own_time(kind):
    lr, found_inf = torch.tensor(0.1), torch.tensor(0.0)
    eager, captured = (with_all_widths(kind, CPU, lr=lr) for _ in range(2))
    for optimizer in (eager, captured):
        optimizer.found_inf = found_inf
        optimizer.step()
    plan = captured._executor.plan()
    tables = {"layout": plan.layout.data_ptr(), "settings": plan.settings.data_ptr()}
    with controlled(capturing=True, scalars_on_device=True, **tables):
        controls = find_controls(captured._context, plan, {"found_inf": found_inf}, None)
        captured._executor.run(plan, controls, captured._context.reports.of_params)
    for rate, skipped in [(0.2, 0), (0.3, 1), (0.05, 0)]:
        lr.fill_(rate)
        found_inf.fill_(skipped)
        eager.step()
        assert library.replay_graph() == 0
    library.forget_graph()
    assert {state["step"].item() for state in captured.state.values()} == {3}
    assert_same_bits(everything(captured), everything(eager))


@each_of_one_op
def test_running_out_of_memory_changes_nothing(kind):
    optimizer = with_all_widths(kind, CPU, one_group=True)
    with controlled() as seen:
        optimizer.step()
        allocations = seen.allocations
    before = everything(optimizer)
    for failing in range(1, allocations + 1):
        with controlled(failing_allocation=failing), pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("stride", [1, 2])
def test_indices_beyond_32_bits(stride):
    # Pages that nobody touches cost nothing.
    def sparse(stride=1):
        pages = mmap.mmap(-1, 2 * size * stride, flags=mmap.MAP_PRIVATE | NO_RESERVE)
        return torch.frombuffer(pages, dtype=torch.bfloat16)[::stride]

    size, walked = 2**32 + 11, limits.CHUNK + 11
    param, grad, exp_avg, exp_avg_sq = sparse(), sparse(stride), sparse(), sparse()
    param[-walked - 1 :] = grad[-walked - 1 :] = 1
    with controlled(last_blocks_only=2):
        torch.ops.deepspeed.adam_update(
            1, 0.25, 0.5, 0.5, 0.0, 0.0, True, param, grad, exp_avg, exp_avg_sq
        )
    assert param[-walked - 1 :].tolist() == [1] + [0.75] * walked
    assert exp_avg[-walked:].tolist() == [0.5] * walked
    assert not param[:16].any()


def test_more_blocks_than_a_grid_can_have_are_refused():
    most = (2**31 - 1) * limits.CHUNK
    with controlled(failing_allocation=1), pytest.raises(RuntimeError, match="out of memory"):
        torch.ops.deepspeed.grad_norm([torch.ones(1).expand(most)])  # it got past the plan
    with pytest.raises(ValueError, match=f"at most {most} elements"):
        torch.ops.deepspeed.grad_norm([torch.ones(1).expand(most + 1)])


@pytest.mark.parametrize("op", ["multi_tensor_adam", "multi_tensor_lion"])
@pytest.mark.parametrize("skip", [0, 1])
def test_a_flag_on_another_device(op, skip):
    tensors, flag = Tensors.ones([5], CPU), torch.full((2,), skip, dtype=torch.int32)[1:]
    with controlled(scalars_on_device=True, views_elsewhere=True):
        take_step(op, tensors, noop_flag=flag)
        tensors.grads[0] = torch.ones(6)[1:]
        with pytest.raises(ValueError, match=r"grads\[0\]: expected device"):
            take_step(op, tensors)
    assert_all(tensors.params[0], 1 if skip else 0.9)
