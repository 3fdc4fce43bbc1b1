"""What is soaked. To add a path, write one step of it and give it a row in `PATHS`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import isclose

import openai

from benchmarks.soak.callers import done, each
from benchmarks.soak.models import WORDS
from reasoning_guard import BudgetExceededError, TruncatedError, report, scope

MODEL, LOCAL_MODEL = "gpt-6.2-sol", "local"
SHARES = {"plain": 66, "stream": 15, "closed": 4, "dropped": 4, "endless": 3, "refused": 5, "filtered": 3}
OUTCOMES = {
    "closed": "abandoned",
    "dropped": "abandoned",
    "endless": "empty",
    "refused": "failed",
    "filtered": "filtered",
}
ENDINGS = {"response.completed": "completed", "response.incomplete": "empty", "error": "failed"}


def ask(caller, prompt, cap=500, *, client=None, model=MODEL, **options):
    """On either API."""
    client = client or caller.client
    if caller.luck.random() < 0.5:
        return done(client.responses.create(model=model, input=prompt, max_output_tokens=cap, **options))
    messages = [{"role": "user", "content": prompt}]
    return done(client.chat.completions.create(model=model, messages=messages, max_completion_tokens=cap, **options))


async def mixed(caller, client=None):
    (kind,) = caller.luck.choices(list(SHARES), SHARES.values())
    outcome = OUTCOMES.get(kind, "completed")
    try:
        reply = await ask(caller, kind, client=client, stream=kind in ("stream", "closed", "dropped"))
        if kind == "stream":
            await each(reply)
        elif outcome == "abandoned":
            await done(anext(reply) if hasattr(reply, "__anext__") else next(reply))
            if kind == "closed":
                await done(reply.close())
    except TruncatedError:  # a route that its runaways have drained leaves a few long replies blank too
        outcome = "empty"
    except openai.BadRequestError:
        outcome = "failed"
    caller.seen[outcome] += 1


async def new_route(caller):
    await mixed(caller, caller.client.route(f"route-{caller.number}"))


async def under_ceiling(caller):
    with scope(run=str(caller.number), max_usd=5) as run:
        replies = [await ask(caller, "plain") for _ in range(2)]
        try:
            await ask(caller, "plain", client=caller.client.scope(max_usd=1e-6))
        except BudgetExceededError:
            caller.seen["failed"] += 1
    assert isclose(run.cost_usd, sum(report(reply).cost_usd for reply in replies)), run
    caller.seen["completed"] += 2


async def on_socket(caller, *, stays_open=False):
    socket = caller.socket = caller.socket or await done(caller.client.responses.connect().enter())
    prompts = caller.luck.choices(["plain", "refused", "endless"], (90, 7, 3), k=2)
    for lane, prompt in enumerate(prompts):
        request = {"model": MODEL, "input": prompt, "max_output_tokens": 500, "stream_id": f"{caller.number}-{lane}"}
        await done(socket.send({"type": "response.create", **request}))
    for _ in prompts:
        while (kind := (await done(socket.recv())).type) not in ENDINGS:
            pass
        caller.seen[ENDINGS[kind]] += 1
    if not stays_open:
        await done(socket.close())
        caller.socket = None


async def in_background(caller):
    job = await done(caller.client.responses.create(model=MODEL, input="plain", background=True))
    for _ in range(3):  # once more after its end, which must not count it again
        job = await done(caller.client.responses.retrieve(job.id))
    caller.seen[job.status] += 1


async def recovered(caller, *, model=MODEL, streams=(True,)):
    stream = caller.luck.choice(streams)
    reply = await ask(caller, f"cut {caller.number}", 50, model=model, stream=stream)
    parts = await each(reply) if stream else [reply]
    assert WORDS.split()[-1] in str(parts), parts
    caller.seen["completed"] += 1


async def vote(caller, prompt, answers=None, **options):
    result = await done(caller.client.vote(model=MODEL, input=prompt, n=5, **options))
    assert result.answer in answers if answers else result.fields, result
    call_count = sum(attempt.retry_of is None for attempt in result.report.attempts)
    readings = 0 if result.stragglers else call_count - len(result.samples)
    caller.seen.update(completed=len(result.samples) + result.stragglers + readings, selections=1)


async def batch(caller):
    prompts, folder = ("plain", "plain", "expiring", "refused"), caller.folder / f"batch-{caller.number}"
    bodies = [{"model": MODEL, "input": prompt, "max_output_tokens": 500} for prompt in prompts]
    lines = [{"custom_id": str(n), "method": "POST", "url": "/v1/responses", "body": b} for n, b in enumerate(bodies)]
    ended = await done(caller.client.run_batch(lines, folder=folder, poll_seconds=0.001))
    caller.seen.update("failed" if result.error else "completed" for result in ended.results)
    shutil.rmtree(folder)


async def shadowed(caller):
    await ask(caller, "plain")
    await done(caller.client.wait_for_shadows())
    caller.seen["completed"] += 1


@dataclass(frozen=True)
class Path:
    step: Callable
    steps: int = 1000
    """In each round."""
    warm_up: int = 1
    """Rounds that fill the guard's bounded tables, before growth counts."""
    rules: dict = field(default_factory=dict)
    """The policy's defaults."""
    cause: str | None = None
    """A change that the guard must have made, or the run has missed its path."""
    dialect: str = "openai"
    traced: bool = True
    installed: bool = False
    """Plain SDK clients under `install()`."""
    jobs: int = 0
    """The most rows that a step leaves in the store on purpose. They outlive the run, so that none is settled twice."""


_NO_MARGIN = {"headroom_factor": 1}  # so that the first cap stays small enough to be cut

PATHS = {
    "calls": Path(mixed, warm_up=2),
    "routes": Path(new_route, warm_up=11),
    "scopes": Path(under_ceiling),
    "install": Path(mixed, warm_up=2, installed=True),
    "sockets": Path(on_socket, 500, warm_up=2),
    "open-socket": Path(partial(on_socket, stays_open=True), warm_up=2),
    "background": Path(in_background, 500, warm_up=2, jobs=1),
    "continued": Path(
        partial(recovered, model=LOCAL_MODEL, streams=(False, True)),
        200,
        rules=_NO_MARGIN,
        cause="cut_continued",
        dialect="llama.cpp",
    ),
    "recovered": Path(recovered, 500, warm_up=2, rules=_NO_MARGIN, cause="cap_retried"),
    "choices": Path(
        partial(vote, prompt="label", answers=("billing", "shipping"), choices=["billing", "shipping"]), 300
    ),
    "fields": Path(partial(vote, prompt="record"), 300),
    "reader": Path(partial(vote, prompt="prose", answers=("Paris",)), 300),
    "spare": Path(partial(vote, prompt="split", answers=("A", "B"), spare=2, rule=2), 300),
    # So fine a tolerance is never settled, so the shadows go on.
    "shadows": Path(shadowed, 400, warm_up=3, rules={"shadow": {"share": 1, "tolerance": 1e-6}}),
    "batches": Path(batch, 100, traced=False, jobs=2),
}
