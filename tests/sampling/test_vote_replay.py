"""The benchmarks' replay of recorded samples."""

import pytest

from benchmarks.vote_replay import Draws, History, Result, replay_ladder, replay_vote, winner
from reasoning_guard.sampling.stopping import fixed, lead


def build_draws(answers):
    return Draws("a", [None if answer == "-" else answer for answer in answers], [10] * len(answers))


def test_replay_counts_every_sample_of_every_wave():
    assert replay_vote(lead(3), build_draws("ab-aaabbbbbb"), History()) == Result("a", 60, 6, 2, wait=20)


def test_replay_gives_a_tie_to_the_first_answer():
    assert replay_vote(fixed(), build_draws("-baab"), History()).answer == winner(build_draws("-baab").answers) == "b"


def test_replay_history_starts_cold_and_forgets():
    history = History()
    history.add([10] * 49)
    assert history.typical is None
    history.add([10])
    assert history.typical == 10
    history.add([30] * 1000)
    assert history.typical == 30


@pytest.mark.parametrize(
    ("cheap", "expected"),
    [("aaa", ("a", 30, 3, 2)), ("aab", ("c", 50, 5, 3)), ("aba", ("c", 40, 4, 2)), ("--a", ("c", 40, 4, 2))],
)
def test_ladder_escalates_at_the_first_disagreement_or_abstention(cheap, expected):
    assert replay_ladder(lead(2), build_draws(cheap), build_draws("ccccc"), History()) == Result(*expected)
