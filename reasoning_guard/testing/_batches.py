"""The Batch API. A batch advances when it is polled, not with time, so that a test needs no sleep."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random
from threading import Lock

from reasoning_guard.registry.facts import ApiName
from reasoning_guard.testing import _chat, _responses
from reasoning_guard.testing._files import File, Files
from reasoning_guard.testing._generation import Generate, Generation
from reasoning_guard.testing._http import (
    INVALID_JSON,
    Json,
    Request,
    Response,
    build_error_response,
    build_json_response,
    build_page_response,
)
from reasoning_guard.testing._script import Refusal

_ENDPOINTS = ("/v1/responses", "/v1/chat/completions", "/chat/completions")  # the last is Azure's


class Batches:
    def __init__(self, files: Files, generate: Generate, max_queued_tokens: int | None) -> None:
        self._files, self._generate, self._max_queued_tokens = files, generate, max_queued_tokens
        self._by_id: dict[str, _Batch] = {}

    def list_batches(self) -> list[Json]:
        return [batch.fields for batch in self._by_id.copy().values()]

    def route_request(self, request: Request, batch_id: str | None, action: str | None) -> Response | None:
        if batch_id is None:
            if request.method == "POST":
                return self._create_batch(request)
            return build_page_response(self.list_batches()[::-1], request, default_limit=20, max_limit=100)
        batch = self._by_id.get(batch_id)
        if batch is None:
            return build_error_response(Refusal(404, f"No batch found with id '{batch_id}'."))
        match request.method, action:
            case "GET", None:
                return build_json_response(batch.poll())
            case "POST", "cancel":
                outcome = batch.cancel()
                return build_error_response(outcome) if isinstance(outcome, Refusal) else build_json_response(outcome)
        return None

    def _check_queue(self, summary: _InputSummary) -> Json | None:
        queued_tokens = sum(
            batch.input_tokens
            for batch in self._by_id.copy().values()
            if batch.fields["model"] == summary.model and batch.fields["status"] in ("in_progress", "finalizing")
        )
        if (limit := self._max_queued_tokens) is None or queued_tokens + summary.input_tokens <= limit:
            return None
        message = f"Enqueued token limit reached for {summary.model}. Limit: {limit:,} enqueued tokens."
        return {"code": "token_limit_exceeded", "message": message, "param": None, "line": None}

    def _create_batch(self, request: Request) -> Response:
        try:
            params = json.loads(request.content)
            source = self._files.by_id.get(params.get("input_file_id"))
            refusal = _validate_params(params)
        except ValueError, TypeError, AttributeError:
            return build_error_response(INVALID_JSON)
        if refusal:
            return build_error_response(refusal)
        if source is None or source.fields["purpose"] != "batch":
            return build_error_response(_build_invalid_error("input_file_id", "the ID of a file with purpose 'batch'"))
        batch = _Batch(params, request, source, self._files, self._generate, self._check_queue)
        self._by_id[batch.fields["id"]] = batch
        return build_json_response(batch.fields)


def _validate_params(params: Json) -> Refusal | None:
    if params.get("endpoint") not in _ENDPOINTS:
        return _build_invalid_error("endpoint", "'/v1/responses' or '/v1/chat/completions'")
    if params.get("completion_window") != "24h":
        return _build_invalid_error("completion_window", "'24h'")
    pairs = (params.get("metadata") or {}).items()
    if len(pairs) > 16 or any(len(key) > 64 or not isinstance(value, str) or len(value) > 512 for key, value in pairs):
        return _build_invalid_error("metadata", "at most 16 strings of up to 512 characters, under keys of up to 64")
    return None


def _build_invalid_error(param: str, expected: str) -> Refusal:
    return Refusal(400, f"Invalid '{param}': expected {expected}.", param, "invalid_value")


_STAGES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
_EXPIRED = {
    "code": "batch_expired",
    "message": "This request could not be executed before the completion window expired.",
}
_CANCELLED = {"code": "batch_cancelled", "message": "This request was not executed because the batch was cancelled."}


class _Batch:
    """The first poll validates the input and runs half of the lines. The second runs the rest, and the third completes.

    Lines consume the script in input order, and results are shuffled. A cancelled batch keeps the results so far. In
    the error file, a rejected line has a `response`, and an expired or cancelled one has an `error`.
    """

    def __init__(
        self,
        params: Json,
        request: Request,
        source: File,
        files: Files,
        generate: Generate,
        check_queue: Callable[[_InputSummary], Json | None],
    ) -> None:
        now = int(time.time())
        # Replaced and never mutated, so that it can be read while lines are running.
        self.fields: Json = {
            "id": f"batch_{secrets.token_hex(12)}",
            "object": "batch",
            **{name: params.get(name) for name in ("endpoint", "input_file_id", "completion_window", "metadata")},
            "status": "validating",
            "created_at": now,
            "expires_at": now + 24 * 3600,
            **{f"{stage}_at": None for stage in _STAGES},
            **dict.fromkeys(("model", "errors", "output_file_id", "error_file_id", "usage")),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
        }
        self._api: ApiName = "responses" if params["endpoint"].endswith("/responses") else "chat"
        url = request.url.partition("/batches")[0] + params["endpoint"].removeprefix("/v1")
        self._request = replace(request, url=url)
        self._source, self._files, self._generate = source, files, generate
        self._tasks = (json.loads(line) for line in source.read_lines() if line.strip())
        self._results: dict[str, list[bytes]] = {"output": [], "error": []}
        self._tokens: Counter[str] = Counter()
        self._total = self.input_tokens = 0
        self._check_queue = check_queue
        self._has_expired = False
        self._lock = Lock()

    def poll(self) -> Json:
        with self._lock:
            match self.fields["status"]:
                case "validating":
                    self._start()
                case "in_progress":
                    self._run_lines(None)
                    self._set_status("finalizing")
                case "finalizing":
                    self._finish("expired" if self._has_expired else "completed")
                case "cancelling":
                    for task in self._tasks if self._total else ():
                        self._add_result(task, error=_CANCELLED)
                    self._finish("cancelled")
            return self.fields

    def cancel(self) -> Json | Refusal:
        with self._lock:
            status = self.fields["status"]
            if status in ("validating", "in_progress"):
                self._set_status("cancelling")
            elif status not in ("cancelling", "cancelled"):
                return Refusal(409, f"Cannot cancel a batch with status '{status}'.")
            return self.fields

    def _set_status(self, status: str, **fields: object) -> None:
        done, failed = len(self._results["output"]), len(self._results["error"])
        counts = {"total": self._total, "completed": done, "failed": failed}
        stage = {"status": status, f"{status}_at": int(time.time()), "request_counts": counts}
        self.fields = {**self.fields, **stage, **fields}

    def _start(self) -> None:
        summary = _InputSummary(self.fields["endpoint"])
        summary.read(self._source.read_lines())
        if not summary.errors and (error := self._check_queue(summary)):
            summary.errors.append(error)
        if summary.errors:
            self._set_status("failed", errors={"object": "list", "data": summary.errors})
            return
        self._total, self.input_tokens = summary.total, summary.input_tokens
        self._run_lines(summary.total // 2)  # so that there is progress to show, and a cancelled batch has a bill
        self._set_status("in_progress", model=summary.model)

    def _run_lines(self, count: int | None) -> None:
        for task in islice(self._tasks, count):
            request = replace(self._request, content=json.dumps(task["body"], separators=(",", ":")).encode())
            turn, outcome = self._generate(self._api, request, "batch")
            if turn.expires:
                self._has_expired = True
                self._add_result(task, error=_EXPIRED)
            elif isinstance(outcome, Refusal):
                self._add_result(task, outcome.status, outcome.to_json())
            else:
                self._add_usage(outcome)
                body = _chat.build_body(outcome) if self._api == "chat" else _responses.build_body(outcome)
                self._add_result(task, 200, {**body, "service_tier": turn.overrides.get("service_tier", "default")})

    def _add_usage(self, generation: Generation) -> None:
        self._tokens["input"] += generation.input_tokens
        self._tokens["cached"] += generation.turn.cached_tokens
        for choice in generation.choices:
            self._tokens["output"] += choice.output_tokens
            self._tokens["reasoning"] += choice.reasoning_tokens

    def _add_result(self, task: Json, status: int = 0, body: Json | None = None, error: Json | None = None) -> None:
        key = secrets.token_hex(12)
        response = None if error else {"status_code": status, "request_id": f"req_{key}", "body": body}
        line = {"id": f"batch_req_{key}", "custom_id": task["custom_id"], "response": response, "error": error}
        self._results["output" if status == 200 else "error"].append(json.dumps(line).encode() + b"\n")

    def _finish(self, status: str) -> None:
        file_ids = {}
        for kind, lines in self._results.items():
            if lines:
                Random(0).shuffle(lines)
                file = self._files.add_file(f"{self.fields['id']}_{kind}.jsonl", "batch_output", lines)
                file_ids[f"{kind}_file_id"] = file["id"]
        tokens = self._tokens
        usage = {
            "input_tokens": tokens["input"],
            "input_tokens_details": {"cached_tokens": tokens["cached"]},
            "output_tokens": tokens["output"],
            "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
            "total_tokens": tokens["input"] + tokens["output"],
        }
        self._set_status(status, usage=usage, **file_ids)
        self._results.clear()


_MAX_LINES = 50_000
_REQUIRED = {"custom_id": str, "method": str, "url": str, "body": dict}

_LineError = tuple[str, str, str | None]  # its code, message and parameter


@dataclass
class _InputSummary:
    """An input file's totals, and the errors that fail the batch before any line runs."""

    endpoint: str
    model: str | None = None
    total: int = 0
    input_tokens: int = 0
    errors: list[Json] = field(default_factory=list)

    def read(self, lines: Iterable[bytes]) -> None:
        seen_ids: set[str] = set()
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            self.total += 1
            if self.total > _MAX_LINES:
                self._add_error(("too_many_tasks", f"The input file has more than {_MAX_LINES} requests.", None))
                return
            if line_error := self._validate_line(line, seen_ids):
                self._add_error(line_error, number)
        if not self.total:
            self._add_error(("empty_file", "The input file is empty.", None))

    def _add_error(self, line_error: _LineError, line: int | None = None) -> None:
        code, message, param = line_error
        self.errors.append({"code": code, "message": message, "param": param, "line": line})

    def _validate_line(self, line: bytes, seen_ids: set[str]) -> _LineError | None:
        try:
            task = json.loads(line)
        except ValueError:
            task = None
        if not isinstance(task, dict):
            return "invalid_json_line", "This line is not parseable as valid JSON.", None
        for name, kind in _REQUIRED.items():
            if not isinstance(task.get(name), kind):
                return "missing_required_parameter", f"Missing required parameter: '{name}'.", name
        if task["custom_id"] in seen_ids:
            return "duplicate_custom_id", "The custom_id for this request is a duplicate of another.", "custom_id"
        seen_ids.add(task["custom_id"])
        if task["method"] != "POST":
            return "invalid_value", "The only supported method is 'POST'.", "method"
        if task["url"] != self.endpoint:
            return "mismatched_url", "The URL for this request does not match the batch's endpoint.", "url"
        model = task["body"].get("model")
        if not isinstance(model, str):
            return "missing_required_parameter", "Missing required parameter: 'body.model'.", "body.model"
        if self.model not in (None, model):
            return "mismatched_model", "Each batch must contain requests for a single model.", "body.model"
        self.model = model
        self.input_tokens += len(json.dumps(task["body"], separators=(",", ":"))) // 4
        return None
