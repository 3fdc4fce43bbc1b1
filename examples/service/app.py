"""A small WSGI service on a guarded client. In this directory, run `reasoning-guard run -- gunicorn`.

POST text to /triage, /summarize, /solve, or any other route of the policy. Prometheus scrapes /metrics.
"""

import os
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from wsgiref.types import StartResponse, WSGIEnvironment

import openai
from fake_model import create_fake_model
from prometheus_client import make_wsgi_app

from reasoning_guard import BudgetExceededError, GuardedClient

MODEL = "gpt-6.2-sol"
MAX_BODY_BYTES = 100_000
TEXT_HEADERS = [("Content-Type", "text/plain; charset=utf-8")]
POLICY_PATH = Path(os.environ.get("REASONING_GUARD_POLICY", Path(__file__).with_name("guard.toml")))
ROUTES = list(tomllib.loads(POLICY_PATH.read_text(encoding="utf-8"))["routes"])

client = GuardedClient(
    policy=POLICY_PATH,
    store=os.environ.get("REASONING_GUARD_STORE", "sqlite:///guard.db"),
    usage_log=os.environ.get("REASONING_GUARD_USAGE_LOG"),
    **({} if os.environ.get("USE_REAL_API") == "1" else create_fake_model().options()),
)
serve_metrics = make_wsgi_app()  # under `run`, the default registry has the guard's metrics for all workers


def generate_answer(route: str, text: str) -> Iterator[str]:
    route_client = client.route(route)
    match route:
        case "triage":
            # Written for a model that did not reason. The guard drops the temperature and learns the required cap.
            prompt = f"Triage as bug, billing or other: {text}"
            response = route_client.responses.create(model=MODEL, input=prompt, max_output_tokens=50, temperature=0.2)
            yield response.output_text
        case "summarize":
            prompt = f"Summarize: {text}"
            with route_client.responses.create(
                model=MODEL, input=prompt, max_output_tokens=4000, stream=True
            ) as events:
                yield from (event.delta for event in events if event.type == "response.output_text.delta")
        case "solve":
            yield str(route_client.vote(model=MODEL, input=f"Solve, and end with 'Answer: ...': {text}", n=5).answer)
        case _:
            yield route_client.responses.create(model=MODEL, input=f"{route.capitalize()}: {text}").output_text


def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    route = environ["PATH_INFO"].removeprefix("/")
    if route == "metrics":
        return serve_metrics(environ, start_response)
    if route not in ROUTES or environ["REQUEST_METHOD"] != "POST":
        return send_error(start_response, "404 Not Found", f"POST text to one of /{', /'.join(ROUTES)}.")
    if not environ.get("CONTENT_LENGTH"):
        return send_error(start_response, "411 Length Required", "Send a Content-Length.")
    if (length := int(environ["CONTENT_LENGTH"])) > MAX_BODY_BYTES:
        return send_error(start_response, "413 Content Too Large", f"The limit is {MAX_BODY_BYTES} bytes.")
    text = environ["wsgi.input"].read(length).decode(errors="replace")
    return send_answer(start_response, generate_answer(route, text))


def send_answer(start_response: StartResponse, parts: Iterator[str]) -> Iterator[bytes]:
    try:
        first_part = next(parts, "")  # before the status line, so that an empty response is not a 200
    except BudgetExceededError:
        yield from send_error(start_response, "429 Too Many Requests", "The budget does not allow this call.")
    except openai.OpenAIError as error:
        yield from send_error(start_response, "502 Bad Gateway", f"The model gave no answer: {type(error).__name__}.")
    else:
        start_response("200 OK", TEXT_HEADERS)
        yield first_part.encode()
        yield from (part.encode() for part in parts)


def send_error(start_response: StartResponse, status: str, message: str) -> Iterable[bytes]:
    start_response(status, TEXT_HEADERS)
    return [f"{message}\n".encode()]
