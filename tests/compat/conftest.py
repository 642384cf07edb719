import importlib
import types

import pytest

_CLASSES = {
    "FusedAdam": ("adam.fused_adam", "FusedAdamBuilder"),
    "FusedLion": ("lion.fused_lion", "FusedLionBuilder"),
    "FusedLamb": ("lamb.fused_lamb", "FusedLambBuilder"),
    "DeepSpeedCPUAdam": ("adam.cpu_adam", "CPUAdamBuilder"),
    "DeepSpeedCPUAdagrad": ("adagrad.cpu_adagrad", "CPUAdagradBuilder"),
    "DeepSpeedCPULion": ("lion.cpu_lion", "CPULionBuilder"),
}


@pytest.fixture
def theirs(monkeypatch):
    """DeepSpeed's optimizer classes on our modules. Unlike install(), this is undone."""
    from torchops_ds.compat._builders import BUILDERS

    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)  # it takes a second in each constructor
    classes = {}
    for name, (path, builder) in _CLASSES.items():
        module = importlib.import_module(f"deepspeed.ops.{path}")
        monkeypatch.setattr(module, builder, BUILDERS[builder])
        classes[name] = getattr(module, name)
    return types.SimpleNamespace(**classes)
