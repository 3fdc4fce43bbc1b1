"""On a valid call that finishes, the guard differs from the bare SDK only by the changes that it reports."""

import asyncio
import json
import secrets
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import openai
import pytest
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from reasoning_guard import AsyncGuardedClient, GuardedClient
from reasoning_guard.testing import StandIn, Turn, _generation
from tests.client.call_paths import MODEL, PATHS, Call, City, create, done

PARIS = '{"name": "Paris"}'
ANSWER = Turn(text=PARIS, thinking=300, visible_tokens=10, headers={"x-request-id": "req_1"})
AZURE = {"azure_endpoint": "http://127.0.0.1:9", "api_version": "2026-10-01"}
NO_RETRIES = {"truncation_retries": 0}
"""A call that cannot be retried has its cap increased before the route has any history."""

both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
every_path = pytest.mark.parametrize(("path", "api"), PATHS, ids=lambda value: getattr(value, "__name__", value))


@dataclass
class Run:
    model: StandIn
    seen: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)

    def get_counter(self, name):
        samples = (sample for metric in self.registry.collect() for sample in metric.samples)
        return sum(sample.value for sample in samples if sample.name == f"reasoning_guard_{name}_total")


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner(loop_factory=asyncio.EventLoop) as runner:
        yield runner


@pytest.fixture(scope="module")
def bare_runs():
    """Several tests compare with the same run of the bare SDK."""
    return {}


@pytest.fixture
def compare(monkeypatch, runner, bare_runs):
    """Runs a path on the bare SDK and on the guard, checks that they agree, and gives the guarded run."""

    def run(path, call, is_async, script, azure, guard):
        # The same ids and dates in both runs, so that replies compare whole.
        monkeypatch.setattr(secrets, "token_hex", lambda _: f"{len(result.sent):024}")
        monkeypatch.setattr(_generation, "time", SimpleNamespace(time=lambda: 1_800_000_000))
        result = Run(StandIn(script))
        options = result.model.async_options() if is_async else result.model.options()

        async def record(request):
            result.sent.append(request)

        options["http_client"].event_hooks["request"].append(record if is_async else result.sent.append)
        if azure:
            options = {"http_client": options["http_client"], **AZURE, **azure}
        sdk_class = getattr(openai, ("Async" if is_async else "") + ("AzureOpenAI" if azure else "OpenAI"))
        if guard is None:
            client = sdk_class(**options)
        else:
            guarded_class = AsyncGuardedClient if is_async else GuardedClient
            guard = {"prometheus_registry": result.registry, "on_call": result.reports.append, **guard}
            client = guarded_class(sdk_class(**options), **guard) if azure else guarded_class(**options, **guard)
        assert isinstance(client, sdk_class)
        result.seen = runner.run(path(client, call))
        return result

    def compare(path, call, is_async, *, script=ANSWER, azure=None, **guard):
        if (key := (path, call, is_async, bool(azure))) not in bare_runs:
            bare_runs[key] = run(path, call, is_async, script, azure, None)
        bare, guarded = bare_runs[key], run(path, call, is_async, script, azure, guard)
        changes = [change for report in guarded.reports[:1] for change in report.changes if change.applied]
        assert [describe_request(request) for request in guarded.sent] == [
            describe_request(r, changes) for r in bare.sent
        ]
        assert changes or [request.content for request in guarded.sent] == [request.content for request in bare.sent]

        # A response echoes its cap, so compare with what the bare SDK gives for the cap that was sent.
        if raised := next((change.after for change in changes if change.cause == "cap_raised"), None):
            bare = run(path, replace(call, cap=raised), is_async, script, azure, None)
        usage_added = any(change.cause == "stream_usage_added" for change in changes)
        assert describe_value(guarded.seen, usage_added) == describe_value(bare.seen, usage_added)
        assert usage_added or guarded.seen == bare.seen

        assert len(guarded.reports) == guarded.get_counter("calls") == bare.model.bill.calls > 0
        assert guarded.model.open_streams == 0
        return guarded

    return compare


def describe_request(request, changes=()):
    """The request, as it would be with `changes` made to it."""
    body = json.loads(request.content) if request.content else None
    for change in changes if body else ():
        *parents, name = change.param.split(".")
        holder = body
        for parent in parents:
            holder = holder.setdefault(parent, {})
        assert holder.get(name) == change.before
        holder[name] = change.after
    headers = {name: value for name, value in request.headers.items() if name != "content-length"}
    return request.method, str(request.url), headers, request.extensions["timeout"], body


def describe_value(value, usage_added):
    """`value` with its type at every depth. Asking a Chat stream for usage puts a null `usage` in each chunk."""
    if isinstance(value, BaseModel):
        given = value.model_fields_set - ({"usage"} if usage_added else set())
        fields = {name: describe_value(getattr(value, name), usage_added) for name in value.model_dump(warnings=False)}
        return type(value), fields, given, getattr(value, "_request_id", None)
    if isinstance(value, list):
        return [describe_value(item, usage_added) for item in value]
    if usage_added and isinstance(value, str | bytes):
        text = value.decode() if isinstance(value, bytes) else value
        return type(value), text.replace(', "usage": null', "").replace(',"usage":null', "")
    return type(value), value


@both_modes
@every_path
@pytest.mark.parametrize("cap", [None, 800], ids=["uncapped", "capped"])
def test_every_path(compare, path, api, is_async, cap):
    guarded = compare(path, Call(api, cap), is_async)

    (report,) = guarded.reports
    ending = ("abandoned", 0) if path.__name__ == "background_cancelled" else ("completed", 310)
    assert (report.outcome, guarded.get_counter("output_tokens")) == ending
    assert report.route == ("triage" if path.__name__ == "routed" else "default")
    causes = {change.cause for change in report.changes if change.applied} - {"stream_usage_added"}
    assert causes == ({"cap_raised"} if cap and path.__name__.startswith("background") else set())


@both_modes
@every_path
def test_every_path_on_a_wrapped_azure_client(compare, path, api, is_async):
    guarded = compare(path, Call(api, 800), is_async, azure={"api_key": "azure-key"}, policy={"defaults": NO_RETRIES})

    assert {request.headers["api-key"] for request in guarded.sent} == {"azure-key"}
    assert guarded.model.requests[0].cap == 50_000


@both_modes
@every_path
def test_observing_changes_no_request(compare, path, api, is_async):
    guarded = compare(path, Call(api, 800), is_async, policy={"defaults": {"mode": "observe", **NO_RETRIES}})

    changes = guarded.reports[0].changes
    assert "cap_raised" in [change.cause for change in changes]
    assert not any(change.applied for change in changes)


@both_modes
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_azure_keeps_its_deployment_and_token_provider(compare, api, is_async):
    async def copied(client, call):
        return await create(client.with_options(timeout=77), call)

    azure = {"azure_deployment": "billing-eu", "azure_ad_token_provider": lambda: "ad-token"}
    (request,) = compare(copied, Call(api, 800), is_async, azure=azure, policy={"defaults": NO_RETRIES}).sent

    assert request.headers["authorization"] == "Bearer ad-token"
    assert request.url.params["api-version"] == "2026-10-01"
    assert api == "responses" or request.url.path == "/openai/deployments/billing-eu/chat/completions"


@both_modes
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_sdks_tool_runner(compare, is_async, stream):
    runners = pytest.importorskip("openai.lib.responses_tool_runner", reason="this SDK has no tool runner")
    tool = {"type": "function", "name": "find", "parameters": City.model_json_schema(), "strict": False}

    async def find(arguments):
        return arguments["name"]

    async def run_tools(client, call):
        if is_async:
            runner = runners.AsyncResponsesToolRunner(functions=[runners.AsyncRegisteredFunction(tool, find)])
        else:
            runner = runners.ResponsesToolRunner(functions=[runners.RegisteredFunction(tool, lambda a: a["name"])])
        return [await done(runner.run(client, call.arguments, max_steps=3, stream=stream))]

    script = [Turn(tool_call=("find", PARIS), thinking=300), ANSWER]
    guarded = compare(run_tools, Call("responses", 30_000), is_async, script=script)

    assert [(report.model, report.outcome) for report in guarded.reports] == [(MODEL, "completed")] * 2
    assert guarded.model.requests[1].body["input"][-1]["output"] == "Paris"
