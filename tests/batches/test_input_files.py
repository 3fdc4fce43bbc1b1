import json
import os

import pytest

from reasoning_guard.errors import BatchError

PROMPTS = ["plain/Where is the café?", "plain/Wie groß ist Köln?"]


def to_json_lines(lines, **options):
    return "".join(json.dumps(line, ensure_ascii=False, **options) + "\n" for line in lines)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lines.jsonl"


@pytest.fixture
def lines(rig):
    return [rig.make_line(prompt) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("encoding", "serialize"),
    [
        ("utf-16", to_json_lines),
        ("cp1252", to_json_lines),
        ("utf-8", json.dumps),
        ("utf-8-sig", lambda lines: json.dumps(lines, indent=2)),
        ("utf-8", lambda lines: to_json_lines(lines, indent=2)),
        ("utf-8", lambda lines: f"```jsonl\n# first run\n\n{to_json_lines(lines)}// end\n```\n"),
    ],
)
def test_each_layout_and_encoding_sends_the_same_prompts(rig, path, lines, caplog, encoding, serialize):
    path.write_text(serialize(lines), encoding, newline="\r\n")
    assert [result.error for result in rig.run_batch(path).results] == [None, None]
    assert rig.sends == dict.fromkeys(PROMPTS, 1)
    assert ("was read as cp1252, with characters such as 'ßéö'" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("serialize", "message"),
    [
        (lambda lines: json.dumps(lines)[:-1], "the array has no closing ]"),
        (lambda lines: json.dumps(lines, indent=2).replace('"POST"', "POST"), "line 4: not JSON"),
        (lambda lines: json.dumps(lines[:1] * 2), "line 2: its custom_id .* is that of line 1"),
    ],
)
def test_an_invalid_array_sends_nothing(rig, path, lines, serialize, message):
    path.write_text(serialize(lines))
    with pytest.raises(BatchError, match=message):
        rig.run_batch(path)
    assert not rig.sends


def test_a_file_with_mixed_encodings_is_refused(rig, path, lines):
    path.write_bytes(to_json_lines(lines[:1]).encode() + to_json_lines(lines[1:]).encode("cp1252"))
    with pytest.raises(BatchError, match="mixes encodings: line 1 is UTF-8, and line 2 is not"):
        rig.run_batch(path)


def test_a_doubtful_code_page_is_refused_and_a_clear_one_is_read(rig, path):
    path.write_text(to_json_lines([rig.make_line("plain/Qual è la città più bella?") | {"custom_id": "1"}]), "cp1252")
    with pytest.raises(BatchError, match="could be cp1251 or cp1252"):
        rig.run_batch(path)
    prompt = "plain/Какой город является столицей России, и сколько в нём жителей?"
    path.write_text(to_json_lines([rig.make_line(prompt)]), "cp1251")
    rig.run_batch(path)
    assert rig.sends == {prompt: 1}


def test_a_pipe_is_read_once_and_must_be_unicode(rig, lines):
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "w", encoding="cp1252") as pipe:
        pipe.write(to_json_lines(lines))
    with open(read_descriptor), pytest.raises(BatchError, match="line 1: its encoding is not UTF-8"):
        rig.run_batch(f"/dev/fd/{read_descriptor}")


@pytest.mark.parametrize("url", ["https://example.com/v1/responses", "v1/responses/", "/openai/v1/Responses"])
@pytest.mark.parametrize("cap", [1000.0, "1000"])
def test_unambiguous_spellings_of_a_line_are_normalized(new_rig, url, cap):
    rig = new_rig(headroom="off")
    line = rig.make_line("plain", max_output_tokens=cap) | {"custom_id": 0, "method": "post", "url": url}
    (result,) = rig.run_batch([line]).results
    assert (result.custom_id, result.error, rig.model.batches[0]["endpoint"]) == ("0", None, "/v1/responses")
    assert repr(rig.model.requests[0].body["max_output_tokens"]) == "1000"


@pytest.mark.parametrize(
    ("body", "message"), [({"input": float("nan")}, "has NaN"), ({"max_output_tokens": "2.000"}, "not '2.000'")]
)
def test_a_missing_or_ambiguous_value_refuses_only_its_line(rig, path, body, message):
    path.write_text(to_json_lines([rig.make_line("plain/NaN"), rig.make_line("plain/1", **body)]))
    (problem,) = rig.run_batch(path).problems
    assert message in problem.message
    assert rig.sends == {"plain/NaN": 1}
