"""The JSON of the lab's commands and of `to_dict()`. Its keys are listed here, and keep their spelling."""

from dataclasses import is_dataclass
from math import isfinite
from typing import Any

from pydantic_core import to_jsonable_python

from reasoning_guard.lab.analysis.findings import CurvePoint, Findings, StrategyResult
from reasoning_guard.lab.analysis.intervals import Figure
from reasoning_guard.lab.analysis.metrics import AgreementStep, PartResult, QuestionResult, SettingResult
from reasoning_guard.lab.analysis.recommendation import Goal, Recommendation
from reasoning_guard.lab.analysis.reference import ReferenceFindings, SettingGap
from reasoning_guard.lab.analysis.strategies import Strategy
from reasoning_guard.lab.data.records import Setting
from reasoning_guard.lab.run.budget import Spend
from reasoning_guard.lab.run.collector import RunStatus
from reasoning_guard.lab.run.experiment import Estimate
from reasoning_guard.lab.run.trial import SimulatedAndReal, TrialResult

_KEYS: dict[type, str] = {
    Figure: "value low high",
    Setting: "model effort cap",
    Strategy: "setting n rule cheap agree",
    Goal: "target tolerance",
    Recommendation: "strategy block goal verdict accuracy cost best against_best times_cheaper held_out passed_over",
    SettingResult: (
        "setting repeats accuracy cut=truncated failed cost cost_per_correct "
        "tokens_p50 tokens_p95 seconds_p50 seconds_p95 first_token_p50"
    ),
    PartResult: "name questions accuracy commonest_error",
    AgreementStep: "setting n agree automated accuracy accuracy_of_rest cost",
    StrategyResult: "name strategy accuracy cost samples on_frontier",
    CurvePoint: "setting n vote vote_cost best_of best_of_cost",
    QuestionResult: "question answer verdict success commonest_error",
    Findings: (
        "unit prices recommendation withheld notes settings labels fields agreement verdicts "
        "strategies curves questions"
    ),
    SettingGap: "setting verdict questions agreement gap answered failed cost times_cheaper seconds_p50",
    ReferenceFindings: "reference tolerance unit prices questions settings recommendation block withheld notes",
    Spend: "usd output_tokens",
    Estimate: "setting calls reply_tokens=response_tokens measured likely=expected most=maximum",
    RunStatus: "wanted=expected saved failed spent stopped reason",
    SimulatedAndReal: "simulated real gap",
    TrialResult: "strategy questions accuracy cost agrees collected=status",
}
"""The keys of each class, in order. Write `key=attribute` where the attribute has another name."""


def encode_result(result: object) -> dict[str, Any]:
    (keys,) = (_KEYS[base] for base in type(result).__mro__ if base in _KEYS)
    names = (entry.partition("=") for entry in keys.split())
    return {key: _encode_value(getattr(result, attribute or key)) for key, _, attribute in names}


def _encode_value(value: object) -> Any:
    if is_dataclass(value):
        return encode_result(value)
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if type(value) is float and isfinite(value):  # most values, and several times faster
        return value
    return to_jsonable_python(value, inf_nan_mode="null")
