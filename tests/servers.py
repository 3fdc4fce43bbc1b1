"""Real servers for tests, on free loopback ports and in temporary directories."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from reasoning_guard.stores import base, state, sync_worker


def need_program(name: str) -> str:
    """The program's path. Without it the test is skipped, or fails in CI."""
    path = shutil.which(name)
    if path is None:
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(f"{name} is not installed, and CI must not skip the tests that need it")
        pytest.skip(f"{name} is not installed")
    return path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    """Waits until the condition holds. The limit only ends a test that has already failed."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)


def extend_store_timeouts(monkeypatch: pytest.MonkeyPatch) -> None:
    """So that no round trip to a store times out on a busy machine."""
    monkeypatch.setattr(sync_worker, "FLUSH_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(sync_worker, "RESPONSE_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(base, "TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(state, "WARM_UP_SECONDS", 30)


class RedisServer:
    """Saves nothing, so it comes back empty from a restart."""

    def __init__(self, folder: Path, *, password: str | None = None, cluster: bool = False) -> None:
        self._program = need_program("redis-server")
        import redis

        self.folder, self.socket = folder, folder / "redis.sock"
        self._password, self._cluster = password, cluster
        # Through the socket file, so that it cannot reach another server that took the port.
        self.client = redis.Redis(unix_socket_path=str(self.socket), password=password, retry=None)
        for _ in range(5):
            self.port, self.bus_port = free_port(), free_port()
            if self._launch():
                return
        pytest.fail(f"Redis did not start:\n{(folder / 'redis.log').read_text()}")

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.client.connection_pool.disconnect()

    def restart(self) -> None:
        self.kill()
        assert self._launch(), (self.folder / "redis.log").read_text()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _launch(self) -> bool:
        settings = {"bind": "127.0.0.1", "port": self.port, "unixsocket": self.socket, "save": ""}
        settings |= {"dir": self.folder, "logfile": "redis.log", "requirepass": self._password or ""}
        if self._cluster:
            settings |= {"cluster-enabled": "yes", "cluster-port": self.bus_port}
        arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        self._process = subprocess.Popen([self._program, *arguments])
        wait_until(lambda: self._process.poll() is not None or self._answers())
        return self._process.poll() is None

    def _answers(self) -> bool:
        import redis

        try:
            return bool(self.client.ping())
        except redis.ConnectionError:
            return False


class RedisCluster:
    def __init__(self, nodes: list[RedisServer]) -> None:
        self.nodes = nodes
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes)
        for index, node in enumerate(nodes):
            first, last = 16384 * index // len(nodes), 16384 * (index + 1) // len(nodes) - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(nodes):
            for other in nodes[:index]:
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        wait_until(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))


@contextmanager
def redis_server(*, password: str | None = None, cluster: bool = False) -> Iterator[RedisServer]:
    with tempfile.TemporaryDirectory(prefix="redis-") as folder:
        server = RedisServer(Path(folder), password=password, cluster=cluster)
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def redis_cluster() -> Iterator[RedisCluster]:
    """Three primaries that split the slots."""
    with ExitStack() as stack:
        yield RedisCluster([stack.enter_context(redis_server(cluster=True)) for _ in range(3)])
