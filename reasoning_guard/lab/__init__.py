"""Measure models, efforts and votes on your own questions, and get the cheapest route policy that is accurate enough.

Each part imports only from those below it:

    results.py   `analyse`, `compare` and their result types
    report/      text, tables, JSON and HTML
    run/         experiments, trials, imports and rescoring, which write a run directory
    analysis/    confidence intervals, simulated strategies, reference comparison and the recommendation
    data/        questions, samples and the run directory's format
    usage/       usage log aggregation, which is independent of the rest
    errors.py    `LabError`
"""

# Every command imports `report/`, and few of them need numpy.
lazy from reasoning_guard.lab.data.notation import SavedAs
lazy from reasoning_guard.lab.data.question_files import read_questions
lazy from reasoning_guard.lab.data.questions import Question
lazy from reasoning_guard.lab.data.records import Setting
lazy from reasoning_guard.lab.data.storage import load
lazy from reasoning_guard.lab.errors import LabError
lazy from reasoning_guard.lab.results import Analysis, ReferenceAnalysis, analyse, analyze, compare
lazy from reasoning_guard.lab.run.experiment import Experiment
lazy from reasoning_guard.lab.run.importer import import_samples
lazy from reasoning_guard.lab.run.rescore import rescore
lazy from reasoning_guard.lab.run.trial import Trial

__all__ = [
    "Analysis",
    "Experiment",
    "LabError",
    "Question",
    "ReferenceAnalysis",
    "SavedAs",
    "Setting",
    "Trial",
    "analyse",
    "analyze",
    "compare",
    "import_samples",
    "load",
    "read_questions",
    "rescore",
]
