"""A continuation is joined to the cut reply, and a new reply is not."""

import pytest

from reasoning_guard.apis import CHAT
from reasoning_guard.apis.continuation import ContinuationPrefix, OutputMerger, PartialOutput
from reasoning_guard.apis.dialect import get_common_dialect

WRITTEN = PartialOutput("Let me see.", "The answer")


def usage(into, out, **own):
    return {"prompt_tokens": into, "completion_tokens": out, "total_tokens": into + out, **own}


def passed(written, pieces):
    """The text that a stream's caller gets after the cut."""
    merger = OutputMerger(ContinuationPrefix(written, written, {}))
    return "".join(new.text for new in map(merger.merge_piece, pieces) if not merger.has_diverged)


@pytest.mark.parametrize(
    ("earlier", "later", "whole"),
    [
        ({"cost": 0.25}, {"cost": 0.5}, {"cost": 0.75}),
        (
            {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 10}},
            {"cost": 2, "is_byok": True, "cost_details": {"upstream_inference_cost": 20}},
            {"cost": 3, "is_byok": True, "cost_details": {"upstream_inference_cost": 30}},
        ),
        ({"cost": 0.25}, {}, {"cost": None}),
    ],
)
def test_a_joined_reply_states_the_cost_of_both_attempts(earlier, later, whole):
    prefix, dialect = ContinuationPrefix(WRITTEN, WRITTEN, usage(10, 20, **earlier)), get_common_dialect()
    response = {"choices": [{"message": {"content": " is 42."}}], "usage": usage(30, 5, **later)}
    joined = CHAT.join_continuation(response, prefix, dialect)
    assert joined["usage"] == usage(10, 25, **whole)


@pytest.mark.parametrize(("opening", "leaked"), [(["<", "think", ">"], "<"), (["\n", "<think>"], "\n")])
def test_a_new_reply_is_stopped_when_its_marker_comes_in_pieces(opening, leaked):
    pieces = [PartialOutput(text=text) for text in (*opening, "Hm.", "</think>", "The answer", " is 42.")]
    assert passed(PartialOutput(text="<think>Let me see.</think>The answer"), pieces) == leaked


def test_a_new_reply_is_stopped_when_it_thinks_the_same_and_starts_its_text_again():
    pieces = [
        PartialOutput(thinking=WRITTEN.thinking),
        *(PartialOutput(text=text) for text in ("The an", "swer", " is 42.")),
    ]
    assert passed(WRITTEN, pieces) == ""
