"""`use_in_trainer`, and the Hugging Face Trainer without it. Nothing is downloaded."""

import copy
import re
from unittest import mock

import pytest
import torch

from tests.distributed.training import assert_same, snapshot
from tests.support.process import run_python
from tests.support.training import SEVEN_BYTES, ElementwiseAdam
from torchops_ds._rules.muon.roles import ModelReader
from torchops_ds.integrations import use_in_trainer
from torchops_ds.optim import (
    FusedAdafactor,
    FusedAdagrad,
    FusedAdamW,
    FusedAdamWScheduleFree,
    FusedLamb,
    FusedLion,
    FusedMuon,
    FusedProdigy,
    FusedSGD,
)
from torchops_ds.zenflow import AdamWorker

OFFLOAD = {"cpu_offload": True, "offload_gradients": True}
# A large eps: Adam would blow up the rounding noise in gradients that are exactly zero.
SETTINGS = {"learning_rate": 3e-3, "adam_epsilon": 1e-4, "adam_beta1": 0.8, "weight_decay": 0.1}
SETTINGS |= {"max_steps": 6, "save_steps": 3, "warmup_steps": 2, "logging_steps": 1}
SETTINGS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
SETTINGS |= {"max_grad_norm": 0.5, "use_cpu": True, "disable_tqdm": True}


def make_trainer(folder, dtype=torch.float32, lora=False, kind=None, **settings):
    import transformers  # slow, so not while collecting

    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=4, fan_in_fan_out=True))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (64, 16)).tolist()]
    arguments = transformers.TrainingArguments(folder, **{**SETTINGS, **settings})
    return (kind or transformers.Trainer)(model, arguments, train_dataset=data)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({}, {"max_grad_norm": 0}),
        (OFFLOAD, {}),
        (OFFLOAD, {"gradient_checkpointing": True}),
    ],
)
def test_one_line_gives_the_trainers_own_run_and_log(tmp_path, options, settings):
    theirs = make_trainer(tmp_path / "theirs", **settings)
    theirs.train()
    ours = make_trainer(tmp_path / "ours", **settings)
    use_in_trainer(ours, FusedAdamW, **options)
    with mock.patch("torch.nn.utils.clip_grad_norm_", side_effect=AssertionError):
        ours.train()
    assert min(logged(theirs, "grad_norm")) > 0.5
    for name in ("grad_norm", "learning_rate", "loss"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-4)
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-6
    )


def test_offloaded_gradients_under_the_trainers_own_clipping(tmp_path):
    theirs = make_trainer(tmp_path / "theirs")
    theirs.train()
    ours = make_trainer(tmp_path / "ours")
    options = {"lr": 3e-3, "eps": 1e-4, "betas": (0.8, 0.999), **OFFLOAD}
    ours.optimizer_cls_and_kwargs = FusedAdamW, options
    ours.train()
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "lora", "options"),
    [
        (FusedAdamW, False, {**SEVEN_BYTES, **OFFLOAD}),
        (FusedAdamW, True, SEVEN_BYTES),
        (FusedMuon, False, SEVEN_BYTES),
        (FusedMuon, True, OFFLOAD),
        (FusedLion, False, {}),
        (FusedProdigy, True, {"lr": 1.0, "d0": 1e-3, "slice_p": 3, **SEVEN_BYTES}),
        (FusedAdamWScheduleFree, False, SEVEN_BYTES),
        (FusedAdamWScheduleFree, False, {"master_weights": True, **OFFLOAD}),
        (FusedLamb, False, {"master_weights": True}),
        (FusedSGD, False, {"momentum": 0.9}),
        (FusedAdagrad, False, OFFLOAD),
        (AdamWorker, False, {"rounding_seed": 0}),  # its model is saved before the update arrives
    ],
)
def test_a_resumed_run_is_bit_identical(tmp_path, kind, lora, options):
    def run(folder, checkpoint=None):
        trainer = make_trainer(tmp_path / folder, torch.bfloat16, lora)
        use_in_trainer(trainer, kind, **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        with trainer.optimizer.optimizer as optimizer:
            assert type(optimizer) is kind
        return snapshot(optimizer)

    straight = run("straight")
    # Prodigy does not count the first step, whose rate is 0.
    assert {state["step"].item() for state in straight["tensors"]} == {6 - (kind is FusedProdigy)}
    assert_same(run("resumed", str(tmp_path / "straight" / "checkpoint-3")), straight)
    assert not (tmp_path / "resumed" / "checkpoint-3").exists()


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_bnb_8bit"])
def test_a_run_of_the_trainers_own_optimizer_goes_on_in_seven_bytes(tmp_path, monkeypatch, optim):
    if optim == "adamw_bnb_8bit":  # the Trainer's choice for embeddings would hold for later tests
        monkeypatch.setattr("bitsandbytes.optim.GlobalOptimManager._instance", None)
    theirs = make_trainer(tmp_path / "theirs", optim=optim)
    theirs.train()
    ours = make_trainer(tmp_path / "ours", torch.bfloat16)
    use_in_trainer(ours, FusedAdamW, **SEVEN_BYTES, **OFFLOAD)
    ours.train(resume_from_checkpoint=str(tmp_path / "theirs" / "checkpoint-3"))
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), abs=0.02)
    assert {state["step"].item() for state in ours.optimizer.state.values()} == {6}


def test_on_several_ranks_offloaded_state_is_read_into_the_hosts_memory(tmp_path):
    first = make_trainer(tmp_path)
    first.train()
    trainer = make_trainer(tmp_path)
    use_in_trainer(trainer, FusedAdamW, cpu_offload=True)
    trainer.create_optimizer_and_scheduler(6)
    arguments = type(trainer.args)
    with (
        mock.patch.object(arguments, "world_size", 2),
        mock.patch.object(arguments, "device", torch.device("meta")),  # a load there loses all
    ):
        trainer._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-6"))
    assert_same(trainer.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])


def test_each_class_gets_what_it_has_a_use_for(tmp_path):
    def groups(kind, **options):
        use_in_trainer(trainer := make_trainer(tmp_path, learning_rate=2e-5), kind, **options)
        return trainer.create_optimizer().param_groups, repr(trainer.optimizer)

    (decayed, others), _ = groups(FusedAdamW, **SEVEN_BYTES)
    assert (decayed["lr"], decayed["betas"], decayed["eps"]) == (2e-5, (0.8, 0.999), 1e-4)
    assert (decayed["weight_decay"], others["weight_decay"], others["max_grad_norm"]) == (
        0.1,
        0,
        0.5,
    )
    (decayed, others), _ = groups(FusedAdagrad, lr=0.5, weight_decay=0.3)
    assert (decayed["lr"], decayed["eps"], decayed["weight_decay"]) == (0.5, 1e-10, 0.3)
    (hidden, *_), text = groups(FusedMuon)
    assert (hidden["eps"], hidden["adam_eps"]) == (1e-7, 1e-4)
    assert "wte.weight [64, 16]: AdamW" in text and "c_fc.weight [16, 64]: Muon" in text


def test_a_subclass_and_what_is_refused(tmp_path):
    import transformers

    class Extending(transformers.Trainer):
        def create_optimizer(self, *arguments):
            self.was_asked = True
            return super().create_optimizer(*arguments)

    class Ignoring(transformers.Trainer):
        def create_optimizer(self, *arguments):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    use_in_trainer(trainer := make_trainer(tmp_path, kind=Extending, max_steps=1), FusedAdamW)
    trainer.train()
    assert trainer.was_asked and type(trainer.optimizer.optimizer) is FusedAdamW
    with pytest.raises(ValueError, match="trainer: expected one without an optimizer"):
        use_in_trainer(trainer, FusedAdamW)
    use_in_trainer(trainer := make_trainer(tmp_path, kind=Ignoring), FusedAdamW)
    with pytest.raises(ValueError, match=r"builds torch's AdamW.*got one that builds SGD"):
        trainer.train()
    for arguments, options, words in [
        ((trainer.model, FusedAdamW), {}, "trainer: expected a transformers.Trainer"),
        ((make_trainer(tmp_path), torch.optim.AdamW), {}, "cls: expected a class of"),
        ((make_trainer(tmp_path), FusedAdamW), {"offload_gradients": True}, "cpu_offload=True"),
    ]:
        with pytest.raises(ValueError, match=words):
            use_in_trainer(*arguments, **options)


def assert_same_weights(ours, theirs, atol=1e-6):
    for trainer in (ours, theirs):
        torch.manual_seed(0)
        trainer.train()
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=atol
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (FusedAdafactor, {"optim": "adafactor"}),
        (FusedSGD, {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true"}),
        (FusedAdagrad, {"optim": "adagrad", "optim_args": "eps=1e-3"}),
        (ElementwiseAdam, {}),
    ],
)
def test_each_rule_takes_the_steps_of_the_trainers_own(tmp_path, kind, settings):
    ours, theirs = (make_trainer(tmp_path, **settings) for _ in range(2))
    for trainer in (ours, theirs):  # a key's bias has gradients of pure noise
        for block in trainer.model.transformer.h:
            block.attn.c_attn.bias.requires_grad_(False)
    use_in_trainer(ours, kind)
    assert_same_weights(ours, theirs, atol=1e-5)


def test_muons_updates_have_adamws_size(tmp_path):
    def size_of_a_step(kind):
        trainer = make_trainer(tmp_path, max_steps=1, warmup_steps=0, weight_decay=0)
        before = (weight := trainer.model.transformer.h[0].mlp.c_proj.weight).detach().clone()
        use_in_trainer(trainer, kind)
        trainer.train()
        return (weight - before).square().mean().sqrt().item() / SETTINGS["learning_rate"]

    assert 0.13 < size_of_a_step(FusedMuon) < 0.25


@pytest.mark.parametrize("style", ["its own AdamW", "the static method", "optimizer_dict"])
def test_the_groups_of_a_subclass_are_trained_at_their_rates(tmp_path, style):
    import transformers

    class Weighted(transformers.Trainer):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options) * self.gain.exp() - self.gain

        def groups(self):
            self.gain = torch.nn.Parameter(torch.zeros(()))
            own = {"params": [self.gain], "lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0}
            return [{"params": list(self.model.parameters()), "weight_decay": 0.3}, own]

        def create_optimizer(self, *arguments):
            kind, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
            if style == "optimizer_dict":
                self.optimizer_cls_and_kwargs = kind, {**keywords, "optimizer_dict": self.groups()}
                return super().create_optimizer(*arguments)
            keywords = {"lr": 1e-3, "eps": 1e-3} if style == "its own AdamW" else keywords
            self.optimizer = kind(self.groups(), **keywords)

    ours, theirs, muons = (make_trainer(tmp_path, kind=Weighted) for _ in range(3))
    use_in_trainer(ours, FusedAdamW), use_in_trainer(muons, FusedMuon)
    assert_same_weights(ours, theirs)
    muons.train()
    assert theirs.gain < -0.1 and muons.gain < -0.1
    torch.testing.assert_close(ours.gain, theirs.gain)


def test_optim_and_optim_args_are_honoured(tmp_path):
    trainer = make_trainer(tmp_path, optim="paged_adamw_8bit", optim_args="betas=(0.1, 0.2),eps=3")
    use_in_trainer(trainer, FusedAdamW, cpu_offload="true", lr="1e-2")
    group = trainer.create_optimizer().param_groups[0]
    assert [group[key] for key in ("state_dtype", "betas", "eps")] == [torch.int8, (0.1, 0.2), 3]
    assert group["lr"] == 0.01 and trainer.args.optim == "paged_adamw_8bit"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optim": "adafactor"}, "optim: expected its default, or the rule of FusedAdamW"),
        ({"optim": "schedule_free_adamw"}, "optim: expected its default"),
        ({"optim": "paged_adamw_8bit"}, "cpu_offload=True or False"),
        ({"optim": "adamw_torch_4bit"}, "state_dtype=torch.int8"),
        ({"optim_args": "rank=8"}, r"FusedAdamW\(\) got an unexpected keyword argument 'rank'"),
    ],
)
def test_or_they_are_refused(tmp_path, settings, words):
    with pytest.raises((ValueError, TypeError), match=words):
        use_in_trainer(make_trainer(tmp_path, **settings), FusedAdamW)


def test_a_float32_model_is_cast_with_its_low_bits_or_refused(tmp_path):
    trainer = make_trainer(tmp_path, bf16=True)
    pretrained = copy.deepcopy(trainer.model.state_dict())
    use_in_trainer(trainer, FusedAdamW, **SEVEN_BYTES)
    found = trainer.create_optimizer().fp32_state_dict(trainer.model)
    assert {param.dtype for param in trainer.model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(found, pretrained, rtol=2**-15, atol=0)
    use_in_trainer(trainer := make_trainer(tmp_path), FusedAdamW, **SEVEN_BYTES)
    with pytest.raises(ValueError, match="a model in bfloat16, or bf16=True"):
        trainer.train()


def test_under_lora_the_base_is_cast_and_the_adapters_are_not(tmp_path):
    use_in_trainer(
        trainer := make_trainer(tmp_path, lora=True, bf16=True), FusedAdamW, **SEVEN_BYTES
    )
    trainer.train()
    kinds = {(param.requires_grad, param.dtype) for param in trainer.model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


def test_other_parameters_are_still_clipped(tmp_path):
    use_in_trainer(trainer := make_trainer(tmp_path, max_grad_norm=1.0), FusedAdamW)
    trainer.train()
    (critic := torch.nn.Parameter(torch.ones(1))).grad = torch.full((1,), 100.0)
    assert trainer.accelerator.clip_grad_norm_([critic], 1.0) == 100
    assert critic.grad.item() == pytest.approx(1)


def test_a_trainer_that_builds_our_class_itself_is_refused(tmp_path):
    use_in_trainer(trainer := make_trainer(tmp_path), FusedSGD)
    trainer.optimizer_cls_and_kwargs = FusedSGD, {"momentum": 0.9}
    with pytest.raises(ValueError, match=r"drop this call.*one that builds FusedSGD"):
        trainer.train()


def test_a_folder_of_none_is_no_folder(tmp_path):
    use_in_trainer(trainer := make_trainer(tmp_path, optim_args="swap_dir=None"), FusedAdamW)
    assert trainer.create_optimizer().explain().disk_bytes == 0


def test_the_explanation_is_logged_once(tmp_path, caplog):
    use_in_trainer(trainer := make_trainer(tmp_path), FusedAdamW, foreach=True)
    trainer.train()
    (message,) = (each.getMessage() for each in caplog.records if each.name == "torchops_ds")
    assert "bytes a parameter" in message and "foreach has no effect" in message


def test_resuming_our_8_bit_run_without_our_line_names_the_cause(tmp_path):
    use_in_trainer(trainer := make_trainer(tmp_path), FusedAdamW, state_dtype=torch.int8)
    trainer.train()
    with pytest.raises(
        ValueError, match=r"8-bit state of torchops_ds\. Resume with use_in_trainer"
    ):
        make_trainer(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))


def test_a_muon_run_whose_roles_were_others_resumes_in_its_own_groups(tmp_path):
    use_in_trainer(first := make_trainer(tmp_path), FusedMuon)
    with mock.patch.object(ModelReader, "_heads", lambda _: [first.model.transformer.h[0]]):
        first.train()
    use_in_trainer(resumed := make_trainer(tmp_path / "resumed"), FusedMuon)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(snapshot(resumed.optimizer.optimizer), snapshot(first.optimizer.optimizer))


def test_transformers_stays_optional():
    program = "import sys, torchops_ds; print('transformers' in sys.modules)"
    assert run_python("-c", program).stdout == "False\n"


def example(tmp_path, monkeypatch, *arguments):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    output = run_python("examples/hf_trainer.py", "--output", tmp_path, *arguments, timeout=3000)
    rows = re.findall(r"held-out loss ([\d.]+);.* ([\d.]+) bytes", output.stdout)
    return [[*map(float, column)] for column in zip(*rows, strict=True)]


def test_the_example_on_the_tiny_model(tmp_path, monkeypatch):
    (ours, theirs), _ = example(tmp_path, monkeypatch, "--model", "tiny", "--steps", "8")
    assert ours == pytest.approx(theirs, abs=0.03) and ours < 5


@pytest.mark.slow
def test_the_example_on_distilgpt2(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    (ours, theirs), (small, large) = example(tmp_path, monkeypatch)
    assert ours == pytest.approx(theirs, abs=0.01) and small < large / 3


@pytest.mark.parametrize("loads_the_best", [False, True])
def test_with_schedule_free_the_trainer_evaluates_saves_and_ends_with_the_average(
    tmp_path, loads_the_best
):
    from safetensors.torch import load_file

    settings = {"lr_scheduler_type": "constant", "optim": "schedule_free_adamw", "max_steps": 7}
    theirs = make_trainer(tmp_path / "theirs", **settings, save_strategy="no")
    ours = make_trainer(tmp_path / "ours", **settings)
    for trainer in (theirs, ours) if loads_the_best else ():  # evaluating moves the generator
        trainer.eval_dataset, arguments = trainer.train_dataset[:4], trainer.args
        arguments.eval_strategy, arguments.eval_steps = type(arguments.eval_strategy).STEPS, 1
    if loads_the_best:
        ours.args.load_best_model_at_end, ours.args.metric_for_best_model = True, "step"
        ours.args.greater_is_better = True
        ours.compute_metrics = lambda _: {"step": ours.state.global_step}
    use_in_trainer(ours, FusedAdamWScheduleFree)
    for trainer in (theirs, ours):
        torch.manual_seed(0)
        trainer.train()
    theirs.optimizer.eval()
    saved = load_file(tmp_path / "ours" / "checkpoint-7" / "model.safetensors")
    for found in (ours.model.state_dict(), saved):
        expected = {name: theirs.model.state_dict()[name] for name in found}
        torch.testing.assert_close(dict(found), expected, rtol=0, atol=2e-6)


def test_a_learning_rate_for_adamw_is_refused_for_prodigy(tmp_path):
    with pytest.raises(ValueError, match="learning_rate: expected about 1"):
        use_in_trainer(make_trainer(tmp_path), FusedProdigy)
