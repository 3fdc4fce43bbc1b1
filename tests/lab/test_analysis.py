import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from reasoning_guard import lab
from reasoning_guard.cli.lab import app
from reasoning_guard.lab.analysis.intervals import compute_wilson_interval, estimate_rate, estimate_ratio
from reasoning_guard.lab.analysis.recommendation import Goal, recommend_strategy, split_questions
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.analysis.votes import StrategyStats
from reasoning_guard.testing import StandIn
from tests.lab.helpers import answer_correctly
from tests.lab.population import Population


def rows(question, model, answers, **more):
    return [{"question": question, "answer": "1", "model": model, "extracted": a, **more} for a in answers]


def test_intervals_match_known_values():
    interval = compute_wilson_interval(0.8, 50)
    assert (interval.low, interval.high) == pytest.approx((0.6696, 0.8876), abs=1e-4)
    assert estimate_rate(np.array([1.0] * 40 + [0.0] * 10)).low == pytest.approx(interval.low)
    assert estimate_rate(np.ones(100)).low == pytest.approx(0.963, abs=1e-3)
    assert estimate_ratio(np.ones(3), np.zeros(3)).value == float("inf")


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    population = Population()
    hits = [population.check_coverage(60, 5, seed) for seed in range(150)]
    coverage = {name: np.mean([hit[name] for hit in hits]) for name in hits[0]}
    assert min(coverage.values()) >= 0.88, coverage
    assert np.mean(list(coverage.values())) == pytest.approx(0.95, abs=0.025)


def test_each_question_gets_its_verdict(tmp_path):
    cheap = {"solved": "11111", "helps": "11123", "hurts": "22211", "never": "22223", "unclear": "11223"}
    samples = [row for name, answers in cheap.items() for row in rows(name, "small", answers, cost_usd=0.01)]
    analysis = lab.analyse(lab.import_samples(tmp_path, samples))

    assert [(q.question, q.verdict) for q in analysis.questions] == [(name, name) for name in cheap]
    assert [q.commonest_error for q in analysis.questions] == [None, "2", "2", "2", "2"]
    (setting,) = analysis.settings
    assert (setting.accuracy.value, setting.cost_per_correct.value) == pytest.approx((0.48, 0.01 / 0.48))
    assert analysis.curves[1].best_of.value == pytest.approx((1 + 0.9 + 0.7 + 0 + 0.7) / 5, abs=0.02)
    assert analysis.recommendation is None
    assert "at least 10 questions" in analysis.notes[-1]
    assert any("One is '1', where the most frequent response was '2'" in note for note in analysis.notes)


def test_one_half_of_the_questions_chooses_and_the_other_checks_and_quotes():
    choosing, held = split_questions(400, 0)

    def stats(on_choosing, on_held, cost):
        right = np.empty(400)
        right[choosing], right[held] = on_choosing, on_held
        return StrategyStats(right, *[np.full(400, cost)] * 3)

    lucky, sound, expensive = (Strategy(lab.Setting(name)) for name in ("lucky", "sound", "expensive"))
    table = {lucky: stats(0.9, 0.5, 1.0), sound: stats(0.955, 0.95, 2.0), expensive: stats(0.96, 0.95, 8.0)}

    def outcome(**goal):
        chosen = recommend_strategy(table, Goal(**goal))
        return chosen.strategy, round(chosen.accuracy.value, 3), chosen.verdict

    assert outcome() == (sound, 0.95, "met")
    assert outcome(tolerance=0) == (expensive, 0.95, "best")
    assert outcome(target=0.9) == (sound, 0.95, "met")
    assert outcome(target=0.945) == (sound, 0.95, "open")
    assert outcome(target=0.955) == (expensive, 0.95, "missed")
    assert outcome(target=0.99) == (expensive, 0.95, "unreachable")
    assert recommend_strategy(table, Goal()).times_cheaper.value == 4
    with pytest.raises(lab.LabError, match="not 90"):
        Goal(target=90)


def test_the_page_keeps_questions_and_names_as_text(tmp_path):
    attack = "<script>alert(1)</script> $\\frac{$"
    samples = [row for q in range(10) for row in rows(f"{attack} {q}", attack, ["1", attack, attack], output_tokens=9)]
    lab.analyse(lab.import_samples(tmp_path, samples)).write_html(tmp_path / "lab.html")
    page = (tmp_path / "lab.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; $\\frac{$ 9" in page
    assert page.count('src="data:image/png') == page.count("src=") == 4


def test_the_commands_from_questions_to_trial(tmp_path):
    questions, scorer, directory = tmp_path / "q.csv", tmp_path / "score.py", str(tmp_path / "run")
    questions.write_text("prompt,gold\n" + "".join(f"Double {n},{2 * n}\n" for n in range(10)))
    scorer.write_text("def exact(text, question):\n    return text == question.answer\n")
    model = StandIn(answer_correctly)
    with model.serve() as url:

        def command(*arguments, code=0, typed=None):
            env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
            result = CliRunner().invoke(app, list(map(str, arguments)), env=env, input=typed)
            assert result.exit_code == code, result.output
            return json.loads(result.stdout) if "--json" in arguments else result.stdout

        scored = ["--scorer", f"{scorer}:exact"]
        run = ["run", directory, questions, "-s", "gpt-5.4:low@200", "--repeats", 2, *scored]
        assert "line 1: no column 'question'" in command(*run, "--json", code=1)["error"]
        run += ["--question-column", "prompt", "--answer-column", "gold"]
        assert "4,000 output tokens" in command(*run, typed="n\n", code=1)
        assert (
            command(*run, "--estimate", "--json")["estimate"][0].items() >= {"calls": 20, "reply_tokens": 200}.items()
        )
        assert not model.requests
        assert command(*run, "-y", "--max-tokens", 500, "--json", code=1)["run"]["stopped"] == "limit"
        assert "20 of 20 saved" in command(*run, typed="y\n")

        analysis = command("analyse", directory, "--route", "sums", "--json")
        assert analysis["recommendation"]["accuracy"]["value"] == 1
        assert "genai-prices" in analysis["prices"][0]
        assert analysis["recommendation"]["block"] in command("analyze", directory, "--route", "sums")
        assert "scored by exact" in command("trial", directory, "-y", "--json", code=1)["error"]
        assert command("trial", directory, *scored, "-y", "--json")["collected"]["wanted"] == 5
        assert "within chance" in command("trial", directory, *scored, "-y")
        assert model.bill.calls == 25


def test_importing_the_lab_loads_no_plots_or_commands():
    code = "import sys, reasoning_guard.lab; sys.exit(bool({'matplotlib', 'typer', 'jinja2'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_accuracy_by_label_and_against_agreement(tmp_path):
    kinds = [("billing", "bbbbb")] * 6 + [("shipping", "ssssb")] * 2 + [("shipping", "bbbss")] * 2
    texts = {"b": "Answer: Billing.", "s": "shipping"}
    samples = [
        {"question": str(number), "answer": known, "model": "m", "reply": texts[letter], "cost_usd": 0.01}
        for number, (known, responses_by_model) in enumerate(kinds)
        for letter in responses_by_model
    ]
    lab.import_samples(tmp_path, samples, choices=["billing", "shipping"])
    analysis = lab.analyse(tmp_path)

    labels = [(part.name, part.questions, part.accuracy[0].value, part.commonest_error) for part in analysis.labels]
    assert labels == [("billing", 6, 1, None), ("shipping", 4, pytest.approx(0.6), "billing")]
    steps = [(step.agree, step.automated.value, step.accuracy.value) for step in analysis.agreement]
    assert steps == [(5, 0.6, 1), (4, 0.8, 1), (3, 1, 0.8)]
    assert [step.accuracy_of_rest and step.accuracy_of_rest.value for step in analysis.agreement] == [0.5, 0, None]
    assert analysis.agreement[0].accuracy.low == pytest.approx(compute_wilson_interval(1, 6).low)
    assert analysis.agreement[0].cost.value == pytest.approx(0.05)

    printed = CliRunner().invoke(app, ["analyse", str(tmp_path), "--html", str(tmp_path / "lab.html")]).stdout
    for text in (printed, (tmp_path / "lab.html").read_text("utf-8")):
        assert "by known label" in text
        assert "4 of 5 agree" in text
    assert analysis.to_dict()["agreement"][1]["automated"]["value"] == 0.8
