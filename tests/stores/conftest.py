import uuid

import pytest

from reasoning_guard.stores import accounts, base, outbox, state, sync_worker
from tests.servers import extend_store_timeouts, redis_cluster, redis_server

SHARED_BACKENDS = ["sqlite", "redis", pytest.param("cluster", marks=pytest.mark.integration)]


@pytest.fixture(scope="package")
def shared_redis():
    with redis_server() as server:
        yield server


@pytest.fixture(scope="package")
def shared_cluster():
    with redis_cluster() as cluster:
        yield cluster


@pytest.fixture
def private_redis():
    """For a test that breaks its server or counts its traffic."""
    with redis_server() as server:
        yield server


@pytest.fixture
def create_url(request, tmp_path):
    def create(backend):
        if backend in ("memory", "sqlite"):
            return "memory://" if backend == "memory" else f"sqlite:///{tmp_path}/guard.db"
        return f"{request.getfixturevalue(f'shared_{backend}').url}?prefix={uuid.uuid4().hex}"

    return create


@pytest.fixture(params=["memory", *SHARED_BACKENDS])
def any_url(request, create_url):
    return create_url(request.param)


@pytest.fixture(params=SHARED_BACKENDS)
def url(request, create_url):
    return create_url(request.param)


@pytest.fixture
def set_clock(monkeypatch):
    """Sets the clock that selects a budget's period."""
    return lambda moment: monkeypatch.setattr(accounts, "get_time", moment.timestamp)


@pytest.fixture(autouse=True)
def disable_timers(monkeypatch):
    """By default a worker syncs only when it starts or is flushed, and no timeout expires on a busy machine."""
    monkeypatch.setattr(sync_worker, "SYNC_INTERVAL_SECONDS", 3600)
    extend_store_timeouts(monkeypatch)
    monkeypatch.setattr(outbox, "GRACE_SECONDS", 0)
    monkeypatch.setattr(state, "LINGER_SECONDS", 0)


@pytest.fixture
def background_sync(disable_timers, monkeypatch):
    monkeypatch.setattr(sync_worker, "SYNC_INTERVAL_SECONDS", 0.05)


@pytest.fixture
def driver_timeout(disable_timers, monkeypatch):
    monkeypatch.setattr(base, "TIMEOUT_SECONDS", 1)
