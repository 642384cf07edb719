import pytest


@pytest.fixture(autouse=True)
def offline_on_the_cpu(monkeypatch):
    """Accelerate keeps its settings in class attributes, which would reach the next test."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
