"""The fake server: it routes each request, runs the script, and records requests and billed tokens."""

import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import lru_cache, partial
from itertools import islice
from random import Random
from threading import Lock, RLock
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import httpx2

from reasoning_guard.registry.facts import ApiName, ModelFacts
from reasoning_guard.registry.models import find_model, load_model_ids
from reasoning_guard.testing import _chat, _server
from reasoning_guard.testing._batches import Batches
from reasoning_guard.testing._files import Files
from reasoning_guard.testing._generation import Bill, Choice, FakeModel, Generation, Mode
from reasoning_guard.testing._http import (
    INVALID_JSON,
    Request,
    Response,
    Transport,
    build_error_response,
    build_json_response,
    build_stream_response,
)
from reasoning_guard.testing._responses import StoredResponse
from reasoning_guard.testing._script import Received, Refusal, Script, Turn, compile_script, find_cap, list_efforts
from reasoning_guard.testing._validation import validate_counts, validate_request
from reasoning_guard.testing._websocket import Session

# The discard port, so that the requests of a client that loses its transport still stay on this machine.
_OPTIONS = {"base_url": "http://127.0.0.1:9/v1", "api_key": "stand-in"}
_DEPLOYMENT_PATH = re.compile(r"/deployments/([^/]+)/")
_RESPONSE_PATH = re.compile(r"/responses/([^/]+)(/cancel)?$")
_RESOURCE_PATH = re.compile(r"/(files|batches)(?:/([^/]+)(?:/([^/]+))?)?$")
_NO_TURN = Turn()


class StandIn:
    """A fake server for the Responses, Chat Completions, Files and Batch APIs. Threads and tasks may share one.

    Args:
        script: One `Turn`, a sequence whose last `Turn` repeats, or a function from `Received` to `Turn`. An invalid
            request consumes no `Turn`.
        seed: The seed of the reasoning lengths that the script leaves open. They are lognormal, with sigma 0.6.
        median_thinking: Their median at medium effort. Other efforts scale it, from 0.1 at `minimal` to 8 at `max`.
        models: Facts that override the registry's, with the keys of a policy's `[models.*]` table. An unknown model
            accepts every request, and reasons.
        dialect: "llama.cpp" validates nothing, ignores the effort, reports a truncated Responses call as `completed`,
            returns reasoning text with no count, obeys `thinking_budget_tokens`, and continues a final assistant
            message. Like that server, it counts one choice of `n`, and omits the indexes that `responses.stream()`
            needs.
        keep_requests: If false, memory use stays constant, and only background responses can be retrieved.
        max_queued_tokens: A batch fails with `token_limit_exceeded` if its input and that of the model's running
            batches exceed this.

    Attributes:
        requests: Each generation request or batch line, including rejected ones.
        bill: The token totals so far.
        open_streams: The count of streams that have not finished or been closed, and of busy WebSocket `stream_id`s.
    """

    def __init__(
        self,
        script: Script = None,
        *,
        seed: int = 0,
        median_thinking: float = 1500,
        models: Mapping[str, Mapping[str, Any] | ModelFacts] | None = None,
        dialect: Literal["openai", "llama.cpp"] = "openai",
        keep_requests: bool = True,
        max_queued_tokens: int | None = None,
    ) -> None:
        if dialect not in ("openai", "llama.cpp"):
            raise ValueError(f"Unknown dialect {dialect!r}: use 'openai' or 'llama.cpp'.")
        self.requests: list[Received] = []
        self.bill = Bill()
        self.open_streams = 0
        self._get_next_turn = compile_script(script)
        self._is_llama_cpp = dialect == "llama.cpp"
        self._model = FakeModel(Random(seed), median_thinking, self._is_llama_cpp)
        self._models = {name: ModelFacts.model_validate(facts) for name, facts in (models or {}).items()}
        self._find_facts = lru_cache(1024)(partial(find_model, layers=[self._models]))
        self._keep_requests = keep_requests
        self._stored: dict[str, StoredResponse] = {}
        self._files = Files()
        self._batches = Batches(self._files, self._generate, max_queued_tokens)
        self._lock = Lock()
        self._streams_lock = RLock()  # the garbage collector can close a stream at any point

    @property
    def batches(self) -> list[dict[str, Any]]:
        """Each batch as the API would return it, in order of creation. Reading this does not advance a batch."""
        return deepcopy(self._batches.list_batches())

    def options(self) -> dict[str, Any]:
        """Return keywords for `OpenAI` or `GuardedClient` that send each request here, in process."""
        return {**_OPTIONS, "http_client": httpx2.Client(transport=self.transport())}

    def async_options(self) -> dict[str, Any]:
        """Return keywords for `AsyncOpenAI` or `AsyncGuardedClient`."""
        return {**_OPTIONS, "http_client": httpx2.AsyncClient(transport=self.transport())}

    def transport(self) -> Transport:
        """Return an `httpx2` transport that is both sync and async."""
        return Transport(self._handle_request)

    def serve(self) -> AbstractContextManager[str]:
        """Listen on a free loopback port during a `with` block, and yield the base URL. WebSockets need this."""
        return _server.serve(self._handle_request, partial(Session, self._generate, self._count_stream))

    def _handle_request(self, request: Request) -> Response:
        response = self._route_request(request)
        if self._is_llama_cpp:
            response.headers.setdefault("server", "llama.cpp")
        if response.events is not None:
            response.on_open, response.on_close = partial(self._count_stream, 1), partial(self._count_stream, -1)
        return response

    def _count_stream(self, change: int) -> None:
        with self._streams_lock:
            self.open_streams += change

    def _route_request(self, request: Request) -> Response:
        url = urlsplit(request.url)
        if request.method == "POST" and url.path.endswith(("/responses", "/chat/completions")):
            return self._create_response("responses" if url.path.endswith("/responses") else "chat", request)
        if request.method == "GET" and url.path.endswith("/models"):
            return self._list_models()
        if match := _RESOURCE_PATH.search(url.path):
            resource = self._files if match[1] == "files" else self._batches
            if response := resource.route_request(request, match[2], match[3]):
                return response
        if (match := _RESPONSE_PATH.search(url.path)) and (stored := self._stored.get(match[1])):
            if request.method == "POST" and match[2]:
                return build_json_response(stored.cancel())
            if request.method == "GET" and request.query.get("stream") == "true":
                return build_stream_response(stored.generate_events(int(request.query.get("starting_after", -1))))
            if request.method == "GET":
                return build_json_response(stored.poll())
        return build_error_response(Refusal(404, f"The fake server has no endpoint {request.method} {url.path}."))

    def _list_models(self) -> Response:
        names = dict.fromkeys((*self._models, *(() if self._is_llama_cpp else load_model_ids())))
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "stand-in"} for name in names]
        return build_json_response({"object": "list", "data": data})

    def _create_response(self, api: ApiName, request: Request) -> Response:
        turn, outcome = self._generate(api, request, "call")
        response = build_error_response(outcome) if isinstance(outcome, Refusal) else self._build_response(outcome)
        response.delay += turn.delay
        response.headers.update({name.lower(): value for name, value in turn.headers.items()})
        return response

    def _generate(self, api: ApiName, request: Request, mode: Mode) -> tuple[Turn, Generation | Refusal]:
        """Validate, script and bill a request, whether it came by HTTP, in a batch or on a WebSocket."""
        try:
            received = self._parse_request(api, request)
        except ValueError, TypeError, AttributeError:
            return _NO_TURN, INVALID_JSON
        if self._keep_requests:
            self.requests.append(received)
        if refusal := validate_counts(received):
            return _NO_TURN, refusal
        facts = self._find_facts(received.model)
        if not self._is_llama_cpp and (refusal := validate_request(received, facts)):
            return _NO_TURN, refusal
        if mode == "warm-up":
            return _NO_TURN, Generation(
                received, _NO_TURN, 0, [Choice(0, 0, "", "stop")], self._is_llama_cpp, is_warm_up=True
            )

        turn = self._get_next_turn(received)  # outside the lock: a script's function may block
        if turn.expires and mode == "batch":
            return turn, Refusal(408, "The batch expired.")
        if turn.error:
            return turn, turn.error
        if turn.failed and api == "chat" and not received.body.get("stream"):
            return turn, Refusal.server_error()  # a Chat completion has no status field
        with self._lock:
            generation = self._model.generate(received, facts, turn, len(request.content))
            self.bill = self.bill._add_generation(generation)
        return turn, generation

    def _parse_request(self, api: ApiName, request: Request) -> Received:
        body = json.loads(request.content)
        deployment = _DEPLOYMENT_PATH.search(request.url)  # on Azure the path names the model
        model = unquote(deployment[1]) if deployment else body.get("model") or ""
        efforts = list_efforts(api, body)
        effort = efforts[-1] if efforts else self._find_facts(model).default_effort
        return Received(api, model, effort, find_cap(api, body), body, request.url, request.headers)

    def _build_response(self, generation: Generation) -> Response:
        body, drop_after = generation.request.body, generation.turn.drop_after
        if generation.request.api == "chat":
            if body.get("stream"):
                return build_stream_response(islice(_chat.generate_events(generation), drop_after))
            return build_json_response(_chat.build_body(generation), delay=generation.seconds)
        stored = StoredResponse(generation)
        if body.get("background") or (self._keep_requests and body.get("store") is not False):
            self._stored[generation.get_shared_fields("resp_")["id"]] = stored
        if body.get("stream"):
            return build_stream_response(islice(stored.generate_events(), drop_after))
        return build_json_response(stored.get_body(), delay=0 if body.get("background") else generation.seconds)
