import logging
import subprocess
import sys
import traceback

import pytest

from reasoning_guard.errors import PolicyError
from reasoning_guard.stores.accounts import StoreDown
from reasoning_guard.stores.status import Status, read_status
from reasoning_guard.stores.urls import parse_url, redact_url
from tests.servers import free_port, need_program, redis_server, wait_until
from tests.stores.helpers import KEY, Worker, read_totals


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://app:hunter2@cache:6379/0?prefix=a", "redis://app:***@cache:6379/0?prefix=a"),
        ("redis://:hun/t#e?r@2@cache", "redis://:***@cache"),
        ("redis://hunter2@cache", "redis://***@cache"),
        ("app:hunter2@cache", "app:***@cache"),
        ("redis://app:hunter2", "redis://app:***"),
        ("rediss://cache?db=1&ssl_password=hun&ter2", "rediss://cache?db=1&ssl_password=***"),
        ("redis://cache:1?password=hun@ter2", "redis://cache:***"),
        ("unix://:hunter2@/run/redis.sock", "unix://:***@/run/redis.sock"),
        ("unix:///run/redis.sock?password=hunter2", "unix:///run/redis.sock?password=***"),
        ("redis+cluster://a:1,b:2", "redis+cluster://a:1,b:2"),
        ("redis://[::1]:6379/0", "redis://[::1]:6379/0"),
        ("sqlite:///a@b.db", "sqlite:///a@b.db"),
    ],
)
def test_redact(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgres://app:hunter2@127.0.0.1", "scheme is not one of"),
        ("guard.db", "scheme is not one of"),
        ("", "scheme is not one of"),
        (5, "must be a URL"),
        ("memory://shared", "takes no name"),
        ("sqlite://guard.db", "sqlite:///relative"),
        ("sqlite:///guard.db?prefix=a", "no options"),
        ("sqlite:///:memory:", "memory://"),
        ("redis://:hunter2@", "no host"),
        ("redis://app:hunter2/x@127.0.0.1", "malformed"),
        ("redis://app:1#hunter2@127.0.0.1", "contains a #"),
        ("redis://app:1?hunter2=@127.0.0.1", "unknown or has a bad value"),
        ("redis://:hunter2@127.0.0.1:99999", "malformed"),
        ("redis://:hunter2@[::1", "malformed"),
        ("redis://:hunter2@127.0.0.1/zero", "database number"),
        ("redis://127.0.0.1?socket_timeout=soon&password=hunter2", "bad value"),
        ("redis://127.0.0.1?prefix={a}", "a prefix"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "several hosts"),
        ("redis+cluster://127.0.0.1/1", "only database 0"),
        ("unix://redis.sock", "unix:///path"),
    ],
)
def test_an_invalid_url_names_the_cause_and_no_password(url, cause):
    with pytest.raises(PolicyError, match=cause) as raised:
        parse_url(url)
    assert "hunter2" not in repr(raised.value)
    assert (raised.value.__context__, raised.value.__cause__) == (None, None)


@pytest.mark.parametrize("scheme", ["rediss", "rediss+cluster"])
def test_tls_urls_are_accepted(scheme):
    assert parse_url(f"{scheme}://:pw@127.0.0.1?ssl_ca_certs=ca.pem").redacted_url.startswith(f"{scheme}://:***@")


def test_redis_over_tls(private_redis):
    key, certificate, port = private_redis.folder / "key.pem", private_redis.folder / "certificate.pem", free_port()
    make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [need_program("openssl"), *make.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, capture_output=True, check=True)
    files = ("tls-key-file", str(key), "tls-cert-file", str(certificate))
    private_redis.client.config_set(*files, "tls-auth-clients", "no", "tls-port", port)
    with pytest.raises(StoreDown, match="CERTIFICATE_VERIFY_FAILED"):
        read_status(f"rediss://127.0.0.1:{port}")
    Worker(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}").spend_usd(0.5)
    wait_until(lambda: read_totals(private_redis.url) == (0.5, 0))


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "reasoning_guard.stores.redis", raising=False)
    with pytest.raises(PolicyError, match=r"reasoning-guard\[redis\]"):
        parse_url("redis://127.0.0.1")


@pytest.mark.parametrize(
    "form",
    ["redis://:{}@127.0.0.1:{}", "redis://127.0.0.1:{1}?password={0}", "redis+cluster://:{}@127.0.0.1:{}"],
)
def test_a_password_is_used_and_never_shown(form, caplog):
    caplog.set_level(logging.DEBUG)
    with redis_server(password="hunter2/@", cluster="cluster" in form) as server:
        if "cluster" in form:
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        else:
            Worker(form.format("hunter2%2F%40", server.port)).reserve_usd(1)
        worker = Worker(url := form.format("hunter2-wrong", server.port))
        with pytest.raises(StoreDown, match="invalid username-password") as refused:
            worker.reserve_usd(1)
        with pytest.raises(StoreDown) as status_error:
            read_status(url)
    errors = [refused.value, status_error.value, *(error for _, error in worker.watcher.faults)]
    assert {(error.__context__, error.__cause__) for error in errors} == {(None, None)}
    assert "hunter2" not in f"{[traceback.format_exception(e) for e in errors]} {vars(worker)} {caplog.text}"


def test_prefixes_keep_two_apps_apart(private_redis):
    first = Worker(private_redis.url + "?prefix=first")
    first.get_history(KEY).add(7)
    first.submit_settlement(first.reserve_usd(1), 1)
    first.flush()
    assert read_status(private_redis.url + "?prefix=second") == Status({}, [])
    assert {key.partition(b":")[0] for key in private_redis.client.keys("*")} == {b"{first}"}


def test_a_relative_path_is_fixed_at_the_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    worker = Worker("sqlite:///my%20guard.db")
    monkeypatch.chdir(tmp_path.parent)
    worker.submit_settlement(worker.reserve_usd(1), 0.5)
    worker.flush()
    assert read_totals(f"sqlite:///{tmp_path}/my guard.db") == (0.5, 0)


def test_status_creates_no_file(tmp_path):
    with pytest.raises(StoreDown, match="unable to open"):
        read_status(f"sqlite:///{tmp_path}/guard.db")
    assert list(tmp_path.iterdir()) == []


def test_a_unix_socket_reaches_the_same_data(private_redis):
    Worker(f"unix://{private_redis.socket}").spend_usd(0.5)
    assert read_totals(private_redis.url) == (0.5, 0)
