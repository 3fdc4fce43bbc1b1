import pytest

from reasoning_guard.lab.run import collector


@pytest.fixture(autouse=True)
def _disable_retry_delays(monkeypatch):
    monkeypatch.setattr(collector, "RETRY_DELAYS_S", (0, 0))
