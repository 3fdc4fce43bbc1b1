"""Normalizes the typesetting of an answer."""

import re

from reasoning_guard.sampling.answers.units import CURRENCIES

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{UNION}": r"\cup ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "·": r"\cdot ",
        "÷": r"\div ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "±": r"\pm ",
        "∈": r"\in ",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
    }
)
_MONEY = re.compile(rf"(-?)\\?([{''.join(CURRENCIES)}]) ?(-?[\d.,]*\d(?: [a-z]+illion| thousand)?)\.?")
_SIGN_AFTER_AMOUNT = re.compile(rf"^(-?[\d.,]*\d) ?([{''.join(CURRENCIES)}])\.?$")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm)(?![a-zA-Z])", ""),
        (r"\\(?:text(?:bf|it|rm)?|mbox|math(?:rm|bf|it)|boxed) ?\{([^{}]*)\}", r" \1 "),
        (r"(?<!\\)\\[ ,;:]|\\q?quad|~(?!\d)", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac ?(\d)\{", r"\\frac{\1}{"),
        (r"(?:√|\\sqrt ?|\bsqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"√(\d+|[a-z])|\\sqrt ?(\d)", r"\\sqrt{\1\2}"),
        (r"(?<![\\A-Za-z])(?:pi(?= ?[/*])|(?<=[\d*])pi\b|(?:sin|cos|tan|log|ln|exp)(?=\())", r"\\\g<0>"),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"\^\((-?[\w/+-]+)\)|\^(-?\d+)", r"^{\1\2}"),
        (r"([_^])\{(\w)\}", r"\1\2"),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1 "),
        (r"<=|>=", lambda found: r"\le " if found[0] == "<=" else r"\ge "),
        (r"\+ ?\\infty", r"\\infty"),
        (r"\\[lc]?dots", r"\\dots"),
        (r"\\(?:varnothing|emptyset)", "{}"),
        (r"\\([{}%])", r"\1"),
        (r"\^ ?(?:\{\\circ ?\}|\\circ)|\\degree", " degrees "),
        (r"%", " percent "),
        (r"\s+", " "),
        (r" \^", "^"),
    )
]
_WRAPPERS = [
    *((mark, mark) for mark in ("**", "*", "$$", "$", "`", '"', "'")),
    ("“", "”"),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    *((rf"\{font}{{", "}") for font in ("text", "textbf", "mathrm", "mathbf")),
]
_GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


def normalize_notation(text: str) -> str:
    """Remove formatting: delimiters, fonts, spacing, separators and the closing full stop."""
    text = text.translate(_SYMBOLS).replace("{,}", ",").replace(r"\!", "")
    text = strip_delimiters(re.sub(r"(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3})", "", text))
    if money := _MONEY.fullmatch(_SIGN_AFTER_AMOUNT.sub(r"\2\1", text)):
        text = f"{money[1]}{money[3]} {CURRENCIES[money[2]]}"
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    # Between brackets, `(1,250)` is a pair.
    if not re.search(r"[(\[]|^ ?\{", text):
        text = _GROUPED_DIGITS.sub(lambda found: found[0].replace(",", ""), text)
    return strip_delimiters(text)


def strip_delimiters(text: str) -> str:
    """Remove the emphasis, quotes and math delimiters around a value, and the full stop after it."""
    for _ in range(4):
        text = text.strip().rstrip(".,;。").rstrip()
        for opening, closing in _WRAPPERS:
            inner = text[len(opening) : -len(closing)]
            is_wrapped = inner and text.startswith(opening) and text.endswith(closing)
            if is_wrapped and closing not in inner.replace(r"\$", ""):
                text = inner
                break
        else:
            break
    return text.strip()


def split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split where no bracket is open. Any bracket closes any other, as in the interval `(0, 1]`."""
    parts, start, scan_index, depth = [], 0, 0, 0
    for found in separator.finditer(text):
        depth += _count_open_brackets(text[scan_index : found.start()])
        scan_index = found.start()
        if depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def is_bracketed(text: str) -> bool:
    """Whether the bracket that opens the text is the one that closes it."""
    if len(text) < 2 or text[0] not in "([{" or text[-1] not in ")]}":
        return False
    depth = 0
    for character in text[:-1]:
        depth += (character in "([{") - (character in ")]}")
        if depth == 0:
            return False
    return depth == 1


def _count_open_brackets(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
