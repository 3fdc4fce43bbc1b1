"""Properties of every vote, over seeded values of many kinds, and how its work grows with the size of the JSON."""

import asyncio
import json
import sys
from collections import Counter, deque
from random import Random

import pytest

from reasoning_guard import NoAnswerError
from reasoning_guard.testing import Turn
from tests.rig import FUNCTION, Rig
from tests.sampling.fake_reader import build_reader_turn, is_reader_request
from tests.sampling.generators import (
    TEXT_GENERATORS,
    encode_canonically,
    generate_near_miss,
    generate_record,
    shuffle_keys,
)
from tests.sampling.helpers import CHAT_REQUEST, REQUEST, create_rig, run_vote, vote_on_all

FORMS = ["marked", "text", "json", "tool"]
VOTE_COUNTS = [(5,), (3, 2), (3, 2), (4, 1), (3, 1, 1), (4, 2, 1), (2, 2, 1), (2, 1, 1, 1)]
"""The samples of a value, and of each of its near misses."""


def generate_values(random, form, kind):
    value = TEXT_GENERATORS[kind](random)
    if form in ("json", "tool"):
        value = {"value": value} | random.choice([{}, generate_record(random)])
        value = {"ranking": random.sample(range(9), 3)} if kind == "list" else value
    first_count, *other_counts = random.choice(VOTE_COUNTS)
    values = [value] * first_count
    for count in other_counts:
        values += [generate_near_miss(random, value)] * count
    return random.sample(values, len(values))


def build_turn(random, form, value):
    """Equal values may differ in their marker, the text before it, and the order and encoding of keys."""
    if form == "marked":
        templates = ["<answer>{}</answer>"] if "\n" in value else ["<answer>{}</answer>", "Answer: {}"]
        return Turn(
            f"I checked {random.randint(2, 99)} sources.\n" + random.choice(templates).format(value), thinking=9
        )
    text = value if form == "text" else json.dumps(shuffle_keys(random, value), ensure_ascii=random.random() < 0.5)
    return Turn(tool_call=("read", text), thinking=9) if form == "tool" else Turn(text, thinking=9)


def find_violations(result, form, drawn_values):
    drawn = [encode_canonically(value) for value in drawn_values]
    leader, leader_count = Counter(drawn).most_common(1)[0]
    if result.winner is None:
        return [] if form == "text" and 2 * leader_count <= len(drawn) else ["only prose with no majority raises"]
    answer = encode_canonically(result.answer["arguments"] if form == "tool" else result.answer)
    properties = {
        "the answer is the winning sample's complete value": answer == drawn[result.samples.index(result.winner)],
        "a strict majority wins": 2 * leader_count <= len(drawn) or (answer == leader and not result.tied),
        "agreement is 1.0 if and only if nothing differs": (result.agreement == 1) == (leader_count == len(drawn)),
        "the tally counts equal values": sorted(result.tally.values()) == sorted(Counter(drawn).values()),
    }
    return [name for name, holds in properties.items() if not holds]


@pytest.mark.parametrize("options", [{"rule": "fixed"}, {}], ids=["fixed", "default"])
@pytest.mark.parametrize("form", FORMS)
def test_the_winner_is_a_sample_a_majority_wins_and_agreement_is_true(form, options):
    """The reader, where it is allowed, reports each text as it is."""
    random, turns = Random(f"{form} {options}"), deque()
    rig = Rig(lambda sent: build_reader_turn(sent, lambda text: text) if is_reader_request(sent) else turns.popleft())
    request = {**CHAT_REQUEST, "tools": [FUNCTION]} if form == "tool" else REQUEST
    for kind in [*TEXT_GENERATORS] * 3:
        values = generate_values(random, form, kind)
        turns.clear()
        turns.extend(build_turn(random, form, value) for value in values)
        try:
            result = run_vote(rig, **request, **options, n=len(values), reader=random.random() < 0.5)
        except NoAnswerError as error:
            result = error.selection
        assert find_violations(result, form, values[: len(result.samples)]) == [], (values, result)


def build_nested_json(depth, leaf, opener='{"a":', closer="}"):
    return opener * depth + leaf + closer * depth


def count_calls(coroutine):
    """Return its result, and its Python and C function calls. An async client runs on the profiled thread."""
    call_count = 0

    def record_event(frame, event, argument):
        nonlocal call_count
        call_count += event in ("call", "c_call")

    previous = sys.getprofile()
    sys.setprofile(record_event)
    try:
        result = asyncio.run(coroutine)
    finally:
        sys.setprofile(previous)
    return result, call_count


def count_vote_calls(texts):
    client = create_rig(*texts).async_client()
    result, call_count = count_calls(client.vote(**REQUEST, n=len(texts), rule="fixed", concurrency=1))
    assert result.answer == json.loads(texts[-1])
    return call_count


@pytest.mark.parametrize(
    ("build_text", "size"),
    [
        (lambda size, leaf: json.dumps({f"key{index}": leaf + index for index in range(size)}), 100),
        (lambda size, leaf: json.dumps({"rows": [{"id": index, "n": leaf} for index in range(size)]}), 50),
        (lambda size, leaf: build_nested_json(size, str(leaf), '{"x":1,"y":2,"a":'), 25),
        (lambda size, leaf: build_nested_json(size // 2, str(leaf), '{"x":1,"y":2,"a":[1,2,', "]}"), 24),
    ],
    ids=["keys", "items", "object_depth", "array_depth"],
)
def test_work_grows_linearly_with_size_and_depth(build_text, size):
    """The first vote imports modules. Linear growth gives a ratio of 4, and quadratic growth 16."""
    _, base, small, large = (
        count_vote_calls([build_text(scale, leaf) for leaf in (1, 2, 2)]) for scale in (2, 2, size, 4 * size)
    )
    assert 3 < (large - base) / (small - base) < 5


def test_json_of_100_levels_is_compared_to_its_last_level():
    result = vote_on_all(*[build_nested_json(100, leaf) for leaf in "122"])
    assert (result.winner.text, result.agreement) == (build_nested_json(100, "2"), 2 / 3)


@pytest.mark.parametrize("depth", [101, 190, 300])
@pytest.mark.parametrize("form", ["object", "array", "tool", "requested"])
def test_json_deeper_than_100_levels_is_a_failed_sample(form, depth):
    text = build_nested_json(depth, "1", *("[]" if form == "array" else ()))
    options = {"text": {"format": {"type": "json_object"}}, "input": "Write JSON."} if form == "requested" else {}
    sample = Turn(tool_call=("read", text), thinking=9) if form == "tool" else text
    is_unparsable_call = form == "tool" and depth > 200  # the call itself fails, as for any invalid arguments
    with pytest.raises(NoAnswerError, match="2 empty" if is_unparsable_call else "2 failed .*more than 100 levels"):
        vote_on_all(sample, sample, **options)


def test_a_sample_that_is_too_deep_does_not_end_the_vote():
    result = vote_on_all(build_nested_json(101, "1"), {"a": 1}, {"a": 1})
    assert (result.answer, result.agreement, result.samples[0].usable) == ({"a": 1}, 2 / 3, False)


@pytest.mark.parametrize("score", [0.5, False])
def test_best_of_work_grows_linearly_with_n(score):
    async def verify_sample(sample):
        return sample.text == "last" or score

    def count_calls_per_sample(n):
        client = create_rig(*map(str, range(n - 1)), "last").async_client()
        result, call_count = count_calls(client.best_of(**REQUEST, n=n, verifier=verify_sample, concurrency=1))
        assert (result.answer, len(result.samples)) == ("last", n)
        return call_count / n

    count_calls_per_sample(2)  # imports and caches
    assert count_calls_per_sample(250) < 1.5 * count_calls_per_sample(25)
