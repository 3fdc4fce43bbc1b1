"""Finds the answer that a response marks: a tag, a box, or a line that starts with a marker. It is never shortened.

An `Answer:` line is the whole answer if a sentence or another `Label:` follows it. Otherwise the answer continues, as a
query or a list does, up to a paragraph that starts with a sentence. If the line is empty, ends in a colon or opens a
code block, the answer is the rest of the response. Markers inside a code block are ignored.
"""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from reasoning_guard.apis.thinking import strip_thinking
from reasoning_guard.sampling.answers.notation import strip_delimiters
from reasoning_guard.sampling.answers.values import is_bare

MAX_BARE_CHARS = 200
_MAX_BOX_CHARS = 1000
_MAX_MARKERS = 8
"""Only the last markers of each kind are tried, so that the time is linear."""

_TAG = re.compile(r"<(?:final[_-]?)?answer>", re.IGNORECASE)
_TAG_END = re.compile(r"</(?:final[_-]?)?answer", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]")
_FILLER = r"(?:[\s$}]|\\[()]|\\q?quad|\\text\{){0,20}"
_BOX_SEPARATOR = re.compile(rf"{_FILLER}(?:,|,? ?and|,? ?or){_FILLER}")
_MARKER_LINE = re.compile(
    # In lowercase, it may be a key of a document or a variable, unless it starts the response.
    r"(?:^(?:#{1,6} )?|(?<=[.!] ))(?P<opener>\*{0,2})(?:(?i:final answer)|Answer|ANSWER|\Aanswer)"
    r"(?:(?P<closer>\*{1,2}:|:\*{1,2}(?=\s))|:|\*{0,2}[ \r]*+$)",
    re.MULTILINE,
)
_LAST_SENTENCE = re.compile(
    r"(?:^|(?<=[.!] ))(?:The|[A-Z][a-z]+,? the) (?:final )?answer is:? (\S.*?)\.?\Z|^#### (-?[\d.,/]+)\Z", re.MULTILINE
)
_PROSE = r"""[*_(]*(?:[^\W\d_a-z](?![A-Z]).{0,1000}?[\w)"'*][.!?。](?:\s|$)|[A-Z][a-z][\w ]{0,30}\**:\**\s)"""
"""A sentence or a `Label:`. Any other line may be part of the answer, such as the second line of a query."""
_PROSE_START, _PROSE_PARAGRAPH = re.compile(rf"\s*+{_PROSE}"), re.compile(rf"\n\r?\n{_PROSE}")
_NUMBER_THEN_WORD = re.compile(r"\s*+(?:-?[\d.,]+|[A-Z])\r?\n\s*+[a-z]{2}")
_LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|text|math[a-z]{2}|begin|binom)\{|^\$[^$]*\$$|^\$\$|^\\[(\[].*[\d^]")


class MarkedAnswer(NamedTuple):
    text: str
    start: int
    """Its index in the response."""
    is_boxed: bool = False

    @property
    def is_math(self) -> bool:
        return self.is_boxed or bool(_LATEX.search(self.text))


def marked_answer(text: str) -> str | None:
    """Return the answer that a response marks, or the response itself if it is only a short answer."""
    answer = find_marked_or_bare(strip_thinking(text))
    return answer.text if answer else None


def is_marked_or_bare(text: str) -> bool:
    return marked_answer(text) is not None


def find_marked_or_bare(text: str) -> MarkedAnswer | None:
    """`text` is stripped and holds no thinking."""
    answers = [answer for find in (find_tag, find_box, _find_marker_line) if (answer := find(text))]
    last = max(answers, key=lambda answer: answer.start, default=None)
    sentence = _find_last_sentence(text)
    if sentence and (last is None or last.start < sentence.start):
        # After a marked answer, a lowercase word may be a correction or a remark, as in `The answer is final`.
        is_ambiguous = last and sentence.text != last.text and sentence.text.isalpha() and sentence.text.islower()
        return None if is_ambiguous else sentence
    return last or (MarkedAnswer(text, 0) if _is_short_answer(text) else None)


def find_last_matches(pattern: re.Pattern[str], text: str, *keywords: bytes) -> list[re.Match[str]]:
    """Return them last first, without those that are inside a code block.

    With lowercase `keywords`, only the lines that contain one are searched. That is much faster where `pattern` has no
    literal prefix.
    """
    spans = _find_keyword_lines(text, keywords) if keywords else [(0, len(text))]
    matches = deque((match for span in spans for match in pattern.finditer(text, *span)), maxlen=_MAX_MARKERS)
    return [match for match in reversed(matches) if text.count("```", 0, match.start()) % 2 == 0]


def _find_keyword_lines(text: str, keywords: Sequence[bytes]) -> list[tuple[int, int]]:
    lowered = text.encode("ascii", "replace").lower()  # unlike `str.lower`, it keeps every index
    matches = (match for keyword in keywords for match in re.finditer(keyword + rb".*\n?", lowered))
    return sorted({(lowered.rfind(b"\n", 0, match.start()) + 1, match.end()) for match in matches})


def find_tag(text: str) -> MarkedAnswer | None:
    end_index = len(text)
    for tag in find_last_matches(_TAG, text):
        end = _TAG_END.search(text, tag.end(), end_index)
        content = text[tag.end() : end.start() if end else end_index].strip()
        if content and (end or _is_short_answer(content)):  # the closing tag may have been a stop sequence
            return MarkedAnswer(content, tag.start())
        end_index = tag.start()
    return None


def find_box(text: str) -> MarkedAnswer | None:
    """Return the last box, joined with any that are listed directly before it."""
    contents: list[str] = []
    start = 0
    for box in find_last_matches(_BOX, text):
        end = _find_closing_brace(text, box.end())
        if end is None or not (content := strip_delimiters(text[box.end() : end])):
            continue
        if contents and not _BOX_SEPARATOR.fullmatch(text, end + 1, start):
            break
        if content not in contents:
            contents.insert(0, content)
        start = box.start()
    return MarkedAnswer(", ".join(contents), start, is_boxed=True) if contents else None


def _is_short_answer(text: str) -> bool:
    return len(text) <= MAX_BARE_CHARS and (is_bare(strip_delimiters(text)) or text.lower() in ("yes!", "no!"))


def normalize_box(content: str) -> str:
    """In mathematics, `025` is a competition's way to write 25, and `1,2` is two solutions."""
    if re.fullmatch(r"0\d\d", content):
        return str(int(content))
    return content.replace(",", ", ") if re.fullmatch(r"-?\d+,\d{1,2}", content) else content


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, start + _MAX_BOX_CHARS):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def _find_marker_line(text: str) -> MarkedAnswer | None:
    for marker in find_last_matches(_MARKER_LINE, text, b"answer"):
        rest = text[marker.end() :]
        line, _, following = rest.partition("\n")
        line = line.strip().removesuffix("" if marker["closer"] else marker["opener"]).rstrip()
        if not line or line.endswith(":") or line.startswith("```"):
            line = rest.strip()
        elif following.strip() and not (_PROSE_START.match(following) or _NUMBER_THEN_WORD.match(rest)):
            line += "\n" + _PROSE_PARAGRAPH.split(following, maxsplit=1)[0].rstrip()
        if line:
            return MarkedAnswer(line, marker.start())
    return None


def _find_last_sentence(text: str) -> MarkedAnswer | None:
    """`The answer is` may begin a discussion, so it counts only before a short answer that ends the response."""
    found = _LAST_SENTENCE.search(text, max(len(text) - MAX_BARE_CHARS, 0))
    return MarkedAnswer(value, found.start()) if found and _is_short_answer(value := found[1] or found[2]) else None
