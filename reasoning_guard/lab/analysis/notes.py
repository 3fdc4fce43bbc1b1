"""Notes on the limits of a run's figures."""

from collections.abc import Iterator, Mapping

from reasoning_guard.lab.analysis.known_answers import infer_labels
from reasoning_guard.lab.analysis.metrics import QuestionResult, SettingResult
from reasoning_guard.lab.analysis.pools import Pools
from reasoning_guard.lab.analysis.recommendation import MIN_QUESTIONS, Recommendation, recommend_strategy
from reasoning_guard.lab.analysis.strategies import MAX_VOTE_SIZE, Strategy
from reasoning_guard.lab.analysis.votes import StrategyStats
from reasoning_guard.lab.data.records import Task

_OTHER_SPLITS = 20
_MAX_LISTED_FIELDS = 5


def describe_sample_size(pools: Pools, settings: list[SettingResult]) -> Iterator[str]:
    count, depth = len(pools.questions), min(pool.depth for pool in pools.pools)
    # Near 0 or 100% an interval is one-sided, so half its width would understate the error.
    margin = max(abs(end - r.accuracy.value) for r in settings for end in (r.accuracy.low, r.accuracy.high))
    yield (
        f"With {count:,} questions, an accuracy has a margin of error of up to {margin * 100:.1f} percentage points. "
        f"Halving that takes about {count * 4:,} questions. More repeats hardly reduce it."
    )
    if depth < 3:
        yield "A setting needs at least 3 repeats for majority votes to be simulated."
    elif depth < MAX_VOTE_SIZE:
        yield f"With {depth} repeats, no larger vote can be simulated, and the results for one question are rough."
    for pool in pools.pools:
        if (unvotable := 1 - pool.votable.mean()) > 0.1:
            yield (
                f"{pool.setting}: {unvotable:.0%} of the responses failed, were truncated or have no clear final "
                "answer, so they cannot be voted on. Ask for a last line that starts with 'Answer:', or increase the "
                "token limit."
            )
    if len({pool.setting.cap for pool in pools.pools}) > 1:
        yield "A route has one token limit, so only settings with the same limit are combined in a cascade."


def describe_unmatched_answers(questions: list[QuestionResult]) -> Iterator[str]:
    """A known answer that is wrong, or written in another form, looks just like a question that is too hard."""
    if never := [question for question in questions if question.verdict == "never" and question.commonest_error]:
        yield (
            f"No response matched the known answer on {len(never):,} of the questions. One is {never[0].answer!r:.60}, "
            f"where the most frequent response was {never[0].commonest_error!r:.60}. Text must match exactly, unless "
            "you pass --choices, --reader or --scorer."
        )


def describe_inferred_labels(task: Task) -> Iterator[str]:
    if not task.choices and infer_labels(task.questions):
        yield "The known answers look like labels. With --choices, a vote counts each label's spellings as one."


def describe_unsettled_fields(pools: Pools) -> Iterator[str]:
    names = dict.fromkeys(name for pool in pools.pools for name in pool.unsettled_fields)
    for name in list(names)[:_MAX_LISTED_FIELDS]:
        yield (
            f"On most questions, no two samples of a setting have the same {name!r:.80}. "
            "If that field need not agree, name it with `lab rescore --ignore`."
        )


def describe_unread_prose(task: Task, pools: Pools) -> str | None:
    unread = sum(task.needs_reader(record) for pool in pools.pools for cell in pool.records for record in cell)
    if not unread:
        return None
    return (
        f"The reader model has yet to read {unread:,} responses, so these figures are too low, and nothing is "
        "recommended. Resume the run, with a higher spend limit or with --no-reader."
    )


def explain_no_recommendation(pools: Pools) -> str | None:
    if len(pools.questions) < MIN_QUESTIONS:
        return f"A recommendation needs at least {MIN_QUESTIONS} questions, since half of them are held out."
    if not any(pool.correct.any() for pool in pools.pools):
        return "No response was correct, so nothing is recommended. Check the known answers, --field and the caps."
    return None


def describe_stability(stats: Mapping[Strategy, StrategyStats], chosen: Recommendation) -> Iterator[str]:
    """Report how much the recommendation depends on which questions were held out."""
    others = [recommend_strategy(stats, chosen.goal, seed=seed).strategy for seed in range(1, _OTHER_SPLITS + 1)]
    if (same := others.count(chosen.strategy)) < _OTHER_SPLITS:
        yield f"The same strategy was recommended in {same} of {_OTHER_SPLITS} other random splits of the questions."
