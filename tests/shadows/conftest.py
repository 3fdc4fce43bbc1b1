import pytest

from reasoning_guard.client import background_queue
from reasoning_guard.shadows.monitor import StudyMonitor


@pytest.fixture(autouse=True)
def _shadow_every_call(request, monkeypatch):
    """For each candidate whose share is not 0."""
    if "real_sampling" not in request.fixturenames:
        monkeypatch.setattr(StudyMonitor, "draw_uniform", lambda _: 0.0)


@pytest.fixture
def real_sampling():
    """Calls are shadowed at their real share."""


@pytest.fixture(autouse=True)
def _skip_startup_delay(monkeypatch):
    monkeypatch.setattr(background_queue, "_STARTUP_DELAY_S", 0)
