import json
import tracemalloc
from pathlib import Path
from random import Random

import pytest

from reasoning_guard.apis import repetition
from reasoning_guard.apis.repetition import LoopDetector, find_trailing_loop

both_channels = pytest.mark.parametrize("is_visible", [False, True])


def generate_text(length, alphabet="abcdefghijklmnopqrstuvwxyz    ", seed=0):
    return "".join(Random(seed).choices(alphabet, k=length)).strip().ljust(length, "x")


def detect_loop(text, is_visible=False, batch_size=250):
    """Return the characters read until the first loop, and that loop."""
    detector = LoopDetector(is_visible=is_visible)
    for start in range(0, len(text), batch_size):
        if loop := detector.feed_text(text[start : start + batch_size]):
            return min(start + batch_size, len(text)), loop
    return len(text), None


PREAMBLE = generate_text(3_011, seed=1) + "#"
SOURCE_CODE = "".join(path.read_text() for path in sorted(Path(repetition.__file__).parent.glob("*.py")))
STRUCTURED_TEXTS = {
    "code": SOURCE_CODE,
    "table": "".join(f"| {n} | {n * n} | {n**3 % 97} | in stock |\n" for n in range(3_000)),
    "csv": "".join(f"{Random(n).randrange(1000, 9999)},{Random(-n - 1).randrange(10, 99)},ok\n" for n in range(5_000)),
    "search": "".join(f"Try n = {n}: its square is {n * n}, which is no palindrome.\n" for n in range(1_000)),
    "digits": generate_text(30_000, "0123456789"),
    "chinese": generate_text(30_000, [chr(0x4E00 + index) for index in range(500)]),
}
COUNTING_TEXTS = {
    "steps": "".join(f"Step {n}... " for n in range(1, 5_000)),
    "list": "".join(f"{n}. Check the previous result again.\n" for n in range(1, 3_000)),
    "json": json.dumps([{"id": n, "status": "pending", "tags": []} for n in range(3_000)], indent=2),
}


@pytest.mark.parametrize("unit", ["!", "ab", "Wait, let me check again. ", "让我再想想。", "\ud83d?"])
def test_a_short_phrase_in_reasoning_is_stopped_within_6000_characters(unit):
    end, loop = detect_loop(PREAMBLE + unit * 10_000)
    assert end - len(PREAMBLE) < 6_000
    assert end - loop.length == len(PREAMBLE) + len(unit)
    assert sorted(loop.unit) == sorted(unit)


@both_channels
@pytest.mark.parametrize("period", [7, 130, 900, 5_000, 12_000])
def test_a_loop_starts_after_its_first_copy(period, is_visible):
    unit = generate_text(period)
    end, loop = detect_loop(PREAMBLE + unit * (100_000 // period), is_visible)
    assert (end - loop.length, loop.unit) == (len(PREAMBLE) + period, unit[:200])


@pytest.mark.parametrize("batch_size", [1, 7, 1_000, 100_000])
def test_the_batch_size_does_not_change_the_loop(batch_size):
    text = PREAMBLE + "Is that right? " * 1_000
    expected_end, expected_loop = detect_loop(text)
    end, loop = detect_loop(text, batch_size=batch_size)
    assert expected_end <= end < expected_end + batch_size
    assert (end - loop.length, loop.unit) == (expected_end - expected_loop.length, expected_loop.unit)


def test_the_unit_starts_at_a_word_so_that_it_can_be_found_in_the_prompt():
    _, loop = detect_loop("Here they are.\n" + "I will not talk in class.\n" * 5_000, is_visible=True)
    assert loop.unit == "I will not talk in class.\n"


def test_phrases_in_a_random_order_are_a_loop_only_in_reasoning():
    text = generate_text(5_000, ["Now check the first case again.\n", "The second case is already done.\n"])
    assert detect_loop(text)[0] < 15_000
    assert detect_loop(text, is_visible=True)[1] is None


@pytest.mark.parametrize("name", COUNTING_TEXTS)
def test_counting_is_a_loop_only_in_reasoning(name):
    text = COUNTING_TEXTS[name]
    assert detect_loop(text)[0] < 15_000
    assert detect_loop(text, is_visible=True)[1] is None
    assert find_trailing_loop(text[:4_000], is_visible=False)
    assert find_trailing_loop(text[:4_000], is_visible=True) is None


@both_channels
@pytest.mark.parametrize("name", STRUCTURED_TEXTS)
def test_structured_text_is_no_loop(name, is_visible):
    text = STRUCTURED_TEXTS[name]
    assert detect_loop(text, is_visible)[1] is None
    for length in (0, 100, 500, 2_000, 8_000, 30_000):
        assert find_trailing_loop(text[:length], is_visible=is_visible) is None


@pytest.mark.parametrize(
    "text",
    [
        "I will not talk in class, and I will hand in all of my homework on time from now on.\n" * 500,
        json.dumps([[0.0] * 100] * 100),
        json.dumps([0.0] * 4_096),
        json.dumps([[int(row == column) for column in range(100)] for row in range(100)]),
    ],
    ids=["lines", "zero matrix", "zero vector", "identity matrix"],
)
def test_visible_repetition_of_an_ordinary_size_is_not_stopped(text):
    assert detect_loop(text, is_visible=True)[1] is None


def test_three_drafts_of_a_long_passage_are_no_loop():
    assert detect_loop(SOURCE_CODE[:12_000] * 3)[1] is None


def test_brief_loops_do_not_add_up():
    text = "".join("Check again. " * 250 + generate_text(2_000, seed=seed) for seed in range(20))
    assert detect_loop(text)[1] is None
    assert find_trailing_loop(text, is_visible=False) is None


@both_channels
def test_mixed_whitespace_is_a_loop(is_visible):
    text = '{"name":' + "".join(Random(0).choices(" \t\r\n", k=10_000))
    end, loop = detect_loop(text, is_visible)
    assert (end, loop.length, loop.unit.isspace()) == (2_250, 2_242, True)
    assert find_trailing_loop(text[:600], is_visible=is_visible).length == 592
    assert find_trailing_loop(PREAMBLE + text[:400], is_visible=is_visible) is None
    assert detect_loop("".join(text[:1_500] + str(n) for n in range(3)), is_visible)[1] is None


@both_channels
@pytest.mark.parametrize("length", [600, 2_000, 8_000, 200_000])
@pytest.mark.parametrize(
    "unit", ["0", "让我再想想。", "So the answer could be 51, but let me verify that once more.\n"]
)
def test_a_truncated_text_that_is_mostly_a_loop_is_flagged(unit, length, is_visible):
    preamble = PREAMBLE[-length // 4 :]
    loop = find_trailing_loop((preamble + unit * length)[:length], is_visible=is_visible)
    assert (length - loop.length, loop.unit) == (len(preamble) + len(unit), unit)


@both_channels
def test_a_truncated_text_that_ends_in_brief_repetition_is_not_flagged(is_visible):
    assert find_trailing_loop(PREAMBLE + "-" * 400, is_visible=is_visible) is None


def test_memory_does_not_grow_with_the_text():
    text = generate_text(1_000_000)
    tracemalloc.start()
    try:
        assert detect_loop(text)[1] is None
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()
