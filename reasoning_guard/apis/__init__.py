"""The only code that knows how Responses and Chat Completions differ. It reads and writes plain JSON."""

from reasoning_guard.apis.base import Api, StreamParser
from reasoning_guard.apis.chat import CHAT
from reasoning_guard.apis.chat_state import ChatStateAdapter
from reasoning_guard.apis.dialect import Dialect
from reasoning_guard.apis.responses import RESPONSES
from reasoning_guard.apis.responses_state import ResponsesStateAdapter
from reasoning_guard.apis.state import StateAdapter
from reasoning_guard.apis.wire import Json
from reasoning_guard.reports import ApiName
lazy from reasoning_guard.apis.chat_assembler import ChatAssembler
lazy from reasoning_guard.apis.chat_stream import ChatStreamParser
lazy from reasoning_guard.apis.responses_stream import ResponsesStreamParser

__all__ = [
    "APIS",
    "CHAT",
    "RESPONSES",
    "STATE_ADAPTERS",
    "create_response_assembler",
    "create_stream_parser",
    "detect_api",
]

APIS: dict[ApiName, Api] = {"responses": RESPONSES, "chat": CHAT}
STATE_ADAPTERS: dict[ApiName, StateAdapter] = {"responses": ResponsesStateAdapter(), "chat": ChatStateAdapter()}


def detect_api(body: Json) -> Api:
    """Return the API that a request is written for, when no URL says."""
    return CHAT if "messages" in body else RESPONSES


def create_response_assembler(api: Api, body: Json, dialect: Dialect) -> StreamParser:
    """Return a parser that is given every event, and whose `build_response` has all of the output."""
    parser_class = ChatAssembler if api is CHAT else ResponsesStreamParser
    return parser_class(body, dialect, may_be_spliced=False)


def create_stream_parser(api: Api, body: Json, dialect: Dialect, *, may_be_spliced: bool) -> StreamParser:
    parser_class = ChatStreamParser if api is CHAT else ResponsesStreamParser
    return parser_class(body, dialect, may_be_spliced=may_be_spliced)
