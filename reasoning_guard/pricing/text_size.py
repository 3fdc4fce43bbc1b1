"""The most tokens in a text, without a tokenizer. `benchmarks/input_size.py` checks it against real ones."""

import string
import zlib
from binascii import a2b_hex

SHORT_BYTES = 2048
"""Up to here a byte counts as a token, which holds for any text. Averages need more text than that."""

# Tokens end where one kind of byte meets another, and rare letters seldom join. So each byte is charged by its kind
# (the row) and the next one's (the column), in sixteenths of a token. The charges are the least for English and code
# that a linear program found while covering o200k and cl100k on many languages, on data, and on random text.
_CHARGES = {
    b"aeio": (9, 1, 7, 9, 16, 22, 22, 15, 18, 12, 12, 1, 18),
    b"tnsr": (10, 9, 11, 12, 21, 24, 19, 14, 17, 11, 10, 1, 16),
    b"hldc": (7, 8, 9, 11, 18, 21, 18, 13, 16, 10, 10, 1, 16),
    b"umpfgy": (8, 6, 10, 9, 19, 21, 19, 13, 16, 11, 10, 1, 16),
    b"bjkqvwxz": (2, 2, 4, 5, 13, 19, 18, 13, 16, 11, 10, 1, 16),
    string.ascii_uppercase.encode(): (2, 8, 10, 9, 12, 11, 19, 13, 16, 11, 9, 1, 16),
    string.digits.encode(): (14, 14, 16, 14, 21, 21, 16, 12, 12, 9, 9, 1, 16),
    b" ": (3, 4, 4, 5, 4, 4, 24, 17, 8, 1, 5, 1, 16),
    string.punctuation.encode(): (11, 12, 12, 14, 14, 16, 21, 13, 11, 11, 10, 1, 16),
    b"\xd0\xd1": (1, 1, 1, 1, 1, 1, 16, 1, 1, 1, 1, 24, 16),  # starts a Cyrillic letter
    bytes(range(0xE4, 0xEA)): (1, 1, 1, 1, 1, 1, 16, 1, 1, 1, 1, 24, 16),  # starts a Chinese character
    bytes(range(0x80, 0xC0)): (7, 8, 9, 8, 9, 10, 16, 5, 8, 2, 2, 15, 16),  # continues a character
    bytes(range(256)): (1, 1, 1, 1, 1, 1, 16, 1, 1, 1, 1, 24, 16),  # any other
}
_KINDS = bytes(next(ord(f"{n:x}") for n, kind in enumerate(_CHARGES) if byte in kind) for byte in range(256))
_BY_PAIR = b"".join(bytes(row).ljust(16, b"\0") for row in _CHARGES.values()).ljust(256, b"\0")
_BLOCK = 2048  # Adler-32 holds the sum of its bytes, exactly while that is under 65,521, and is faster than sum()


def bound_text_tokens(encoded: bytes) -> int:
    """`encoded` is JSON, so its line breaks and control characters are escaped."""
    if len(encoded) <= SHORT_BYTES:
        return len(encoded)
    kinds = encoded.translate(_KINDS)  # a hex digit each, so that decoding packs two neighbours into one byte
    pairs = a2b_hex(kinds[: len(kinds) // 2 * 2]) + a2b_hex(kinds[1 : (len(kinds) - 1) // 2 * 2 + 1])
    charges = pairs.translate(_BY_PAIR)
    total = sum(zlib.adler32(charges[at : at + _BLOCK], 0) & 0xFFFF for at in range(0, len(charges), _BLOCK))
    return min(len(encoded), max(SHORT_BYTES, total // 16 + 1))
