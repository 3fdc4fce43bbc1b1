"""The JSON document that stores a study. Its keys and positions are fixed, and a key that is added is optional."""

from typing import NotRequired, TypedDict

from pydantic import TypeAdapter

from reasoning_guard.reports import Setting
from reasoning_guard.shadows.bounds import GapCounts
from reasoning_guard.shadows.evidence import ANY_KIND, Cusum, Evidence, KindCounts, PairedTotals
from reasoning_guard.shadows.study import Study, StudyConfig


class _StoredSetting(TypedDict, closed=True):
    model: str
    effort: str | None


class _StoredEvidence(TypedDict, closed=True):
    setting: _StoredSetting
    gaps: tuple[int, int, int]
    route_agreed: int
    uncompared: int
    usd: tuple[int, float, float]
    tokens: tuple[int, float, float]
    seconds: tuple[int, float, float]
    has_one_price: bool
    is_proven: bool
    is_ruled_out: bool
    alarms: list[tuple[float, float, float, float, float, bool]]
    agreement_deficit: NotRequired[float]
    is_last_unmatched: NotRequired[bool]
    kinds: NotRequired[dict[str, tuple[int, int, float]]]


class _StoredStudy(TypedDict, closed=True):
    terms: tuple[list[_StoredSetting], float, bool]
    evidence: list[_StoredEvidence]
    choice: _StoredSetting | None
    setbacks: int
    route_calls: float
    first_at: float
    last_at: float


_ADAPTER = TypeAdapter(_StoredStudy)


def encode_study(study: Study) -> bytes:
    stored = _StoredStudy(
        terms=(list(map(_encode_setting, study.config.candidates)), study.config.tolerance, study.config.adopts),
        evidence=list(map(_encode_evidence, study.evidence)),
        choice=_encode_setting(study.choice) if study.choice else None,
        setbacks=study.rollback_count,
        route_calls=study.route_call_count,
        first_at=study.first_at,
        last_at=study.last_at,
    )
    return _ADAPTER.dump_json(stored)


def decode_study(document: bytes) -> Study:
    """Raise `ValidationError` if `document` has an unknown key or lacks a required one."""
    stored = _ADAPTER.validate_json(document)
    candidates, tolerance, adopts = stored["terms"]
    return Study(
        config=StudyConfig(tuple(Setting(**setting) for setting in candidates), tolerance, adopts),
        evidence=tuple(map(_decode_evidence, stored["evidence"])),
        choice=Setting(**stored["choice"]) if stored["choice"] else None,
        rollback_count=stored["setbacks"],
        route_call_count=stored["route_calls"],
        first_at=stored["first_at"],
        last_at=stored["last_at"],
    )


def _encode_setting(setting: Setting) -> _StoredSetting:
    return {"model": setting.model, "effort": setting.effort}


def _encode_evidence(evidence: Evidence) -> _StoredEvidence:
    return _StoredEvidence(
        setting=_encode_setting(evidence.setting),
        gaps=evidence.gaps,
        route_agreed=evidence.agreement_count,
        uncompared=evidence.uncompared_count,
        usd=evidence.usd,
        tokens=evidence.tokens,
        seconds=evidence.seconds,
        has_one_price=evidence.has_one_price,
        is_proven=evidence.is_proven,
        is_ruled_out=evidence.is_rejected,
        alarms=list(evidence.detectors),
        agreement_deficit=evidence.agreement_deficit,
        is_last_unmatched=evidence.is_last_unmatched,
        kinds=dict(evidence.kinds),
    )


def _decode_evidence(stored: _StoredEvidence) -> Evidence:
    gaps, uncompared = GapCounts(*stored["gaps"]), stored["uncompared"]
    # Release 0.2.0 stored no kinds. Only a proof of that release applies to kinds that have no counts of their own.
    pooled = {ANY_KIND: (gaps.total + uncompared, uncompared, gaps.mean * gaps.total)} if stored["is_proven"] else {}
    return Evidence(
        setting=Setting(**stored["setting"]),
        gaps=gaps,
        agreement_count=stored["route_agreed"],
        uncompared_count=uncompared,
        usd=PairedTotals(*stored["usd"]),
        tokens=PairedTotals(*stored["tokens"]),
        seconds=PairedTotals(*stored["seconds"]),
        has_one_price=stored["has_one_price"],
        is_proven=stored["is_proven"],
        is_rejected=stored["is_ruled_out"],
        detectors=tuple(Cusum(*fields) for fields in stored["alarms"]),
        agreement_deficit=stored.get("agreement_deficit", 0.0),
        is_last_unmatched=stored.get("is_last_unmatched", False),
        kinds=frozendict({kind: KindCounts(*counts) for kind, counts in stored.get("kinds", pooled).items()}),
    )
