import gzip
import re
import tracemalloc

import pytest

from reasoning_guard.lab.usage import UsageLogError, read_usage
from reasoning_guard.lab.usage.reading import MAX_LINE_LENGTH, TornLines, read_calls


@pytest.fixture
def lines(sample):
    return sample.read_bytes().splitlines(keepends=True)


def test_format_1_still_opens(sample):
    report = read_usage([sample])
    assert [(usage.route, usage.calls) for usage in report.routes] == [("triage", 3), ("résumé", 2), ("local", 1)]
    assert [usage.spend_usd for usage in report.routes] == pytest.approx([259.3, 8.2, None])
    assert report.total.outcomes == {"completed": 4, "empty": 1, "failed": 1}
    assert (report.total.wasted_tokens, report.torn.count) == (25_500, 0)


def test_rotated_and_gzipped_files_read_as_one(sample, lines, log):
    old, empty = log.with_name("usage.jsonl.2.gz"), log.with_name("usage.jsonl.1")
    old.write_bytes(gzip.compress(b"".join(lines[:3])))
    empty.touch()
    log.write_bytes(b"".join(lines[3:]))
    assert read_usage([log, empty, old]).routes == read_usage([sample]).routes


def test_a_log_beside_its_compressed_copy_is_not_counted_twice(sample, tmp_path):
    copy = tmp_path / "copy.gz"
    copy.write_bytes(gzip.compress(sample.read_bytes()))
    with pytest.raises(UsageLogError, match=r"copy\.gz starts with the same call as"):
        read_usage([sample, copy])


def test_a_truncated_gzip_file_is_named(sample, tmp_path):
    copy = tmp_path / "copy.gz"
    copy.write_bytes(gzip.compress(sample.read_bytes())[:-50])
    with pytest.raises(UsageLogError, match=r"copy\.gz is not a whole gzip file"):
        read_usage([copy])


def test_a_last_line_torn_at_any_byte_is_skipped(lines, log):
    for end in range(1, len(lines[2]) - 1):
        log.write_bytes(lines[0] + lines[2][:end])
        torn = TornLines()
        assert (len(list(read_calls([log], torn))), torn.lines) == (1, [f"{log}:2"])


@pytest.mark.parametrize("rest", [b"\n", b"", b"\0\0\0\n"], ids=["own line", "next call appended", "zeros"])
def test_a_torn_line_in_the_middle_costs_only_its_own_call(lines, log, rest):
    log.write_bytes(lines[0] + lines[1][:300] + rest + b"".join(lines[2:]))
    report = read_usage([log])
    assert (report.total.calls, report.torn.lines) == (5, [f"{log}:2"])


def test_many_torn_lines_are_all_counted(lines, log):
    log.write_bytes((lines[0][:50] + b"\n") * 100)
    torn = read_usage([log]).torn
    assert (torn.count, len(torn.lines)) == (100, 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r\n\r\n", "\r"])
def test_a_resaved_log_reads_the_same(sample, log, encoding, newline):
    log.write_bytes(("\n" + sample.read_text(encoding="utf-8")).replace("\n", newline).encode(encoding))
    assert read_usage([log]) == read_usage([sample])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_concatenated_files_read_the_same(sample, lines, log, encoding):
    texts = [b"".join(lines[:2]).decode(), b"".join(lines[2:4]).decode().rstrip(), b"".join(lines[4:]).decode()]
    log.write_bytes(b"".join(text.encode(encoding) for text in texts))
    compressed = log.with_suffix(".gz")
    compressed.write_bytes(b"".join(gzip.compress(text.encode(encoding)) for text in texts))
    assert read_usage([log]) == read_usage([compressed]) == read_usage([sample])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"route":"triage",', b"", "the field 'route' is missing"),
        (b'"output_tokens":700', b'"output_tokens":-1', "the field 'attempts.1.usage.output_tokens' is -1"),
        (b'"wasted_cost_usd":', b'"wasted_cost_usd":NaN,"x":', "the field 'wasted_cost_usd' is nan"),
        (b'"cut":null,', b"", "the field 'attempts.1.cut' is missing"),
        (b'"route":"triage"', b'"route":"triage","tags":{"a":1},"x":0', "the field 'tags' is {'a': 1}"),
        (b'"v":1,"route"', b'"v":2,"path"', "the log is in format 2, and this release reads format 1. Upgrade"),
        (b'{"v":1,', b"INFO ", "expected one JSON object per line"),
        (b"triage", b"caf\xe9s", "expected one JSON object per line, in UTF-8"),
    ],
)
def test_a_bad_row_is_named_with_its_line(lines, log, old, new, message):
    log.write_bytes(lines[0] + lines[1].replace(old, new) + lines[2])
    with pytest.raises(UsageLogError, match=re.escape(f"{log}:2: {message}")):
        read_usage([log])


def test_added_fields_are_ignored(write_log):
    assert read_usage([write_log({"region": "eu"})]).total.spend_usd == pytest.approx(2.1)


def test_a_line_has_a_longest_length(lines, log):
    longest = lines[0].rstrip().ljust(MAX_LINE_LENGTH - 1) + b"\n"
    log.write_bytes(longest + lines[1])
    assert read_usage([log]).total.calls == 2
    log.write_bytes(lines[1] + b" " + longest)
    with pytest.raises(UsageLogError, match=":2: the line has over 1,048,576 characters"):
        read_usage([log])


@pytest.mark.parametrize("torn", [0, 300])
def test_a_long_hole_costs_no_memory_and_no_call(lines, log, torn):
    with log.open("wb") as file:
        file.write(lines[0][:torn])
        file.seek(50 * (MAX_LINE_LENGTH + 1) - 100)
        file.write(b"".join(lines))
    tracemalloc.start()
    try:
        report, peak = read_usage([log]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (report.total.calls, report.torn.lines) == (6, [f"{log}:1"])
    assert peak < 10 * MAX_LINE_LENGTH


def test_a_file_of_zeros_is_not_a_log(log):
    log.write_bytes(bytes(3 * MAX_LINE_LENGTH))
    with pytest.raises(UsageLogError, match="nothing but zero bytes"):
        read_usage([log])
