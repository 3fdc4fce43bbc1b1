import csv
import gzip
import json

import pytest
from typer.testing import CliRunner

from reasoning_guard import lab
from reasoning_guard.cli.lab import app
from reasoning_guard.lab.data import questions, tables

EXPECTED = [lab.Question("Add 1,\nand 2", "3"), lab.Question("Où?", "Bogotá")]
ROWS = [{"question": question.text, "answer": question.answer} for question in EXPECTED]


def write(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", 'question,answer\n"Add 1,\nand 2",3\nOù?,Bogotá'),
        (
            "excel.csv",
            '\ufeffsep=;\r\nMy set\r\n\r\n Answer ;QUESTION;;\r\n3;"Add 1,\r\nand 2";;\r\n;;;\r\nBogotá;Où?\r\n',
        ),
        ("pasted.csv", 'question,answer\n"Add\xa01,\nand 2",\uff13\nOu\u0300?,Bogota\u0301'),
        ("unnamed column.csv", 'question,answer,\n"Add 1,\nand 2",3,a note\nOù?,Bogotá,\n'),
        ("joined.tsv", 'question\tanswer\n"Add 1,\nand 2"\t3\nquestion\tanswer\nOù?\tBogotá\nOù?\tBogotá\n'),
        ("unicode text.txt", 'question\tanswer\r\n"Add 1,\r\nand 2"\t3\r\nOù?\tBogotá\r\n'.encode("utf-16")),
        ("list.json", '[{"question": "Add 1,\\nand 2", "answer": 3},\n {"question": "Où?", "answer": "Bogotá"}]'),
        ("indented.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("from a chat.jsonl", "```json\n// my set\n" + "\n".join(map(json.dumps, ROWS)) + "\n```\n"),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("index.json", json.dumps(dict(enumerate(ROWS)))),
        ("columns.json", json.dumps({name: {"0": ROWS[0][name], "1": ROWS[1][name]} for name in ROWS[0]})),
        ("lists.json", json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]})),
        ("split.json", json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]})),
        ("table.md", '| question | answer |\n|:---|---:|\n| "Add 1,\nand 2"| 3 |\n| Où? | Bogotá |\n'),
        ("lines.txt", "\n".join(map(json.dumps, ROWS))),
        ("set.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0)),
        ("set.jsonl", '{"question": "Add 1,\\nand 2", "answer": 3}\n\n{"Question": "Où?", "answer": "Bogotá"}'),
    ],
)
def test_questions_are_read_as_people_save_them(tmp_path, name, content):
    assert lab.read_questions(write(tmp_path, name, content)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "Title\nquestion,gold\na,1\n", "line 2: no column 'answer' among 'question', 'gold'"),
        ("q.csv", "question,answer,answer\na,1,2\n", "line 1: two columns are named 'answer'"),
        ("q.csv", 'question,answer\n"a\nb",1\nc,\n', "line 4: the known answer is empty"),
        ("q.csv", "question,answer\nAdd 1, 2,3\n", "line 2: 3 cells under 2 columns"),
        ("q.csv", "question,answer\na,1\nb\n", "line 3: the row 'b' ends before the column 'answer'"),
        ("q.csv", 'question,answer\na,1\n"b,2\nc,3\n', "line 3: unexpected end of data"),
        ("q.csv", "question,answer\na,1\na,2\n", "line 3: this question came before with the answer '1'"),
        ("q.csv", "question;answer\na;1.190\n", r"line 2: '1.190' can mean 1.190 \(--decimal point\) or 1190"),
        ("q.csv", "question;answer\na;1,190\n", "line 2: '1,190' can mean 1190 .* or 1.190"),
        ("q.csv", "question,answer\na,01/02/2024\n", r"line 2: .* 2024-02-01 \(--dates dmy\) or 2024-01-02"),
        ("q.csv", "question,answer,\nAdd 1, 2,3,\n", "line 2: 4 cells under 3 columns"),
        ("q.xlsx", "question,answer\na,1\n", "cannot be read as a workbook"),
        ("q.jsonl", '{"question": "a", "answer": null}', "line 1: the known answer is empty.*write null as text"),
        ("q.csv", "question,answer\na,#DIV/0!\n", "line 2: the known answer '#DIV/0!' is a spreadsheet's error"),
        ("q.csv", "question,answer\n", "holds no questions"),
        ("q.jsonl", '{"question": "a", "answer": 0}\n{"question": "b"}\n', "line 2: no 'answer'"),
        ("q.jsonl", '{"question": "a", "answer": 0}\n{"question', "line 2: not JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(lab.LabError, match=message):
        lab.read_questions(write(tmp_path, name, content))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Wie groß ist die Gebühr für Köln, in €?"),
        ("cp1251", "Какой город столица России?"),
        ("cp932", "日本の首都はどこですか"),
    ],
)
def test_a_windows_code_page_is_detected_and_named(tmp_path, caplog, encoding, text):
    path = write(tmp_path, "q.csv", f"question;answer\r\n{text};2\r\n".encode(encoding))
    assert lab.read_questions(path, saved_as=lab.SavedAs(encoding=encoding))[-1].text == text
    assert not caplog.text
    assert lab.read_questions(path)[-1].text == text
    assert f"was read as {encoding}" in caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "answers",
    [
        ["12.11.10", "10.11.12", "2024.1.2"],
        ["3.10", "3.9", "007"],
        ["NA", "N/A", "NaN", "None", "-", "?", "TBD"],
        ["(3)", "5-", "##", "#tag!", "10-11-12", "5 of 2024", "2024-13-01"],
        ["1,2", "1,2,3", "100 200 300", "10/20/30", "192.168.100.200", "1.5"],
        ["=1+1", 'a "b"', "x" * 150_000],
    ],
    ids=lambda answers: answers[0],
)
def test_a_cell_of_uncertain_type_is_kept(tmp_path, delimiter, answers):
    rows = list(zip(["Sum", "Total", "Subtotal", "question", "NA", "3.10", "1,2"], answers, strict=False))
    with (tmp_path / "q.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert [(question.text, question.answer) for question in lab.read_questions(tmp_path / "q.csv")] == rows


def test_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    path = write(tmp_path, "q.csv", "question,answer\na,1\nb,2\n")
    monkeypatch.setattr(questions, "MAX_QUESTIONS", 1)
    with pytest.raises(lab.LabError, match="line 3: more than 1 questions"):
        lab.read_questions(path)
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 10)
    with pytest.raises(lab.LabError, match="larger than 10 bytes"):
        lab.read_questions(path)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("o3:low@400", ("o3", "low", 400)),
        ("a@b:none", ("a@b", "none", None)),
        *(
            (name, (name, None, None))
            for name in (
                "qwen3:8b",
                "phi3:mini",
                "gpt-oss:latest",
                "openai/o3:online",
                "ft:o4-mini:acme::id",
                "c@20240229",
            )
        ),
    ],
)
def test_a_setting_is_read_from_its_name(text, parts):
    assert lab.Setting.parse(text) == lab.Setting(*parts)
    assert str(lab.Setting(*parts)) == text


def test_an_effort_has_any_case_and_a_colon_ends_an_unusual_name():
    assert lab.Setting.parse("o3:HIGH") == lab.Setting("o3", "high")
    assert lab.Setting.parse("own:slow:@400") == lab.Setting("own:slow", None, 400)


def test_recorded_samples_are_scored_priced_and_saved(tmp_path):
    samples = write(
        tmp_path,
        "samples.csv",
        "question,answer,model,cap,reply,input_tokens,output_tokens,outcome,correct\n"
        "Halve 1,0.5,own,100,The answer is 0.5.,10,20,,\n"
        "Halve 1,0.5,own,100,0.5,10,100,,\n"
        "Halve 1,0.5,own,100,,,,failed,\n"
        "Halve 1,0.5,own,100,0.5,10,30,,FALSE\n",
    )
    policy = write(tmp_path, "guard.toml", "[models.own]\nprices = { input = 1000, output = 2000 }\n")
    arguments = ["import", str(tmp_path / "run"), str(samples), "--policy", str(policy), "--json"]

    assert json.loads(CliRunner().invoke(app, arguments).stdout) == {
        "samples": 4,
        "questions": 1,
        "settings": ["own@100"],
    }
    records = lab.load(tmp_path / "run").records
    assert [(r.outcome, r.correct) for r in records] == [
        ("completed", True),
        ("truncated", False),
        ("failed", None),
        ("completed", False),
    ]
    assert records[0].cost_usd == pytest.approx(0.05)
    assert "already holds samples" in CliRunner().invoke(app, arguments).stdout


@pytest.mark.parametrize(
    ("tokens", "seconds"), [("1,200", "0.5"), ("1.200", "0,5"), ("1 200", "0,5"), ("1200.0", ".5")]
)
def test_imported_numbers_are_read_in_the_files_own_notation(tmp_path, tokens, seconds):
    content = f"question;answer;model;reply;output_tokens;seconds\na;1;m;1;{tokens};{seconds}\n"
    (record,) = lab.import_samples(tmp_path / "run", write(tmp_path, "s.csv", content)).records
    assert (record.output_tokens, record.seconds) == (1200, 0.5)


@pytest.mark.parametrize("tokens", ["1.5", "2.000", "-1", "nan"])
def test_an_unclear_count_is_refused_with_its_line(tmp_path, tokens):
    samples = write(tmp_path, "s.csv", f'question,answer,model,reply,output_tokens\na,1,m,1,"{tokens}"\n')
    with pytest.raises(lab.LabError, match="line 2: output_tokens"):
        lab.import_samples(tmp_path / "run", samples)
