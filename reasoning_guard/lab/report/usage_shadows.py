"""The findings of shadows, as tables for `report` and `status`."""

import json
from collections.abc import Sequence

from reasoning_guard.lab.report.formats import UNKNOWN, Cell, ReportTable, WithInterval, format_integer, format_usd
from reasoning_guard.reports import Setting, ShadowFinding
from reasoning_guard.shadows.evidence import MIN_AGREEMENT

_VERDICTS = {
    "open": "not settled",
    "within_tolerance": "within {}",
    "worse": "worse by over {}",
    "not_comparable": "too few answers to compare",
}
_IGNORE_HINT = " A route that seldom agrees with itself may have a field of free text: name it in `ignore`."


def build_shadow_table(findings: Sequence[ShadowFinding]) -> ReportTable:
    is_unsettled = any(
        finding.verdict == "not_comparable" and finding.compared and (finding.own_agreement or 0) < MIN_AGREEMENT
        for finding in findings
    )
    return ReportTable(
        title="Shadows",
        note="The gap is how many points less often a candidate agrees with the route than the route agrees with "
        "itself. Agreement is not correctness: both can be wrong alike. Each row is as of its last shadowed call."
        + (_IGNORE_HINT if is_unsettled else ""),
        columns=[
            "route",
            "own",
            "candidate",
            "verdict",
            "compared",
            "own agreement",
            "gap",
            "cost",
            "saves in 30 days",
            "wait",
        ],
        rows=[_format_finding(finding) for finding in findings],
        text_columns=4,
    )


def build_shadow_policies(findings: Sequence[ShadowFinding]) -> list[str]:
    """A table holds all of a route's calls, so it takes one candidate that is proven for every setting in use."""
    chosen: dict[str, dict[object, Setting | None]] = {}
    for finding in findings:
        studies, study = chosen.setdefault(finding.route, {}), (finding.host, finding.api, finding.own)
        studies[study] = finding.candidate if finding.is_cheapest else studies.get(study)
    return [
        "\n".join([f"[routes.{json.dumps(route, ensure_ascii=False)}]", *setting.as_rules()])
        for route, studies in chosen.items()
        if len(settings := set(studies.values())) == 1 and (setting := settings.pop())
    ]


def _format_finding(finding: ShadowFinding) -> list[Cell]:
    verdict = _VERDICTS[finding.verdict].format(f"{finding.tolerance * 100:g}")
    return [
        finding.route,
        str(finding.own),
        str(finding.candidate),
        verdict + (", adopted" if finding.is_adopted else ", cheapest" if finding.is_cheapest else ""),
        f"{format_integer(finding.compared)} of {format_integer(finding.calls)}",
        None if finding.own_agreement is None else f"{finding.own_agreement:.0%}",
        WithInterval(
            _format_points(finding.gap), f"{_format_points(finding.gap_low)} to {_format_points(finding.gap_high)}"
        )
        if finding.compared
        else None,
        UNKNOWN if finding.cost_ratio is None else f"{finding.cost_ratio:.0%}",
        _format_saving(finding),
        None if finding.wait_change_s is None else f"{finding.wait_change_s:+.1f} s",
    ]


def _format_saving(finding: ShadowFinding) -> Cell:
    if (saving := finding.saving_usd_per_month) is None:
        return UNKNOWN
    amount, minutes = f"{'-' if saving < 0 else ''}{format_usd(abs(saving))}", finding.seen_days * 24 * 60
    return (
        amount
        if finding.seen_days >= 1
        else WithInterval(amount, f"only if calls go on as in these {minutes:,.1f} min")
    )


def _format_points(share: float) -> str:
    return f"{share * 100:z.1f}"
