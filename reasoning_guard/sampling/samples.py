"""Draws one sample: a guarded call, its vote, and the verifier's score. It also sends the reader's calls."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

from reasoning_guard.apis.wire import Json
from reasoning_guard.budgets.scopes import scope
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.responses import AttemptResult, ParsedResponse
from reasoning_guard.context import verifier_calls
from reasoning_guard.effects import Flow, RunCallback
from reasoning_guard.guard.guard import Guard
from reasoning_guard.pipeline import Call
from reasoning_guard.portable import Deferred
from reasoning_guard.preflight.context import RouteContext
from reasoning_guard.reports import CallReport, report
from reasoning_guard.sampling.equality import AnswerComparer, FieldValue
from reasoning_guard.sampling.parsing import parse_document, parse_label_vote, parse_vote
from reasoning_guard.sampling.prompts import format_conversation
from reasoning_guard.sampling.reader import Reader, ReaderItem, get_privacy_params
from reasoning_guard.sampling.selection import NO_VOTE, Sample, Vote
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.transports.http import build_result, run_http_call
from reasoning_guard.transports.sender import Sender


class SampleSource:
    """Makes the calls that concern one request: its samples, and the reader's."""

    def __init__(self, guard: Guard, context: RouteContext, sender: Sender, settings: Settings) -> None:
        self._guard, self._context, self._sender, self._settings = guard, context, sender, settings
        self._cost_scope = None if settings.max_cost_usd is None else scope(max_usd=settings.max_cost_usd)
        self._scopes = (*sender.scopes, self._cost_scope) if self._cost_scope else sender.scopes
        self.request = request = sender.body
        self._prompt = format_conversation(request.get("instructions"), context.api.get_messages(request))
        self._privacy_params = get_privacy_params(request)
        self._requests_json = context.api.requests_json(request)
        self._reader_settings = settings.get_reader()
        self._reader: Reader | None = None
        self.reader_error: Exception | None = None
        self.other_reports: list[CallReport] = []
        """Of the verifier's calls and the reader's."""

    @property
    def can_read(self) -> bool:
        return self._reader_settings is not None and self.reader_error is None

    def create_call(
        self, context: RouteContext, request: Json, options: CallOptions | None = None, *, is_reader: bool = False
    ) -> Call:
        sender = self._sender
        return Call(
            self._guard,
            context,
            request,
            options or sender.options,
            account=sender.account,
            scopes=self._scopes,
            conversation=None if is_reader else sender.conversation,
        )

    def draw_sample(self, call: Call) -> Flow[tuple[Sample, AttemptResult | None]]:
        try:
            result = yield from run_http_call(call, self._sender)
        except Exception as error:
            return Sample(report(error), self._prompt, error=error), None
        return (yield from self.build_sample(result, call.get_report())), result

    def build_sample(self, result: AttemptResult, call_report: CallReport) -> Flow[Sample]:
        deferred = Deferred(partial(_build_response, self._sender, result, call_report))
        attributes: dict[str, Any] = {}  # so that a sample keeps what was parsed before an error
        if isinstance(result, ParsedResponse) and result.outcome == "completed":
            try:
                yield from self._parse_response(result, attributes)
            except Exception as error:
                attributes["error"] = error
        return Sample(
            call_report, self._prompt, privacy_params=self._privacy_params, deferred_response=deferred, **attributes
        )

    def verify_sample(self, sample: Sample, remaining_s: float | None) -> Flow[Sample]:
        """Return the sample with its verifier's score."""
        verifier = self._settings.verifier
        if verifier is None or not sample.usable:
            return sample
        timeouts = [max(timeout, 0.001) for timeout in (self._settings.verifier_timeout, remaining_s) if timeout]
        token = verifier_calls.set(self.other_reports)
        try:
            with self._cost_scope or nullcontext():
                result = yield RunCallback(partial(verifier, sample), min(timeouts, default=None))
            return replace(sample, score=_parse_score(result))
        except Exception as error:
            return replace(sample, error=error)
        except SystemExit:
            return replace(sample, error=RuntimeError("the verifier raised SystemExit"))
        finally:
            verifier_calls.reset(token)

    def read_answers(
        self, comparer: AnswerComparer, items: Mapping[FieldValue, ReaderItem], remaining_s: float | None = None
    ) -> Flow[None]:
        """Have the reader read `items`, and record the result in `comparer`. A failure sets `reader_error`."""
        assert self._reader_settings is not None
        target = replace(self._context.target, model=self._reader_settings.model or self._context.target.model)
        context, options = (
            self._guard.get_pinned_context(target),
            self._sender.options._replace(time_limit_s=remaining_s),
        )
        if self._reader is None:
            self._reader = Reader(context, self._sender.body, self._reader_settings.effort, self._settings.labels)

        def send_request(request: Json) -> Flow[str]:
            if self._cost_scope:  # it sets the cap to what is left, where it would refuse a higher one
                request = {name: value for name, value in request.items() if name not in context.api.cap_names}
            call = self.create_call(context, request, options, is_reader=True)
            try:
                response = yield from run_http_call(call, self._sender)
            finally:
                self.other_reports.append(call.get_report())
            if not isinstance(response, ParsedResponse):
                raise RuntimeError(response.message)
            return "".join(content.text for content in response.plan.context.read_contents(response.summary.data))

        forms = comparer.get_standard_forms()
        try:
            readings = yield from self._reader.read_items(self._prompt, list(items.values()), forms, send_request)
        except Exception as error:
            self.reader_error = error
            return
        for (key, item), reading in zip(items.items(), readings, strict=True):
            comparer.record_reading(key, item, reading)

    def _parse_response(self, response: ParsedResponse, attributes: dict[str, Any]) -> Flow[None]:
        data, settings = response.summary.data, self._settings
        content = response.plan.context.read_contents(data)[0]
        attributes["text"] = text = content.text or "\n".join(arguments for _, arguments in content.calls)
        if isinstance(response_id := data.get("id"), str) and response_id:
            created_at = data.get("created_at") or data.get("created")
            attributes["fingerprint"] = (response_id, created_at, content, response.usage.output_tokens)
        if content.is_refusal:
            attributes["vote"] = Vote("refusal")
        elif content.is_usable:
            parsed = response.handle.get_structured_output() if self._sender.parses_output else None
            document = parse_document(content, settings, requests_json=self._requests_json, parsed=parsed)
            attributes.update(usable=True, parsed=document if parsed is None and not content.calls else parsed)
            if settings.extract:
                attributes["vote"] = yield from self._extract_vote(settings.extract, text)
            else:
                attributes["vote"] = parse_vote(content, document, settings, parsed)

    def _extract_vote(self, extract: Callable[[str], Any], text: str) -> Flow[Vote]:
        answer = extract(text)
        if inspect.isawaitable(answer):
            awaitable = answer
            answer = yield RunCallback(lambda: awaitable, self._settings.verifier_timeout)
        if answer is None or self._settings.labels:
            return (answer is not None and parse_label_vote(answer, self._settings)) or NO_VOTE
        return Vote("exact", answer, answer)


def _build_response(sender: Sender, result: AttemptResult, call_report: CallReport) -> Any:
    try:
        return build_result(sender, result, call_report)
    except Exception as error:
        return getattr(error, "response", None) if isinstance(result, ParsedResponse) and result.truncation else None


def _parse_score(result: Any) -> bool | float | None:
    """A number is a score, `None` is unscored, and anything else counts by its truth value."""
    if result is None:
        return None
    if type(result).__name__ == "bool" or not isinstance(result, SupportsFloat):  # numpy has its own bool
        return bool(result)
    return None if math.isnan(score := float(result)) else score
