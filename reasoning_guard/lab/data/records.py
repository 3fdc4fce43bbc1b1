"""The types of a run: its settings, its task and its samples. Their field names are stored in the run directory."""

import dataclasses
import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, cast

from reasoning_guard.lab.data.questions import MAX_QUESTIONS, Question
from reasoning_guard.lab.errors import LabError
from reasoning_guard.registry.facts import EFFORTS, ApiName, Effort
from reasoning_guard.registry.models import find_model
from reasoning_guard.reports import Outcome
from reasoning_guard.sampling.selection import AnswerKind

MAX_SETTINGS = 12
MAX_REPEATS = 200
MAX_RECORDS = 1_000_000

Flaw = Literal["refusal", "invalid_json", "no_field"]


_SETTING = re.compile(rf"(.*?)(:|:(?i:{'|'.join(EFFORTS)}))?(?:@(\d{{1,7}}))?", re.DOTALL)
# Eight digits after an @ are a version, as some hosts write it.
_MISPLACED = re.compile(rf"@(?!\d{{8}}$)[\d\s,._]*[kK]?$|[\s,@:](?i:{'|'.join(EFFORTS)})(?:[\s:=/]?\d+[kK]?)?$|\s$|,")


@dataclass(frozen=True, slots=True)
class Setting:
    """A model, its reasoning effort and its output token limit."""

    model: str
    effort: Effort | None = None
    cap: int | None = None

    def __post_init__(self) -> None:
        if not (0 < len(self.model) <= 200 and self.model.isprintable()):
            raise LabError(f"A setting is written model[:effort][@cap], and {self.model!r:.60} is not a model name.")
        if self.effort not in (None, *EFFORTS):
            raise LabError(f"The effort must be one of {', '.join(EFFORTS)}, not {self.effort!r:.60}.")
        if self.cap is not None and self.cap < 16:
            raise LabError(f"A cap must be at least 16, not {self.cap}.")

    @classmethod
    def parse(cls, setting: Setting | str) -> Setting:
        """Parse `model[:effort][@cap]`, such as `gpt-6.2-sol:low@4000`. A bare colon ends an unusual name."""
        if isinstance(setting, Setting):
            return setting
        model, effort, cap = cast(re.Match[str], _SETTING.fullmatch(setting.strip())).groups("")
        if effort != ":" and (_MISPLACED.search(model) or (not effort and _has_mistyped_effort(model))):
            raise LabError(
                f"{setting!r:.80} does not read as model[:effort][@cap], such as gpt-5.4:high@8000. The efforts are "
                f"{', '.join(EFFORTS)}. If the model is really named {model!r:.80}, put a colon after its name."
            )
        return cls(model, cast(Effort | None, effort[1:].lower() or None), int(cap) if cap else None)

    def __str__(self) -> str:
        return self.model + (f":{self.effort}" if self.effort else "") + (f"@{self.cap}" if self.cap else "")


def _has_mistyped_effort(model: str) -> bool:
    """Other hosts' names do end on a tag, as `qwen3:8b` and `phi3:mini` do. OpenAI's never do."""
    name, colon, tag = model.lower().rpartition(":")
    if not (colon and tag.strip().replace("-", "").isalpha()):
        return False
    is_close = get_close_matches(tag, EFFORTS, cutoff=0.75) or sorted(tag) in map(sorted, EFFORTS)
    return bool(is_close) or (not {"/", ":"} & set(name) and bool(find_model(name).apis))


@dataclass(frozen=True, kw_only=True)
class Task:
    """The questions, the settings to sample, and how responses are scored."""

    questions: tuple[Question, ...]
    settings: tuple[Setting, ...]
    api: ApiName = "chat"
    instructions: str | None = None
    request: dict[str, Any] = dataclasses.field(default_factory=dict)
    field: str | None = None
    scorer: str | None = None
    host: str | None = None
    """The server's name, without its port. `None` for imported samples."""
    choices: tuple[str, ...] = ()
    reference: Setting | None = None
    reader: Setting | None = None
    ignore: tuple[str, ...] = ()

    def get_request_fields(self, question: Question) -> dict[str, Any]:
        """Return the question's own request fields, overridden by the run's."""
        return {**(question.request or {}), **self.request}

    def needs_reader(self, record: Record) -> bool:
        """Return whether the record is prose that the reader model has not processed yet."""
        return self.reader is not None and record.is_prose and not record.was_read


class SampleKey(NamedTuple):
    """Identifies a sample. `setting` and `question` are indexes into the task."""

    setting: int
    question: int
    repeat: int


@dataclass(slots=True)
class Record:
    """One sample. `setting` and `question` are indexes into the task."""

    setting: int
    question: int
    repeat: int
    outcome: Outcome = "completed"
    answer: Any = None
    marked: bool = False
    """Whether the answer is JSON, a label, or marked or bare text, and so needs no reader. It may then be null."""
    correct: bool | None = None
    """`None` when the call or the scorer failed, or the answer is not known."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    """As billed."""
    priced: str | None = None
    """The day and the source of the prices."""
    seconds: float | None = None
    first_token_s: float | None = None
    reasons: bool = True
    """Whether the guard keeps a history of this call's lengths, which the thrifty rule reads.

    It is true of a call that reasons. Format 1 stores it under this name.
    """
    error: str | None = None
    text: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    """Each tool's name and arguments."""
    flaw: Flaw | None = None
    by_reader: bool = False
    """Whether the reader found the answer in prose."""
    was_read: bool = False
    """Whether the reader has seen this prose, whatever it found."""
    repeat_discount_usd: float = 0
    """The prompt cache discount that is due only to an earlier repeat of the question."""
    extracted: str | None = None
    verdict: bool | None = None
    """These two are an imported sample's own answer and score."""
    kind: AnswerKind | None = None
    """How its vote is compared. `None` if it abstains, or was saved by release 0.2.0 or earlier."""
    digest: str | None = None
    """Equal for identical prose, so that an analysis does not need `text`."""
    standard_forms: dict[str, str] = dataclasses.field(default_factory=dict)
    """The reader model's standard form of each string in the answer and in the known answer."""

    @property
    def key(self) -> SampleKey:
        return SampleKey(self.setting, self.question, self.repeat)

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "abandoned", "pending")

    @property
    def usable(self) -> bool:
        """As in a vote: complete, not a refusal, and valid JSON if JSON was requested."""
        return self.outcome == "completed" and self.flaw in (None, "no_field")

    @property
    def has_answer(self) -> bool:
        return self.marked or self.answer is not None

    @property
    def is_prose(self) -> bool:
        """Whether its answer is not marked, so that only the reader model can extract it."""
        return self.outcome == "completed" and not (self.marked or self.calls or self.flaw)

    @property
    def first_call_usd(self) -> float | None:
        """The cost without the prompt cache discount that repeating the question earned."""
        return None if self.cost_usd is None else self.cost_usd + self.repeat_discount_usd


@dataclass(frozen=True)
class Run:
    task: Task
    records: list[Record]


def check_size(task: Task, repeats: int) -> None:
    if not 1 <= len(task.questions) <= MAX_QUESTIONS:
        raise LabError(f"A run takes 1 to {MAX_QUESTIONS:,} questions, not {len(task.questions):,}.")
    if not 1 <= len(task.settings) <= MAX_SETTINGS or len(set(task.settings)) < len(task.settings):
        raise LabError(f"A run takes 1 to {MAX_SETTINGS} settings, each of them once.")
    if task.reference and task.reference not in task.settings:
        raise LabError(f"The reference {task.reference} is not among {', '.join(map(str, task.settings))}.")
    if not 1 <= repeats <= MAX_REPEATS:
        raise LabError(f"A run takes 1 to {MAX_REPEATS} repeats, not {repeats:,}.")
    if (count := len(task.questions) * len(task.settings) * repeats) > MAX_RECORDS:
        raise LabError(f"A run holds at most {MAX_RECORDS:,} samples, and this one would have {count:,}.")
