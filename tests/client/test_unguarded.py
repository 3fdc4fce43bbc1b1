"""What generates tokens and is not guarded says so."""

from contextlib import suppress

import openai
import pytest

from tests.rig import Rig

CALLS = {
    "completions": lambda client: client.completions.create(model="r-old", prompt="Hi"),
    "responses/compact": lambda client: client.responses.compact(model="r-old", input="Hi"),
    "images/generations": lambda client: client.images.generate(prompt="A cat"),
    "batches": lambda client: client.batches.create(
        input_file_id="file-1", endpoint="/v1/responses", completion_window="24h"
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("endpoint", CALLS)
def test_it_is_counted_each_time_and_logged_once(endpoint, caplog):
    rig = Rig()
    for _ in range(3):
        with suppress(openai.APIStatusError):
            CALLS[endpoint](rig.client)
    assert rig.metric("unguarded_calls_total", endpoint=endpoint) == 3
    assert sum(endpoint in entry.getMessage() for entry in caplog.records if "guard" in entry.name) == 1


def test_a_path_with_no_leading_slash_is_guarded():
    rig = Rig(max_effort="low")
    rig.client.post("responses", body={"model": "r-old", "input": "Hi"}, cast_to=object)
    assert (rig.model.requests[0].effort, len(rig.reports)) == ("low", 1)


def test_guarded_calls_and_those_that_generate_nothing_are_not():
    rig = Rig()
    rig.ask()
    rig.client.batches.list()
    rig.client.files.create(file=b"{}", purpose="batch")
    with suppress(openai.APIStatusError):
        rig.client.batches.cancel("batch_1")
    assert rig.metric("unguarded_calls_total") == 0
