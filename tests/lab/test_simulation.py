"""The simulation against the real client, and against closed forms."""

import json
import tomllib
from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np
import pytest
from openai import OpenAI

from benchmarks.arena.clock import run_in_virtual_time
from reasoning_guard import AsyncGuardedClient, GuardedClient, NoAnswerError, TruncatedError, lab, report
from reasoning_guard.history import RELIABLE_COUNT, HistoryKey
from reasoning_guard.lab.analysis.pools import build_pools
from reasoning_guard.lab.analysis.simulation import Simulator
from reasoning_guard.lab.analysis.strategies import Strategy, list_strategies
from reasoning_guard.lab.analysis.tallies import TallyCache
from reasoning_guard.lab.analysis.votes import VoteSimulator
from reasoning_guard.lab.data.records import Record, Run, Task
from reasoning_guard.lab.run.grader import Grader
from reasoning_guard.policy.rules import Vote
from reasoning_guard.sampling.settings import Settings
from reasoning_guard.testing import StandIn, Turn
from tests.lab.helpers import answer_correctly, create_doubling_experiment, create_experiment
from tests.lab.population import Population

CHEAP, TOP = lab.Setting("gpt-5.4-mini", "low", 9000), lab.Setting("gpt-5.4", "high", 9000)
QUESTIONS, DEPTH = 24, 20
PROSE = "We add them up and get 0.5 when all is said and done, I would think."
NO_ANSWER = "I could not work that out at all, and so I am sorry."


def generate_text(rng):
    text = rng.choice([r"\boxed{0.5}", r"\boxed{\frac{1}{2}}", "The answer is 0.5.", "3", "3", "7", PROSE, NO_ANSWER])
    return rng.choice([text, text, "0.5"])


def generate_prose(rng):
    return rng.choice(["0.5", "3", PROSE, *(f"{NO_ANSWER} {rng.random()} is no use to us." for _ in range(3))])


def generate_label(rng):
    return rng.choice(["billing", "Answer: Billing.", "shipping", NO_ANSWER, NO_ANSWER, NO_ANSWER])


def generate_record(rng):
    return json.dumps({"total": rng.choice([5, 5, 6, 7]), "why": str(rng.random()), **dict.fromkeys("abcd", 0)})


def generate_number(rng):
    return str(rng.randrange(8))


def generate_quantity(rng):
    """Equality is not transitive: 5 equals both of the next two."""
    return rf"\boxed{{{rng.choice(['5', r'5 \text{ km}', r'5 \text{ kg}', '6'])}}}"


def generate_only_prose(rng):
    return rng.choice([PROSE, NO_ANSWER, f"{PROSE} {NO_ANSWER}"])


def generate_noisy_record(rng):
    return json.dumps({name: rng.choice([5, 5, 5, 6]) for name in "abcdef" if rng.random() < 0.95})


def generate_tool_use(rng):
    arguments = json.dumps({"order": rng.choice([7, 7, 8]), "amount": rng.choice([5, 5, 6])})
    return rng.choice([("refund", arguments), ("refund", arguments), ("cancel", arguments), PROSE, NO_ANSWER])


TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("refund", "cancel")]


class Scenario(NamedTuple):
    generate_output: object
    """Returns a text, or a tool's name and arguments."""
    answer: str
    options: frozendict = frozendict()
    request: frozendict = frozendict()


SCENARIOS = {
    "short": Scenario(generate_text, "1/2"),
    "numbers": Scenario(generate_number, "3"),
    "quantities": Scenario(generate_quantity, "6"),
    "prose": Scenario(generate_prose, "1/2"),
    "only prose": Scenario(generate_only_prose, "1/2"),
    "labels": Scenario(generate_label, "billing", {"choices": ("billing", "shipping")}),
    "one field": Scenario(generate_record, '{"total": 5}', {"ignore": ("why",)}),
    "records": Scenario(generate_noisy_record, json.dumps(dict.fromkeys("abcdef", 5))),
    "tools": Scenario(generate_tool_use, "refund", request={"tools": TOOLS}),
}


@pytest.fixture(scope="module", params=SCENARIOS)
def scenario(request):
    return SCENARIOS[request.param]


@pytest.fixture(scope="module")
def responses_by_model(scenario):
    """For each model and question, responses in order: some are truncated, and their lengths are far apart."""
    rng = Random(0)

    def turn(scale):
        thinking = 10_000 if rng.random() < 0.1 else round(scale * rng.uniform(1, 2))
        # Each takes a time in step with its length, as the simulation supposes.
        seconds = min(thinking + 5, TOP.cap) / 1000 + rng.random() / 1e6
        output = scenario.generate_output(rng)
        content = {"text": output} if isinstance(output, str) else {"text": "", "tool_call": output}
        return Turn(**content, thinking=thinking, visible_tokens=5, delay=seconds)

    scales = [rng.choice([20, 300, 4000]) for _ in range(QUESTIONS)]
    return {s.model: [[turn(scale) for _ in range(DEPTH)] for scale in scales] for s in (CHEAP, TOP)}


@pytest.fixture(scope="module")
def run(scenario, responses_by_model):
    questions = tuple(lab.Question(str(index), scenario.answer) for index in range(QUESTIONS))
    task = Task(
        questions=questions, settings=(CHEAP, TOP), api="responses", request=scenario.request, **scenario.options
    )
    records, grader = [], Grader(task)
    for key in np.ndindex(2, QUESTIONS, DEPTH):
        turn = responses_by_model[task.settings[key[0]].model][key[1]][key[2]]
        record = Record(*key, outcome="empty", output_tokens=turn.delay * 1000)  # with its jitter, for ties
        if turn.thinking < TOP.cap:
            record.outcome, record.text, record.calls = "completed", turn.text, tuple(filter(None, [turn.tool_call]))
        grader.grade_record(record)
        records.append(record)
    return Run(task, records)


@pytest.fixture(scope="module")
def correct_texts(run):
    return {record.text for record in run.records if record.correct}


@pytest.fixture(scope="module")
def pools(run):
    return {pool.setting: pool for pool in build_pools(run).pools}


def build_votes(pool):
    """One trial for each question, which gets the samples in their saved order."""
    return VoteSimulator(pool, [np.arange(pool.depth)[None]] * len(pool.samples), TallyCache())


def build_settings(strategy, **options):
    return Settings.from_route(Vote(**strategy.build_rules(**options)["vote"]))


def mark_winners(pool, responses):
    """Return `pool`, in which a sample counts as correct if it gives the answer that the client returned."""
    is_winner = np.zeros_like(pool.correct)
    for row, response in enumerate(responses):
        if response is None:
            is_winner[row] = ~pool.usable[row]
        elif response.model == pool.setting.model:
            calls = tuple((item.name, item.arguments) for item in response.output if item.type == "function_call")
            is_winner[row] = [(r.text, r.calls) == (response.output_text, calls) for r in pool.records[row]]
            if (question := pool.samples[row]).is_symmetric:  # its equal answers are interchangeable
                is_winner[row] = np.equal(question.group_ids, question.group_ids[is_winner[row].argmax()])
    return replace(pool, correct=is_winner)


def client_replaying(responses_by_model, **options):
    left = {model: [iter(turns) for turns in questions] for model, questions in responses_by_model.items()}
    model = StandIn(lambda request: next(left[request.model][int(request.prompt)]))
    # The async client sends a wave in a fixed order, which ties depend on.
    return AsyncGuardedClient(**model.async_options(), **options)


@pytest.mark.parametrize(
    "strategy",
    [
        Strategy(TOP, 5, 2),
        Strategy(TOP, 6, "fixed"),
        Strategy(TOP, 20, "beta"),
        Strategy(TOP, 20, "thrifty"),
        Strategy(TOP, 20, 10),  # more samples than `concurrency` lets be in flight
        Strategy(TOP, cheap=CHEAP, agree=2),
        Strategy(TOP, 9, "thrifty", CHEAP, 3),
    ],
    ids=str,
)
def test_a_pasted_block_draws_and_answers_as_simulated(scenario, responses_by_model, pools, strategy):
    client = client_replaying(
        responses_by_model, policy=tomllib.loads(strategy.format_block("task", **scenario.options))
    )
    history = client._guard.store.get_history(HistoryKey("127.0.0.1:9/v1", "task", TOP.model, TOP.effort))
    for _ in range(RELIABLE_COUNT):
        history.add(1500)

    responses, real = [], []

    async def send_calls():
        for question in range(QUESTIONS):
            typical_tokens = history.summary.mean
            try:
                response = await client.route("task").responses.create(
                    model="o3", input=str(question), **scenario.request
                )
                responses.append(response)
            except TruncatedError as error:
                response = error
                responses.append(None)
            real.append((typical_tokens, [1, report(response).usage.output_tokens, len(report(response).attempts)]))

    run_in_virtual_time(send_calls())
    settings = build_settings(strategy, **scenario.options)
    votes = {setting: build_votes(mark_winners(pool, responses)) for setting, pool in pools.items()}
    for question, (typical_tokens, expected) in enumerate(real):
        simulated = np.array(votes[TOP].simulate_vote(settings, typical_tokens))[:, question]
        if strategy.cheap:
            below, escalation_rate = votes[CHEAP].simulate_first_stage(replace(settings, n=strategy.agree))
            simulated = np.array(below)[:, question] + escalation_rate[question] * simulated
        assert simulated[:3].tolist() == pytest.approx(expected, abs=0.1), question


def test_a_fixed_vote_is_worked_out_as_it_would_be_played(scenario, pools):
    votes = build_votes(pools[TOP])
    for n in range(2, 10):
        assert np.array_equal(
            votes.simulate_fixed_vote(n),
            votes.simulate_vote(build_settings(Strategy(TOP, n), **scenario.options), None),
        )


def test_questions_that_share_tallies_get_the_results_of_their_own(scenario, pools):
    rng, pool = np.random.default_rng(0), pools[TOP]
    orders = [rng.random((5, DEPTH)).argsort(axis=1) for _ in pool.samples]
    unshared = replace(pool, samples=[question._replace(is_symmetric=False) for question in pool.samples])
    first, second = (VoteSimulator(each, orders, TallyCache()) for each in (pool, unshared))
    settings = build_settings(Strategy(TOP, DEPTH, "thrifty"), **scenario.options)
    assert np.array_equal(first.simulate_vote(settings, 1500), second.simulate_vote(settings, 1500))
    assert all(np.array_equal(first.simulate_fixed_vote(n), second.simulate_fixed_vote(n)) for n in range(1, DEPTH + 1))


@pytest.mark.parametrize("scenario", ["numbers", "labels"], indirect=True)
def test_best_of_draws_as_the_client_does(responses_by_model, correct_texts, pools):
    client = client_replaying(responses_by_model, policy={"defaults": {"max_cap": TOP.cap}})

    async def drawn(question):
        verifier = lambda sample: sample.text in correct_texts  # noqa: E731
        try:
            chosen = await client.best_of(model=TOP.model, input=str(question), n=DEPTH, verifier=verifier)
        except NoAnswerError as error:
            chosen = error.selection
        return len(chosen.samples)

    async def main():
        return [await drawn(question) for question in range(QUESTIONS)]

    assert run_in_virtual_time(main()) == build_votes(pools[TOP]).simulate_best_of(DEPTH).samples.tolist()


@pytest.mark.parametrize(
    ("strategy", "arguments", "sent"),
    [
        (Strategy(TOP), {"reasoning": {"effort": "low"}, "max_output_tokens": 100}, [("gpt-5.4", "high", 9000)]),
        (Strategy(CHEAP), {"reasoning": {"effort": "high"}}, [("gpt-5.4-mini", "low", 9000)]),
        (Strategy(TOP, 3, 2, CHEAP, 2), {}, [("gpt-5.4-mini", "low", 9000)] * 2 + [("gpt-5.4", "high", 9000)] * 2),
        (
            Strategy(TOP, cheap=lab.Setting("gpt-4.1", cap=9000), agree=2),
            {},
            [("gpt-4.1", None, 9000)] * 2 + [("gpt-5.4", "high", 9000)],
        ),
    ],
)
def test_a_block_decides_the_model_the_effort_and_the_cap(tmp_path, strategy, arguments, sent):
    policy = tmp_path / "guard.toml"
    policy.write_text('[defaults]\nmode = "observe"\nmax_effort = "medium"\n' + strategy.format_block('a "b".c'))
    model = StandIn([Turn(text="1", thinking=9), Turn(text="2", thinking=9)])
    GuardedClient(**model.options(), policy=policy).route('a "b".c').responses.create(
        model="o3", input="?", **arguments
    )
    assert [(request.model, request.effort, request.cap) for request in model.requests] == sent


@pytest.mark.parametrize("sequence", ["arrr", "araraa", "araa", "abrrrb", "r"])
def test_refusals_vote_as_simulated(tmp_path, sequence):
    turns = {"a": {"text": "1"}, "b": {"text": "2"}, "r": {"refusal": "No."}}
    script = [Turn(**turns[letter], thinking=9, visible_tokens=1, delay=1) for letter in sequence.ljust(6, "a")]
    create_experiment(tmp_path, [lab.Question("0", "1")], [replace(t, delay=0) for t in script], repeats=6)[0].run(
        concurrency=1
    )
    expected = build_votes(build_pools(lab.load(tmp_path)).pools[0]).simulate_vote(
        build_settings(Strategy(TOP, 6, 2)), None
    )

    client = client_replaying({TOP.model: [script]}, policy=tomllib.loads(Strategy(TOP, 6, 2).format_block("task")))
    response = run_in_virtual_time(client.route("task").responses.create(model="o3", input="0"))
    assert (response.output_text == "1", len(report(response).attempts)) == (expected.accuracy[0], expected.samples[0])


def test_no_ladder_is_offered_that_a_route_could_not_run():
    for cheap in (lab.Setting("gpt-5.4-mini", "low", 500), lab.Setting("gpt-5-mini", None, 9000)):
        assert not any(strategy.cheap for strategy in list_strategies({cheap: 9, TOP: 9}))
    assert max(strategy.n for strategy in list_strategies({TOP: 7})) == 7


def test_five_repeats_give_unbiased_votes_and_ladders():
    population = Population()
    cheap, strong = population.settings
    simulator = Simulator(build_pools(population.generate_run(6000, 5)))
    single = (
        population.compute_accuracy(Strategy(strong)) - simulator.simulate_strategy(Strategy(strong)).accuracy.mean()
    )
    for strategy in (Strategy(strong, 5, "fixed"), Strategy(strong, 5, 2), Strategy(strong, 3, 2, cheap, 3)):
        assert simulator.simulate_strategy(strategy).accuracy.mean() + single == pytest.approx(
            population.compute_accuracy(strategy), abs=0.006
        )


def test_a_trial_agrees_with_the_simulation_until_the_model_changes(tmp_path):
    rng = Random(0)

    def script(request):
        return (
            answer_correctly(request)
            if rng.random() < 0.7
            else answer_correctly(request, text=str(rng.randrange(100, 103)))
        )

    run, model = create_doubling_experiment(tmp_path, script, count=30, repeats=5)
    run.run(concurrency=1)
    analysis, before = lab.analyse(tmp_path, tolerance=0.05), model.bill.calls
    options = {"policy": {"models": {"own": {"prices": {"input": 0, "output": 1000}}}}}
    trial = lab.Trial(tmp_path, analysis, client=OpenAI(**model.options()), **options)

    comparison = trial.run(concurrency=1, max_usd=20)
    assert trial.strategy.n > 1
    assert comparison.agrees
    assert comparison.accuracy.simulated == analysis.recommendation.accuracy
    assert comparison.cost.real.value * 15 == pytest.approx((model.bill.calls - before) * 0.1)

    worse = OpenAI(**StandIn(Turn(text="-1", thinking=9)).options())
    assert not lab.Trial(tmp_path, analysis, strategy="own@200 x1", client=worse, **options).run().agrees
