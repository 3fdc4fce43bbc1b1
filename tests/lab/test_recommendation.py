"""Ways in which a recommendation could mislead, each with the right value."""

import json

import numpy as np
import pytest
from openai import OpenAI
from typer.testing import CliRunner

from reasoning_guard import lab
from reasoning_guard.cli.lab import app
from reasoning_guard.lab.analysis.recommendation import Goal, recommend_strategy, split_questions
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.analysis.votes import StrategyStats
from reasoning_guard.lab.report.lab_page import measure_plotted_points
from reasoning_guard.lab.run.prompt_cache import compute_repeat_discount
from reasoning_guard.pricing.cost import Rates
from reasoning_guard.reports import Usage
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.lab.helpers import answer_correctly, create_doubling_experiment, create_experiment
from tests.lab.population import Population

CACHING = {"models": {"own": {"reasoning": True, "prices": {"input": 2, "cache_read": 0.2, "output": 10}}}}


def caching_server(shared_tokens, seen):
    """Each prompt has 20,000 tokens. It has the instructions cached, and all of a prompt that it has seen."""

    def script(request):
        cached = 20_000 if request.prompt in seen else shared_tokens
        seen.add(request.prompt)
        return Turn(text="1", thinking=1199, visible_tokens=1, input_tokens=20_000, cached_tokens=cached)

    return script


@pytest.mark.parametrize(("shared_tokens", "cost"), [(0, 0.052), (10_000, 0.034)])
def test_the_cost_is_that_of_a_question_that_is_asked_once(tmp_path, shared_tokens, cost):
    questions = [lab.Question(f"{n} " + "word" * (20_000 - shared_tokens), "1") for n in range(10)]
    options = {"repeats": 5, "policy": CACHING, "instructions": "rule" * shared_tokens}
    script = caching_server(shared_tokens, set())
    for directory in (tmp_path / "cold", tmp_path / "warmed by the first run"):
        run, model = create_experiment(directory, questions, script, ["own@2000"], **options)
        spent = run.run(concurrency=1).spent.usd
        analysis = lab.analyse(directory)
        assert analysis.settings[0].cost.value == pytest.approx(cost, rel=0.002)
    assert spent == pytest.approx(50 * 0.016)

    # A vote's second sample does repeat the question, in production too.
    vote = next(result for result in analysis.strategies if result.name == "own@2000 x3 lead 2")
    assert vote.cost.value == pytest.approx(cost + 0.016, rel=0.002)
    trial = lab.Trial(directory, analysis, strategy=vote.name, client=OpenAI(**model.options()), policy=CACHING)
    assert trial.run().cost.real.value == pytest.approx(cost + 0.016, rel=0.002)


def test_a_setting_that_fails_on_a_quarter_of_the_questions_scores_75_percent(tmp_path):
    def script(request):
        if request.model == "gpt-5.4-mini" and int(request.prompt.split()[1]) % 4 == 0:
            return Turn(error=Refusal(400, "This input is not supported."))
        return answer_correctly(request)

    settings = ["gpt-5.4-mini:low@200", "gpt-5.4:low@200"]
    create_doubling_experiment(tmp_path, script, settings, count=40, repeats=1)[0].run()
    analysis = lab.analyse(tmp_path)

    assert [result.accuracy.value for result in analysis.settings] == [0.75, 1]
    assert analysis.settings[0].failed.value == 0.25
    assert analysis.settings[0].cost.value == pytest.approx(max(r.cost_usd for r in analysis.pools.pools[0].records[1]))
    assert str(analysis.recommendation.strategy) != "gpt-5.4-mini:low@200 x1"


def test_a_null_can_be_right_and_votes(tmp_path):
    questions = [lab.Question("a", "null"), lab.Question("b", "7")]
    create_experiment(tmp_path, questions, Turn(text='{"sku": null}', thinking=9), field="sku", repeats=2)[0].run()
    analysis = lab.analyse(tmp_path)
    assert [question.success[0].value for question in analysis.questions] == [1, 0]
    assert analysis.questions[1].commonest_error == "null"
    assert analysis.pools.pools[0].votable.all()


@pytest.mark.parametrize("form", ["Category: {}.", "**{}**", "This is a {} issue, so I would pass it to that team."])
def test_a_label_is_right_however_the_response_dresses_it(tmp_path, form):
    questions = [lab.Question(f"Ticket {n}", "billing" if n % 4 else "shipping") for n in range(12)]
    create_experiment(tmp_path, questions, Turn(text=form.format("Billing"), thinking=9))[0].run()
    assert lab.analyse(tmp_path).settings[0].accuracy.value == 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [({"field": "totl"}, r"'totl'.*total"), ({"choices": ["0", "2"], "count": 2, "repeats": 50}, "choices.*total")],
)
def test_a_run_whose_responses_cannot_be_read_stops_after_five_calls(tmp_path, options, message):
    run, model = create_doubling_experiment(
        tmp_path, Turn(text='{"total": 4, "tax": 1}', thinking=9), **{"count": 50, **options}
    )
    with pytest.raises(lab.LabError, match=message):
        run.run(concurrency=32)
    assert model.bill.calls == 5


def test_a_run_in_which_nothing_was_right_gets_no_policy(tmp_path):
    create_doubling_experiment(tmp_path, Turn(text="-1", thinking=9), count=12)[0].run()
    assert lab.analyse(tmp_path).recommendation is None


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_refused_cap_fails_and_is_not_replaced(tmp_path, api):
    def script(request):
        message = f"max_tokens is too large: {request.cap}. This model supports at most 4096 completion tokens."
        return (
            Turn(error=Refusal(400, message, code="invalid_value")) if request.cap > 4096 else answer_correctly(request)
        )

    run, model = create_doubling_experiment(tmp_path, script, ["own@8000"], api=api)
    status = run.run()
    assert {request.cap for request in model.requests} == {8000}
    assert status.saved == 0
    assert "at most 4096" in status.reason


@pytest.mark.parametrize(
    "text", ["gpt-5.4:hihg", "own:lwo@400", "gpt-5.4:fast", "own:meduim", "o3@8k", "o3@8,000", "o3@400:low", "o3 low"]
)
def test_a_mistyped_setting_is_not_taken_for_a_model(text):
    with pytest.raises(lab.LabError, match=r"model\[:effort\]\[@cap\]"):
        lab.Setting.parse(text)


def test_no_option_silently_replaces_another(tmp_path):
    (tmp_path / "q.csv").write_text("subject,body,answer\nLate,Where is it?,42\n")
    arguments = ["run", str(tmp_path / "run"), str(tmp_path / "q.csv"), "-s", "gpt-5.4:low@9000", "-y"]
    arguments += ["--question-column", "subject", "--question-column", "body"]
    model = StandIn()
    with model.serve() as url:
        env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        assert CliRunner().invoke(app, arguments, env=env).exit_code == 0
        twice = CliRunner().invoke(app, [*arguments, "--field", "a", "--field", "b"], env=env)
    assert {request.prompt for request in model.requests} == {"subject: Late\n\nbody: Where is it?"}
    assert "--field was given more than once" in twice.output


def test_known_answers_as_excel_saves_them_match(tmp_path):
    (tmp_path / "q.csv").write_text("question\tanswer\na\t12,50\nb\t1.190\nc\t05.03.2024\nd\t45356\n")
    values = {"a": 12.5, "b": 1190, "c": "2024-03-05", "d": "March 5, 2024"}

    def script(request):
        return Turn(text=json.dumps({"value": values.get(request.prompt)}), thinking=9)

    create_experiment(tmp_path / "run", tmp_path / "q.csv", script, field="value")[0].run()
    assert {q.question: q.success[0].value for q in lab.analyse(tmp_path / "run").questions} == dict.fromkeys(values, 1)


def test_a_missing_value_marker_is_kept_with_a_warning(tmp_path, caplog):
    (tmp_path / "q.csv").write_text("question,answer\na,1\nb,n/a\n")
    assert lab.read_questions(tmp_path / "q.csv")[1].answer == "n/a"
    assert "'n/a' is read as a known answer" in caplog.text


def test_a_strategy_that_misses_the_goal_when_held_out_is_not_recommended():
    _, held = split_questions(100, 0)
    lucky, sound = Strategy(lab.Setting("lucky")), Strategy(lab.Setting("sound"))
    slips = np.ones(100)
    slips[held[:3]] = 0.5
    stats = {
        lucky: StrategyStats(slips, *[np.ones(100)] * 3),
        sound: StrategyStats(np.ones(100), *[np.full(100, 2.0)] * 3),
    }

    chosen = recommend_strategy(stats, Goal(tolerance=0.01))
    assert (chosen.strategy, chosen.against_best.value, chosen.passed_over) == (sound, 0, (lucky,))


def test_the_page_and_the_terminal_describe_strategies_in_words(tmp_path):
    analysis = lab.analyse(lab.import_samples(tmp_path, Population().generate_rows(40, 9)))
    output = CliRunner().invoke(app, ["analyse", str(tmp_path), "--html", str(tmp_path / "lab.html")]).stdout
    for text in (output, (tmp_path / "lab.html").read_text("utf-8")):
        assert f"Recommended: {analysis.recommendation.strategy.format_description()}" in text
        assert not any(result.name in text for result in analysis.strategies)

    cost, accuracy = measure_plotted_points(analysis)[analysis.recommendation.strategy]
    assert (cost, accuracy) == (analysis.recommendation.cost.value, analysis.recommendation.accuracy)


def test_a_trial_finds_a_strategy_by_its_description(tmp_path):
    run, server = create_doubling_experiment(tmp_path, count=10, repeats=3)
    run.run()
    description = "a majority vote of up to 3 calls to own@200 (stop at a 2-vote lead)"
    trial = lab.Trial(tmp_path, lab.analyse(tmp_path), strategy=description, client=OpenAI(**server.options()))
    assert trial.strategy == Strategy(lab.Setting("own", cap=200), 3, 2)


def test_a_repeat_is_repriced_as_a_cache_write_where_a_first_ask_is_billed_so():
    rates, usage = Rates(-1, input=4, cache_read=1, cache_write=5, output=9), Usage(3000, cached_tokens=3000)
    assert compute_repeat_discount(usage, 0.5, rates, bills_writes=False) == 1500 * 3
    assert compute_repeat_discount(usage, 0.5, rates, bills_writes=True) == 1500 * 4
    assert compute_repeat_discount(usage, 0.25, rates, bills_writes=True) == 3000 * 4  # too short a prefix to be cached


@pytest.mark.parametrize(
    ("known", "message"), [("billing", "Name one with --field"), ('{"Team": "a", "No": 1}', "known field 'No'")]
)
def test_a_known_answer_that_the_schema_rules_out_is_refused_before_any_call(tmp_path, known, message):
    schema = {"type": "object", "properties": {"team": {}, "why": {}}, "additionalProperties": False}
    with pytest.raises(lab.LabError, match=message):
        create_experiment(tmp_path, [lab.Question("a", known)], Turn(), schema=schema)
    create_experiment(tmp_path, [lab.Question("a", '{"Team": "a"}')], Turn(), schema=schema)
    create_experiment(tmp_path, [lab.Question("a", "billing")], Turn(), schema=schema, field="team")


@pytest.mark.parametrize("setting", ["gpt-5.4:high:8000", "gpt-5.4:high8000", "gpt-5.4:low 8k"])
def test_a_cap_with_no_at_sign_is_not_read_as_a_model(setting):
    with pytest.raises(lab.LabError, match="does not read as"):
        lab.Setting.parse(setting)


def test_the_note_on_precision_covers_a_lopsided_interval(tmp_path):
    lab.import_samples(tmp_path, [{"question": str(n), "answer": "1", "model": "m", "reply": "1"} for n in range(16)])
    assert any("up to 19.4 percentage points" in note for note in lab.analyse(tmp_path).notes)
