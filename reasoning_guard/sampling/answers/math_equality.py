"""Compares two text answers by the rules of mathematics, which `same_answer` lists."""

import re
from fractions import Fraction

from reasoning_guard.sampling.answers import math_process
from reasoning_guard.sampling.answers.forms import MAX_FORM_CHARS, Form, parse_decimal_comma, parse_form

_DECIMALS = re.compile(r"-?(\d*)\.(\d{2,})")


def is_same_text(a: str, b: str) -> bool:
    if a == b:
        return True
    if max(len(a), len(b)) > MAX_FORM_CHARS:
        return a.strip() == b.strip()
    decimal_a, decimal_b = parse_decimal_comma(a), parse_decimal_comma(b)
    if decimal_a and decimal_b:  # As lists, `12,50` and `50,12` would be equal.
        return _is_same_form(decimal_a, decimal_b)
    form_a, form_b = parse_form(a), parse_form(b)
    if (decimal_a or decimal_b) and _is_same_form(decimal_a or form_a, decimal_b or form_b):
        return True
    return _is_same_form(form_a, form_b)


def _is_same_form(a: Form, b: Form) -> bool:
    # One side may omit a name or a unit, but two that are given must agree.
    if a.name and b.name and a.name.lower() != b.name.lower():
        return False
    if a.items or b.items:
        return _has_same_items(a, b)
    if a.unit and b.unit and a.unit != b.unit:
        return False
    if a.key == b.key:
        return True
    if a.value is not None and b.value is not None:
        return a.value == b.value or _is_percent_or_rounding(a, b) or _is_percent_or_rounding(b, a)
    if not (a.is_symbolic or b.is_symbolic) or not (_is_mathematical(a) and _is_mathematical(b)):
        return False
    return _is_same_expression(a, b)


def _has_same_items(a: Form, b: Form) -> bool:
    if len(a.items) != len(b.items):
        return False
    if a.brackets == b.brackets == "":
        return _has_perfect_matching(a.items, b.items)
    if a.brackets == b.brackets or _has_named_coordinates(a, b) or _has_named_coordinates(b, a):
        return all(map(_is_same_form, a.items, b.items, strict=False))
    return False


def _has_named_coordinates(named: Form, point: Form) -> bool:
    """Whether these are like `x = 1, y = 2` and `(1, 2)`."""
    names = {item.name for item in named.items} - {""}
    return point.brackets == "()" and not named.brackets and len(names) == len(named.items)


def _has_perfect_matching(left: tuple[Form, ...], right: tuple[Form, ...]) -> bool:
    """Bipartite matching by augmenting paths: equality is not transitive, so a greedy match can fail."""
    matches: dict[int, Form] = {}

    def assign_item(item: Form, visited: set[int]) -> bool:
        # Identical text is tried first, which avoids most calls to math-verify.
        for index in sorted(range(len(right)), key=lambda i: right[i].text != item.text):
            if index not in visited and _is_same_form(item, right[index]):
                visited.add(index)
                if index not in matches or assign_item(matches[index], visited):
                    matches[index] = item
                    return True
        return False

    return all(assign_item(item, set()) for item in left)


def _is_percent_or_rounding(a: Form, b: Form) -> bool:
    """Whether the number `a` is `b` as a percentage, or is the fraction `b` rounded."""
    assert a.value is not None
    assert b.value is not None
    error = _compute_rounding_error(a) if "/" in b.text or "frac" in b.text else 0
    if a.unit == "percent" and not b.unit and abs(a.value - b.value * 100) <= error:
        return True
    return bool(error) and abs(a.value - b.value) <= error


def _compute_rounding_error(form: Form) -> Fraction:
    """Return half a unit in the last place, or 0 unless `form` has 2 decimal places and 3 significant digits."""
    decimal = _DECIMALS.fullmatch(form.text)
    if not decimal or len((decimal[1] + decimal[2]).strip("0")) < 3:
        return Fraction(0)
    return Fraction(1, 2 * 10 ** len(decimal[2]))


def _is_mathematical(form: Form) -> bool:
    return form.is_symbolic or form.value is not None or (len(form.text) == 1 and form.text.isalpha())


def _is_same_expression(a: Form, b: Form) -> bool:
    error = max(_compute_rounding_error(a), _compute_rounding_error(b))
    return math_process.is_equal(_format_latex(a, b), _format_latex(b, a), error)


def _format_latex(form: Form, other: Form) -> str:
    value = form.value
    text = form.text if value is None else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    if form.unit == "deg" and not other.unit and r"\pi" in other.text and r"\pi" not in form.text:
        return rf"\frac{{({text}) \cdot \pi}}{{180}}"
    if form.name and "=" in other.text:
        return f"{form.name} = {text}"
    return text
