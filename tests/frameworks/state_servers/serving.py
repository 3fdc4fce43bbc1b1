"""The table of mocks, and an HTTP server for each."""

import json
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from tests.frameworks.state_servers import chat
from tests.frameworks.state_servers.conversation import RequestError, list_turns
from tests.frameworks.state_servers.responses import ResponsesServer

_GROQ_ERROR = (
    "'messages.{index}' : for 'role:assistant' the following must be satisfied"
    "[('messages.{index}' : property 'reasoning_content' is unsupported)]"
)
_LEGACY_DEEPSEEK_ERROR = "The reasoning_content is an intermediate result and cannot be included in the input messages."

SERVERS = {
    "openai-responses": ResponsesServer("gpt-5.6-sol"),
    "openai-chat": chat.ChatServer("gpt-5-mini", reads_all_turns=True),
    "azure": ResponsesServer("gpt-5.6-sol", invalid_content_code=None),
    "azure-failover": ResponsesServer("gpt-5.6-sol", invalid_content_code=None, fails_over=True),
    "deepseek": chat.DeepSeek("deepseek-v4-pro", reads_all_turns=True),
    "deepseek-legacy": chat.RejectingServer("deepseek-reasoner", error=_LEGACY_DEEPSEEK_ERROR),
    "gemini": chat.Gemini("gemini-3.8-flash"),
    "openrouter": chat.OpenRouter("anthropic/claude-sonnet-5"),
    "openrouter-strict": chat.OpenRouter("anthropic/claude-sonnet-5", rejects_missing_state=True),
    "kimi-k2.5": chat.Kimi("kimi-k2.5"),
    "kimi-k3": chat.Kimi("kimi-k3", reads_all_turns=True),
    "glm": chat.TextServer("glm-5.2", True, {"thinking": {"type": "enabled", "clear_thinking": False}}),
    "minimax": chat.ThinkTagServer("MiniMax-M2", reads_all_turns=True),
    "minimax-split": chat.DetailsServer("MiniMax-M2", True, {"reasoning_split": True}),
    "vllm": chat.TextServer("Qwen/Qwen3.8-27B", reads_all_turns=True, field="reasoning"),
    "llama.cpp": chat.TextServer("gpt-oss-20b"),
    "groq": chat.RejectingServer("openai/gpt-oss-120b", field="reasoning", error=_GROQ_ERROR),
}


@dataclass
class ConversationLog:
    answered_turns: list[int] = field(default_factory=list)
    lost_turns: set[int] = field(default_factory=set)
    """The turns whose state was missing, altered or a placeholder in a request that was answered."""
    errors: list[object] = field(default_factory=list)


@contextmanager
def serve(mock):
    """Yield the base URL, and a log for each conversation by its first question."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mock, server.logs = mock, defaultdict(ConversationLog)
        thread = Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", server.logs
        finally:
            server.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        mock, body = self.server.mock, json.loads(self.rfile.read(int(self.headers["content-length"])))
        earlier_turns, turn = list_turns(body)
        log = self.server.logs[turn.question]
        try:
            log.lost_turns.update(mock.find_lost_turns(body, earlier_turns, turn))
        except RequestError as error:
            log.errors.append(error.body)
            return self._write_response(error.status, "application/json", json.dumps(error.body))
        log.answered_turns.append(turn.index)
        if not body.get("stream"):
            return self._write_response(200, "application/json", json.dumps(mock.build_response(turn)))
        events = [*map(json.dumps, mock.build_events(turn, body)), *["[DONE]"] * (mock.api == "chat")]
        return self._write_response(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))

    def _write_response(self, status, content_type, text):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(content := text.encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
