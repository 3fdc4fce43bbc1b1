"""`analyse` and `compare`, and what they return."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reasoning_guard.lab.analysis.findings import Findings, build_findings
from reasoning_guard.lab.analysis.pools import Unit
from reasoning_guard.lab.analysis.recommendation import Goal
from reasoning_guard.lab.analysis.reference import ReferenceFindings, compare_with_reference
from reasoning_guard.lab.data.records import Run, Setting
from reasoning_guard.lab.data.storage import load
from reasoning_guard.lab.errors import LabError
from reasoning_guard.private_files import create_private_file
lazy from reasoning_guard.lab.report.lab_json import encode_result
lazy from reasoning_guard.lab.report.lab_page import render_page


class _Exportable:
    def to_dict(self) -> dict[str, Any]:
        """Return what `lab analyse --json` prints."""
        return encode_result(self)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """It needs the `cli` extra. The page quotes questions and answers, so only its owner can read the file."""
        assert isinstance(self, Findings | ReferenceFindings)
        page = render_page(self)
        create_private_file(Path(path)).write_text(page, encoding="utf-8")


@dataclass(frozen=True)
class Analysis(Findings, _Exportable):
    """The result of `analyse`."""


@dataclass(frozen=True)
class ReferenceAnalysis(ReferenceFindings, _Exportable):
    """The result of `compare`."""


def analyse(
    run: Run | str | os.PathLike[str],
    *,
    target: float | None = None,
    tolerance: float | None = None,
    route: str = "default",
    unit: Unit | None = None,
) -> Analysis:
    """Measure a run, and recommend the cheapest policy that reaches `target` or is within `tolerance` of the best.

    Cost is in dollars if every setting has a price, and else in output tokens.
    """
    goal = Goal(target=target, tolerance=tolerance)
    if not isinstance(run, Run):
        run = load(run)
    if run.task.reference and all(record.correct is None for record in run.records):
        raise LabError("This run has no known answers. Compare it with its reference, or add some with `lab rescore`.")
    findings = build_findings(run, goal, route=route, unit=unit)
    return Analysis(**vars(findings))


analyze = analyse


def compare(
    run: Run | str | os.PathLike[str],
    *,
    reference: Setting | str | None = None,
    tolerance: float | None = None,
    route: str = "default",
    unit: Unit | None = None,
) -> ReferenceAnalysis:
    """Without known answers, recommend the cheapest setting whose gap to the reference is within `tolerance`.

    The gap is how much less often a setting agrees with the reference than that does with itself.
    Agreement is not correctness. `reference` is the run's own, unless given.
    """
    if not isinstance(run, Run):
        run = load(run)
    base = Setting.parse(reference) if reference else run.task.reference
    if base not in run.task.settings or base is None:
        raise LabError(f"Name the reference, which is one of {', '.join(map(str, run.task.settings))}.")
    return ReferenceAnalysis(**vars(compare_with_reference(run, base, tolerance, route, unit)))
