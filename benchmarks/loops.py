"""Tokens saved and correct responses stopped by loop detection, and its CPU time, on recorded reasoning.

    python -m benchmarks.loops DATA

Each recording is replayed through the real client as a stream from a mock transport.
The recordings are by Stanislaw Szymczyk (fairydreaming/lineage-bench).

A stream has about one token per event, and 16 events per chunk. A runaway reached its cap or gave no answer. Its saving
is the share of its events that were unsent when the guard closed the connection, which omits the retry and assumes that
closing stops the bill. The detector's parameters were chosen on half of the recordings. After one evaluation on the
other half, its two length thresholds were increased by a quarter, which changed no verdict. CPU times are the minimum
over several streams, and exclude the SDK's parsing of events.
"""

import argparse
import itertools
import json
import logging
import lzma
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import httpx2

from benchmarks.traces import Row
from reasoning_guard import GuardedClient

BASE_URL = "http://127.0.0.1:9/v1"
CAP = 10_000_000  # no recording reaches it, so a replay ends where its recording does
DELTA_PATTERN = re.compile(r" ?\w+| ?[^\w\s]+|\s+")  # about one token
EVENTS_PER_CHUNK = 16
TIMED_DELTA_COUNT, REPEAT_COUNT = 20_000, 15
RETRY_ROW = {"reasoning": "", "content": "42", "finish_reason": "stop", "output_tokens": 1}


def split_deltas(row: Row) -> list[tuple[str, str]]:
    return [(field, text) for field in ("reasoning", "content") for text in DELTA_PATTERN.findall(row[field] or "")]


def encode_chat_events(row: Row) -> Iterator[bytes]:
    def encode_event(delta: dict[str, str], finish_reason: str | None = None, **fields: object) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        event = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "local", "choices": choices}
        return f"data: {json.dumps(event | fields, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()

    for field, text in split_deltas(row):
        yield encode_event({"reasoning_content" if field == "reasoning" else field: text})
    usage = {"prompt_tokens": 10, "completion_tokens": row["output_tokens"], "total_tokens": 10 + row["output_tokens"]}
    yield encode_event({}, row["finish_reason"] or "stop", usage=usage) + b"data: [DONE]\n\n"


def encode_responses_events(row: Row) -> Iterator[bytes]:
    sequence_numbers = itertools.count()

    def encode_event(kind: str, **fields: object) -> bytes:
        event = {"type": f"response.{kind}", "sequence_number": next(sequence_numbers), **fields}
        return (
            f"event: response.{kind}\ndata: {json.dumps(event, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()
        )

    response = {"id": "1", "object": "response", "created_at": 1, "model": "local"}
    yield encode_event("created", response={**response, "status": "in_progress", "output": []})
    for field, text in split_deltas(row):
        kind, index = ("reasoning_text.delta", 0) if field == "reasoning" else ("output_text.delta", 1)
        yield encode_event(kind, item_id=field, output_index=index, content_index=0, delta=text)
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": row["content"]}]}
    usage = {"input_tokens": 10, "output_tokens": row["output_tokens"], "total_tokens": 10 + row["output_tokens"]}
    yield encode_event("completed", response={**response, "status": "completed", "output": [message], "usage": usage})


def read_stream(chunks: Iterable[bytes], api: str = "chat", **defaults: object) -> float:
    """Serve `chunks` to a new client until it disconnects, and return the CPU seconds. A retry gets a short answer."""
    encode_events = encode_chat_events if api == "chat" else encode_responses_events
    bodies = iter([chunks])

    def handle_request(request: httpx2.Request) -> httpx2.Response:
        body = iter(next(bodies, encode_events(RETRY_ROW)))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body)

    client = GuardedClient(
        api_key="unused",
        base_url=BASE_URL,
        http_client=httpx2.Client(transport=httpx2.MockTransport(handle_request)),
        policy={"defaults": {"raise_on": "never", **defaults}},
        store="memory://",
    )
    if api == "chat":
        resource, request = client.chat.completions, {"messages": [{"role": "user", "content": "?"}], "max_tokens": CAP}
    else:
        resource, request = client.responses, {"input": "?", "max_output_tokens": CAP}
    # Reading bytes leaves out the SDK's parsing of each event, which takes far longer than the guard.
    with client, resource.with_streaming_response.create(model="local", stream=True, **request) as response:
        start = time.process_time()
        for _ in response.iter_bytes():
            pass
        return time.process_time() - start


def measure_unsent_share(row: Row) -> float:
    """Return the share of the recording's events that the server had not sent when the client disconnected."""
    events = list(encode_chat_events(row))
    batches = itertools.batched(events, EVENTS_PER_CHUNK, strict=False)
    read_stream(b"".join(batch) for batch in batches)
    return sum(map(len, batches)) / len(events)


def print_savings(rows: list[Row]) -> None:
    shares = [(row, measure_unsent_share(row)) for row in rows]
    runaways = [(row["output_tokens"], share) for row, share in shares if row["outcome"] == "runaway"]
    correct = [share for row, share in shares if row["outcome"] == "correct"]
    saved_share = sum(tokens * share for tokens, share in runaways) / sum(tokens for tokens, _ in runaways)
    print(f"Runaways caught: {sum(share > 0 for _, share in runaways)} of {len(runaways)}")
    print(f"Their tokens saved, leaving out the retry: {saved_share:.1%}")
    print(f"Correct responses stopped: {sum(share > 0 for share in correct)} of {len(correct):,}")


def build_timed_events(rows: list[Row], api: str, delta_count: int) -> list[bytes]:
    """Return a stream of `delta_count` reasoning deltas and no loop: the start of each correct response, joined."""
    text = "".join((row["reasoning"] or "")[:5_000] for row in rows if row["outcome"] == "correct")
    reasoning = "".join(DELTA_PATTERN.findall(text)[:delta_count])
    row = {**RETRY_ROW, "reasoning": reasoning, "output_tokens": delta_count + 1}
    return list(encode_chat_events(row) if api == "chat" else encode_responses_events(row))


def measure_microseconds(events: list[bytes], api: str, **defaults: object) -> float:
    """Return the CPU time per event, with one event in each chunk."""
    chunks = iter(events)
    seconds = read_stream(chunks, api, **defaults)
    if next(chunks, None):
        raise RuntimeError("The client closed a timed stream before its last event.")
    return 1e6 * seconds / len(events)


def print_timings(rows: list[Row]) -> None:
    long_delta_count = 10 * max(row["output_tokens"] for row in rows)
    print(f"CPU microseconds per chunk, the fastest of {REPEAT_COUNT} runs (of 3 for the long stream):")
    for api in ("chat", "responses"):
        events = build_timed_events(rows, api, TIMED_DELTA_COUNT)
        runs = [[measure_microseconds(events, api, stop_loops=on) for on in (False, True)] for _ in range(REPEAT_COUNT)]
        disabled, enabled = map(min, zip(*runs, strict=True))
        events = build_timed_events(rows, api, long_delta_count)
        long_stream = min(measure_microseconds(events, api) for _ in range(3))
        print(f"{api}: stop_loops false {disabled:.2f}, true {enabled:.2f}; {len(events):,} chunks {long_stream:.2f}")


def read_rows(data: Path) -> list[Row]:
    with lzma.open(data / "traces" / "reasoning" / "lineage.jsonl.xz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    rows = read_rows(parser.parse_args().data)
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    print_savings(rows)
    print_timings(rows)


if __name__ == "__main__":
    main()
