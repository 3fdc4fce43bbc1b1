"""The framing of server-sent events, and the limits that error messages state."""

import pytest

from reasoning_guard.call.error_parser import parse_cap_limit
from reasoning_guard.call.failures import RequestFailure
from reasoning_guard.registry.hosts import find_host
from reasoning_guard.transports.sse import EventSplitter


@pytest.mark.parametrize("ends", [(b"\n\n",) * 2, (b"\r\r",) * 2, (b"\r\n\r\n",) * 2, (b"\r\n\n", b"\n\r")])
@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_events_are_found_however_they_are_framed_and_split(ends, size):
    body, splitter = b"data: 1\r\ndata: 2" + ends[0] + b"data: 3" + ends[1], EventSplitter()
    events = [
        event for start in range(0, len(body), size) for event in splitter.split_chunk(body[start : start + size])
    ]
    assert [event.strip() for event in events] == [b"data: 1\r\ndata: 2", b"data: 3"]
    assert b"".join(events) + splitter.take_remainder() == body


@pytest.mark.parametrize(
    ("message", "cap", "holds_for_every_prompt"),
    [
        ("This model supports at most 16,384 completion tokens.", 16_384, True),
        ("The maximum context length is 32768 tokens. You requested 35000 tokens.", 22_768, False),
        ("25000 is over the limit of 16384 (request 8f14e45)", 16_384 - 300, False),
        ("Nope.", 12_500, False),
    ],
)
def test_the_limit_that_a_rejection_of_a_cap_states(message, cap, holds_for_every_prompt):
    failure = RequestFailure(status=400, message=message)
    limit = parse_cap_limit(failure, find_host("api.openai.com/v1", {}), cap=25_000, estimated_input_tokens=300)
    assert (limit.cap, limit.min_input_tokens == 0) == (cap, holds_for_every_prompt)
