"""Matches text to a closed set of labels and their aliases."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from typing import Any, Literal, get_args, get_origin

MAX_ALIASES = 10_000
_MAX_LABEL_CHARS = 2000

Labels = Iterable[Any] | Mapping[Any, Iterable[str] | str]

# A signed number, a word (C++ and C# too), or a symbol that is not punctuation or Markdown.
_WORD = re.compile(
    r"(?<!\w)[-+<>]?\.?\d+(?:[.,]\d+)*(?!\w)\+?|[!<>]=|"
    r"\w+(?:'\w+)?(?:[+#]+|-(?![\w-]))?|[^\w\s.,;:!?()\[\]{}<>*`'\"“”„«»/\\#|-]"
)


class LabelSet:
    def __init__(self, choices: Labels) -> None:
        """Raise `ValueError` if an alias is empty or ambiguous."""
        if isinstance(choices, str | bytes):
            raise ValueError(f"choices must be a list of labels, not the string {choices!r:.60}")
        if get_origin(choices) is Literal:
            choices = get_args(choices)
        aliases_by_label = choices if isinstance(choices, Mapping) else dict.fromkeys(choices, ())
        self._labels: dict[tuple[str, ...], Hashable] = {}
        for label, aliases in aliases_by_label.items():
            names = (_format_label(label), getattr(label, "value", _format_label(label)))
            for alias in (*names, *([aliases] if isinstance(aliases, str) else aliases or ())):
                if not (words := split_words(str(alias))):
                    raise ValueError(f"the choice {alias!r} contains no word, number or symbol")
                if (known := self._labels.setdefault(words, label)) != label:
                    raise ValueError(f"the choices {known!r} and {label!r} are ambiguous: both match {alias!r}")
        if len(aliases_by_label) < 2 or len(self._labels) > MAX_ALIASES:
            raise ValueError(f"choices must be at least 2 labels, with at most {MAX_ALIASES:,} aliases")
        self._names = {label: _format_label(label) for label in aliases_by_label}
        self.names = list(self._names.values())

    def find_label(self, text: str) -> list[Hashable]:
        """Return the label that matches all of `text`, as a list of one or none, since `None` may be a label."""
        words = split_words(text) if len(text) <= _MAX_LABEL_CHARS else ()
        return [self._labels[words]] if words in self._labels else []

    def find_mentions(self, text: str) -> list[str]:
        """Return the names of the labels that occur in `text`."""
        words = f" {' '.join(split_words(text))} "
        found = {label for alias, label in self._labels.items() if f" {' '.join(alias)} " in words}
        return [name for label, name in self._names.items() if label in found]


def split_words(text: str) -> tuple[str, ...]:
    """Case, emphasis, punctuation and the joiner in `high_risk` or `high-risk` make no difference."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("_", " ")
    return tuple(_WORD.findall(plain.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def _format_label(label: object) -> str:
    if isinstance(label, Enum):
        return label.value if isinstance(label.value, str) else label.name
    return str(label)
