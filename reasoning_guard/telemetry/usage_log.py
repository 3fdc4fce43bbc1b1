"""One JSON line per call. The `_encode_*` functions define its keys, which keep their spelling."""

import os
from contextlib import suppress

from pydantic_core import to_json

from reasoning_guard.reports import Attempt, CallReport, Change, ShadowFinding, Usage

FORMAT_VERSION = 1
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class UsageLog:
    """Opens the file for each line and appends it in one write, so processes and rotation need no lock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._append(b"")  # a wrong path fails when the client is built, not unseen on each call

    def write(self, report: CallReport) -> None:
        self._append(to_json(_encode_report(report)) + b"\n")

    def contains_report(self, report: CallReport) -> bool:
        """It reads the whole file."""
        line = to_json(_encode_report(report)) + b"\n"
        with suppress(OSError), open(self._path, "rb") as file:
            return any(written.endswith(line) for written in file)
        return False

    def _append(self, line: bytes) -> None:
        file = os.open(self._path, _APPEND, 0o666)
        try:
            if os.write(file, line) < len(line):
                raise OSError(f"only part of a line fitted in {self._path}")
        finally:
            os.close(file)


def _encode_report(report: CallReport) -> dict[str, object]:
    return {
        "v": FORMAT_VERSION,
        "route": report.route,
        "model": report.model,
        "effort": report.effort,
        "outcome": report.outcome,
        "changes": [_encode_change(change) for change in report.changes],
        "attempts": [_encode_attempt(attempt) for attempt in report.attempts],
        "usage": _encode_usage(report.usage),
        "wasted_tokens": report.wasted_tokens,
        "cost_usd": report.cost_usd,
        "cost_partial": report.cost_partial,
        "reasoning_cost_usd": report.reasoning_cost_usd,
        "wasted_cost_usd": report.wasted_cost_usd,
        "api": report.api,
        "host": report.host,
        "started_at": report.started_at,
        "duration_s": report.duration_s,
        "asked_cap": report.asked_cap,
        "floor": report.floor,
        "mode": report.mode,
        "unpriced": report.unpriced,
        "estimated_cost_usd": report.estimated_cost_usd,
        "first_chunk_s": report.first_chunk_s,
        "first_token_s": report.first_token_s,
        "forced": report.forced,
        "error": report.error,
        "refused": report.refused,
        "agreement": report.agreement,
        "tags": report.tags,
        "response_id": report.response_id,
        "request_id": report.request_id,
        "service_tier": report.service_tier,
        "streamed": report.streamed,
        "shadow_findings": [_encode_finding(finding) for finding in report.shadow_findings],
        "wait_s": report.wait_s,
        "trace_id": report.trace_id,
        "policy_tables": report.policy_tables,
        "policy_version": report.policy_version,
        "error_type": report.error_type,
    }


def _encode_change(change: Change) -> dict[str, object]:
    return {
        "cause": change.cause,
        "param": change.param,
        "before": change.before,
        "after": change.after,
        "applied": change.applied,
    }


def _encode_attempt(attempt: Attempt) -> dict[str, object]:
    target = attempt.target
    return {
        "cap": attempt.cap,
        "effort": attempt.effort,
        "outcome": attempt.outcome,
        "usage": _encode_usage(attempt.usage),
        "cost_usd": attempt.cost_usd,
        "cut": attempt.cut,
        "error": attempt.error,
        "retry_of": attempt.retry_of,
        "choices": attempt.choices,
        "target": target and {"route": target.route, "host": target.host, "api": target.api, "model": target.model},
        "purpose": attempt.purpose,
        "carried_tokens": attempt.carried_tokens,
        "response_id": attempt.response_id,
        "request_id": attempt.request_id,
    }


def _encode_usage(usage: Usage) -> dict[str, object]:
    encoded: dict[str, object] = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
    if usage.reasoning_is_estimated:
        encoded["reasoning_is_estimated"] = True
    if usage.output_is_estimated:
        encoded["output_is_estimated"] = True
    return encoded


def _encode_finding(finding: ShadowFinding) -> dict[str, object]:
    return {
        "route": finding.route,
        "host": finding.host,
        "api": finding.api,
        "own": {"model": finding.own.model, "effort": finding.own.effort},
        "candidate": {"model": finding.candidate.model, "effort": finding.candidate.effort},
        "verdict": finding.verdict,
        "is_cheapest": finding.is_cheapest,
        "is_adopted": finding.is_adopted,
        "calls": finding.calls,
        "compared": finding.compared,
        "own_agreement": finding.own_agreement,
        "gap": finding.gap,
        "gap_low": finding.gap_low,
        "gap_high": finding.gap_high,
        "tolerance": finding.tolerance,
        "cost_ratio": finding.cost_ratio,
        "saving_usd_per_month": finding.saving_usd_per_month,
        "seen_days": finding.seen_days,
        "wait_change_s": finding.wait_change_s,
    }
