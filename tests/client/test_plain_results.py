"""What a call returns or raises is plain data."""

import copy
import pickle
import threading

import openai
import pydantic
import pytest

from reasoning_guard import GuardError, NoAnswerError, report
from reasoning_guard.testing import Refusal, Turn
from tests.rig import APIS, Rig, text_of

ENDLESS = Turn(thinking=10**7)
HI = [{"role": "user", "content": "Hi"}]
copies = pytest.mark.parametrize("copied", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy, copy.copy])


class Order(pydantic.BaseModel):
    sku: str


ERRORS = {
    "blank": lambda: Rig(ENDLESS).ask(cap=100),
    "blank stream": lambda: list(Rig(ENDLESS).ask("chat", cap=100, stream=True)),
    "chat parse": lambda: Rig(ENDLESS).ask("chat", method="parse", response_format=Order),
    "half json": lambda: Rig(Turn(text='{"sku":"A1"}', thinking=95, visible_tokens=10), max_cap=100).ask(
        method="parse", text_format=Order
    ),
    "spent cap": lambda: Rig(Turn(error=Refusal.cap_spent())).ask("chat", cap=1),
    "unsupported": lambda: Rig().ask(temperature=0.2),
    "budget": lambda: Rig(budget={"usd": 0, "per": "day"}).ask(),
    "policy": lambda: Rig(efort="low"),
    "no answer": lambda: Rig(Turn(error=Refusal(401, "No."))).client.vote(model="r-old", input="Hi"),
}


@copies
@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_can_be_copied_and_takes_no_key_with_it(kind, copied):
    with pytest.raises(GuardError) as caught:
        ERRORS[kind]()
    error, twin = caught.value, copied(caught.value)
    assert (type(twin), str(twin), vars(twin).keys()) == (type(error), str(error), vars(error).keys())
    assert kind == "policy" or report(twin) == report(error)
    assert b"Bearer" not in pickle.dumps(error)


@copies
@pytest.mark.parametrize(
    "request_", [{"input": "Hi", "text_format": Order}, {"messages": HI, "response_format": Order}]
)
def test_a_selection_can_be_copied_with_its_responses_and_errors(request_, copied):
    rig = Rig([Turn(error=Refusal(422, "No.")), Turn(text='{"sku": "A1"}')])
    result = rig.client.vote(model="r-old", concurrency=1, **request_)
    twin = copied(result)
    assert (twin.answer, twin.report, twin.winner in twin.samples) == (Order(sku="A1"), result.report, True)
    assert (text_of(twin.response), report(twin.response)) == ('{"sku": "A1"}', result.report)
    assert (type(twin.samples[0].error), twin.samples[0].error.status_code) == (openai.UnprocessableEntityError, 422)


def test_a_verifiers_error_that_cannot_be_pickled_keeps_its_name_and_text():
    def verifier(sample):
        error = KeyError("sku")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(NoAnswerError) as caught:
        Rig().client.best_of(model="r-old", input="Hi", n=1, verifier=verifier)
    assert str(pickle.loads(pickle.dumps(caught.value)).selection.samples[0].error) == "KeyError: 'sku'"


@pytest.mark.parametrize("api", APIS)
def test_reading_a_selection_changes_nothing(api):
    result = Rig().client.vote(model="r-old", n=5, rule="fixed", **{"input" if api == "responses" else "messages": HI})
    winner = result.response
    assert [report(sample.response) for sample in result.samples] == [sample.report for sample in result.samples]
    assert (report(winner), result.response is winner) == (result.report, True)
