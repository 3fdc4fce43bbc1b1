import pytest

from tests.frameworks.harness import Harness, set_offline_environment


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    set_offline_environment(monkeypatch)


@pytest.fixture
def harness():
    return Harness()
