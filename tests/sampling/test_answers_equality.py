"""The plain rules, which hold without the math extra."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from reasoning_guard.sampling.answers import group_answers, math_process, same_answer


@pytest.fixture(autouse=True)
def without_math_verify(monkeypatch):
    monkeypatch.setattr(math_process, "is_available", lambda: False)


class Ticket(BaseModel):
    team: str
    urgent: bool


@dataclass
class Point:
    x: int


SAME = [
    ("1,250", "$1250.00"),
    (r"10{,}000", "1e4"),
    ("-$5", "-5 dollars"),
    ("5 million", "5,000,000"),
    ("12,50", "12,5 €"),
    ("12,50", "12.5"),
    ("3,4", "4, 3"),
    ("seven", "7"),
    (r"\dfrac12", "0.5"),
    (r"2\frac{1}{2}", "5/2"),
    ("50%", "0.5"),
    ("50%", "50"),
    ("2/3", "0.667"),
    ("150 km", r"150 \text{ kilometers}"),
    (r"9\,\mathrm{cm}^{2}", "9 square centimetres"),
    (r"30^\circ", "30"),
    ("x = 5", "5"),
    ("(B)", "b"),
    (r"\text{Paris}", "paris."),
    ("{4,9}", "9, 4"),
    ("x = 1, y = 2", "(1, 2)"),
    (r"1 \pm \sqrt{2}", r"1-\sqrt2 \text{ or } 1+\sqrt2"),
    (r"0 < x \leq 1", "(0, 1]"),
    (r"x < 0 \text{ or } x \ge 2", r"(-\infty, 0) \cup [2, +\infty)"),
    ("5, 5 km", "5 kg, 5"),
    ({"a": 1, "b": [2.0]}, {"b": (2,), "a": 1}),
    (Ticket(team="billing", urgent=True), {"urgent": True, "team": "billing"}),
    (Point(1), Point(1)),
    (Decimal("0.1"), 0.1),
    (float("nan"), float("nan")),
    (np.array([1, 2]), [1, 2]),
    (b"x", b"x"),
]
DIFFERENT = [
    ("01234", "1234"),
    ("E11.9", "E11.90"),
    ("12,50", "50,12"),
    ("1/3^60", "1/3^61"),
    ("9:00", "3:00"),
    ("{4,9}", "{9}"),
    ("2:1", "4:2"),
    ("-5", "5"),
    ("0.0000001", "0.0000002"),
    ("12345678901234567890", "12345678901234567891"),
    ("1/3", "0.3"),
    ("3.14", "3.141"),
    ("1/0", "2/0"),
    ("5 km", "5 kg"),
    ("$5", "€5"),
    ("5 million", "5"),
    ("5 or more", "5"),
    ("2x", "2"),
    ("x = 1, y = 2", "x = 2, y = 1"),
    ("(1, 2)", "(2, 1)"),
    ("(1,250)", "1250"),
    ("(0, 1)", "(0, 1]"),
    ("1, 1, 2", "1, 2, 2"),
    ("x > 1 and x < 3", "x > 1 or x < 3"),
    ("Ann, Bob", "Bob, Ann"),
    ("C++", "C#"),
    ("9" * 5000, "9" * 5001),
    (True, 1),
    ({"a": [False]}, {"a": [0]}),
    ({"a": "1,250"}, {"a": "1250"}),
    ([1, 2], [2, 1]),
    ({}, []),
    ("1", 1),
    (10**5000, 10**5000 + 1),
]


@pytest.mark.parametrize(("a", "b"), SAME)
def test_equivalent_answers_are_equal(a, b):
    assert same_answer(a, b)
    assert same_answer(b, a)
    assert group_answers([a, b]) == [[0, 1]]


@pytest.mark.parametrize(("a", "b"), DIFFERENT, ids=range(len(DIFFERENT)))
def test_distinct_answers_differ(a, b):
    assert not same_answer(a, b)
    assert not same_answer(b, a)
    assert group_answers([a, b]) == [[0], [1]]


def test_spellings_of_one_number_form_one_group():
    assert group_answers(["$1,250.00", "7", "1250", "1,250.", "7"]) == [[0, 2, 3], [1, 4]]
    assert group_answers([]) == []


def find_partitions(answers, same=None):
    return {
        frozenset(frozenset(order[i] for i in group) for group in group_answers(order, same))
        for order in permutations(answers)
    }


def test_an_asymmetric_rule_must_hold_both_ways():
    assert find_partitions(["a", "ab", "b"], lambda a, b: a in b) == {frozenset(map(frozenset, [["a"], ["ab"], ["b"]]))}


def test_a_rule_that_is_not_transitive_does_not_chain():
    assert find_partitions([1, 2, 3, 4], lambda a, b: abs(a - b) <= 1) == {frozenset(map(frozenset, [[1, 2], [3, 4]]))}


def test_a_bare_number_joins_the_more_frequent_unit_only():
    assert find_partitions(["5 kg", "5", "5 km", "5 km"]) == {frozenset(map(frozenset, [["5", "5 km"], ["5 kg"]]))}


PIECES = [*"{}()[]$,.:=<>/^%-01x ", r"\frac", r"\pm", r"\le ", " or ", " km", r"\text{", r"\approx"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=5)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(TEXTS, TEXTS)
def test_equality_is_symmetric_on_any_text(a, b):
    assert same_answer(a, b) is same_answer(b, a)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 3), max_size=5), st.sets(st.tuples(st.integers(0, 3), st.integers(0, 3))))
def test_no_rule_makes_the_groups_depend_on_order(answers, unequal):
    assert len(find_partitions(answers, lambda a, b: (a, b) not in unequal)) == 1
