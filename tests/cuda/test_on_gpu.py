"""What only a GPU can show. These skip without one, and `make gpu-check` fails on a skip."""

import concurrent.futures
import gc
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from tests.support.kernels import DEVICES, ONLY_DEVICE
from tests.support.steps import Tensors, assert_all, assert_same_bits, take_step
from tests.support.training import OPTIMIZERS, ElementwiseAdam, Muon, ones, params_of
from torchops_ds.optim import FusedAdam

from . import limits
from .optimizers import everything, with_all_widths

every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)
# A user's rule is many small launches, which no CUDA graph holds and no stream has room to queue.
every_built_in = pytest.mark.parametrize(
    "kind", [k for k in OPTIMIZERS if k is not ElementwiseAdam]
)
RATES = [0.2, 0.3, 0.05, 0.1, 0.15]


@pytest.fixture(params=["cuda"])
def gpu(request):
    if "cuda" not in DEVICES:
        pytest.skip("needs a GPU")
    request.getfixturevalue("cuda_library")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=[ONLY_DEVICE or "cuda"])
def gpu_or_rehearsal(request):
    """For tests that use nothing of torch.cuda, and so can be tried on the CPU."""
    if request.param not in DEVICES:
        pytest.skip("needs a GPU")
    return torch.empty(0, device=request.param).device


def twins(kind, device, **options):
    """Two equal optimizers. Their first step has made the state and loaded the kernels."""
    pair = [with_all_widths(kind, device, **options) for _ in range(2)]
    for optimizer in pair:
        optimizer.step()
    return pair


def occupy_the_stream():
    torch.cuda._sleep(2_000_000_000)  # in clock cycles: a second or so


@pytest.mark.parametrize("name", limits.CASES)
def test_launch_limits(gpu_or_rehearsal, name):
    for op in limits.LIST_OPS:
        limits.check(op, name, gpu_or_rehearsal)


def test_tables_of_several_uploads(gpu_or_rehearsal):
    limits.check_several_uploads(gpu_or_rehearsal)


@every_optimizer
def test_neither_another_run_nor_other_addresses_change_a_bit(gpu_or_rehearsal, kind):
    runs = [with_all_widths(kind, gpu_or_rehearsal, offset=offset) for offset in (0, 0, 1)]
    for optimizer in runs * 3:
        optimizer.step()
    for optimizer in runs[1:]:
        assert_same_bits(everything(optimizer), everything(runs[0]))


@every_optimizer
def test_a_step_from_a_new_thread(gpu_or_rehearsal, kind):
    """No CUDA context is current there."""
    here, there = twins(kind, gpu_or_rehearsal)
    here.step()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(there.step).result()
    assert_same_bits(everything(there), everything(here))


@every_optimizer
def test_the_last_gpu_while_the_first_is_current(gpu, kind):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.device(0):
        first, other = with_all_widths(kind, "cuda:0"), with_all_widths(kind, last)
        first.step()
        other.step()
        assert torch.cuda.current_device() == 0
    assert_same_bits(everything(other), everything(first))


@every_built_in
def test_a_step_waits_its_turn_on_the_current_stream_and_the_host_does_not(gpu, kind):
    def negate_gradients_and_step(optimizer):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad.neg_()
        optimizer.step()

    expected, actual = twins(kind, gpu, lr=torch.tensor(0.1, device=gpu))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # This also warms the stream up: a first allocation or a first launch may wait.
        negate_gradients_and_step(expected)
        occupy_the_stream()
        slept = torch.cuda.current_stream().record_event()
        negate_gradients_and_step(actual)
        assert not slept.query()
    torch.cuda.synchronize()
    assert_same_bits(everything(actual), everything(expected))


def test_nor_does_it_wait_in_a_users_rule(gpu):
    optimizer, _ = twins(ElementwiseAdam, gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {state["step"].item() for state in optimizer.state.values()} == {2}


@every_optimizer
@pytest.mark.parametrize("in_file", [False, True])
def test_an_offloaded_step_waits_for_gradients_and_readers_for_it(
    gpu_or_rehearsal, kind, in_file, tmp_path
):
    store = {"buffer_bytes": 64 << 10, "swap_dir": tmp_path if in_file else None}
    ours = with_all_widths(kind, gpu_or_rehearsal, cpu_offload=True, max_grad_norm=0, **store)
    twin = with_all_widths(kind, "cpu", max_grad_norm=0)
    for number in range(3):
        if number == 2 and gpu_or_rehearsal.type == "cuda":
            occupy_the_stream()
        for optimizer in (ours, twin):
            for param in params_of(optimizer):
                param.grad.neg_()
            optimizer.step()
        weights = [[p.detach().clone() for p in params_of(each)] for each in (ours, twin)]
        if kind is Muon:  # its products stay on the device
            torch.testing.assert_close(*weights, rtol=0.01, atol=0.01, check_device=False)
        else:
            assert_same_bits(*weights)
    assert all(value.is_cpu for state in ours.state.values() for value in state.values())


def test_offloaded_gradients_wait_for_a_backward_pass_that_is_late(gpu_or_rehearsal):
    device, sizes = gpu_or_rehearsal, [5, 1 << 20, 300]
    params = [torch.nn.Parameter(torch.ones(size, device=device)) for size in sizes]
    with FusedAdam(params, cpu_offload=True, offload_gradients=True, buffer_bytes=1 << 20):
        for factor in (1, 2, 4):
            loss = sum((param * factor).sum() for param in params)
            if device.type == "cuda":
                occupy_the_stream()
            loss.backward()
        assert [param.grad.cpu().unique().tolist() for param in params] == [[7]] * 3


@every_built_in
def test_a_cuda_graph_replays_with_a_changed_lr_and_flag(gpu, kind):
    lr, found_inf = torch.tensor(0.1, device=gpu), torch.tensor(0.0, device=gpu)
    eager, captured = twins(kind, gpu, lr=lr)
    eager.found_inf = captured.found_inf = found_inf
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for number, rate in enumerate(RATES):
        lr.fill_(rate)
        found_inf.fill_(number == 2)
        eager.step()
        graph.replay()
    assert {state["step"].item() for state in captured.state.values()} == {len(RATES)}
    assert_same_bits(everything(captured), everything(eager))


def test_a_cuda_graph_of_a_long_list_reads_noop_flag(gpu):
    count = 4 * limits.MORE_THAN_AN_UPLOAD_CARRIES
    memory = torch.zeros(3, count, 5, device=gpu)
    grads, params, exp_avgs = (list(rows.unbind()) for rows in memory)
    memory[0] = 1
    flag = torch.ones(1, dtype=torch.int32, device=gpu)

    def step():
        torch.ops.deepspeed.multi_tensor_lion(
            65536, flag, grads, params, exp_avgs, 0.25, 0.9, 0.99, 1, 0.0
        )

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for skipped in (0, 1, 0):
        flag.fill_(skipped)
        graph.replay()
    assert memory[1].unique().tolist() == [-0.5]


@every_built_in
@pytest.mark.parametrize("lr_as", ["device tensor", "host tensor", "number"])
def test_reduce_overhead(gpu_or_rehearsal, kind, lr_as, fresh_compiler):
    tensor_lr, where = lr_as != "number", "cpu" if lr_as == "host tensor" else gpu_or_rehearsal
    lr = torch.tensor(0.1, device=where) if tensor_lr else 0.1
    eager, compiled = (with_all_widths(kind, gpu_or_rehearsal, lr=lr) for _ in range(2))
    counters.clear()
    step = torch.compile(compiled.step, mode="reduce-overhead", fullgraph=True)
    for rate in RATES:
        for group in eager.param_groups + compiled.param_groups:
            group["lr"] = lr.fill_(rate) if tensor_lr else rate
        eager.step()
        step()
    assert_same_bits(everything(compiled), everything(eager))
    if tensor_lr and gpu_or_rehearsal.type == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert counters["inductor"]["cudagraph_skips"] == 0
        manager = get_manager(gpu_or_rehearsal.index, create_if_none_exists=False)
        assert any(manager.roots.values()), "no graph was recorded"


def test_more_than_2_to_the_31_elements(gpu):
    """Takes 12 GiB."""
    param, grad, exp_avg = (
        torch.full((2**31 + 11,), value, dtype=torch.bfloat16, device=gpu) for value in (1, 1, 0)
    )
    grad[-1] = -1
    norm = torch.ops.deepspeed.grad_norm([grad])
    torch.ops.deepspeed.multi_tensor_lion(
        65536, torch.zeros(1), [grad], [param], [exp_avg], 0.25, 0.5, 0.5, 1, 0.0
    )
    assert norm.item() == pytest.approx(len(grad) ** 0.5, rel=1e-6)
    assert [x.item() for x in param[:-1].aminmax()] == [0.75, 0.75]
    assert [x.item() for x in exp_avg[:-1].aminmax()] == [0.5, 0.5]
    assert (param[-1].item(), exp_avg[-1].item()) == (1.25, -0.5)


def test_a_stall_is_noticed_without_waiting_for_the_device(gpu):
    param = torch.ones(5, device=gpu)
    param.grad = torch.full_like(param, math.nan)
    optimizer = FusedAdam([param], max_grad_norm=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.warns(RuntimeWarning, match="steps in a row"):
            for _ in range(1000):
                optimizer.step()
                optimizer.step(grad_norm=math.nan)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_stall_is_noticed_under_reduce_overhead(gpu, fresh_compiler):
    param = torch.ones(5, device=gpu)
    param.grad = torch.full_like(param, math.nan)
    optimizer = FusedAdam([param], max_grad_norm=1)
    step = torch.compile(optimizer.step, mode="reduce-overhead", fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(200):
            step()
    assert sum("steps in a row" in str(warning.message) for warning in caught) == 1
    assert optimizer.skipped_steps == 200


@every_optimizer
def test_running_out_of_memory_is_torchs_error_and_changes_nothing(gpu, kind):
    optimizer = with_all_widths(kind, gpu, one_group=True)
    optimizer.step()
    before = everything(optimizer)
    # With one pass, our kernel is the first to ask for memory. Otherwise torch's own op may be.
    words = r"CUDA out of memory\." + (" torchops" if kind is FusedAdam else "")
    # A new stream has no cached block, and the limit allows none.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for max_grad_norm in (1.0, 0.0):
                optimizer.param_groups[0]["max_grad_norm"] = max_grad_norm
                with pytest.raises(torch.OutOfMemoryError, match=words):
                    optimizer.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("stochastic", [False, True])
def test_adam_and_lion_give_the_bits_of_the_cpu(gpu, stochastic):
    for kind in OPTIMIZERS[:2]:
        runs = [with_all_widths(kind, device) for device in ("cpu", gpu)]
        for optimizer in runs * 3:
            optimizer.param_groups[0]["stochastic_rounding"] = stochastic
            optimizer.step(grad_norm=7.0)
        ours, theirs = ([t for t in everything(run) if t.dtype != torch.float64] for run in runs)
        assert_same_bits(ours, theirs)


@every_optimizer
def test_fsdp2_and_a_norm_group_on_one_rank_of_nccl(gpu, kind, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=gpu)
    try:
        results = []
        for sharded in (False, True):
            torch.manual_seed(0)
            model = torch.nn.Linear(9, 5, device=gpu)
            options = {"norm_group": dist.group.WORLD} if sharded else {}
            model = fully_shard(model) if sharded else model
            optimizer = kind(model.parameters(), max_grad_norm=0.1, **options)
            for _ in range(3):
                model(torch.ones(9, device=gpu)).square().sum().backward()
                optimizer.step()
            weight = model.weight.full_tensor() if sharded else model.weight
            results.append([weight, optimizer.last_grad_norm])
        torch.testing.assert_close(*results)
    finally:
        dist.destroy_process_group()


def test_a_state_goes_to_another_process(gpu):
    state = twins(FusedAdam, gpu)[0].state_dict()["state"]
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(sums_of, (state,)) == sums_of(state)


def sums_of(state):
    return [tensor.double().sum().item() for each in state.values() for tensor in each.values()]


def test_a_state_that_a_side_stream_reads_outlives_its_optimizer(gpu):
    (param,) = ones(gpu, size=1 << 20)
    optimizer, side = FusedAdam([param]), torch.cuda.Stream()
    optimizer.step()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        occupy_the_stream()
        copy = optimizer.state[param]["exp_avg"].clone()
    optimizer.state[param]["exp_avg"].record_stream(side)
    del optimizer
    gc.collect()
    torch.zeros(2 << 20, device=gpu)  # of the size that the state had
    torch.cuda.synchronize()
    assert_all(copy, 0.1)


def test_a_flag_on_the_first_gpu_for_tensors_on_the_last(gpu):
    tensors = Tensors.ones([5], torch.device("cuda", torch.cuda.device_count() - 1))
    for skip in (1, 0):
        take_step("multi_tensor_adam", tensors, noop_flag=torch.tensor([skip], device="cuda:0"))
    assert_all(tensors.params[0], 0.9)
