"""An async call does nothing slow on its loop, waits on no thread of the application's, and works under trio."""

import threading
import time

import anyio
import anyio.to_thread
import pytest

from reasoning_guard import Policy, report
from reasoning_guard.guard import guard
from reasoning_guard.testing import Turn
from tests.rig import Rig

loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def record_calling_threads(monkeypatch, owner, name):
    threads, function = [], getattr(owner, name)

    def record_thread(*arguments, **options):
        threads.append(threading.current_thread())
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_thread)
    return threads


@loops
def test_the_bundled_data_is_first_read_off_the_loop(backend, monkeypatch):
    rig = Rig()
    monkeypatch.setattr(guard, "_is_data_loaded", threading.Event())
    threads = record_calling_threads(monkeypatch, guard, "load_model_ids")
    anyio.run(lambda: rig.ask(client=rig.async_client()), backend=backend)
    assert [thread is threading.current_thread() for thread in threads] == [False]


@loops
def test_an_edited_policy_is_read_off_the_loop_and_applies_to_the_call_that_noticed(backend, monkeypatch, tmp_path):
    path, rig, clock = tmp_path / "guard.toml", Rig(), time.monotonic
    path.write_text("[defaults]")
    client = rig.async_client(policy=path)
    path.write_text('[defaults]\neffort = "high"')
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 2)
    threads = record_calling_threads(monkeypatch, Policy, "load")
    response = anyio.run(lambda: rig.ask(client=client, model="gpt-6.2-sol"), backend=backend)
    assert (report(response).effort, [thread is threading.current_thread() for thread in threads]) == ("high", [False])


@loops
def test_budgets_verifiers_and_closing_need_none_of_the_applications_threads(backend, tmp_path):
    rig = Rig(budget={"usd": 50, "per": "day"})

    async def main():
        limiter = anyio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        await limiter.acquire_on_behalf_of(object())
        with anyio.fail_after(30):
            async with rig.async_client(store=f"sqlite:///{tmp_path}/guard.db") as client:
                return await client.best_of(model="r-old", input="Hi", verifier=lambda sample: True)

    assert anyio.run(main, backend=backend).answer == "42"


@loops
def test_an_async_verifier_and_a_recovered_stream(backend):
    rig = Rig(Turn(thinking=30_000))

    async def verifier(sample):
        await anyio.sleep(0)
        return True

    async def main():
        client = rig.async_client()
        events = [event async for event in await rig.ask(client=client, cap=100, stream=True)]
        return events[-1].type, (await client.best_of(model="r-old", input="Hi", verifier=verifier)).answer

    assert anyio.run(main, backend=backend) == ("response.completed", "42")
