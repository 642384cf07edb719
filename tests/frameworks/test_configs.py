"""The recipes of docs/frameworks.md for those who train from a config, through the real loaders."""

import ast
import inspect
import shlex
import sys
import types

import pytest
import torch
import yaml

from tests.support.process import ROOT, run, run_python
from tests.support.training import OPTIMIZERS, ElementwiseAdam, ones
from tests.test_docs import blocks
from torchops_ds import optim
from torchops_ds.integrations import AxolotlPlugin
from torchops_ds.zenflow import AdamWorker

from .test_hf_trainer import make_trainer


def recipe(word, language="yaml"):
    (found,) = (x for x in blocks(ROOT / "docs" / "frameworks.md", language) if word in x)
    return found


def assert_in_seven_bytes(optimizer):
    group = optimizer.param_groups[0]
    assert (group["state_dtype"], group["extra_weight_bits"]) == (torch.int8, 8)
    assert type(group["lr"]) is float and group["lr"] == 1e-4


@pytest.mark.parametrize("kind", [*OPTIMIZERS, optim.FusedAdamW, optim.AdamW8bit])
def test_numbers_and_switches_may_be_strings(kind):
    texts = {"lr": "1e-4", "extra_weight_bits": "8", "cpu_offload": "true", "maximize": "False"}
    texts |= {"max_grad_norm": " 1.5", "rounding_seed": "null", "buffer_bytes": "1048576"}
    params = ones("cpu", 2, torch.bfloat16)
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": "2e-4", "weight_decay": "0"}]
    optimizer = kind(groups, state_dtype="int8", **texts)
    optimizer.step()
    assert_in_seven_bytes(optimizer)
    assert optimizer.param_groups[1]["lr"] == 2e-4 and optimizer.explain().host_bytes > 0
    assert optimizer.last_grad_norm > 0 and optimizer.defaults["maximize"] is False


@pytest.mark.parametrize("betas", ["(0.8, 0.9)", "[0.8,0.9]", "0.8, 0.9", ["0.8", "9e-1"]])
def test_so_may_a_pair(betas):
    for kind in (optim.FusedAdamW, optim.FusedMuon, ElementwiseAdam, AdamWorker):
        assert tuple(kind(ones("cpu"), betas=betas).param_groups[0]["betas"]) == (0.8, 0.9)


def test_text_stays_text(tmp_path, monkeypatch):
    class Mine(optim.ElementwiseOptimizer):
        hyperparameters = {"lr": 0.1, "tag": "a"}  # noqa: RUF012
        update = staticmethod(lambda weight, grad, state, step, lr, tag: (weight, {}))

    monkeypatch.chdir(tmp_path)
    with Mine(ones("cpu"), "0.5", tag="1", swap_dir="2027") as optimizer:
        assert (optimizer.defaults["tag"], optimizer.defaults["lr"]) == ("1", 0.5)
    assert (tmp_path / "2027").is_dir()
    with pytest.raises(ValueError, match=r"lr: expected .* got 'fast'"):
        optim.FusedAdamW(ones("cpu"), lr="fast")


def test_adafactor_takes_transformers_keywords():
    theirs = {"scale_parameter": False, "relative_step": False, "warmup_init": False}
    group = optim.FusedAdafactor(ones("cpu"), **theirs, clip_threshold=2, decay_rate=-0.5).defaults
    assert (group["d"], group["beta2_decay"]) == (2, -0.5) and "warmup_init" not in group
    with pytest.raises(ValueError, match="warm up with a scheduler"):
        optim.FusedAdafactor(ones("cpu"), warmup_init=True)
    with pytest.raises(TypeError, match=r"FusedAdafactor\(\) got an unexpected keyword.*'rank'"):
        optim.FusedAdafactor(ones("cpu"), rank=8)


def test_kohyas_arguments_are_python_literals():
    """Its loader is no package, so this does what that does."""
    _, path, _, *pairs = shlex.split(recipe("--optimizer_type", "text").replace("\\\n", ""))
    keywords = {key: ast.literal_eval(value) for key, value in (x.split("=") for x in pairs)}
    kind = getattr(sys.modules[path.rpartition(".")[0]], path.rpartition(".")[2])
    assert_in_seven_bytes(kind(ones("cpu"), lr=1e-4, **keywords))


def test_hydra():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    config = OmegaConf.create(recipe("_target_"))
    assert_in_seven_bytes(instantiate(config.optimizer, ones("cpu")))


def test_lightnings_cli(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    (config := tmp_path / "config.yaml").write_text(recipe("class_path"))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.chdir(tmp_path)
    arguments = ["fit", f"--config={config}", "--trainer.fast_dev_run=true"]
    cli = LightningCLI(BoringModel, args=[*arguments, "--trainer.accelerator=cpu"])
    assert_in_seven_bytes(cli.trainer.optimizers[0])
    assert "state_dtype" in inspect.signature(optim.FusedAdamW).parameters


def test_the_axolotl_plugin_on_a_trainer(tmp_path):
    config = yaml.safe_load(recipe("AxolotlPlugin"))
    trainer = make_trainer(tmp_path, bf16=True, learning_rate=1e-4)
    AxolotlPlugin().post_trainer_create(config, trainer)
    assert_in_seven_bytes(trainer.create_optimizer())
    for wrong, words in [({}, "a section with a key"), ({"optimizer": "Adamm"}, "a class of")]:
        with pytest.raises(ValueError, match=words):
            AxolotlPlugin().post_trainer_create({"torchops_ds": wrong}, types.SimpleNamespace())


AXOLOTL = """
import sys, torch, yaml
from axolotl.integrations.base import PluginManager
from axolotl.integrations.config import merge_input_args
from axolotl.utils.dict import DictDefault
from tests.frameworks.test_configs import assert_in_seven_bytes, make_trainer

given, manager = yaml.safe_load(sys.argv[1]), PluginManager.get_instance()
manager.register(given["plugins"][0])
others = {"base_model": "any", "learning_rate": 1e-4, "datasets": [{"path": "any"}]}
others |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1}
config = DictDefault(merge_input_args()[1](**given, **others).model_dump(exclude_none=True))
trainer = make_trainer(sys.argv[2], bf16=True, learning_rate=1e-4)
manager.pre_model_load(config)
manager.post_trainer_create(config, trainer)
assert_in_seven_bytes(trainer.create_optimizer())
"""
VERL = """
import importlib.util, sys, torch, yaml
from tests.frameworks.test_configs import assert_in_seven_bytes

for name in ("verl", "verl.workers", "verl.workers.config"):  # their __init__ would need Ray
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
from verl.workers.config.optimizer import FSDPOptimizerConfig, build_optimizer

config = FSDPOptimizerConfig(**yaml.safe_load(sys.argv[1])["actor_rollout_ref"]["actor"]["optim"])
assert_in_seven_bytes(build_optimizer([torch.ones(2, requires_grad=True)], config))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "program", "word"),
    [
        (["axolotl", "addict"], AXOLOTL, "AxolotlPlugin"),
        (["verl"], VERL, "optimizer_impl"),
    ],
    ids=["axolotl", "verl"],
)
def test_the_loaders_of_larger_frameworks(tmp_path, packages, program, word):
    """Without their pinned dependencies, which would replace torch."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--ignore-requires-python"]
    run([*pip, "--target", tmp_path / "site", *packages])
    env = {"PYTHONPATH": f"{ROOT}:{tmp_path / 'site'}", "AXOLOTL_DO_NOT_TRACK": "1"}
    assert run_python("-c", program, recipe(word), tmp_path, env=env).returncode == 0
