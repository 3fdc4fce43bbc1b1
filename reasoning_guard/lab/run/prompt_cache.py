"""Estimates the prompt cache discount that is due only to the lab's repeats, and that production would not get."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from reasoning_guard.apis import APIS
from reasoning_guard.lab.data.records import Task
from reasoning_guard.pricing.cost import Rates
from reasoning_guard.reports import Usage

_MIN_CACHED_TOKENS = 1024
"""OpenAI caches no shorter prefix."""


def compute_shared_fractions(task: Task) -> list[float]:
    """Return the fraction of each question's prompt that another question would have cached."""
    common = len(task.instructions or "") + len(json.dumps(task.request))
    prompts = []
    for question in task.questions:
        if (request := question.request) is None:
            prompts.append(question.text)
        else:  # in the order that a server renders them
            head = [request.get(name) for name in ("tools", "response_format", "text", "instructions")]
            prompts.append(json.dumps([*head, APIS[task.api].get_messages(request)], ensure_ascii=False))
    return [
        (common + shared) / (common + len(own))
        for own, shared in zip(prompts, _count_shared_prefixes(prompts), strict=True)
    ]


def _count_shared_prefixes(prompts: Sequence[str]) -> list[int]:
    """The first prompt with a given prefix pays for it. The prefix of all prompts is always cached."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    lengths = {b: _count_common_prefix(prompts[a], prompts[b]) for a, b in pairwise(order)}
    lengths[order[0]] = min(lengths.values(), default=0)
    return [lengths[index] for index in range(len(prompts))]


def _count_common_prefix(first: str, second: str) -> int:
    return bisect_left(range(1, len(first) + 1), True, key=lambda length: not second.startswith(first[:length]))


def compute_repeat_discount(usage: Usage, shared_fraction: float, rates: Rates, *, bills_writes: bool) -> float:
    shared = shared_fraction * (usage.input_tokens or 0)
    repeated = max((usage.cached_tokens or 0) - (shared if shared >= _MIN_CACHED_TOKENS else 0), 0)
    return repeated * max((rates.cache_write if bills_writes else rates.input) - rates.cache_read, 0)
