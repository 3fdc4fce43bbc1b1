"""The real client's accuracy over every sequence of samples equals the formulas, also where sampling lowers it."""

import itertools
import math

import numpy as np
import pytest

from reasoning_guard import GuardedClient, NoAnswerError, plan
from reasoning_guard.testing import StandIn, Turn

CORRECT = "0"


@pytest.fixture
def select_answer():
    """Return a function that runs a strategy on given answers. After `NoAnswerError`, the first sample counts."""
    queue = []
    client = GuardedClient(**StandIn(lambda _: Turn(text=queue.pop(0), thinking=1), keep_requests=False).options())

    def select(strategy, answers, **options):
        queue[:] = answers
        try:
            return getattr(client, strategy)(
                model="gpt-6.2-sol", input="Hi", concurrency=1, n=len(answers), **options
            ).answer
        except NoAnswerError as error:
            return error.selection.samples[0].answer

    return select


def create_verifier(verdicts):
    iterator = iter(verdicts)
    return lambda _: next(iterator)


def compute_accuracy(probabilities, n, select):
    """`probabilities` maps each outcome of one sample to its probability."""
    sequences = itertools.product(probabilities, repeat=n)
    return sum(math.prod(map(probabilities.get, sequence)) for sequence in sequences if select(sequence) == CORRECT)


@pytest.mark.parametrize(
    ("probabilities", "n"), [([0.65, 0.35], 5), ([0.3, 0.7], 4), ([0.4, 0.35, 0.25], 4), ([0.3, 0.5, 0.1, 0.1], 3)]
)
def test_vote_accuracy_matches_the_closed_form(select_answer, probabilities, n):
    by_answer = {str(index): probability for index, probability in enumerate(probabilities)}
    accuracy = compute_accuracy(by_answer, n, lambda answers: select_answer("vote", answers, rule="fixed"))
    assert accuracy == pytest.approx(plan.plurality(probabilities, n))


@pytest.mark.parametrize(("tpr", "fpr"), [(1, 0), (0.9, 0.05), (0.9, 0.2)])
def test_imperfect_verifier_accuracy_matches_the_closed_form(select_answer, tpr, fpr):
    def select(samples):
        answers, verdicts = zip(*samples, strict=True)
        return select_answer("best_of", answers, verifier=create_verifier(verdicts))

    probabilities = {
        (CORRECT, True): 0.3 * tpr,
        (CORRECT, False): 0.3 * (1 - tpr),
        ("1", True): 0.7 * fpr,
        ("1", False): 0.7 * (1 - fpr),
    }
    assert compute_accuracy(probabilities, 3, select) == pytest.approx(plan.verified(0.3, 3, tpr, fpr))


def test_noisy_score_accuracy_matches_the_closed_form(select_answer):
    """Scores are continuous, so the formula is compared with a simulation, and the client with its first runs."""
    random, shape = np.random.default_rng(0), (100_000, 4)
    answers = np.where(random.random(shape) < 0.4, CORRECT, "1")
    scores = np.where(answers == CORRECT, random.normal(1, 1, shape), random.normal(0, 1.6, shape))
    winners = answers[np.arange(len(answers)), scores.argmax(axis=1)]
    expected = plan.top_score(0.4, 4, right=(1, 1), wrong=(0, 1.6))
    assert np.mean(winners == CORRECT) == pytest.approx(expected, abs=0.005)
    for index in range(30):
        verifier = create_verifier(scores[index].tolist())
        assert select_answer("best_of", answers[index].tolist(), verifier=verifier) == winners[index]
