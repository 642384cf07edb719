"""Which parameters get Muon: by the modules of a model or by the groups, and never by a guess."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.support import experts
from tests.support.steps import assert_same_bits
from tests.support.training import give_grads, snapshot, through_a_file, train
from torchops_ds.optim import FusedMuon


def choices(model):
    """What the optimizer prints for each name."""
    return dict(re.findall(r"^    (\S+) \[.*\]: (.*)$", repr(FusedMuon(model)), re.MULTILINE))


def named(model, choice):
    """Without the numbers of layers."""
    return {re.sub(r"\.\d+", "", name) for name, found in choices(model).items() if found == choice}


def matrices_under_adamw(model):
    params = dict(model.named_parameters())
    return {
        name
        for name, found in choices(model).items()
        if found == "AdamW" and params[name].dim() > 1
    }


class WithoutBfloat16(torch.utils._python_dispatch.TorchDispatchMode):
    """Torch's Muon multiplies in bfloat16, which would hide errors of several percent."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if options and options.get("dtype") == torch.bfloat16:
            options = {**options, "dtype": torch.float32}
        return op(*arguments, **(options or {}))


def test_a_mixture_of_experts_moves_as_under_torchs_muon_and_adamw(device, prepare):
    options = {"lr": 0.02, "weight_decay": 0.05}
    start, ours, theirs = (experts.Model().to(device) for _ in range(3))
    stacks = [theirs.experts.up_proj, theirs.experts.down_proj]
    slices = [matrix for stack in stacks for matrix in stack.detach()]
    ends = [p for name, p in theirs.named_parameters() if not name.startswith("experts")]
    optimizer = prepare(FusedMuon(ours, **options))
    muon = torch.optim.Muon([*slices, theirs.experts.router.weight], **options)
    adamw = torch.optim.AdamW(ends, **options)
    for step in range(5):
        experts.train(ours, [optimizer], [step])
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = mine.grad
        for matrix, grad in zip(slices, (g for stack in stacks for g in stack.grad), strict=True):
            matrix.grad = grad
        with WithoutBfloat16():
            muon.step(), adamw.step()
    for name, mine in ours.named_parameters():
        assert (mine - start.get_parameter(name)).abs().max() > 0.01
        torch.testing.assert_close(mine, theirs.get_parameter(name))


@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}], ids=str)
def test_each_expert_of_a_stack_is_a_matrix(device, options):
    stack = nn.Parameter(torch.zeros(2, 2, 2, device=device))
    stack.grad = torch.tensor([1, 0.1], device=device).diag().repeat(2, 1, 1)
    FusedMuon([{"params": [stack], "matrices": "stacked"}], lr=1, weight_decay=0, **options).step()
    expected = torch.tensor([0.702, 0.709]).diag().repeat(2, 1, 1)
    torch.testing.assert_close(-stack.detach().cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shape", [(3, 5, 20), (2, 3, 20, 5), (0, 4, 4)])
def test_a_stack_takes_the_steps_of_its_matrices(device, shape):
    stack = nn.Parameter(torch.randn(shape, device=device))
    matrices = [*stack.detach().clone().flatten(0, -3)]
    ours, apart = (FusedMuon([{"params": p, "matrices": "stacked"}]) for p in ([stack], matrices))
    for seed in range(3):
        give_grads([stack], seed)
        for matrix, grad in zip(matrices, stack.grad.flatten(0, -3), strict=True):
            matrix.grad = grad
        ours.step(), apart.step()
    assert_same_bits([*stack.detach().flatten(0, -3)], matrices)


def test_a_bare_tensor_of_three_dimensions_is_refused_until_its_group_says_what_it_is():
    tensor = torch.ones(2, 2, 2, requires_grad=True)
    with pytest.raises(ValueError, match=r'says matrices="stacked".* got shape \[2, 2, 2\]'):
        FusedMuon([tensor], use_muon=True)
    for group, rule in [
        ({"matrices": "stacked"}, "Muon, stacked"),
        ({"matrices": "flattened"}, "Muon, flattened"),
        ({"use_muon": False}, "AdamW"),
    ]:
        assert f"[2, 2, 2]: {rule}\n" in repr(FusedMuon([{"params": [tensor], **group}]))


def test_tensors_that_look_like_a_whole_model_are_refused():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    for params in (
        model.parameters(),
        model.named_parameters(),
        [{"params": matrices}, {"params": vectors}],
    ):
        with pytest.raises(ValueError, match=r"FusedMuon\(model\).*use_muon=True.* got 3 matrices"):
            FusedMuon(params)
    assert repr(FusedMuon(model.parameters(), use_muon=True)).count(": Muon") == 3
    assert repr(FusedMuon(model.parameters(), use_muon=False)).count(": Muon") == 0


def test_matrices_that_zero_has_flattened_are_refused():
    matrices = [*nn.Linear(4, 4, bias=False).parameters()]
    optimizer = FusedMuon(matrices)
    optimizer.param_groups[0]["params"] = [flat := nn.Parameter(matrices[0].detach().flatten())]
    flat.grad = torch.ones_like(flat)
    with pytest.raises(ValueError, match="got flat tensors"):
        optimizer.step()


def test_one_cycle_cycles_the_momentum_of_both_rules():
    def run(*builders):
        torch.manual_seed(0)
        layer = nn.Linear(4, 6)
        optimizers = [build(layer) for build in builders]
        schedules = [
            torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=9) for each in optimizers
        ]
        for seed in range(8):
            give_grads(layer.parameters(), seed)
            for each in (*optimizers, *schedules):
                each.step()
        return optimizers[0].state[layer.weight]["momentum_buffer"], layer.bias

    ours = run(lambda layer: FusedMuon(layer.parameters(), use_muon=True))
    theirs = run(
        lambda layer: torch.optim.Muon([layer.weight]),
        lambda layer: torch.optim.AdamW([layer.bias], weight_decay=0.1),
    )
    torch.testing.assert_close(ours, theirs)


def test_it_resumes_and_is_copied_with_its_choices():
    model = experts.Model()
    optimizer = train(FusedMuon(model, betas=(0.5, 0.6)), [0])
    twin, resumed = copy.deepcopy(optimizer), FusedMuon(copy.deepcopy(model))
    resumed.load_state_dict(through_a_file(optimizer))
    assert repr(twin) == repr(optimizer)
    expected = snapshot(train(optimizer, [1]))
    assert_same_bits([snapshot(train(each, [1])) for each in (twin, resumed)], [expected] * 2)


def test_torchs_own_layers():
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3), nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8), nn.Linear(4, 2)
    )
    assert matrices_under_adamw(model) == {"3.weight"}
    assert named(model, "Muon, flattened") == {"0.weight"}


SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def from_transformers(name, **options):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**SMALL, **options))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("LlamaForCausalLM", {}, ["model.embed_tokens", "lm_head"]),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, ["model.embed_tokens"]),
        ("LlamaModel", {}, ["embed_tokens"]),
        ("LlamaForSequenceClassification", {}, ["model.embed_tokens", "score"]),
        ("GPT2LMHeadModel", {}, ["transformer.wte", "transformer.wpe"]),
        ("MixtralForCausalLM", {}, ["model.embed_tokens", "lm_head"]),
        (
            "BertForSequenceClassification",
            {},
            [
                "classifier",
                *(f"bert.embeddings.{x}_embeddings" for x in ("word", "position", "token_type")),
            ],
        ),
    ],
)
def test_of_a_language_model_only_the_ends_get_adamw(name, options, expected):
    model = from_transformers(name, **options)
    assert matrices_under_adamw(model) == {f"{module}.weight" for module in expected}
    stacks = {
        f"model.layers.mlp.experts.{x}_proj" for x in ("gate_up", "down") if "Mixtral" in name
    }
    assert named(model, "Muon, stacked") == stacks and not named(model, "Muon, flattened")


def test_lora_adapters_get_muon_but_for_those_of_the_ends():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens", "lm_head"])
    model = peft.get_peft_model(from_transformers("LlamaForCausalLM"), config)
    adapters = {name: found for name, found in choices(model).items() if "lora" in name}
    assert len(adapters) == 8
    assert adapters == {name: "Muon" if "q_proj" in name else "AdamW" for name in adapters}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", {"fc.weight"}),
        ("vit_tiny_patch16_224", {"cls_token", "pos_embed", "head.weight"}),
    ],
)
def test_image_models(name, expected):
    import timm

    with torch.device("meta"):
        model = timm.create_model(name)
    assert matrices_under_adamw(model) == expected and not named(model, "Muon, stacked")


def test_attention_that_is_surely_fused_is_split_and_other_attention_is_not():
    layer = nn.TransformerDecoderLayer(4, 2, 8)
    names = {f"{module}.in_proj_weight" for module in ("self_attn", "multihead_attn")}
    assert named(layer, "Muon, split into [4, 4, 4]") == names
    gpt2 = from_transformers("GPT2LMHeadModel", add_cross_attention=True)
    for module, sizes in {"attn": [16, 16, 16], "crossattention": [16, 16]}.items():
        found = named(gpt2, f"Muon, transposed, split into {sizes}")
        assert found == {f"transformer.h.{module}.c_attn.weight"}
    assert "transformer.h.mlp.c_fc.weight" in named(gpt2, "Muon, transposed")
    assert "split" not in repr(FusedMuon(from_transformers("GPTNeoXForCausalLM")))


def test_gpt2s_queries_keys_and_values_move_as_three_linear_layers_would():
    model = from_transformers("GPT2LMHeadModel")
    fused = model.transformer.h[0].attn.c_attn.weight
    apart = [nn.Parameter(part.T.clone()) for part in fused.detach().split(16, dim=1)]
    train(FusedMuon(model, lr=0.1, normuon_beta=0.9), [0])
    for param, grad in zip(apart, fused.grad.split(16, dim=1), strict=True):
        param.grad = grad.T.clone()
    FusedMuon(apart, lr=0.1, normuon_beta=0.9).step()
    torch.testing.assert_close(fused, torch.cat(apart).T, rtol=0, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"normuon_beta": 0.9}], ids=str)
def test_the_experts_of_gpt_oss_move_as_linear_layers_would(options):
    model = from_transformers("GptOssForCausalLM", num_local_experts=2, head_dim=8)
    stacks = [
        model.model.layers[0].mlp.experts.get_parameter(f"{x}_proj") for x in ("gate_up", "down")
    ]
    apart = [[nn.Parameter(expert.T.clone()) for expert in stack.detach()] for stack in stacks]
    train(FusedMuon(model, lr=0.1, **options), [0])
    for stack, layers in zip(stacks, apart, strict=True):
        for layer, grad in zip(layers, stack.grad, strict=True):
            layer.grad = grad.T.clone()
        FusedMuon(layers, lr=0.1, **options).step()
        torch.testing.assert_close(stack, torch.stack(layers).mT, rtol=0, atol=1e-5)


def test_experts_that_do_not_say_how_they_lie_are_known_by_their_shapes():
    model = from_transformers("Llama4ForCausalLM", num_local_experts=2, head_dim=8)
    expected = {f"model.layers.feed_forward.experts.{x}_proj" for x in ("gate_up", "down")}
    assert named(model, "Muon, stacked_transposed") == expected


def test_berts_heads_and_mambas_depthwise_kernels_get_adamw():
    bert = matrices_under_adamw(from_transformers("BertForPreTraining"))
    heads = {"cls.seq_relationship.weight", "cls.predictions.transform.dense.weight"}
    assert {name for name in bert if "embeddings" not in name} == heads
    mixers = {f"backbone.layers.mixer.{x}_proj.weight" for x in ("in", "x", "dt", "out")}
    mamba = from_transformers("MambaForCausalLM", time_step_rank=2)
    assert named(mamba, "Muon") == mixers and not named(mamba, "Muon, flattened")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("wrap", [torch.jit.script, checkpoint_wrapper, torch.compile])
def test_a_scripted_or_wrapped_model_is_read_like_the_plain_one(wrap, whole):
    def layers():
        convolutions = nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3, groups=4)
        return nn.Embedding(5, 4), *convolutions, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)

    model = wrap(nn.Sequential(*layers())) if whole else nn.Sequential(*map(wrap, layers()))
    assert [*choices(model).values()] == [*choices(nn.Sequential(*layers())).values()]
    assert len(matrices_under_adamw(model)) == 3
