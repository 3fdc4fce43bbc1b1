"""A FastAPI service with a monthly budget for each tenant. README.md says how to run it.

Tenants are not authenticated. Before you deploy it, replace `get_tenant`.
"""

import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import openai
from agents import Agent, MaxTurnsExceeded, ModelSettings, OpenAIResponsesModel, Runner, set_tracing_disabled
from fake_model import create_fake_model
from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import Field

from reasoning_guard import AsyncGuardedClient, BudgetBalance, BudgetExceededError, scope

MODEL = "gpt-6.2-sol"
RUN_MAX_USD = 0.10

TenantId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Message = Annotated[str, Body(embed=True, min_length=1, max_length=20_000)]

# One for each worker. They share their accounts through the store in REASONING_GUARD_STORE.
client = AsyncGuardedClient(
    policy=Path(__file__).with_name("guard.toml"),
    timeout=float(os.environ.get("MODEL_TIMEOUT", "120")),
    max_retries=1,
    **({} if os.environ.get("USE_REAL_API") == "1" else create_fake_model().async_options()),
)

set_tracing_disabled(True)  # by default the Agents SDK uploads its traces to OpenAI
model = OpenAIResponsesModel(MODEL, client.route("agent"))
researcher = Agent("researcher", instructions="Answer the question briefly.", model=model)
lead = Agent(
    "lead",
    instructions="Split the task into questions, research them all at once, then answer.",
    model=model,
    model_settings=ModelSettings(parallel_tool_calls=True),
    tools=[researcher.as_tool("research", "Researches one question.")],
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)


async def get_tenant(x_tenant: Annotated[TenantId, Header()]) -> str:
    """Trusts the header. Yours must take the tenant from a session or a key that it has verified."""
    return x_tenant


Tenant = Annotated[str, Depends(get_tenant)]


async def open_stream(tenant: Tenant, message: Message) -> AsyncIterator[openai.AsyncStream]:
    """A dependency, so that a refusal comes before the status line, and a caller who disconnects closes the stream."""
    with scope(tenant=tenant):
        stream = await client.route("chat").responses.create(model=MODEL, input=message, stream=True)
    async with stream:
        yield stream


@app.post("/chat", response_class=EventSourceResponse)
async def stream_chat(stream: Annotated[openai.AsyncStream, Depends(open_stream)]) -> AsyncIterable[ServerSentEvent]:
    """Sends a `text` event for each delta, and then `end` with the response's status, or `error`."""
    try:
        async for event in stream:
            if event.type == "response.output_text.delta":
                yield ServerSentEvent(event="text", data=event.delta)
            elif event.type in ("response.completed", "response.incomplete", "response.failed"):
                yield ServerSentEvent(event="end", data=event.response.status)
    except openai.OpenAIError as error:
        yield ServerSentEvent(event="error", data=type(error).__name__)


@app.post("/agent")
async def run_agent(tenant: Tenant, message: Message) -> dict:
    """Parallel tool calls share the run's `max_usd`. The agent keeps running if the caller disconnects."""
    with scope(tenant=tenant, max_usd=RUN_MAX_USD) as run:
        result = await Runner.run(lead, message)
    return {"answer": result.final_output, "calls": run.calls, "cost_usd": run.cost_usd}


async def require_admin(authorization: Annotated[str, Header()] = "") -> None:
    """Rejects every request unless ADMIN_TOKEN is set."""
    token = os.environ.get("ADMIN_TOKEN")
    if not (token and secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode())):
        raise HTTPException(401, "Send ADMIN_TOKEN as a bearer token.", {"WWW-Authenticate": "Bearer"})


accounts = APIRouter(prefix="/accounts/{tenant}", dependencies=[Depends(require_admin)])


def serialize_balance(account: BudgetBalance) -> dict:
    return {**asdict(account), "left": account.left}


@accounts.get("")
async def read_account(tenant: TenantId) -> dict:
    return serialize_balance(await client.budgets.get("tenants", tenant))


@accounts.put("/limit")
async def set_limit(tenant: TenantId, usd: Annotated[float, Body(embed=True, ge=0, le=1e6)]) -> dict:
    """For this month and all later ones."""
    return serialize_balance(await client.budgets.set_limit("tenants", tenant, usd=usd))


@accounts.post("/credits")
async def add_credit(tenant: TenantId, usd: Annotated[float, Body(embed=True, gt=0, le=1e6)]) -> dict:
    """For this month only."""
    return serialize_balance(await client.budgets.credit("tenants", tenant, usd=usd))


app.include_router(accounts)


@app.exception_handler(BudgetExceededError)
async def handle_refusal(request: Request, error: BudgetExceededError) -> JSONResponse:
    body = {"error": error.cause, "budget": error.budget, "resets_at": error.resets_at and error.resets_at.isoformat()}
    return JSONResponse(body, 429 if error.cause == "budget_spent" else 503)


@app.exception_handler(openai.OpenAIError)
@app.exception_handler(MaxTurnsExceeded)
async def handle_failure(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"error": type(error).__name__}, 504 if isinstance(error, openai.APITimeoutError) else 502)
