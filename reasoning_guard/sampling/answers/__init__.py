"""Finds the final answer in a response, and compares answers by the rules of mathematics."""

from reasoning_guard.sampling.answers.extraction import find_answer
from reasoning_guard.sampling.answers.grouping import group_answers, same_answer
from reasoning_guard.sampling.answers.markers import is_marked_or_bare, marked_answer

__all__ = ["find_answer", "group_answers", "is_marked_or_bare", "marked_answer", "same_answer"]
