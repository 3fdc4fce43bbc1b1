"""The types and protocols that both APIs share."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from reasoning_guard.apis.continuation import ContinuationPrefix, OutputMerger, PartialOutput
from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.usage import BilledUsage, UsageNames
from reasoning_guard.apis.wire import Json, as_object
from reasoning_guard.registry.host_facts import Continuation, Ending, Scalar
from reasoning_guard.reports import ApiName

Setting = tuple[str, bool | int | float | str | None]


class RequestKey(NamedTuple):
    """All that the guard's decisions depend on in a request. It holds no prompt, and most calls on a route share it."""

    model: str
    caps: tuple[tuple[str, int | None], ...] = ()
    """Each cap parameter that is set, the one that wins first."""
    effort: str | None = None
    is_policy_effort: bool = False
    updates: tuple[str, ...] = ()
    """The efforts that input items set, in order."""
    settings: tuple[Setting, ...] = ()
    """The parameters that some model refuses. A value that is not a number or a keyword is just `True`."""
    choices: int = 1
    streams: bool = False
    lacks_usage: bool = False
    """It is a stream that would not report its usage unless asked."""
    shows_summary: bool = False
    is_persistent: bool = False
    """Persistent reasoning takes no effort."""
    is_prewarm: bool = False
    """It only fills the prompt cache, and generates nothing."""
    in_background: bool = False
    completion_window: str | None = None
    names_tier: bool = False
    follows_tool_result: bool = False
    """Its last message is a tool's result."""
    is_prefilled: bool = False
    """Its last message is the start of the response."""
    controls: tuple[tuple[str, Scalar], ...] = ()
    """The servers' own reasoning controls that it sets, by path."""
    has_implied_cap: bool = False
    """It sets no cap, and `caps` holds the server's default."""
    requests_json: bool = False
    declines_storage: bool = False
    is_detached: bool = False
    """It is sent in a batch or on a socket, where the guard cannot stop its response."""
    repeat_hazard: str | None = None
    """Why it is not known to be safe to send twice. Retries, votes and shadows all respect this."""
    has_hosted_tools: bool = False

    @property
    def cap(self) -> int | None:
        return self.caps[0][1] if self.caps else None

    @property
    def own_cap(self) -> int | None:
        return None if self.has_implied_cap else self.cap

    @property
    def last_effort(self) -> str | None:
        return self.updates[-1] if self.updates else self.effort

    @property
    def sampling_obstacle(self) -> str | None:
        """Why a vote or a shadow cannot send it again, if it cannot."""
        is_single = self.choices == 1 and not self.is_prewarm
        return self.repeat_hazard or (None if is_single else "it does not ask for exactly one response")


class ResponseSummary(NamedTuple):
    data: Json
    ending: Ending
    reason: str | None = None
    """The server's own finish reason."""
    billed: BilledUsage = BilledUsage()
    choices: int = 1
    choices_at_limit: int = 1
    """Of a response that ran out of tokens, how many choices did."""
    is_empty: bool = False
    """It holds no text, call or other output, apart from any reasoning."""
    shows_thinking: bool = False
    has_calls: bool = False


class Content(NamedTuple):
    """What one choice of a response holds. Read only when it is needed."""

    text: str = ""
    thinking: str = ""
    has_reasoning: bool = False
    calls: Sequence[tuple[str, str]] = ()
    """The finished calls of the caller's tools: each name and its arguments."""
    has_partial_call: bool = False
    is_refusal: bool = False
    had_side_effects: bool = False
    last_arguments: str = ""
    """Of its last function call, finished or not."""

    @property
    def is_usable(self) -> bool:
        return not self.has_partial_call and bool(self.text.strip() or self.calls or self.is_refusal)

    @property
    def visible_chars(self) -> int:
        return len(self.text) + sum(len(arguments) for _, arguments in self.calls)


Shown = Literal["nothing", "thinking", "output"]
"""The most that a stream's events have carried. `output` is anything that a second attempt could not follow."""


class Deltas(NamedTuple):
    """The text that some events of a stream carry, still escaped as JSON."""

    thinking: bytes
    text: bytes
    arguments: bytes


class Splice(Protocol):
    """Makes a later attempt's events the rest of a stream that the caller has seen the start of."""

    merger: OutputMerger

    def rewrite_event(self, event: Json) -> list[Json]:
        """Return the events that the caller gets in its place."""


class StreamParser(Protocol):
    """Rebuilds a response from a stream while decoding as few of its events as it can."""

    event_filter: re.Pattern[bytes]
    """Matches the events that `parse_event` needs next, errors aside."""
    shown: Shown
    has_shown_thinking: bool
    has_visible_token: bool
    may_be_unusable: bool
    """The response is truncated or has failed, and only its closing events remain."""
    must_wait: bool
    """The last event closes something that another attempt may continue, or that the SDK may raise on."""
    is_finishing: bool
    """It has given its finish reason, and only its usage can follow."""
    has_usage: bool
    can_be_continued: bool
    """It has ended, its closing events have waited, and all that it has shown is thinking and text."""
    has_ended: bool
    repaired_event: Json | None
    """What the caller gets in place of the terminal event, if that is defective."""

    def parse_event(self, event: Json) -> bool:
        """Return whether it holds nothing but usage."""

    def record_done(self) -> None:
        """The stream has sent `[DONE]`."""

    def extract_deltas(self, lines: bytes) -> Deltas:
        """Read many events at once, without decoding them."""

    def build_closing_event(self, written: PartialOutput, *, is_finished: bool) -> Json:
        """Return the event with which the server would have finished, or else truncated, the response here."""

    def build_response(self) -> Json:
        """The response so far, in the shape of an unstreamed one."""

    def create_splice(self, earlier: Splice | None, prefix: ContinuationPrefix | None) -> Splice:
        """For the attempt after this one. `earlier` is what this one's events went through."""


class Api(Protocol):
    name: ApiName
    title: str
    other_api: str
    """The SDK resource to call for what this API refuses."""
    effort_param: str
    messages_param: str
    usage_names: UsageNames
    cap_names: tuple[str, ...]
    """The one that wins comes first."""
    may_hide_truncation: bool
    """Compatible servers call a response complete that the context window truncated."""
    loses_reasoning: bool
    """A model's reasoning does not last from one turn of a tool loop to the next."""
    has_reusable_ids: bool
    """A later request can name a response, or a part of it, by its id."""

    def describe_request(self, body: Json, *, streams: bool) -> RequestKey: ...

    def build_request(self, model: str, instructions: str, text: str) -> Json: ...

    def add_schema(self, body: Json, name: str, schema: Json) -> Json: ...

    def get_schema(self, body: Json) -> Json:
        """The JSON Schema of the requested output, or an empty object."""

    def offers_tools(self, body: Json) -> bool:
        """Whether the model may answer with a call of one of the caller's own tools."""

    def set_efforts(self, body: Json, effort: str | None, updates: tuple[str, ...]) -> Json:
        """The effort is written as a `PolicyEffort`."""

    def disable_storage(self, body: Json, *, is_openai: bool) -> Json:
        """The same request, of which the server is to keep nothing."""

    def add_stream_usage(self, body: Json) -> Json: ...

    def append_message(self, body: Json, text: str) -> Json: ...

    def remove_param(self, body: Json, param: str) -> Json: ...

    def get_messages(self, body: Json) -> list[Any]: ...

    def requests_json(self, body: Json) -> bool: ...

    def append_prefix(self, body: Json, written: PartialOutput, how: Continuation) -> Json:
        """The request that asks the model to continue from `written`."""

    def parse_response(self, data: Json, dialect: Dialect) -> ResponseSummary: ...

    def parse_contents(self, data: Json, dialect: Dialect) -> list[Content]: ...

    def parse_output(self, data: Json, dialect: Dialect) -> PartialOutput | None:
        """`None` if the response holds more than can be sent back. Calls of the caller's tools are generated again."""

    def replace_output(self, data: Json, output: PartialOutput, dialect: Dialect) -> Json:
        """For a response that `parse_output` can read."""

    def join_continuation(self, data: Json, prefix: ContinuationPrefix, dialect: Dialect) -> Json | None:
        """Return the whole response that `data` completes, or `None` if `data` is a new response."""


EVERY_EVENT = re.compile(b"")


def compile_string_pattern(name: str) -> re.Pattern[bytes]:
    """Matches each JSON member called `name` whose value is a string, and captures its contents."""
    key = re.escape(name).encode()
    return re.compile(rb'%b":(?<="%b":)\s*"([^"\\]*+(?:\\.[^"\\]*+)*+)"' % (key, key))


def normalize_setting(value: object) -> bool | int | float | None:
    return value if value is None or isinstance(value, int | float) else bool(value)


def read_caps(body: Json, names: tuple[str, ...]) -> tuple[tuple[str, int | None], ...]:
    """Some servers take -1 for no cap. Anything else that is not a count is theirs to refuse."""
    caps = []
    for name in names:
        if (cap := body.get(name)) is not None:
            is_count = isinstance(cap, (int, float)) and 1 <= cap < 1e18
            caps.append((name, int(cap) if is_count else None))
    return tuple(caps)


def is_prewarm(body: Json) -> bool:
    if "prompt_cache_options" in body and as_object(body["prompt_cache_options"]).get("prewarm"):
        return True
    return body.get("generate") is False
