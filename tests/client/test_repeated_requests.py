"""A library that wraps `TruncatedError` and retries inside its handler does not repeat the recovery."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from reasoning_guard import TruncatedError, route, scope
from reasoning_guard.testing import Turn
from tests.rig import Rig

REQUEST = {"model": "r-old", "input": "Hi", "max_output_tokens": 100}


class LibraryError(Exception):
    pass


def send_request(client, **changes):
    try:
        return client.responses.create(**REQUEST | changes)
    except TruncatedError as error:
        raise LibraryError from error


@pytest.fixture
def rig():
    return Rig(Turn(thinking=10**7))


def test_every_retry_inside_the_handler_raises_the_same_error_and_sends_nothing(rig):
    try:
        send_request(rig.client)
    except LibraryError as first:
        request_count, expected = len(rig.model.requests), first.__cause__
        for _ in range(3):
            with pytest.raises(TruncatedError, match="did not send an identical request") as caught:
                rig.client.responses.create(**REQUEST)
            assert (str(caught.value), caught.value.response) == (str(expected), expected.response)
    assert (len(rig.reports), len(rig.model.requests)) == (1, request_count)
    assert str(caught.value.request.url) == "http://127.0.0.1:9/v1/responses"


def test_a_retry_inside_an_async_handler_sends_nothing_and_another_task_is_unaffected(rig):
    client = rig.async_client()

    async def send_once():
        with pytest.raises(TruncatedError):
            await client.responses.create(**REQUEST)

    async def send_and_retry():
        try:
            try:
                await client.responses.create(**REQUEST)
            except TruncatedError as error:
                raise LibraryError from error
        except LibraryError:
            await send_once()
            assert len(rig.reports) == 1
            await asyncio.create_task(send_once())

    asyncio.run(send_and_retry())
    assert len(rig.reports) == 2


@pytest.mark.parametrize("difference", ["input", "timeout", "key", "route", "scope"])
def test_a_different_request_is_sent(rig, difference):
    changes = {"input": {"input": "Hello"}, "timeout": {"timeout": 500}}.get(difference, {})
    client = rig.client.with_options(api_key="other") if difference == "key" else rig.client
    context = {"route": route("other"), "scope": scope(tenant="other")}.get(difference, nullcontext())
    try:
        send_request(rig.client)
    except LibraryError:
        with context, suppress(LibraryError):
            send_request(client, **changes)
    assert len(rig.reports) == 2


def test_a_retry_after_the_handler_or_in_a_handler_of_truncated_error_is_sent(rig):
    with suppress(LibraryError):
        send_request(rig.client)
    try:
        rig.client.responses.create(**REQUEST)
    except TruncatedError:
        with suppress(LibraryError):
            send_request(rig.client)
    assert len(rig.reports) == 3
