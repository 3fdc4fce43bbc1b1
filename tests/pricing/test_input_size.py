import base64
import io
import random
import string
import struct
import wave
import zipfile
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import pypdf
import pytest

from reasoning_guard.pricing import media_size
from reasoning_guard.pricing.input_size import bound_input_size

PROSE = (
    "The ferry left the harbour a little after six, when the light was still grey. Most of the passengers went "
    "below to find something warm to drink, but a few stayed on deck and watched the town grow smaller behind them. "
)
CODE = "def mean(values: list[float]) -> float:\n    if not values:\n        return 0.0\n    return sum(values) / 2\n"


def generate_text(alphabet: Sequence[str]) -> str:
    return "".join(random.Random(0).choices(alphabet, k=12_000))


TEXTS = {
    "prose": PROSE * 60,
    "code": CODE * 120,
    "welsh": "Gadawodd y fferi yr harbwr ychydig wedi chwech, pan oedd y golau yn dal yn llwyd. " * 150,
    "russian": "Паром вышел из гавани вскоре после шести, когда свет был ещё серым. " * 150,
    "chinese": "渡轮六点刚过就离开了港口。那时天色还是灰蒙蒙的。" * 200,
    "base64": generate_text(string.ascii_letters + string.digits + "+/"),
    "hex": generate_text("0123456789abcdef"),
    "letters": generate_text(string.ascii_lowercase),
    "dna": generate_text("ACGT"),
    "numbers": generate_text("0123456789.,"),
    "punctuation": generate_text(string.punctuation),
    "whitespace": generate_text(" \t\r\n"),
    "emoji": generate_text([chr(code) for code in range(0x1F300, 0x1FA00)]),
}
# The greater of o200k's count and cl100k's.
REAL = {
    "prose": 2701,
    "code": 3840,
    "welsh": 4952,
    "russian": 4951,
    "chinese": 7200,
    "base64": 8552,
    "hex": 6812,
    "letters": 6478,
    "dna": 6213,
    "numbers": 5606,
    "punctuation": 7933,
    "whitespace": 5982,
    "emoji": 35016,
}


def build_body(part: object) -> dict[str, Any]:
    return {"input": ({"role": "user", "content": (part,)},)}


def count_file_tokens(data: bytes) -> int:
    url = "data:application/pdf;base64," + base64.b64encode(data).decode()
    size = bound_input_size(build_body({"type": "input_file", "file_data": url}))
    chat = bound_input_size({"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_data": url}}]}]})
    assert abs(chat.tokens - size.tokens) < 10
    assert not size.is_open
    return size.tokens


def count_audio_tokens(data: bytes) -> int:
    size = bound_input_size(
        build_body({"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode()}})
    )
    assert size.tokens < 100
    return size.audio_tokens


def build_compressed_pdf(page_count: int, padding: bytes = b"") -> bytes:
    """Every object is in one compressed object stream, which is object 1."""
    kids = b" ".join(b"%d 0 R" % (4 + index) for index in range(page_count))
    objects = [b"<</Type/Catalog/Pages 3 0 R>>", b"<</Type/Pages/Count 1/Kids[%s]>>" % kids]
    objects += [b"<</Type/Page/Parent 3 0 R>>"] * page_count
    offsets = accumulate(map(len, objects[:-1]), initial=len(padding))
    index = b"".join(b"%d %d " % pair for pair in enumerate(offsets, 2))
    stream = zlib.compress(index + padding + b"".join(objects))
    header = b"<</Type/ObjStm/N %d/First %d/Filter/FlateDecode/Length %d>>" % (len(objects), len(index), len(stream))
    pdf = b"%%PDF-1.5\n1 0 obj%sstream\n%s\nendstream\nendobj\n" % (header, stream)
    entries = [(0, 0, 0), (1, 9, 0), *((2, 1, index) for index in range(len(objects)))]
    xref = b"".join(struct.pack(">BHH", *entry) for entry in entries)
    header = b"<</Type/XRef/W[1 2 2]/Root 2 0 R/Size %d/Length %d>>" % (len(entries), len(xref))
    return pdf + b"%d 0 obj%sstream\n%s\nendstream\nendobj\nstartxref\n%d\n%%%%EOF" % (
        len(entries),
        header,
        xref,
        len(pdf),
    )


@pytest.mark.parametrize("kind", TEXTS)
def test_long_text_is_covered(kind: str) -> None:
    assert bound_input_size({"input": TEXTS[kind]}).tokens >= REAL[kind]


@pytest.mark.parametrize("kind", ["prose", "code"])
def test_prose_and_code_are_near_their_size(kind: str) -> None:
    assert bound_input_size({"input": TEXTS[kind]}).tokens < 2.5 * REAL[kind]


def test_a_short_request_is_a_token_a_byte() -> None:
    assert bound_input_size({"input": "Hello"}) == (len('{"input":"Hello"}'), 0, False, False)


def test_a_pdf_counts_by_its_pages() -> None:
    objects = b"<</Type /Pages>>" + b"<</Type /Page>>" * 30
    assert count_file_tokens(b"%PDF-1.4\n" + objects) // 8_000 == 30  # no cross-reference table
    file, writer = io.BytesIO(), pypdf.PdfWriter()
    for _ in range(30):
        writer.add_blank_page(100, 100)
    writer.add_attachment("image", bytes(3_000_000))
    writer.write(file)
    assert count_file_tokens(file.getvalue()) // 8_000 == 30
    assert count_file_tokens(build_compressed_pdf(30)) // 8_000 == 30


def test_a_pdf_is_not_inflated_without_end() -> None:
    assert count_file_tokens(build_compressed_pdf(30, b" " * (20 << 20))) // 8_000 == 1


@pytest.mark.parametrize("start", [b"", b"PK", b"%PDF-1.7 /Type/Page /ObjStm>>stream\n"])
def test_an_unreadable_file_counts_by_its_size(start: bytes) -> None:
    assert 100_000 < count_file_tokens(start + random.Random(0).randbytes(1 << 20)) <= 130_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_file_counts_as_its_text(encoding: str) -> None:
    assert REAL["prose"] < count_file_tokens(TEXTS["prose"].encode(encoding)) < 2.5 * REAL["prose"]


def test_an_office_document_counts_unpacked() -> None:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", TEXTS["prose"] * 10)
    assert count_file_tokens(file.getvalue()) > 10 * REAL["prose"]


@pytest.mark.parametrize(("detail", "thousands"), [("high", 4), ("auto", 36), (None, 36)])
def test_an_image_counts_by_its_detail(detail: str | None, thousands: int) -> None:
    url = "data:image/png;base64," + "A" * 500_000
    for part in (
        {"type": "input_image", "image_url": url, "detail": detail},
        {"type": "image_url", "image_url": {"url": url, "detail": detail}},
    ):
        assert bound_input_size(build_body(part)).tokens // 1000 == thousands
        assert (
            bound_input_size({"input": [{"type": "function_call_output", "output": [part]}]}).tokens // 1000
            == thousands
        )


def test_a_wav_counts_by_its_duration() -> None:
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, 8_000, 0, "NONE", ""))
        wav.writeframes(bytes(16_000 * 60))
    assert 600 <= count_audio_tokens(file.getvalue()) <= 620


def test_an_mp3_counts_every_frame_at_its_own_rate() -> None:
    high_bitrate, low_bitrate = b"\xff\xfb\xe4".ljust(960, b"\0"), b"\xff\xfb\x14".ljust(96, b"\0")  # 24 ms each
    assert 600 <= count_audio_tokens(b"ID3\4\0\0\0\0\1\0" + bytes(128) + high_bitrate * 100 + low_bitrate * 2400) <= 620


def test_concatenated_mp3_files_count_past_the_first_xing_header() -> None:
    xing = (b"\xff\xfb\xe4".ljust(36, b"\0") + b"Xing" + struct.pack(">III", 3, 1250, 1251 * 960)).ljust(960, b"\0")
    assert 600 <= count_audio_tokens((xing + b"\xff\xfb\xe4".ljust(960, b"\0") * 1250) * 2) <= 620


def test_media_that_times_out_counts_by_its_size(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(media_size, "MAX_PARSE_CPU_S", 0)
    assert count_audio_tokens(b"\xff\xfb\xe4".ljust(960, b"\0") * 1000) == 9610
    assert count_file_tokens(build_compressed_pdf(30) + b"\n" * 1_000_000) // 10_000 == 12


def test_encrypted_reasoning_counts_by_its_length() -> None:
    size = bound_input_size({"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "a" * 40_000}]})
    assert (size.tokens // 1000, size.is_open) == (30, False)


@pytest.mark.parametrize(
    "body",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": {"id": "conv_1"}},
        {"prompt": {"id": "pmpt_1"}},
        {"web_search_options": {}},
        {"reasoning": {"mode": "pro"}},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
        {"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]},
        build_body({"type": "input_file", "file_url": "https://example.com/a.pdf"}),
        build_body({"type": "file", "file": {"file_id": "file_1"}}),
        *({"tools": [{"type": kind}]} for kind in ("web_search", "file_search", "mcp", "code_interpreter", "new")),
    ],
)
def test_input_that_the_server_adds_is_open(body: dict[str, Any]) -> None:
    assert bound_input_size(body).is_open


@pytest.mark.parametrize(
    "body",
    [
        {"previous_response_id": None, "web_search_options": None, "reasoning": {"mode": "standard"}},
        {"tools": [{"type": "function", "parameters": {"type": "file"}}], "metadata": {"type": "item_reference"}},
        {"tools": [{"type": "apply_patch"}, {"type": "shell", "environment": {"type": "local"}}]},
        build_body({"type": "input_image", "file_id": "file_1"}),
    ],
)
def test_input_that_is_bounded_is_closed(body: dict[str, Any]) -> None:
    assert not bound_input_size(body).is_open


def test_nothing_raises() -> None:
    deep: list[object] = []
    for _ in range(5_000):
        deep = [deep]
    cycle: list[object] = []
    cycle.append(cycle)
    truncated = [
        base64.b64encode(data).decode() for data in (b"RIFF fmt ", b"ID3", b"\xff", b"%PDF-/ObjStm", b"\xff\xfea")
    ]
    keys = ("type", "file_data", "file", "input_audio", "image_url", "detail", "encrypted_content", "tools", "content")
    for odd in (None, 1, float("nan"), "\ud800", b"\xff", [[]], {1: {2}}, object(), deep, cycle, *truncated):
        bound_input_size(dict.fromkeys((*keys, "input", "reasoning"), odd))
        bound_input_size(build_body({"type": "input_audio", "input_audio": {"data": odd}}))
        for kind in ("input_file", "input_audio", "input_image", "reasoning", odd):
            bound_input_size(build_body({**dict.fromkeys(keys, odd), "type": kind}))
