"""Routes and scopes in FastAPI's dependencies, endpoints, streaming responses and background tasks."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from reasoning_guard import report, route, scope
from tests.frameworks.harness import need
from tests.rig import Rig

fastapi = need("fastapi")
httpx = need("httpx")
StreamingResponse = need("fastapi.responses").StreamingResponse

rig = Rig()


def get_label():
    call_report = report(rig.ask())
    return f"{call_report.route}:{call_report.tags.get('tenant')};"


def generate_labels():
    yield get_label()
    yield get_label()


async def generate_labels_async():
    for label in generate_labels():
        await asyncio.sleep(0)
        yield label


def enter_blocks(tenant: str):
    with route("chat"), scope(tenant=tenant):
        yield


async def enter_blocks_async(tenant: str):
    with route("chat"), scope(tenant=tenant):
        yield


def send_requests(app, tenants="abc"):
    """Return each tenant's response body. The last request runs in this task, whose context must stay empty."""

    async def send_all():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            responses = await asyncio.gather(*(client.get("/", params={"tenant": name}) for name in tenants[:-1]))
            responses.append(await client.get("/", params={"tenant": tenants[-1]}))
        assert get_label() == "default:None;"
        return [response.text for response in responses]

    return asyncio.run(send_all())


EXPECTED_BODIES = [f"chat:{tenant};" * 2 for tenant in "abc"]
each_generator = pytest.mark.parametrize("generate", [generate_labels, generate_labels_async])


@each_generator
@pytest.mark.parametrize("is_async", [False, True])
def test_a_response_returned_from_a_block_streams_inside_it(generate, is_async):
    def endpoint(tenant: str):
        with route("chat"), scope(tenant=tenant):
            return StreamingResponse(generate())

    async def async_endpoint(tenant: str):
        return endpoint(tenant)

    app = fastapi.FastAPI()
    app.get("/")(async_endpoint if is_async else endpoint)
    assert send_requests(app) == EXPECTED_BODIES


@each_generator
def test_an_event_source_response_streams_inside_its_block(generate):
    response_class, app = need("sse_starlette").EventSourceResponse, fastapi.FastAPI()

    @app.get("/")
    async def endpoint(tenant: str):
        with route("chat"), scope(tenant=tenant):
            return response_class(generate())

    assert send_requests(app, "a")[0].count("chat:a;") == 2


@each_generator
def test_a_decorated_endpoint_keeps_its_parameters_and_streams_inside_its_blocks(generate):
    app = fastapi.FastAPI()

    @app.get("/")
    @route("chat")
    @scope(tenant="a", max_usd=5)
    async def endpoint(tenant: str):
        return StreamingResponse(generate(), headers={"x-tenant": tenant})

    assert send_requests(app, "bc") == EXPECTED_BODIES[:1] * 2
    assert [parameter["name"] for parameter in app.openapi()["paths"]["/"]["get"]["parameters"]] == ["tenant"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_endpoint_keeps_its_blocks_across_yields(is_async):
    def endpoint(tenant: str):
        with scope(tenant=tenant):
            yield from generate_labels()

    async def async_endpoint(tenant: str):
        with scope(tenant=tenant):
            async for label in generate_labels_async():
                yield label

    app = fastapi.FastAPI()
    app.get("/", response_class=StreamingResponse)(route("chat")(async_endpoint if is_async else endpoint))
    assert send_requests(app) == EXPECTED_BODIES


@pytest.mark.parametrize("dependency", [enter_blocks, enter_blocks_async])
@pytest.mark.parametrize("dependency_scope", ["request", "function"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_dependency_applies_to_the_endpoint_and_its_stream(dependency, dependency_scope, is_async):
    def endpoint():
        return StreamingResponse(label or get_label() for label in (get_label(), None))

    async def async_endpoint():
        return endpoint()

    app = fastapi.FastAPI(dependencies=[fastapi.Depends(dependency, scope=dependency_scope)])
    app.get("/")(async_endpoint if is_async else endpoint)
    assert send_requests(app) == EXPECTED_BODIES


@pytest.mark.parametrize("dependency", [enter_blocks, enter_blocks_async])
def test_a_dependency_exits_when_the_endpoint_raises(dependency):
    app = fastapi.FastAPI(dependencies=[fastapi.Depends(dependency)])

    @app.get("/")
    def endpoint():
        raise fastapi.HTTPException(409, get_label())

    assert send_requests(app, "a") == ['{"detail":"chat:a;"}']


def test_a_sync_dependency_applies_to_the_first_request_of_a_process():
    code = (
        "from tests.frameworks.test_fastapi import *\n"
        "app = fastapi.FastAPI(dependencies=[fastapi.Depends(enter_blocks)]); app.get('/')(get_label)\n"
        "print(*send_requests(app, 'a'))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], timeout=120)
    assert output == b'"chat:a;"\n'


def test_a_background_task_takes_the_blocks_in_force_when_it_is_added():
    app, labels = fastapi.FastAPI(), []

    async def append_label():
        labels.append(get_label())

    @app.get("/")
    def endpoint(tenant: str, tasks: fastapi.BackgroundTasks):
        with route("chat"), scope(tenant=tenant):
            tasks.add_task(append_label)
            tasks.add_task(lambda: labels.append(get_label()))
        tasks.add_task(append_label)

    send_requests(app, "a")
    assert labels == ["chat:a;", "chat:a;", "default:None;"]
