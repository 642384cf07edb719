"""The Hugging Face Trainer, through examples/hf_trainer.py. Nothing is downloaded."""

import json

import pytest
import torch

from tests.distributed.training import assert_same, snapshot
from torchops_ds.optim import FusedAdam, FusedLamb, FusedLion
from torchops_ds.zenflow import AdamWorker


@pytest.fixture
def example():
    from examples import hf_trainer  # slow, so not while collecting

    return hf_trainer


def short_run(folder):
    return {
        "output_dir": folder,
        "max_steps": 6,
        "save_steps": 3,
        "warmup_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }


def logged(history, name):
    return [entry[name] for entry in history if name in entry]


def test_fused_adam_follows_the_trainers_own_adamw_and_clipping(example, tmp_path):
    from transformers import Trainer, TrainingArguments

    # A large eps: Adam would blow up the rounding noise in gradients that are exactly zero.
    options = {"lr": 3e-3, "eps": 1e-4, "max_grad_norm": 0.5}
    model, data = example.model_and_data(None)
    ours = example.make_trainer(model, data, FusedAdam, options, **short_run(tmp_path / "ours"))
    ours.train()
    settings = {"learning_rate": 3e-3, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
    arguments = TrainingArguments(weight_decay=0.01, **settings, **short_run(tmp_path / "theirs"))
    theirs = Trainer(example.model_and_data(None)[0], arguments, train_dataset=data)
    theirs.train()

    norms = logged(theirs.state.log_history, "grad_norm")
    assert min(norms) > 0.5
    assert ours.optimizer.optimizer.last_grad_norm.item() == pytest.approx(norms[-1], rel=1e-5)
    torch.testing.assert_close(model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (FusedAdam, torch.float32, {}),
        (FusedAdam, torch.bfloat16, {"master_weights": True}),
        (FusedLion, torch.bfloat16, {"stochastic_rounding": True}),
        (FusedLamb, torch.bfloat16, {"state_dtype": torch.float32}),
    ],
)
def test_a_resumed_run_is_bit_identical(example, tmp_path, kind, dtype, options):
    def run(folder, checkpoint=None):
        model, data = example.model_and_data(None)
        settings = short_run(tmp_path / folder)
        trainer = example.make_trainer(model.to(dtype), data, kind, options, **settings)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert type(trainer.optimizer.optimizer) is kind
        return snapshot(trainer.optimizer.optimizer)

    straight = run("straight")
    assert {state["step"].item() for state in straight["tensors"]} == {6}
    assert_same(run("resumed", str(tmp_path / "straight" / "checkpoint-3")), straight)
    assert not (tmp_path / "resumed" / "checkpoint-3").exists()


def test_a_worker_resumes_though_the_model_is_saved_before_its_update_arrives(example, tmp_path):
    def run(folder, checkpoint=None):
        model, data = example.model_and_data(None)
        trainer = example.make_trainer(model, data, AdamWorker, {}, **short_run(tmp_path / folder))
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.optimizer.optimizer.close()
        return snapshot(trainer.optimizer.optimizer)

    straight = run("straight")
    assert {state["step"].item() for state in straight["tensors"]} == {6}
    assert_same(run("resumed", str(tmp_path / "straight" / "checkpoint-3")), straight)


@pytest.mark.parametrize("optimizer", ["adam", "lion", "lamb"])
def test_the_trainer_example_lowers_the_loss(example, tmp_path, optimizer):
    example.main(["--output", str(tmp_path), "--steps", "20", "--optimizer", optimizer])
    state = json.loads((tmp_path / "checkpoint-20" / "trainer_state.json").read_text())
    first, *_, last = logged(state["log_history"], "loss")
    assert last < first - 0.3
