import pytest

from translution.bench import measure
from translution.comparison import matching


@pytest.fixture
def untimed(monkeypatch):
    """Each step takes a third of its rival's time, whatever the machine is doing."""
    monkeypatch.setattr(measure, "median_seconds", lambda *_: {"own": 0.01, "rival": 0.03})
    monkeypatch.setattr(matching, "TIMING_SECONDS", 0)
    monkeypatch.setattr(measure, "peak_bytes", lambda step, device: 10**6)
