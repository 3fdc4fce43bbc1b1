"""Verdicts and shares, on plain values."""

import random
import time

import pytest

from reasoning_guard.reports import Setting
from reasoning_guard.shadows.bounds import GapCounts
from reasoning_guard.shadows.evidence import CallCost, Observation
from reasoning_guard.shadows.findings import build_findings, read_study, update_document
from reasoning_guard.shadows.schema import encode_study
from reasoning_guard.shadows.study import StudyConfig, StudyKey, Trial

LOW, MEDIUM = Setting("m", "low"), Setting("m", "medium")
CONFIG = StudyConfig((LOW,), tolerance=0.02, adopts=True)


def build_observation(gap=0.0, cost=0.2, references_agree=True):
    return Observation(gap, references_agree, (CallCost(1, 1000, 10), CallCost(cost, 200, 3)))


def add_trials(count, observations, study=None, config=CONFIG):
    study = study or read_study(b"", config)
    for _ in range(count):
        study = study.add_trial(Trial(observations, weight=5, ended_at=(study.last_at or time.time()) + 60))
    return study


@pytest.mark.parametrize(("loss_rate", "win_rate"), [(0.03, 0), (0.1, 0.14), (0.25, 0.44)])
def test_bounds_hold_though_they_are_tested_after_every_call(loss_rate, win_rate):
    generator, truth, missed = random.Random(1), loss_rate - win_rate / 2, [0, 0]
    for _ in range(100):
        gaps, below, above = GapCounts(), False, False
        for gap in generator.choices([1, -0.5, 0], [loss_rate, win_rate, 1 - loss_rate - win_rate], k=200):
            gaps = gaps.add_gap(gap)
            below, above = below or gaps.is_below(truth, 0.05), above or gaps.is_above(truth, 0.05)
        missed = [missed[0] + below, missed[1] + above]
    assert max(missed) <= 8


def test_the_interval_narrows_around_the_mean():
    assert GapCounts().compute_interval(0.05) == (-0.5, 1)
    (low, high), (nearer_low, nearer_high) = (
        GapCounts(20, 160, 20).compute_interval(0.05),
        GapCounts(200, 1600, 200).compute_interval(0.05),
    )
    assert low < nearer_low < 0.05 < nearer_high < high
    assert nearer_high - nearer_low < 0.05


def test_an_identical_candidate_needs_about_200_calls_and_more_among_several():
    assert add_trials(150, {LOW: build_observation()}).choice is None
    assert add_trials(240, {LOW: build_observation()}).choice == LOW
    many = CONFIG._replace(candidates=(LOW, *(Setting(str(number)) for number in range(7))))
    assert add_trials(240, {LOW: build_observation()}, config=many).choice is None


def test_the_cheapest_proven_is_chosen_and_a_more_expensive_one_never():
    both = CONFIG._replace(candidates=(MEDIUM, LOW))
    study = add_trials(300, {MEDIUM: build_observation(cost=0.5)}, config=both)
    assert study.choice == MEDIUM
    assert add_trials(300, {LOW: build_observation()}, study).choice == LOW
    assert add_trials(300, {LOW: build_observation(cost=0.99)}).choice is None


def test_a_candidate_with_no_price_is_not_taken_for_cheaper():
    assert add_trials(300, {LOW: build_observation(cost=None)}).choice is None
    by_tokens = Observation(0, True, (CallCost(None, 1000, 10), CallCost(None, 200, 3)))
    assert add_trials(300, {LOW: by_tokens}).choice == LOW


def test_nothing_is_proven_on_a_route_that_seldom_agrees_with_itself_or_can_seldom_be_read():
    assert add_trials(900, {LOW: build_observation(references_agree=False)}).candidates[0].verdict == "not_comparable"
    assert add_trials(300, {LOW: build_observation()}, add_trials(400, {LOW: Observation()})).choice is None


def test_a_long_history_does_not_hide_a_change():
    study = add_trials(5000, {LOW: build_observation()})
    suspended = add_trials(4, {LOW: build_observation(gap=1)}, study)
    assert (study.choice, suspended.choice, suspended.rollback_count) == (LOW, None, 0)
    assert add_trials(200, {LOW: build_observation()}, suspended).choice == LOW
    failed = add_trials(3, {LOW: build_observation(gap=1)}, suspended)
    assert (failed.rollback_count, failed.candidates[0].call_count, failed.alpha) == (1, 0, study.alpha / 4)


def test_an_edited_policy_judges_the_same_evidence_again():
    study = add_trials(300, {LOW: build_observation()})
    assert study.apply_config(CONFIG._replace(tolerance=0.005)).choice is None
    assert study.apply_config(CONFIG._replace(candidates=(MEDIUM,))).choice is None
    assert study.apply_config(CONFIG._replace(candidates=(MEDIUM, LOW))).adopted == LOW
    assert study.apply_config(CONFIG._replace(adopts=False)).adopted is None


def test_the_share_decreases_with_the_expected_saving():
    def compute_share(study):
        return study.compute_share(study.candidates[0], 0.2)

    too_close = None
    for _ in range(40):
        too_close = add_trials(
            1, {LOW: build_observation(gap=1)}, add_trials(49, {LOW: build_observation()}, too_close)
        )
    proven = add_trials(300, {LOW: build_observation()})
    assert compute_share(add_trials(50, {LOW: build_observation()})) == 0.2
    assert (too_close.candidates[0].verdict, compute_share(too_close)) == ("open", 0.002)
    assert compute_share(proven) == 0.015
    assert compute_share(add_trials(2, {LOW: build_observation(gap=1)}, proven)) == 0.2
    assert compute_share(add_trials(10, {LOW: build_observation(gap=1)})) == 0
    assert compute_share(add_trials(150, {LOW: build_observation(cost=1)})) < 0.01


def test_a_study_expires_after_30_days():
    def count_kept_calls(days):
        shadowed = Trial({LOW: build_observation()}, weight=1, ended_at=time.time() - days * 86_400)
        return read_study(update_document(CONFIG, shadowed, b""), CONFIG).candidates[0].call_count

    assert (count_kept_calls(29), count_kept_calls(31)) == (1, 0)


def test_the_saving_is_projected_from_the_routes_rate_of_calls():
    study = add_trials(301, {LOW: build_observation()})
    (finding,) = build_findings(StudyKey("host", "route", "chat", "m", "high", ""), study)
    assert finding.saving_usd_per_month == pytest.approx(0.8 * 5 * 60 * 24 * 30)
    assert (finding.wait_change_s, finding.cost_ratio) == pytest.approx((-7, 0.2))
    assert finding.gap_low < finding.gap == 0 < finding.gap_high < 0.02


@pytest.mark.parametrize(
    ("unchecked", "call_count"), [(build_observation(references_agree=False), 30), (Observation(), 120)]
)
def test_a_long_history_does_not_keep_a_choice_whose_check_stopped_working(unchecked, call_count):
    document = encode_study(add_trials(2000, {LOW: build_observation()}))
    adopted_settings, sampled_shares = [], []
    for _ in range(call_count):
        document = update_document(CONFIG, Trial({LOW: unchecked}, weight=100, ended_at=time.time()), document)
        study = read_study(document, CONFIG)
        adopted_settings.append(study.adopted)
        sampled_shares.append(study.compute_share(study.candidates[0], 0.2))
    assert adopted_settings == [LOW] * (call_count - 1) + [None]
    assert (sampled_shares[0], sampled_shares[call_count // 4]) == (0.015 if unchecked.gap is None else 0.2, 0.2)


def test_a_route_that_agrees_with_itself_half_of_the_time_keeps_its_choice():
    generator, study = random.Random(0), add_trials(2000, {LOW: build_observation()})
    for _ in range(3000):
        study = add_trials(1, {LOW: build_observation(references_agree=generator.random() < 0.5)}, study)
    assert (study.adopted, study.rollback_count) == (LOW, 0)
