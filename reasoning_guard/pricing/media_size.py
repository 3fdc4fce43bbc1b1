"""Upper bounds on the tokens of an inline file or recording. Media that cannot be parsed is bounded by its size."""

import io
import math
import re
import time
import zipfile
from contextlib import suppress

from pydantic_core import to_json
lazy import pypdf
lazy from tinytag import tinytag

from reasoning_guard.pricing.text_size import bound_text_tokens
from reasoning_guard.text_files import open_text

# https://developers.openai.com/api/docs/guides/images-vision
IMAGE_TOKENS = 36_001  # 30,000 patches at 1.2 tokens, and one for rounding. A larger image is refused.
SCALED_IMAGE_TOKENS = 4_000  # at low or high detail: 2,500 patches at 1.2, or 1,536 at 2.46
_PAGE_TOKENS = SCALED_IMAGE_TOKENS + 4_000  # its image, and its text in a small font
_UNPARSED_TOKENS_PER_BYTE = 0.12
_AUDIO_TOKENS_PER_S = 10  # https://developers.openai.com/api/docs/guides/realtime-costs
_MIN_AUDIO_BYTES_PER_S = 1000  # the lowest bit rate of MP3
MAX_PARSE_CPU_S = 2.0
_MAX_PDF_STREAM_BYTES = 2 << 20


class _DeadlineReader(io.BytesIO):
    """Stops a parser, at its next read, once it has used `MAX_PARSE_CPU_S`."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._deadline = time.thread_time() + MAX_PARSE_CPU_S

    def read(self, size: int | None = -1, /) -> bytes:
        if time.thread_time() >= self._deadline:
            raise _ParseTimeout
        return super().read(size)


class _ParseTimeout(BaseException):
    """Not an `Exception`, since pypdf catches those and continues."""


def bound_file_tokens(data: bytes) -> int:
    size_bound = max(_PAGE_TOKENS, int(len(data) * _UNPARSED_TOKENS_PER_BYTE))
    if b"%PDF-" in data[:1024]:
        # A server may recover pages from a damaged page tree, so every uncompressed page object counts too.
        tokens = len(re.findall(rb"/Type\s*/Page\b", data)) * _PAGE_TOKENS
        return max(tokens, _count_pdf_pages(data) * _PAGE_TOKENS or size_bound)
    if data.startswith(b"PK"):  # an office document, whose markup is larger than its text
        with suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
            xml_bytes = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
            return xml_bytes // 2 or size_bound
    with open_text(io.BytesIO(data), errors="replace") as file:
        file.reconfigure(newline="")  # the server counts each CR too
        text = file.read()
    is_binary = text.count("\ufffd") > len(text) // 4  # fewer are the accents of a code page
    return size_bound if is_binary else bound_text_tokens(to_json(text))


def bound_audio_tokens(data: bytes) -> int:
    seconds = len(data) / _MIN_AUDIO_BYTES_PER_S
    with suppress(Exception, _ParseTimeout):
        seconds = _bound_wav_seconds(data) if data.startswith(b"RIFF") else _bound_mp3_seconds(data)
    return math.ceil(seconds + 1) * _AUDIO_TOKENS_PER_S  # one more second covers the surrounding tokens


def _count_pdf_pages(pdf: bytes) -> int:
    """Return 0 if the page tree cannot be read."""
    limits = {
        f"{name}_maximum_output_length": _MAX_PDF_STREAM_BYTES for name in ("zlib", "lzw", "run_length", "brotli")
    }
    with suppress(Exception, _ParseTimeout), pypdf.apply_configuration(None, **limits):
        return len(pypdf.PdfReader(_DeadlineReader(pdf)).pages)
    return 0


def _bound_wav_seconds(wav: bytes) -> float:
    """Use the file's size, since a recorder that streams leaves the lengths in the header wrong."""
    tag = tinytag.TinyTag.get(file_obj=io.BytesIO(wav[:65_536]), tags=False)
    bytes_per_s = (tag.samplerate or 0) * (tag.channels or 0) * (tag.bitdepth or 0) / 8
    return len(wav) / (bytes_per_s or _MIN_AUDIO_BYTES_PER_S)


def _bound_mp3_seconds(mp3: bytes) -> float:
    """Count every frame. Bytes outside any frame count at the lowest bit rate.

    `TinyTag.get` trusts the Xing header or extrapolates from the first frames, which underestimates concatenated files
    and variable bit rates. Only its private parser can turn that off.
    """
    file, parser = _DeadlineReader(mp3), tinytag._MPEG()
    tag_bytes, _, _ = tinytag._ID3()._parse_id3v2_header(file)
    start = file.seek(tag_bytes + 10 if mp3.startswith(b"ID3") else 0)
    if re.match(rb"\0*\xff[\xfa\xfb\xf2\xf3\xe2\xe3]", mp3[start : start + 4096]):  # layer III, after any padding
        vars(parser).update(_USE_XING_HEADER=False, _MAX_ESTIMATION_SEC=0, _CBR_DETECTION_FRAME_COUNT=0)
        parser._parse(file)
    seconds = parser.duration or 0
    return seconds + max(len(mp3) - start - seconds * (parser.bitrate or 0) * 125, 0) / _MIN_AUDIO_BYTES_PER_S
