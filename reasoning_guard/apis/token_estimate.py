"""Estimate a text's token count without a tokenizer. `pricing/text_size.py` gives an upper bound instead."""

import string

# A BPE tokenizer first splits text into words, digit groups, punctuation and line breaks, and most are one token.
# So each UTF-8 byte has a weight, by its class and the previous byte's. A byte is in the first class that contains it.
_CLASSES = {
    "?": b"",  # the start of the text
    "a": string.ascii_lowercase.encode(),
    "A": string.ascii_uppercase.encode(),
    "0": string.digits.encode(),
    ".": string.punctuation.encode(),
    "n": b"\r\n",
    " ": bytes(range(0x80)),
    "-": bytes(range(0x80, 0xC0)),  # continues a character
    "2": bytes(range(0xC0, 0xE0)),  # starts a character of two bytes, such as Cyrillic
    "3": bytes(range(0xE0, 0x100)),  # starts a longer one, such as Chinese
}
# (previous classes, classes, weight in quarters of a token), fitted to the Llama 3 vocabulary. The first match applies.
_ANY = "".join(_CLASSES)
_WEIGHTS = (
    ("aA", "a", 0),
    ("A", "A", 0),
    (".", "aA", 3),
    (".", ".", 1),
    (".n", "n", 0),
    ("n", " ", 4),
    ("0", "0", 1),
    (" ", "0", 8),  # the space before a number is a token of its own
    ("-", "2", 1),
    (_ANY, "23", 3),
    (_ANY, "aA0.n", 4),
)


def _encode_weight(previous_class: str, current_class: str) -> int:
    """Return a byte with one bit set per quarter of a token, so that `int.bit_count` sums the weights."""
    weights = (
        weight for previous, current, weight in _WEIGHTS if previous_class in previous and current_class in current
    )
    return (1 << next(weights, 0)) - 1


_CLASS_TABLE = bytes(
    next(index for index, members in enumerate(_CLASSES.values()) if byte in members) for byte in range(256)
)
_WEIGHT_TABLE = bytes(_encode_weight(previous, current) for previous in _ANY.ljust(16) for current in _ANY.ljust(16))


def estimate_tokens(text: str) -> float:
    """Return the expected token count. The estimates of consecutive batches of deltas add up."""
    encoded = text.encode(errors="replace")
    classes = int.from_bytes(encoded.translate(_CLASS_TABLE))
    pairs = (classes | classes >> 4).to_bytes(len(encoded))  # each byte's high nibble is the previous byte's class
    return int.from_bytes(pairs.translate(_WEIGHT_TABLE)).bit_count() / 4
