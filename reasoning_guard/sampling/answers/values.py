"""Extracts a value from short text. Callers limit the length."""

import re

from reasoning_guard.sampling.answers.notation import strip_delimiters
from reasoning_guard.sampling.answers.units import SCALES, get_canonical_unit

_MAX_LABEL_WORDS = 2
_MAX_NAME_WORDS = 5
_MAX_LABEL_LENGTH = 60
_MAX_UNSPACED_LENGTH = 6
_SENTENCE = re.compile(r"[?\uff01\uff0c\uff1f]|[^\W\d]!|:$|[a-z]{2}\. [A-Z]\w+ ")
_WORDS_BEFORE_A_NUMBER = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}[ ,]+[^\W\d_]{2,} \W?\d")
UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, which have no spaces between words."""
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) \(?([A-J]|\d+)\)?(?![\w']|\.\d)|\(([A-Ja-j])\)(?= [^-+=*/^]|$)|"
    r"([A-J](?=\)|: )|[A-E](?=\. [^a-z][^.]|\. \d))[).:])(?!\)?,? (?:and|or) |\)?, ?\(?[A-J]\b)"
)
_LATEX = re.compile(r"\\(?:begin|end|text|mathrm)\{[^{}]*\}|\\[a-zA-Z]+")
_WORDS = re.compile(r"[^\W\d_]+(?:'[a-z]+)?")
_MATH_SPAN = re.compile(
    r"\$\$([^$]{1,400})\$\$|\\\[(.{1,400}?)\\\]|\\\((.{1,400}?)\\\)|(?<!\\)\$([^$\n]{1,400})\$(?!\d)",
    re.DOTALL,
)
_NUMBER = re.compile(
    r"(?<![\w.^])(?:(?<![)-])[-\N{MINUS SIGN}])?[$€£]?(?:\\[dt]?frac\{\d+\}\{\d+\}|"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|√?\d+|(?=\.\d))(?:\.\d+)?(?:[-/:^√.]\d+|[eE^][-+]?\d+)*)[%°π]?"
)
_PARENTHETICAL = re.compile(r"(?<=\s)\([^()]*[a-z]{3}[^()]*\)")
_BOLD = re.compile(r"(?<=\w )\*\*([^*\n]{1,80})\*\*")


def find_choice(text: str) -> str | None:
    """Return the `B` of `(B) Paris`, `B. Paris` or `option B`."""
    found = _CHOICE.match(text)
    return (found[1] or found[2] or found[3]) if found else None


def is_bare(text: str) -> bool:
    """Whether the text is only a number, an expression, a letter, a name or a label of a word or two."""
    if "\n" in text or not any(character.isalnum() or character in "∞π½" for character in text):
        return False
    if len(text) == 1:
        return True
    if _SENTENCE.search(text) or re.search(r"\\boxed|</?answer", text):
        return False
    words = [
        word
        for word in _WORDS.findall(_LATEX.sub(" ", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
        if len(word) > 1 or word == "I"
    ]
    if sum(map(len, words)) > _MAX_LABEL_LENGTH or len(_UNSPACED.findall(text)) > _MAX_UNSPACED_LENGTH:
        return False
    if _WORDS_BEFORE_A_NUMBER.search(text):
        return False  # Words that lead up to a number are a sentence about it.
    is_name = len(words) <= _MAX_NAME_WORDS and all(word[0].isupper() for word in words)
    return is_name or len(words) <= _MAX_LABEL_WORDS


def find_last_value(text: str) -> str | None:
    """Return the last number or formula in `text`."""
    last_line = text.rstrip().rpartition("\n")[2]
    for bold in reversed(list(_BOLD.finditer(last_line))):
        rest = _PARENTHETICAL.sub("", last_line[bold.end() :])
        if _NUMBER.search(bold[1]) and not re.search(r"=|\bis \S*\d", rest):
            return _find_last_number(bold[1])
        if is_bare(bold[1]) and not rest.strip(". "):
            return strip_delimiters(bold[1])
    return _find_last_number(_PARENTHETICAL.sub("", text)) or _find_last_number(text)


def _find_last_number(text: str) -> str | None:
    numbers = list(_NUMBER.finditer(text))
    spans = [span for span in _MATH_SPAN.finditer(text) if re.search(r"\d|\\pi", span[0])]
    if spans and (not numbers or numbers[-1].start() < spans[-1].end()):
        # The whole formula, or else \frac{\sqrt{3}}{2} would be read as 2.
        formula = next(filter(None, spans[-1].groups()))
        result = strip_delimiters(re.split(r"=|\\approx", formula)[-1])
        if is_bare(result):
            return result
    if not numbers:
        return None
    number = numbers[-1]
    following = re.match(r" ?([A-Za-z]+)\b(?![/^²³])", text[number.end() :])
    if following and (
        following[1] in SCALES or (get_canonical_unit(following[1]) and following[1] not in ("in", "square", "sq"))
    ):
        return number[0] + following[0]
    return number[0]
