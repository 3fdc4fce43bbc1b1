"""Parses an answer's text as a number, a label, an expression, or a collection of those."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from reasoning_guard.sampling.answers.notation import is_bracketed, normalize_notation, split_outside_brackets
from reasoning_guard.sampling.answers.units import SCALES, split_unit

MAX_FORM_CHARS = 1000  # Longer text is compared verbatim, which bounds every step here and the caches.
_MAX_DEPTH = 6
_MAX_ITEMS = 40


@dataclass(frozen=True, slots=True)
class Form:
    text: str
    key: str = ""  # Equal keys mean equal values.
    name: str = ""  # The `x` of `x = 3`.
    unit: str = ""
    value: Fraction | None = None
    is_symbolic: bool = False  # Comparing it needs math-verify.
    items: tuple[Form, ...] = ()
    brackets: str = ""  # `()`, `[)` and so on when the items are in order.


_COMMA = re.compile(",")
_SEPARATOR = re.compile(r"[,;]? (?:and|or) |[,;]|\\cup(?![a-z])")
_EQUALS = re.compile(r"=|\\approx")
_RELATION = re.compile(r"(<|>|\\le(?![a-z])|\\ge(?![a-z]))")
_VARIABLE = r"(?:[A-Za-z]|\\(?!pi|infty)[a-z]+)(?:_\w|_\{[^{}]*\})?"
_NAME = re.compile(
    rf"((?:\\angle )?(?:{_VARIABLE}|[A-Za-z][A-Za-z ]+)(?:\([\w, ]+\))?|\({_VARIABLE}(?:, ?{_VARIABLE})+\))"
    r" ?(?:=|\\approx|\\in(?![a-z])|(?<=[a-z]{3}): (?=[-\d\\])) ?(.+)"
)
_SET_BUILDER = re.compile(rf"\{{ ?{_VARIABLE} ?(?:\||\\mid|:)(.+)\}}")
_DOMAIN = re.compile(r",? for (?:all|every|any) (?:real )?[a-z](?: ?\\in ?\\mathbb\{\w\}\S*)?$")
_CHOICE = re.compile(r"(?:option |choice )?\(?([a-z]|\d+)\)?", re.IGNORECASE)
# A leading zero makes a code, such as a postcode, and not a number.
_DECIMAL = r"(?:(?!0\d)\d+(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(rf"([-+]?{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?:st|nd|rd|th| ({'|'.join(SCALES)}))?")
_FRACTION = re.compile(
    rf"([-+]?) ?(?:(\d+) ?(?=\\)|(\d+) )?"
    rf"(?:\\frac ?\{{(-?{_DECIMAL})\}} ?\{{(-?{_DECIMAL})\}}|({_DECIMAL}) ?/ ?({_DECIMAL}))"
)
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d+)(?=(?: ?[^\d\s,\\]+)?$)")
_RATIO = re.compile(r"(?!\d\d?:[0-5]\d$)(\d+) ?: ?([1-9]\d*)")
# Dates, times, ranges, versions and codes look like arithmetic, but 10-15 is not 20-25.
_CODE = re.compile(r"\d+(?: ?[-:.] ?\d+)+|\d+(?:/\d+){2,}|[\d ]+|[A-Z\d-]+|[A-Za-z\d-]*[A-Za-z]\d[A-Za-z\d.-]*|.*:.*")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{4,}|(?<![\\A-Za-z])[A-Za-z]{2,} [A-Za-z]{2,}|[^\x00-\x7f]")
_MATHEMATICAL = re.compile(r"[\d\\^=<>]|\w ?[+*] ?[\w(]|\b[a-z] ?[-/] ?[a-z]\b|^-[a-z]$|\) ?\(")
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBER_WORDS = {word: str(number) for number, word in enumerate(_SMALL_NUMBERS.split())}


@lru_cache(maxsize=2048)
def parse_form(text: str) -> Form:
    return _parse_text(normalize_notation(text) or text.strip(), 0)


@lru_cache(maxsize=2048)
def parse_decimal_comma(text: str) -> Form | None:
    """Parse `12,50` as 12.5. `parse_form` parses it as a list of two numbers."""
    with_point, found = _DECIMAL_COMMA.subn(r"\1.\2", normalize_notation(text))
    return _parse_text(with_point, 0) if found else None


def _parse_text(text: str, depth: int) -> Form:
    if depth > _MAX_DEPTH:
        return Form(text, key=text)
    text = _DOMAIN.sub("", text)
    if choice := _CHOICE.fullmatch(text):
        return _parse_scalar(choice[1])
    if builder := _SET_BUILDER.fullmatch(text):
        return _parse_text(builder[1].strip(), depth + 1)
    if listed := _parse_list(text, depth):
        return listed
    if named := _NAME.fullmatch(text):
        return replace(_parse_text(named[2], depth + 1), name=named[1].replace(" ", ""))
    sides = split_outside_brackets(text, _EQUALS)
    if len(sides) == 2 and r"\approx" in text:
        return _parse_text(sides[0], depth + 1)
    if len(sides) > 1 and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", text):
        return _parse_text(sides[-1], depth + 1)  # A worked sum, such as `1 + 2 = 3`.
    return _parse_brackets(text, depth) or _parse_interval(text, depth) or _parse_scalar(text)


def _parse_list(text: str, depth: int) -> Form | None:
    """Parse an unordered list of solutions. A list of words is not split, since it may be a ranking."""
    if not _MATHEMATICAL.search(text) or (" and " in text and _RELATION.search(text)):
        return None
    parts = split_outside_brackets(text, _SEPARATOR)
    if not all(parts) or len(parts) > _MAX_ITEMS:
        return None
    parts = [signed for part in parts for signed in _expand_plus_minus(part)]
    if len(parts) == 1:
        return None
    return Form(text, items=tuple(_parse_text(part, depth + 1) for part in parts))


def _expand_plus_minus(text: str) -> list[str]:
    if text.count(r"\pm") != 1:
        return [text]
    return [re.sub(r"\\pm ?", sign, text) for sign in "+-"]


def _parse_brackets(text: str, depth: int) -> Form | None:
    if not is_bracketed(text) or not (inner := text[1:-1].strip()):
        return None
    parts = split_outside_brackets(inner, _COMMA)
    if text[0] != "{" and len(parts) == 1:
        return None
    if ":" in inner or '"' in inner:
        return None  # JSON, where a string's case and a key's name matter.
    if len(parts) == 1:
        return _parse_text(inner, depth + 1)
    items = tuple(_parse_text(part, depth + 1) for part in parts)
    if text[0] == "{":
        return Form(text, items=items) if len(items) <= _MAX_ITEMS else None
    return Form(text, items=items, brackets=text[0] + text[-1])


def _parse_interval(text: str, depth: int) -> Form | None:
    """Parse `0 < x \\le 1` as `x` in `(0, 1]`."""
    parts = [part.strip() for part in _RELATION.split(text)]
    terms, relations = parts[::2], parts[1::2]
    if len(relations) not in (1, 2):
        return None
    if set(relations) <= {">", r"\ge"}:
        terms, relations = terms[::-1], relations[::-1]
    elif not set(relations) <= {"<", r"\le"}:
        return None
    variables = [bool(re.fullmatch(_VARIABLE, term)) for term in terms]
    if variables == [True, False]:
        terms, relations = [r"-\infty", *terms], ["<", *relations]
    elif variables == [False, True]:
        terms, relations = [*terms, r"\infty"], [*relations, "<"]
    elif variables != [False, True, False]:
        return None
    brackets = ("(" if relations[0] in "<>" else "[") + (")" if relations[1] in "<>" else "]")
    ends = (_parse_text(terms[0], depth + 1), _parse_text(terms[2], depth + 1))
    return Form(text, name=terms[1], items=ends, brackets=brackets)


def _parse_scalar(text: str) -> Form:
    amount, unit = split_unit(_NUMBER_WORDS.get(text.lower(), text))
    if (value := _parse_number(amount)) is not None:
        return Form(amount, key=amount, unit=unit, value=value)
    if ratio := _RATIO.fullmatch(text):
        # With its own terms as the unit, 2:1 equals 2 and yet differs from the score 4:2.
        terms = f"{ratio[1]}:{ratio[2]}"
        return Form(f"{ratio[1]}/{ratio[2]}", terms, unit=terms, value=Fraction(int(ratio[1]), int(ratio[2])))
    if _MATHEMATICAL.search(amount) and not _WORD.search(amount) and not _CODE.fullmatch(amount):
        return Form(amount, key=re.sub(r"(?<!\d) | (?!\d)", "", amount), unit=unit, is_symbolic=True)
    words = re.sub(r",? and |, ?", ",", text.casefold().removeprefix("the "))
    return Form(text, key=re.sub(r" ?([^\w ]) ?", r"\1", words))


def _parse_number(text: str) -> Fraction | None:
    if number := _NUMBER.fullmatch(text):
        return Fraction(number[1]) * SCALES.get(number[2], 1)
    if not (fraction := _FRACTION.fullmatch(text)):
        return None
    numerator, denominator = Fraction(fraction[4] or fraction[6]), Fraction(fraction[5] or fraction[7])
    if not denominator:
        return None
    magnitude = int(fraction[2] or fraction[3] or 0) + numerator / denominator
    return -magnitude if fraction[1] == "-" else magnitude
