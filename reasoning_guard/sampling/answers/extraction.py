"""Guesses the final answer of worked mathematics. A vote uses it only if the caller passes it as `extract`.

Only fixed-width patterns see the whole response. The rest works on windows of bounded size, so the time is linear.
"""

import re

from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.sampling.answers.markers import (
    MAX_BARE_CHARS,
    find_box,
    find_last_matches,
    find_tag,
    normalize_box,
)
from reasoning_guard.sampling.answers.notation import strip_delimiters
from reasoning_guard.sampling.answers.values import find_choice, find_last_value, is_bare

_WINDOW = 1000

_PHRASE = re.compile(
    r"(?:answer|correct (?:option|choice))[* ]{0,4}"
    r"(?:(?P<heading>:|=|\r?\n)|"
    r"(?:to (?:the|this|your) \w{1,12} )?(?:is|(?:should|must|would) be)\b[* ]{0,4}:?)",
    re.IGNORECASE,
)
_HEADING_START = re.compile(r"(?:^|[\n.!#*] ?|final |correct |the |my )$", re.IGNORECASE)
_OTHER_ANSWER = re.compile(r"\b(?:this|that|wrong|incorrect|(?:an?|one|another)(?: (?!the )[a-z]+){0,2}) $", re.I)
_ADVERBS = re.compile(r"(?:(?:therefore|thus|then|simply|just|indeed|clearly|exactly|approximately|about),? )+")
_REMARK = re.compile(r"[a-z]{2,} .+|(?:in)?correct|right|wrong|valid|unclear|unknown|below|above|final|complicated")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b(?:Dr|Mr|Ms|Mt|St))[.!](?:\s|$)|\n")
_EXPLANATION = re.compile(
    r",? (?:because|since|which)\b|(?<=[\d$}]),? (?:as|so|given|with)\b| \((?=[a-z ]{4})|"
    r" [-—] (?=[A-Za-z]{2})|—|, (?=[a-z]+ [a-z]+ )"
)
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_CLOSING_CHOICE = re.compile(r"\b(?:[Oo]ption \(?|[Cc]hoice \(?|is \(|is (?=[A-H]))([A-J])\)?(?: is correct)?\.?$")
_HASHES = re.compile(r"(?:^|\n)#### ?(-?\$?[\d.,/]+)$")
_CODE = re.compile(r"^(?:```|(?:def|class|function|import) \w|[ \t]{1,16}return\b)", re.MULTILINE)


def find_answer(text: str) -> str | None:
    """Return the marked or stated answer or, failing that, the value that the response ends on."""
    text = strip_thinking(text)
    return find_stated_answer(text) or _find_closing_value(text)


def find_stated_answer(text: str) -> str | None:
    """Unlike a vote, it reduces `(B) Paris` to `B`, and drops an explanation that follows the value."""
    if tag := find_tag(text):
        box = find_box(tag.text)
        return _parse_box(box.text) if box else _parse_short_answer(tag.text) or tag.text
    if box := find_box(text):
        return _find_phrase(text[box.start :], is_correction=True) or _parse_box(box.text)
    prose = text.rpartition("```")[2]
    if not _CODE.search(prose[-_WINDOW:]) and (stated := _find_phrase(prose)):
        return stated
    hashes = _HASHES.search(text[-_WINDOW:])
    return strip_delimiters(hashes[1]) if hashes else _parse_short_answer(text)


def _find_phrase(text: str, *, is_correction: bool = False) -> str | None:
    """Return the value after `the answer is` or an `Answer` heading. Only a `final answer` corrects a box."""
    for phrase in find_last_matches(_PHRASE, text, b"answer", b"correct "):
        before = text[max(phrase.start() - 30, 0) : phrase.start()]
        is_own = not _OTHER_ANSWER.search(before) and (not phrase["heading"] or _HEADING_START.search(before))
        if is_own and (not is_correction or before.lower().endswith("final ")):
            value = _parse_leading_value(text[phrase.end() : phrase.end() + _WINDOW])
            if value and (phrase["heading"] or not _REMARK.fullmatch(value)):
                return value
    return None


def _parse_box(content: str) -> str:
    plain = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}\\?", r"\1 ", content)
    return find_choice(" ".join(plain.split())) or normalize_box(content)


def _parse_leading_value(text: str) -> str | None:
    text = re.sub(r"(?<!\d)\*\*|\*\*(?!\d)", "", text).lstrip("*: \t\r\n")
    if display := _DISPLAY.match(text):
        return strip_delimiters(display[0]) or None
    if adverbs := _ADVERBS.match(text):
        text = text[adverbs.end() :]
    if choice := find_choice(text):
        return choice
    if re.match(r"[A-J]\.\s+(?![a-z]|[A-Z]\.)", text):  # a letter and a full stop, not an initial
        return text[0]
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0]
    is_contradicted = re.search(r"\b(?:but|however|yet)\b", sentence, re.IGNORECASE)
    return None if is_contradicted else _parse_short_answer(_EXPLANATION.split(sentence, maxsplit=1)[0])


def _parse_short_answer(text: str) -> str | None:
    if len(text) > MAX_BARE_CHARS or "\n" in (value := strip_delimiters(text)):
        return None
    if value.lower() in ("yes!", "no!"):
        return value[:-1]
    return find_choice(value.replace("**", "")) or (value if is_bare(value) else None)


def _find_closing_value(text: str) -> str | None:
    """Return a choice on the last or the first line, or else the last number. Code has none."""
    tail = text if len(text) <= _WINDOW else re.sub(r"^\S*", "", text[-_WINDOW:])
    lines = tail.splitlines()
    if not lines or _CODE.search(tail):
        return None
    for line in (lines[-1], text[:_WINDOW].splitlines()[0]):
        if letter := re.fullmatch(r"\(?([A-J])\)?", strip_delimiters(line)):
            return letter[1]
    if named := _CLOSING_CHOICE.search(lines[-1].replace("**", "")):
        return named[1]
    return find_last_value(tail)
