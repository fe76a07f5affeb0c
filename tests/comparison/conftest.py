import pytest

from translution.bench import measure


@pytest.fixture
def untimed(monkeypatch):
    """Each step takes a third of its rival's time, whatever the machine is doing."""
    monkeypatch.setattr(measure, "median_seconds", lambda steps, device, budget: {"own": 0.01})
    monkeypatch.setattr(measure, "median_ratio", lambda step, rival, device, budget: 1 / 3)
    monkeypatch.setattr(measure, "peak_bytes", lambda step, device: 10**6)
