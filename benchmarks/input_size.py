"""How the bound on a text's tokens compares with real tokenizers. Needs `tokenizers>=1`.

    python -m benchmarks.input_size tokenizer.json ... --texts prose.txt code.py ...

Prints bound / real for each whole text, and for its worst piece. Exits with 1 if any is below 1.
"""

import argparse
import importlib
import timeit
from functools import partial
from pathlib import Path

from pydantic_core import to_json

from reasoning_guard.pricing.text_size import bound_text_tokens

PIECE_CHARS = 4_000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizers", nargs="+", type=Path)
    parser.add_argument("--texts", nargs="+", type=Path, required=True)
    args = parser.parse_args()
    texts = {path: text for path in args.texts if (text := path.read_text("utf-8", "replace"))}
    is_sound = True
    for source in args.tokenizers:
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(source)).compile()
        encode = partial(tokenizer.encode, add_special_tokens=False, padding=None, truncation=None)
        print(f"{source}\n{'text':<32}{'whole':>8}{'worst':>8}{'ms/MB':>8}")
        for path, text in texts.items():
            pieces = [text, *(text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS))]
            ratios = [bound_text_tokens(to_json(piece)) / max(len(encode(piece)), 1) for piece in pieces]
            encoded = to_json(text)
            seconds = min(timeit.repeat(partial(bound_text_tokens, encoded), number=1))
            print(f"{path.name:<32}{ratios[0]:>8.2f}{min(ratios):>8.2f}{seconds * 1e9 / len(encoded):>8.1f}")
            is_sound &= min(ratios) >= 1
    return 0 if is_sound else 1


if __name__ == "__main__":
    raise SystemExit(main())
