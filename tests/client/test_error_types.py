"""The attributes and base classes by which frameworks classify the guard's errors."""

import pickle

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from reasoning_guard import BudgetExceededError, TruncatedError, report
from reasoning_guard.client.sdk.errors import build_truncated_error
from reasoning_guard.testing import Turn
from tests.client.test_plain_results import ENDLESS, ERRORS
from tests.rig import Rig


def catch_error(kind):
    with pytest.raises(openai.OpenAIError) as caught:
        ERRORS[kind]()
    return caught.value


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("kind", ["blank", "blank stream", "chat parse", "half json", "spent cap", "unsupported"])
def test_an_unusable_response_or_request_has_the_attributes_of_a_400(kind, is_pickled):
    error = pickle.loads(pickle.dumps(catch_error(kind))) if is_pickled else catch_error(kind)
    assert isinstance(error, openai.APIStatusError)
    assert isinstance(error, ValueError)
    assert (error.status_code, error.response.status_code, error.type) == (400, 400, "invalid_request_error")
    assert (error.request.method, error.response.request.method) == ("POST", "POST")
    assert "authorization" not in error.request.headers
    assert kind == "spent cap" or error.response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(("api", "expected_type"), [("responses", Response), ("chat", ChatCompletion)])
def test_the_truncated_response_serializes_without_the_http_attributes(api, expected_type):
    with pytest.raises(TruncatedError) as caught:
        Rig(ENDLESS).ask(api, cap=100)
    response = caught.value.response
    assert type(response) is expected_type
    assert {"headers", "status_code", "request"}.isdisjoint(response.model_dump())
    assert response == expected_type.construct(**response.to_dict())


def test_a_budget_refusal_is_a_400_that_no_handler_of_api_errors_or_invalid_values_catches():
    error = catch_error("budget")
    assert (type(error), error.status_code) == (BudgetExceededError, 400)
    assert not isinstance(error, openai.APIError | ValueError | RuntimeError)


def test_the_message_of_a_truncation_does_not_read_as_a_rate_limit():
    error = build_truncated_error("The cap is limited by the rate limit.", None, None)
    assert "rate limit" in str(error)
    assert error.message == error.body["message"] == "The cap is limited by the per-minute limit."


def test_a_truncation_in_an_api_key_function_is_not_taken_for_the_servers_response():
    def fetch_key():
        return Rig(ENDLESS).ask("chat", cap=100)

    rig = Rig(Turn())
    with pytest.raises(TruncatedError) as caught:
        rig.client.with_options(api_key=fetch_key).responses.create(model="r-old", input="Hi")
    assert rig.model.requests == []
    assert [attempt.error for attempt in report(caught.value).attempts] == ["TruncatedError"]
