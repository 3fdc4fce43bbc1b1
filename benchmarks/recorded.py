"""Whether the guard returns, counts and prices real servers' replies as their bodies say.

    python -m benchmarks.recorded SHARED_FOLDER

Each successful, foreground exchange is replayed in the process, through the bare SDK and through a fresh guard.
The bodies are read here with none of the guard's code. Rows count from 0. Exits with 1 if any is wrong.
"""

import argparse
import gzip
import json
import logging
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import genai_prices
import httpx2
import openai
from openai.resources.chat import Completions
from openai.resources.responses import Responses

from reasoning_guard import CallReport, GuardedClient, TruncatedError, UnsupportedRequestError, report

SELF_HOSTED = {"localhost:11434", "localhost:1234", "gpustack.example"}


class Reply:
    """What a recorded body says, whether it is one object or a stream of them."""

    def __init__(self, row: dict) -> None:
        self.url, self.request, self.headers = httpx2.URL(row["url"]), row["request"], row["headers"]
        self.server, self.model = self.url.netloc.decode(), self.request["model"]
        self.pieces = re.split(r"(?<=\n\n)|(?<=\r\n\r\n)", row["body"])
        texts = re.findall(r"^data: ?(\{.*)", row["body"], re.M) if self.request.get("stream") else [row["body"]]
        self.parts = [event.get("response") or event for event in map(json.loads, texts)]
        self.usage = self.last("usage") or self.last("x_groq").get("usage") or {}
        if not self.usage.get("total_tokens"):  # A reply with output and counts of zero has not been counted.
            self.usage = {}
        choices = [choice for part in self.parts for choice in part.get("choices") or []]
        self.cut = self.last("status") == "incomplete" or any(c.get("finish_reason") == "length" for c in choices)
        messages = [choice.get("message") or choice.get("delta") or {} for choice in choices]
        messages += [item for item in self.last("output") if item["type"] != "reasoning"]
        self.blank = not any(m.get("content") or m.get("tool_calls") or m.get("arguments") for m in messages)

    def last(self, key: str) -> Any:
        return next((part[key] for part in reversed(self.parts) if part.get(key)), {})

    def tokens(self) -> dict[str, int | None]:
        usage = self.usage
        ins, outs = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        read, written = usage.get(f"{ins}_tokens"), usage.get(f"{outs}_tokens")
        details = usage.get(f"{ins}_tokens_details") or {}
        reasoning = (usage.get(f"{outs}_tokens_details") or {}).get("reasoning_tokens")
        if reasoning and usage.get("total_tokens") == read + written + reasoning:
            written += reasoning
        cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
        return {
            "input_tokens": read,
            "output_tokens": written,
            "reasoning_tokens": reasoning,
            "cached_tokens": cached,
            "cache_write_tokens": details.get("cache_write_tokens"),
        }

    def stated_cost(self) -> float | None:
        cost = self.usage.get("cost")
        if isinstance(cost, dict):
            return cost["total_cost"]
        if self.usage.get("is_byok"):  # Then `cost` is only OpenRouter's fee, and the provider bills the rest.
            return cost + (self.usage["cost_details"]["upstream_inference_cost"] or 0)
        if ticks := self.usage.get("cost_in_usd_ticks"):
            return ticks / 1e10
        return self.usage.get("pydantic_ai_gateway", {}).get("cost_estimate", cost)

    def why_no_price(self) -> str | None:
        if not self.usage:
            return "No usage in the body"
        if self.server in SELF_HOSTED:
            return "A server that the user runs"
        for model in (self.model, self.last("model") or self.model):
            with suppress(LookupError):
                genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_api_url=str(self.url))
                return None
        return "genai-prices finds no rate for the model at that URL"


class Result(NamedTuple):
    values: list[dict]
    error: Exception | None
    requests: int
    returned: Any


def replay(reply: Reply, client_type: type, **options: Any) -> Result:
    requests, values, error, result = [], [], None, None

    def answer(request: httpx2.Request) -> httpx2.Response:
        requests.append(request)
        return httpx2.Response(200, headers=reply.headers, content=(piece.encode() for piece in reply.pieces))

    base_url, api = re.match(r"(.*)/(responses|chat/completions)", str(reply.url)).groups()
    with httpx2.Client(transport=httpx2.MockTransport(answer)) as http_client:
        options |= {"base_url": base_url, "default_query": dict(reply.url.params), "http_client": http_client}
        client = client_type(api_key="unused", max_retries=0, **options)
        create = client.responses.create if api == "responses" else client.chat.completions.create
        keywords = (Responses if api == "responses" else Completions).create.__annotations__
        known = {key: value for key, value in reply.request.items() if key in keywords}
        extra = {key: value for key, value in reply.request.items() if key not in known}
        try:
            result = create(**known, extra_body=extra or None)
            for value in result if reply.request.get("stream") else [result]:
                values.append(value.model_dump(warnings=False))
        except Exception as raised:
            error = raised
    return Result(values, error, len(requests), error if result is None else result)


def value_faults(reply: Reply, bare: Result, guarded: Result) -> Iterator[str]:
    allowed = [bare.values]
    if reply.request.get("stream") and not (reply.request.get("stream_options") or {}).get("include_usage"):
        allowed.append([value for value in bare.values if value.get("choices") != [] or not value.get("usage")])
    if isinstance(guarded.error, UnsupportedRequestError):
        yield f"refused: {guarded.error}"
    elif type(guarded.error) is not type(bare.error):
        if not (isinstance(guarded.error, TruncatedError) and reply.cut and reply.blank):
            yield f"value: raised {guarded.error!r}, the SDK {bare.error!r}"
    elif guarded.values not in allowed:
        yield "value: differs from the SDK's"
    if not guarded.requests or (guarded.requests > 1 and not reply.cut):
        yield f"requests: {guarded.requests} sent"


def report_faults(reply: Reply, call: CallReport) -> Iterator[str]:
    first = call.attempts[0]
    for name, expected in reply.tokens().items():
        got = getattr(first.usage, name)
        if name == "reasoning_tokens" and not expected and first.usage.reasoning_is_estimated:
            continue  # the body has no count to compare the estimate with
        if got != expected and (got or expected or name in ("input_tokens", "output_tokens")):
            yield f"tokens: {name} is {got}, the body has {expected}"
    if (stated := reply.stated_cost()) is not None:
        if first.cost_usd is None or not math.isclose(first.cost_usd, stated):
            yield f"cost: {first.cost_usd}, the body states {stated}"
    elif first.cost_usd is None and not reply.why_no_price():
        yield "no cost: genai-prices has a rate"
    if outcomes := {first.outcome, call.outcome} & ({"completed"} if reply.cut else {"truncated", "empty"}):
        yield f"outcome: {min(outcomes)}, the reply {'was cut' if reply.cut else 'finished'}"


def successes(folder: Path) -> Iterator[tuple[int, Reply]]:
    with gzip.open(folder / "recorded" / "replies.jsonl.gz") as lines:
        for index, row in enumerate(map(json.loads, lines)):
            if row["status"] == 200 and not row["request"].get("background"):
                reply = Reply(row)
                if not reply.last("error"):
                    yield index, reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared_folder", type=Path)
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    servers, unpriced, wrong = {}, {}, []
    for index, reply in successes(parser.parse_args().shared_folder):
        guarded = replay(reply, GuardedClient, store="memory://")
        faults = list(value_faults(reply, replay(reply, openai.OpenAI), guarded))
        call = report(guarded.returned) if guarded.requests else None
        faults += report_faults(reply, call) if call else []
        no_price = bool(call) and call.attempts[0].cost_usd is None
        if no_price:
            cause = reply.why_no_price() if reply.stated_cost() is None else None
            unpriced.setdefault(cause or "A price exists", {}).setdefault((reply.server, reply.model), []).append(index)
        if faults:
            wrong.append(f"- {index} {reply.server} {reply.model}: {'; '.join(faults)}")
        partial = bool(call) and not no_price and call.cost_partial
        servers.setdefault(reply.server, []).append((1, not faults, no_price, partial))

    print("| Server | Rows | Right | No price | Partial |\n|---|---|---|---|---|")
    total = [row for rows in servers.values() for row in rows]
    for server, rows in [*sorted(servers.items()), ("Total", total)]:
        print(f"| {server} | {' | '.join(str(sum(column)) for column in zip(*rows, strict=True))} |")
    for cause, models in sorted(unpriced.items()):
        print(f"\n{cause}: {sum(map(len, models.values()))} without a price\n")
        for (server, model), indexes in sorted(models.items()):
            print(f"- {server} {model}: {', '.join(map(str, indexes))}")
    print(f"\n{len(wrong)} wrong\n", *wrong, sep="\n")
    raise SystemExit(1 if wrong else 0)


if __name__ == "__main__":
    main()
