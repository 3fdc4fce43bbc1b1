"""Workbooks, and known answers in a locale's notation."""

import datetime
import json
import sys
from pathlib import Path

import openpyxl
import pytest

from reasoning_guard import lab
from reasoning_guard.lab.analysis.known_answers import matches_known
from reasoning_guard.lab.data import workbooks

WORKBOOKS = Path(__file__).parent / "workbooks"


def read(tmp_path, content, **options):
    (tmp_path / "q.csv").write_text(content, "utf-8")
    return lab.read_questions(tmp_path / "q.csv", **options)


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_a_workbooks_cells_keep_their_values(kind, caplog):
    assert {question.text: question.answer for question in lab.read_questions(WORKBOOKS / f"questions.{kind}")} == {
        "How many?": "42",
        "How much?": "1.19",
        "When?": "2024-02-01",
        "Paid?": "true",
        "Où?": "Bogotá",
        "Total": "43.19",
    }
    assert "row 10: the last row, 'Total', is read as a question" in caplog.text


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (2134, "00000", "02134"),
        (21341234, "00000\\-0000", "02134-1234"),
        (6175551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(617) 555-1234"),
        (5551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "555-1234"),
        (7, '"INV-"000', "INV-007"),
        (3.1, "0.00", "3.10"),
        (2.675, "0.00", "2.68"),
        (0.256, "0.0#%", "25.6%"),
        (-1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "-$1234.50"),
        (1190.5, r"#,##0.00\ [$€-407]", "1190.50 €"),
        (1190.5, '_(* #,##0.00_);_(* (#,##0.00);_(* "-"??_);_(@_)', "1190.50"),
        (12345, "0.00E+00", "12345"),
        (12345, "#,##0,", "12345"),
        (0.5, "# ?/?", "0.5"),
        (datetime.time(12, 30), "h:mm", "12:30"),
        ("1.190", "@", "1.190"),
    ],
)
def test_an_xlsx_number_is_read_as_displayed(tmp_path, value, number_format, expected):
    book = openpyxl.Workbook()
    for reference, content in {"B3": "question", "C3": "answer", "B5": "a", "C5": value}.items():
        book.active[reference] = content
    book.active["C5"].number_format = number_format
    book.save(tmp_path / "q.xlsx")
    assert lab.read_questions(tmp_path / "q.xlsx") == [lab.Question("a", expected)]


@pytest.mark.parametrize("kind", ["xls", "ods"])
def test_other_workbooks_apply_number_formats(kind):
    questions = lab.read_questions(WORKBOOKS / f"formats.{kind}")
    assert [question.answer for question in questions] == ["02134", "3.10", "25%", "1190", "1.190"]


def test_a_workbook_is_recognized_under_another_suffix(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["How many?", 42])
    book.save(path := tmp_path / "renamed.csv")
    assert lab.read_questions(path) == [lab.Question("How many?", "42")]


def test_a_number_format_does_not_round_an_imported_cost(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer", "model", "reply", "cost_usd"])
    book.active.append(["a", 3.14159, "m", "3.14159", 0.0012])
    book.active["B2"].number_format = book.active["E2"].number_format = "0.00"
    book.save(tmp_path / "s.xlsx")
    (record,) = lab.import_samples(tmp_path / "run", tmp_path / "s.xlsx").records
    assert (record.cost_usd, record.correct) == (0.0012, True)


def test_the_sheet_is_never_guessed(monkeypatch):
    def sheet(name):
        return lab.read_questions(WORKBOOKS / "two_sheets.xlsx", saved_as=lab.SavedAs(sheet=name))

    assert sheet("New") == [lab.Question("a", "0.3"), lab.Question("merged with a", "0.3")]
    for name, message in [
        (None, "'Old', 'New' all have these columns. Choose one with --sheet"),
        ("Old", "sheet 'Old', row 3: the known answer '#DIV/0!'"),
        ("Other", "no sheet 'Other' among 'Old', 'New'"),
    ]:
        with pytest.raises(lab.LabError, match=message):
            sheet(name)
    monkeypatch.setattr(workbooks, "MAX_CELLS", 0)
    with pytest.raises(lab.LabError, match="spans more than 0 cells"):
        sheet("New")


def test_utf_8_text_needs_no_extra(tmp_path, monkeypatch):
    for name in ("openpyxl", "python_calamine", "xlrd"):
        monkeypatch.setitem(sys.modules, name, None)
    assert read(tmp_path, "question,answer\nOù?,1\n") == [lab.Question("Où?", "1")]
    with pytest.raises(lab.LabError, match=r"\[cli\] extra"):
        lab.read_questions(WORKBOOKS / "questions.xlsx")


@pytest.mark.parametrize(
    ("cells", "saved_as", "answers"),
    [
        (["12,50", "1.190", "1.190,50 €"], {}, ["12.50", "1190", "1190.50 €"]),
        (["0.5", "1.190", "$1,250.00", "12 500"], {}, ["0.5", "1.190", "$1250.00", "12500"]),
        (["(3.5)", "3.5-", "(1,2)", "\uff11\uff12"], {}, ["-3.5", "-3.5", "(1,2)", "12"]),
        (["1.190"], {"decimal": "comma"}, ["1190"]),
        (["1.190"], {"decimal": "point"}, ["1.190"]),
        (["01/02/2024", "31/01/24"], {}, ["2024-02-01", "2024-01-31"]),
        (["01/02/2024", "1/31/2024 2:30 PM"], {}, ["2024-01-02", "2024-01-31 14:30:00"]),
        (["12.11.10"], {"dates": "dmy"}, ["2010-11-12"]),
        (["01/02/2024"], {"dates": "mdy"}, ["2024-01-02"]),
        (["01.02.2024", "1-Feb-24", "2024/2/1", "February 1st, 2024", "2024-02-01 00:00"], {}, ["2024-02-01"] * 5),
        (["1.2.3", "01234", "1/2", "E11.9", "Na", "null"], {}, ["1.2.3", "01234", "1/2", "E11.9", "Na", "null"]),
        (["1.190", "n/a", "1/2/10"], {"as_written": True}, ["1.190", "n/a", "1/2/10"]),
    ],
)
def test_known_answers_are_read_by_what_the_column_shows(tmp_path, cells, saved_as, answers):
    content = "question;answer\n" + "".join(f"q{number};{cell}\n" for number, cell in enumerate(cells))
    assert [question.answer for question in read(tmp_path, content, saved_as=lab.SavedAs(**saved_as))] == answers


def test_a_comma_file_keeps_its_lists_and_a_choice_may_be_n_a(tmp_path):
    found = read(tmp_path, 'question,answer\na,"1,2"\nb,N/A\n', choices=["n/a", "yes"])
    assert [question.answer for question in found] == ["1,2", "N/A"]


def test_an_imported_price_shows_the_decimal_mark(tmp_path):
    (tmp_path / "s.csv").write_text('question,answer,model,reply,seconds,cost_usd\na,1,m,1,"1,250","0,02"\n')
    (record,) = lab.import_samples(tmp_path / "run", tmp_path / "s.csv").records
    assert (record.seconds, record.cost_usd) == (1.25, 0.02)


def test_a_reply_may_spell_a_date_as_the_file_does(tmp_path):
    (tmp_path / "s.csv").write_text(
        "question,answer,model,reply\na,01/02/2024,m,Answer: 01/02/2024\nb,13/02/2024,m,Answer: 2024-02-14\n"
    )
    assert [record.correct for record in lab.import_samples(tmp_path / "run", tmp_path / "s.csv").records] == [
        True,
        False,
    ]


def test_a_template_takes_columns_and_leaves_all_else_as_text(tmp_path):
    content = 'Subject,Ticket body,answer\n{ticket body},"{0.__class__} \\1",1\n'
    template = '{subject} / {{ Ticket body }} as {"label": 1} \\{x}'
    (question,) = read(tmp_path, content, template=template)
    assert question.text == '{ticket body} / {0.__class__} \\1 as {"label": 1} {x}'
    for wrong, message in [
        ("{subject.upper}", "no column 'subject.upper'"),
        ("Sort this.", "names no column"),
        ("{subject} {answer}", "cannot be part of the question"),
    ]:
        with pytest.raises(lab.LabError, match=message):
            read(tmp_path, content, template=wrong)


def test_several_answer_columns_are_a_record(tmp_path):
    (question,) = read(tmp_path, "question;Net total;due\na;1.190,50;\n", answer_column=["Net total", "due"])
    assert json.loads(question.answer) == {"Net total": "1190.50", "due": None}


def test_a_lone_column_may_hold_commas(tmp_path):
    found = read(tmp_path, 'question\nWell, why?\n"One,\ntwo"\n', answer_column=None)
    assert found == [lab.Question("Well, why?"), lab.Question("One,\ntwo")]


@pytest.mark.parametrize(
    ("answer", "known", "is_right"),
    [
        (12.5, "12,50", True),
        (True, "TRUE", True),
        ("O'Brien", "O\u2019Brien", False),
        (True, "1", False),
        (None, "0", False),
        (0, "null", False),
        ("01/02/2024", "2024-02-01", False),
        ({"category": "billing"}, "billing", True),
        ({"net_total": 5, "why": "so"}, '{"Net total": "5.00"}', True),
        ({"a": 1}, '{"a": 1, "b": null}', False),
        ({"a": 1}, "{}", False),
        ([2, 1], "[1, 2]", False),
    ],
)
def test_what_matches_a_known_answer(answer, known, is_right):
    assert matches_known(answer, known) is is_right


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (["3.142", "7", "$2.125"], ["3.142", "7", "$2.125"]),
        (["1,2", "0.5", "3.142", "10.100.200.100"], ["1,2", "0.5", "3.142", "10.100.200.100"]),
        (["1,250", "7"], ["1250", "7"]),
        (["12,50", "1,250"], None),
        (["1.190,50", "1.190", "1.190.000"], ["1190.50", "1190", "1190000"]),
        (["1,2", "3.142"], None),
        (["192.168.100.200", "3.142"], ["192.168.100.200", "3.142"]),
    ],
)
def test_commas_and_json_mean_decimal_points_unless_a_cell_speaks_against_it(tmp_path, kind, cells, answers):
    rows = [{"question": f"q{number}", "answer": cell} for number, cell in enumerate(cells)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join('{question},"{answer}"\n'.format(**r) for r in rows))
    if answers is None:
        with pytest.raises(lab.LabError, match="--decimal"):
            lab.read_questions(tmp_path / f"q.{kind}")
    else:
        assert [question.answer for question in lab.read_questions(tmp_path / f"q.{kind}")] == answers


@pytest.mark.parametrize(
    ("cell", "answer", "wrong"),
    [
        *((cell, 1190.5, 1190) for cell in ["R$ 1.190,50", "1 190,50 ₽", "1.190,50 kr.", "CHF 1\u2019190.50"]),
        ("1.190,50 €", "1190.50", "$1190.50"),
        ("WAHR", True, False),
        ("FAUX", "False", "True"),
    ],
)
def test_a_cell_in_another_locale_matches_its_value(tmp_path, cell, answer, wrong):
    (question,) = read(tmp_path, f"question;answer\na;{cell}\n")
    assert (matches_known(answer, question.answer), matches_known(wrong, question.answer)) == (True, False)


@pytest.mark.parametrize("cell", ["#NV", "#N/D", "#¡VALOR!", "#NOM?", "#ЗНАЧ!"])
def test_an_error_in_another_language_is_refused(tmp_path, cell):
    with pytest.raises(lab.LabError, match="spreadsheet's error"):
        read(tmp_path, f"question;answer\na;{cell}\n")
