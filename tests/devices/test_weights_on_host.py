"""`offload_weights`, and what `explain()` says beside the peaks that the toy device measures."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

from tests.distributed.ranks import LOOPBACK, Ranks
from tests.support.steps import assert_same_bits
from tests.support.training import OPTIMIZERS, SEVEN_BYTES
from tests.support.worker import Worker
from torchops_ds import _shards
from torchops_ds.integrations import offload_weights
from torchops_ds.optim import AdamW8bit, FusedAdafactor, FusedAdamW

from . import vendors
from .test_toy_offload import late_copies


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    """Its head is tied to its embedding. Each rank sees the same data."""

    def __init__(self, layers=3, width=21, checkpoints=False, frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11, bias=False)
        self.head.weight, self.checkpoints = self.embedding.weight, checkpoints
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.register_buffer("gain", torch.tensor(0.1))
        for block in self.blocks:
            block.up.requires_grad_(not frozen)

    def forward(self, seed):
        tokens = torch.randint(11, (2,), generator=torch.Generator().manual_seed(seed))
        x = self.embedding(tokens := tokens.to(self.gain.device)) * self.gain
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return nn.functional.cross_entropy(self.head(x).float(), tokens.flip(0))


@pytest.fixture(scope="module")
def alone():
    """A process in which `offload_weights` must start a group itself."""
    with Worker() as worker:
        worker.run(vendors.set_environment, LOOPBACK)
        worker.run(vendors.load, "examples.toy_device")
        yield worker


@pytest.fixture(scope="module")
def two():
    with contextlib.closing(Ranks(2, "toyccl")) as ranks:
        yield ranks


@pytest.fixture(params=["alone", "two"])
def run(request):
    return request.getfixturevalue(request.param).run


def train(model, optimizer, steps, passes=1, in_backward=False):
    with late_copies():
        for step in steps:
            for part in range(1, passes):
                model(10 * step + part).backward()
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                model(10 * step).backward()
            if not in_backward:
                optimizer.step(), optimizer.zero_grad()
    return optimizer.fp32_state_dict(model, on_cpu=True)


def beside_the_plain_run(kind=FusedAdamW, model=(), options=(), **loop):
    results = []
    for place in (offload_weights, lambda model: model.to("toy")):
        net = place(Model(**dict(model)))
        with kind(net.parameters(), lr=0.01, **dict(options)) as optimizer:
            results.append(train(net, optimizer, range(3), **loop))
    assert (results[1]["blocks.0.down.bias"] != Model().blocks[0].down.bias).all()
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-4)


WAYS = {
    "accumulation and clipping": {"passes": 3, "options": {"max_grad_norm": 0.1}},
    "inside backward": {"in_backward": True},
    "checkpointing": {"in_backward": True, "model": {"checkpoints": True}},
    "frozen weights": {"model": {"frozen": True}},
    "cpu_offload": {"options": {"cpu_offload": True, "offload_gradients": True}, "passes": 2},
}


@pytest.mark.parametrize("way", WAYS)
def test_it_gives_the_weights_of_the_plain_run(run, way):
    run(beside_the_plain_run, **WAYS[way])


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_so_does_every_rule_with_its_state_in_a_file(run, tmp_path, kind):
    run(beside_the_plain_run, kind, options={"swap_dir": tmp_path, "max_grad_norm": 1.0})


def resumed(folder):
    def build():
        model = offload_weights(Model().bfloat16())
        return model, FusedAdamW(model.parameters(), **SEVEN_BYTES, max_grad_norm=1.0)

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first, second = build(), build()
    first[1].set_master_weights(first[0], Model().state_dict())
    train(*first, range(2))
    dcp.save(state(*first), checkpoint_id=folder)
    dcp.load(saved := state(*second), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert_same_bits(train(*second, [2, 3]), train(*first, [2, 3]))


def test_a_run_resumes_to_the_same_bits(run, tmp_path):
    run(resumed, tmp_path)


def with_lora():
    import peft

    from tests.frameworks.stacks import llama

    results = []
    for place in (offload_weights, lambda model: model.to("toy")):
        model = place(peft.get_peft_model(llama(2, torch.bfloat16), peft.LoraConfig(r=3)))
        optimizer, tokens = (
            FusedAdamW(model.parameters(), eps=1e-3),
            torch.arange(8)[None].to("toy"),
        )
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward(), optimizer.step(), optimizer.zero_grad()
        results.append(optimizer.fp32_state_dict(model, on_cpu=True))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    assert all(value.any() for name, value in results[0].items() if "lora_B" in name)


def test_lora_on_a_model_of_transformers(run):
    run(with_lora)


def peak(layers, place, kind, options, in_backward):
    """The device's, the pinned bytes, the parameters of this rank, and the explanation."""
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated(), torch.ops.toy.pinned_bytes()
    model = Model(layers, width=300).bfloat16()
    model = offload_weights(model) if place == "host" else model.to("toy")
    with kind(model.parameters(), **options) as optimizer:
        explanation = optimizer.explain(in_backward=in_backward)
        pinned = torch.ops.toy.pinned_bytes() - before[1]
        for step in range(2):
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                model(step).backward()
            optimizer.step(), optimizer.zero_grad()
        assert optimizer.explain() == explanation
    count = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
    return torch.accelerator.max_memory_allocated() - before[0], pinned, count, explanation


def slope(*arguments):
    few, many = (peak(layers, *arguments) for layers in (20, 40))
    return (many[0] - few[0]) / (many[2] - few[2]), many[1] / many[2], many[3]


SMALL_BUFFERS = {"cpu_offload": True, "buffer_bytes": 1 << 20}


@pytest.mark.parametrize(
    ("kind", "options", "in_backward", "host"),
    [
        (FusedAdamW, {**SEVEN_BYTES, "max_grad_norm": 1.0}, False, 7.02),
        (AdamW8bit, {}, True, 4.03),
        (FusedAdafactor, {}, True, 2.03),
    ],
)
def test_no_weight_stays_on_the_device_and_pinning_wastes_little(
    alone, kind, options, in_backward, host
):
    device, pinned, explanation = alone.run(slope, "host", kind, options, in_backward)
    assert device < 0.05 and explanation.device_bytes == 0 and 2 <= pinned < 2.1
    assert explanation.host_bytes == pytest.approx(host, abs=0.02)


@pytest.mark.parametrize(
    ("kind", "options", "in_backward"),
    [
        (FusedAdamW, {**SEVEN_BYTES, **SMALL_BUFFERS}, False),
        (FusedAdamW, {**SEVEN_BYTES, **SMALL_BUFFERS, "offload_gradients": True}, False),
        (FusedAdamW, {"master_weights": True}, False),
        pytest.param(AdamW8bit, {}, True, marks=pytest.mark.slow),
        pytest.param(FusedAdafactor, {}, True, marks=pytest.mark.slow),
    ],
)
def test_the_explanation_agrees_with_the_devices_peak(toy, kind, options, in_backward):
    measured, _, explanation = toy.run(slope, "device", kind, options, in_backward)
    assert measured == pytest.approx(explanation.device_bytes, abs=0.1)
    assert explanation.kernels == ("native" if "cpu_offload" in options else "portable")


def gradients_with_edits_in_place():
    results = []
    for place in (offload_weights, lambda model: model.to("toy")):
        torch.manual_seed(0)
        model = place(nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3)))
        model(torch.randn(2, 2, 3).to("toy")).relu_().sum().backward()
        results.append([_shards.local(param.grad).cpu() for param in model.parameters()])
    torch.testing.assert_close(*results)


def test_a_blocks_output_may_be_edited_in_place(alone):
    alone.run(gradients_with_edits_in_place)


def units_of(build, **options):
    model = offload_weights(build(), **options)
    assert dist.get_world_size() == 1
    return [name for name, module in model.named_modules() if hasattr(module, "reshard")]


def with_a_shared_weight():
    model = Model()
    model.blocks[2].up.weight = model.blocks[1].up.weight
    return model


def with_a_shared_module():
    model = Model()
    model.blocks[2].up = model.blocks[1].up
    return model


def nested():
    pairs = (nn.ModuleList([nn.Linear(2, 2), nn.LayerNorm(2)]) for _ in range(2))
    return nn.Sequential(nn.Linear(2, 2), nn.ModuleList(pairs))


def one_block():
    return Model(layers=1)


def test_which_modules_are_blocks(alone):
    assert alone.run(units_of, Model) == ["", "blocks.0", "blocks.1", "blocks.2"]
    assert alone.run(units_of, with_a_shared_weight) == ["", "blocks.0"]
    assert alone.run(units_of, with_a_shared_module) == ["", "blocks.0"]
    assert alone.run(units_of, nested) == ["", "1.0.0", "1.0.1", "1.1.0", "1.1.1"]
    for blocks in (Block, "Block", [Block]):
        assert alone.run(units_of, one_block, blocks=blocks) == ["", "blocks.0"]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (nn.Linear(2, 2), {}, r"repeated blocks, or blocks=\[\.\.\.\]"),
        (Model(), {"blocks": ["Blok"]}, "modules within the model, or their classes, got 'Blok'"),
        (
            nn.ParameterList([torch.ones(())]),
            {},
            "0: expected a contiguous tensor with a dimension",
        ),
        (Model(), {"device": "meta"}, "device: expected the CPU or"),
        ("gpt2", {}, "model: expected a torch.nn.Module"),
    ],
)
def test_what_is_refused_starts_no_group(model, options, words):
    with pytest.raises(ValueError, match=f"offload_weights: .*{words}"):
        offload_weights(model, **options)
    assert not dist.is_initialized()
