from contextlib import suppress

import openai
import pytest

from reasoning_guard.testing import Turn
from tests.rig import Rig

TOOL_TURN = [{"role": "user", "content": "Hi"}, {"role": "tool", "tool_call_id": "1", "content": "x"}]


@pytest.mark.parametrize(
    ("request_", "advice"),
    [
        ({"input": "x" * 10**5 + " Let's think step by step."}, "reasons by itself"),
        ({"instructions": "Think it through step-by-step."}, "reasons by itself"),
        ({"api": "chat", "messages": TOOL_TURN}, "loses the reasoning"),
        ({"effort": "high"}, "of the bill"),
    ],
)
def test_advice_is_logged_once_per_route_and_changes_nothing(request_, advice, caplog):
    rig = Rig(Turn(thinking=5000))
    for route in ["a"] * 40 + ["b"] * 20:
        rig.ask(client=rig.client.route(route), **request_)
    assert (caplog.text.count(advice), rig.last.changes) == (2, ())


def test_no_advice_where_none_is_due(caplog):
    rig = Rig(Turn(thinking=10, visible_tokens=500))
    for _ in range(20):
        rig.ask(model="r-old-chat", input="Think step by step.")
        rig.ask(effort="high", input="Give step-by-step instructions.")
    assert "advice" not in caplog.text


@pytest.mark.parametrize("text", ["x\nERROR forged", "x\x1b[2J", "x\r", "x\u2028y", "x\ud800"])
@pytest.mark.parametrize("where", ["model", "effort"])
def test_no_callers_text_reaches_the_log_raw(text, where, caplog):
    with suppress(openai.OpenAIError, UnicodeError):
        Rig(on_invalid="warn").ask(**{where: text})
    assert caplog.messages
    assert all(line.isprintable() for line in caplog.messages)
