import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reasoning_guard.sampling.answers import find_answer, is_marked_or_bare, marked_answer

MARKED_OR_BARE = [
    (r"So $x = \boxed{\frac{1}{2}}$, in 3 steps.", r"\frac{1}{2}"),
    (r"First \boxed{3}. No, that is wrong: \boxed{4}", "4"),
    (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
    (r"The roots are $\boxed{1}$ and $\boxed{2}$.", "1, 2"),
    (r"\boxed{\textbf{(C)}\ 12}", "C"),
    (r"\boxed{7}, which goes in \boxed{}", "7"),
    (r"\boxed{7}. This answer is consistent with 9 cases.", "7"),
    ("\\boxed{7}\nI slipped. Final answer: 8", "8"),
    ("Of 5 options: <ANSWER>3</ANSWER>", "3"),
    ("<answer>4</answer", "4"),
    (r"<answer>It is \boxed{4}</answer>", "4"),
    ("<answer>It is the one\non the left</answer>", "It is the one\non the left"),
    ("The answer is $1,250.00.", "$1,250.00"),
    ("The answer is red.", "red"),
    ("The answer is E. coli.", "E. coli"),
    ("The answer is (B) Paris.", "B"),
    ("The answer is (A) and (C).", "(A) and (C)"),
    ("Answer: C\nExplanation: 2 is even", "C"),
    (r"So it is \boxed{025}.", "25"),
    ("Final Answer: The final answer is 7. I hope it is correct.", "7"),
    ("3 + 4 is the total.\n#### 7", "7"),
    ("<think>The answer is 5.</think>6", "6"),
    ("**B**", "B"),
    ("B) Paris", "B"),
    ("1,250.", "1,250"),
    ("Yes!", "Yes"),
    ("not spam", "not spam"),
    ("refund_request", "refund_request"),
    ("US", "US"),
    ("0", "0"),
]
UNMARKED = [
    ("The answer is -3, because 2 - 5 is negative.", "-3"),
    ("The answer is 42 (six times seven).", "42"),
    ("The answer is B. It has 2 sides.", "B"),
    ("The answer is:\n\n$$\nx^2+1\n$$", "x^2+1"),
    ("First I tried 6. The total is 14, all told, so done.", "14"),
    ("It is 5.", "5"),
    ("Order 5 shipped today", "5"),
    ("It costs $5 at first and then $1,250.50.", "$1,250.50"),
    ("The train will leave at 9:00.", "9:00"),
    ("That makes it 3 million in all.", "3 million"),
    ("We are left with 12 (after step 3).", "12"),
    ("There are **8 planets** as of 2006.", "8"),
    (r"So the height is $h = \frac{\sqrt{3}}{2}$.", r"\frac{\sqrt{3}}{2}"),
    ("The answer is not 5. It is 7.", "7"),
    ("Of these 4, the best is option C.", "C"),
    ("B\n\nIt has 2 sides of equal length.", "B"),
    ("Put it in <answer> tags. It is 4.", "4"),
]
NO_ANSWER = [
    "",
    " \n",
    "...",
    "Hello!",
    "See you soon",
    "Paris is lovely.",
    "I cannot help with that.",
    "Which one?",
    r"\boxed{}",
    "<answer> </answer>",
    "<think>The answer is 5",
]


@pytest.mark.parametrize(("text", "answer"), MARKED_OR_BARE)
def test_marked_and_bare_answers(text, answer):
    assert find_answer(text) == answer
    assert is_marked_or_bare(text)


@pytest.mark.parametrize(("text", "answer"), UNMARKED)
def test_find_answer_guesses_the_value_of_prose_that_is_not_marked(text, answer):
    assert find_answer(text) == answer
    assert not is_marked_or_bare(text)


@pytest.mark.parametrize("text", NO_ANSWER)
def test_text_with_no_answer_gives_none(text):
    assert find_answer(text) is None
    assert not is_marked_or_bare(text)


@pytest.mark.parametrize("unit", ["\\boxed{", "{", "<answer>", "answer is ", "1,", "$", "\\(", " ", "*"])
def test_an_answer_is_found_after_a_megabyte_of_noise(unit):
    assert find_answer(unit * (1_000_000 // len(unit)) + "\n<answer>17</answer>") == "17"


def test_a_marked_answer_is_found_before_a_long_explanation():
    assert find_answer("Answer: 17\n\n" + "Step 3 holds too. " * 10_000) == "17"


PIECES = [*"{}()$*\\\n .,:=1A", "\\boxed{", "<answer>", "</answer>", "Answer:", "answer is ", "\\[", "\\]"]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=20).map("".join))
def test_any_text_gives_an_answer_or_none(text):
    guessed, marked = find_answer(text), marked_answer(text)
    assert guessed is None or guessed.strip()
    assert marked is None or marked.strip()
    assert is_marked_or_bare(text) == (marked is not None)


@pytest.mark.parametrize("remark", ["I hope this answer is helpful.", "The answer is final.", "That answer is solid."])
def test_a_closing_remark_does_not_replace_the_answer(remark):
    assert find_answer(f"Answer: 12\n{remark}") == "12"


def test_find_answer_skips_a_remark_about_the_answer():
    assert find_answer("The answer is complicated.") is None


@pytest.mark.parametrize("prefix", ["", "İ" * 40 + "\n", "\ud83d 😀 An answer needs work.\r\n\n", "Done. "])
@pytest.mark.parametrize("marker", ["Answer: ", "**FiNaL aNsWeR:** ", "Answer\n"])
def test_a_marker_is_found_whatever_characters_precede_it(prefix, marker):
    assert marked_answer(f"{prefix}{marker}12") == find_answer(f"{prefix}{marker}12\n\nI also tried 7.") == "12"
