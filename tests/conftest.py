import gc
import os

import pytest

from reasoning_guard.guard.shared_state import clear_shared_states
from reasoning_guard.telemetry.logs import log

SETTINGS = ("MODE", "POLICY", "STORE", "USAGE_LOG", "METRICS_PORT", "METRICS_HOST", "RUN")


def pytest_collection_finish():
    """Exclude the imported modules and collected tests from garbage collection, so that `gc.collect()` is cheap."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_real_account(monkeypatch):
    """No test may pick up the developer's key, server, policy or store."""
    for name in list(os.environ):
        if (
            name.startswith(("OPENAI_", "AZURE_OPENAI_", "USE_REAL_API"))
            or name.removeprefix("REASONING_GUARD_") in SETTINGS
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")


@pytest.fixture(autouse=True)
def _nothing_learned_yet():
    clear_shared_states()
    log.clear_history()
