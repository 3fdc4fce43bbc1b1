"""What the transports need from the SDK, which they otherwise know nothing of."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from reasoning_guard.apis.base import Api
from reasoning_guard.apis.wire import Json
from reasoning_guard.budgets.scopes import Scopes
from reasoning_guard.call.deadline import CallOptions
from reasoning_guard.call.failures import RequestFailure, SdkRetry
from reasoning_guard.conversations.conversation import Conversation
from reasoning_guard.effects import Send
from reasoning_guard.reports import CallReport
lazy from reasoning_guard.transports.collector import StreamCollector


class Response(Protocol):
    """A successful HTTP response."""

    headers: Mapping[str, str]
    elapsed_s: float

    def read_json(self) -> Json: ...

    def replace_json(self, data: Json) -> None: ...

    def parse_model(self) -> Any:
        """Return the SDK's model of the response. For `parse`, it raises what `parse` would."""

    def get_structured_output(self) -> Any: ...

    def build_result(self, report: CallReport | None) -> Any:
        """Return what the SDK alone would have returned."""

    def build_stream(self, transport: Any) -> Any:
        """As `build_result`, with the stream's bytes passing through a `StreamTransport`."""


class Sender(Protocol):
    """One call of the SDK, which can be sent any number of times."""

    api: Api
    body: Json
    options: CallOptions
    scopes: Scopes
    parses_output: bool
    account: int
    """Equal for calls with the same credentials, which it does not reveal."""
    conversation: Conversation | None

    @property
    def connections(self) -> object: ...

    @property
    def max_connections(self) -> int: ...

    def prepare_request(
        self,
        body: Json,
        decide_retry: Callable[[RequestFailure], SdkRetry] | None = None,
        timeout_s: float | None = None,
        max_retries: int | None = None,
        collector: StreamCollector | None = None,
    ) -> Send:
        """Return an effect. Its result is a list of failures, and a `Response` or else `None`.

        With a `collector`, `body` asks for a stream, and the `Response` holds what the collector made of it.
        """

    def start_sampling(self) -> None:
        """The same body is about to be sent several times."""

    def close_samples(self) -> None:
        """Interrupt the requests that threads are waiting on. Each fails with a connection error."""

    def copy_with_body(self, body: Json) -> Sender: ...

    def copy_for_shadow(self, body: Json) -> Sender:
        """Return a sender of a copy of `body` that is in no scope, is not streamed and never waits."""

    def build_unsupported_error(self, message: str, param: str) -> Exception: ...

    def build_status_error(self, status: int, body: Json) -> Exception: ...

    def build_connection_error(self, message: str) -> Exception: ...

    def build_truncated_error(self, message: str, data: Json, *, sdk_error: BaseException | None) -> Exception:
        """It is also of the type that the SDK would have raised."""
