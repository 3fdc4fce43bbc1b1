import gzip
import io
import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reasoning_guard.text_files import TextFileError, open_text, read_text

TEXT = "question,answer\nWhat does a café in Zürich charge?,€5\n"
UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read_stream(source):
    with open_text(source) as file:
        return file.read()


@pytest.mark.parametrize("read", [read_text, read_stream])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", UNICODE_ENCODINGS)
def test_unicode_is_read_with_any_line_ending(tmp_path, read, newline, encoding):
    (path := tmp_path / "file").write_text(TEXT, encoding, newline=newline)
    assert read(path) == TEXT


@pytest.mark.parametrize("read", [read_text, read_stream])
@settings(deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example(text='<meta charset="windows-1252"> café')
@example(text="%PDF-1 é +AGE- ~{abc~} \x1b$B")
@example(text="a" * 65_535 + "é")
@example(text="\x1b[0m" + "a" * 300_000 + "é")
def test_valid_utf_8_is_never_misdetected(read, text):
    assert read(io.BytesIO(text.encode())) == text


def test_a_pipe_and_a_gzip_file_are_streamed():
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(gzip.compress(TEXT.encode("utf-16")))
    with open(read_descriptor, "rb") as pipe, gzip.open(pipe) as file:
        assert read_stream(file) == TEXT


def test_a_code_page_is_read_whole_with_a_warning_and_named_in_a_stream(caplog):
    assert read_text(io.BytesIO(TEXT.encode("cp1252"))) == TEXT
    assert "was read as cp1252" in caplog.text
    with pytest.raises(TextFileError, match=r"encoding is not utf-8 \(byte 0xe9"):
        read_stream(io.BytesIO(TEXT.encode("cp1252")))


def test_concatenated_files_lose_each_byte_order_mark():
    assert read_text(io.BytesIO(TEXT.encode("utf-8-sig") * 2)) == TEXT * 2


def test_max_bytes_is_enforced():
    with pytest.raises(TextFileError, match="larger than 3 bytes"):
        read_text(io.BytesIO(b"four"), max_bytes=3)


def test_a_torn_character_does_not_turn_a_stream_into_a_code_page():
    with open_text(io.BytesIO(b"caf\xc3\xa9\ncaf\xc3caf\xc3\xa9\ncaf\xc3"), errors="replace") as file:
        assert file.read() == "café\ncaf\ufffdcafé\ncaf\ufffd"
