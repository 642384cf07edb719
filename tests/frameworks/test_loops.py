"""What docs/frameworks.md says of Accelerate and Lightning, and its recipes."""

import math
import runpy
from functools import partial

import pytest
import torch

from tests.support.process import ROOT
from tests.test_docs import blocks
from torchops_ds.optim import FusedAdam
from torchops_ds.zenflow import AdamWorker

ADAMW = partial(torch.optim.AdamW, weight_decay=0)
UNFUSED = partial(FusedAdam, fused=False)
CLIPPING = partial(FusedAdam, max_grad_norm=0.5)

FACTORS = [1.0, math.inf, 3.0, 0.5]
"""Of each step's loss. The second step overflows."""


def test_the_recipes_resume_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks(ROOT / "docs/frameworks.md", "python")))
    recipes = runpy.run_path("page.py")
    # The page asserts that resuming changes nothing; here, that there was something to resume.
    untrained = recipes["with_lightning"].__globals__["Module"]
    torch.manual_seed(0)
    start = untrained().layer.weight.bfloat16().float()
    for weight in (
        recipes["with_lightning"]()["layer.weight"],
        recipes["with_accelerate"]()["weight"],
    ):
        assert (weight != start).all() and (weight != weight.bfloat16()).any()
    assert (tmp_path / "run/checkpoint-2/optimizer.pt").exists()


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)


def loss_of(model, factor):
    return model(torch.arange(4.0)).float().square().sum() * factor


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def under_accelerate(make, clip, scaled=True):
    """Returns the weights, the optimizer, and what Accelerate said of each step."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), layer()
    if scaled:  # it makes one only for a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    inner = make(model.parameters(), lr=0.1)
    model, optimizer, schedule = accelerator.prepare(model, inner, halving(inner))
    skips = []
    for factor in FACTORS:
        accelerator.backward(loss_of(model, factor))
        if clip:
            accelerator.scaler.unscale_(inner)
            accelerator.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        skips.append(optimizer.step_was_skipped)
    return model.weight, inner, skips


def test_accelerate_sees_a_skip_only_without_the_fused_protocol():
    theirs, ours = (under_accelerate(make, 0.5) for make in (ADAMW, UNFUSED))
    torch.testing.assert_close(ours[0], theirs[0])
    assert ours[2] == theirs[2] == [False, True, False, False]
    assert ours[1].param_groups[0]["lr"] == 0.1 / 8 and ours[1].skipped_steps == 0


@pytest.mark.parametrize(
    ("make", "clip", "scaled"), [(FusedAdam, 0.5, True), (CLIPPING, 0, True), (CLIPPING, 0, False)]
)
def test_accelerate_otherwise_trains_as_with_fused_adamw(make, clip, scaled):
    weight, optimizer, skips = under_accelerate(make, clip, scaled)
    torch.testing.assert_close(weight, under_accelerate(partial(ADAMW, fused=True), 0.5)[0])
    assert not any(skips) and optimizer.param_groups[0]["lr"] == 0.1 / 16
    assert optimizer.skipped_steps == 1


def under_lightning(make, clip, precision="16-mixed", checkpoint=None):
    """Returns the weights, the optimizer, and the first gradient that a hook saw."""
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    seen = []

    class Module(lightning.LightningModule):
        def training_step(self, factor):
            return loss_of(self.layer, factor.float().squeeze())

        def on_before_optimizer_step(self, optimizer):
            seen.append(self.layer.bias.grad.item())

        def configure_optimizers(self):
            optimizer = make(self.parameters(), lr=0.1)
            return [optimizer], [{"scheduler": halving(optimizer), "interval": "step"}]

    module = Module()
    module.layer = layer()
    scaler = torch.amp.GradScaler("cpu", init_scale=64) if precision == "16-mixed" else None
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=MixedPrecision(precision, "cpu", scaler),
        gradient_clip_val=clip,
        max_epochs=1,
        **quiet,
    )
    trainer.fit(module, torch.utils.data.DataLoader(FACTORS))
    if checkpoint:
        trainer.save_checkpoint(checkpoint)
    return module.layer.weight, trainer.optimizers[0], seen[0]


@pytest.mark.parametrize(("make", "clip", "scale"), [(UNFUSED, 0.5, 1), (CLIPPING, None, 64)])
def test_lightning_trains_as_with_adamw_whoever_clips(make, clip, scale):
    weight, optimizer, gradient = under_lightning(make, clip)
    theirs = under_lightning(ADAMW, 0.5)
    torch.testing.assert_close(weight, theirs[0])
    assert gradient == theirs[2] * scale
    assert optimizer.param_groups[0]["lr"] == 0.1 / 16
    assert optimizer.skipped_steps == (make is CLIPPING)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_lightning_refuses_to_clip_for_a_fused_optimizer(precision):
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        under_lightning(FusedAdam, 0.5, precision)


def test_lightning_saves_a_worker_with_its_last_update(tmp_path):
    weight, worker, _ = under_lightning(AdamWorker, None, checkpoint=tmp_path / "last.ckpt")
    worker.close()
    saved = torch.load(tmp_path / "last.ckpt")
    assert saved["optimizer_states"][0]["state"][0]["step"] == 3
    assert torch.equal(saved["state_dict"]["layer.weight"], weight)
