"""Reads and updates stored studies, and summarizes them as findings."""

import json
import time
from functools import lru_cache

from reasoning_guard.reports import Setting, ShadowFinding
from reasoning_guard.shadows.bounds import GapCounts
from reasoning_guard.shadows.evidence import Evidence
from reasoning_guard.shadows.schema import decode_study, encode_study
from reasoning_guard.shadows.study import Study, StudyConfig, StudyKey, Trial
from reasoning_guard.stores.base import IDLE_SECONDS

_DAY_S, _MONTH_DAYS = 86_400, 30
_compute_interval = lru_cache(maxsize=256)(GapCounts.compute_interval)


def is_expired(study: Study) -> bool:
    return 0 < study.last_at < time.time() - IDLE_SECONDS


def read_study(document: bytes, config: StudyConfig) -> Study:
    study = decode_study(document) if document else Study(config)
    return (Study(config) if is_expired(study) else study).apply_config(config)


def update_document(config: StudyConfig, trial: Trial | None, document: bytes) -> bytes:
    study = read_study(document, config)
    return encode_study(study.add_trial(trial) if trial else study)


def read_findings(documents: dict[str, bytes]) -> list[ShadowFinding]:
    studies = {StudyKey(*json.loads(key)): decode_study(value) for key, value in documents.items()}
    return [finding for key in sorted(studies) for finding in build_findings(key, studies[key])]


def build_findings(key: StudyKey, study: Study) -> tuple[ShadowFinding, ...]:
    return tuple(_build_finding(key, study, evidence) for evidence in study.candidates)


def _build_finding(key: StudyKey, study: Study, evidence: Evidence) -> ShadowFinding:
    gaps, days, extra_usd = evidence.gaps, (study.last_at - study.first_at) / _DAY_S, evidence.usd.mean_difference
    low, high = _compute_interval(gaps, study.alpha)
    monthly_calls = study.route_call_count / days * _MONTH_DAYS if days > 0 else None
    return ShadowFinding(
        route=key.route,
        host=key.host,
        api=key.api,
        own=Setting(key.model, key.effort),
        candidate=evidence.setting,
        verdict=evidence.verdict,
        is_cheapest=evidence.setting == study.choice,
        is_adopted=evidence.setting == study.adopted,
        calls=evidence.call_count,
        compared=gaps.total,
        own_agreement=evidence.agreement_count / gaps.total if gaps.total else None,
        gap=gaps.mean,
        gap_low=low,
        gap_high=high,
        tolerance=study.config.tolerance,
        cost_ratio=evidence.cost_ratio,
        saving_usd_per_month=None if extra_usd is None or monthly_calls is None else -extra_usd * monthly_calls,
        seen_days=days,
        wait_change_s=evidence.seconds.mean_difference,
    )
