"""The `vote` and `best_of` methods, written once for both clients."""

from collections.abc import Callable, Sequence
from typing import Any

lazy from reasoning_guard.policy.labels import Labels
lazy from reasoning_guard.sampling.settings import Ladder, ReaderOption, Rule, Same, Strategy, Verifier


class SelectionMethods[T]:
    def vote(
        self,
        *,
        n: int | None = None,
        rule: Rule | None = None,
        choices: Labels | None = None,
        reader: ReaderOption | None = None,
        verifier: Verifier | None = None,
        extract: Callable[[str], Any] | None = None,
        field: str | None = None,
        ignore: Sequence[str] | None = None,
        same: Same | None = None,
        ladder: Ladder | None = None,
        spare: int | None = None,
        wave: int | None = None,
        concurrency: int = 8,
        max_cost_usd: float | None = None,
        max_seconds: float | None = None,
        max_failures: int | None = None,
        verifier_timeout: float | None = 120,
        **request: Any,
    ) -> T:
        """Take a majority vote (self-consistency) of up to `n` samples, 9 by default, and return its `Selection`.

        Other keywords are those of `responses.create`, or of `chat.completions.create` if `messages` is among
        them. A class as `text_format` or `response_format` selects `parse`. Omitted options come from the route's
        `vote` table. Raises `NoAnswerError` if a refusal wins or most samples have no answer. Without `extract`, the
        vote stops as `unvotable` once samples with no answer lead by 3, or after 6 with no two alike.

        Args:
            rule: When to stop early: `"thrifty"`, `"fixed"`, `"beta"`, a lead, or a function of a `Standing`.
            choices: The labels to vote among, or a mapping from each label to its other spellings.
            reader: The model that extracts and groups answers, such as `{"model": "gpt-6-luna"}`. By default it is
                the call's own model at its lowest effort. With `False`, only identical answers agree.
            verifier: Weighs each sample's vote by its score.
            extract: Returns the answer in a sample's text, or `None` to abstain. Its results are compared as they are.
            field: Votes on one field of structured output or of a tool call, such as `"order.sku"`.
            ignore: Fields or tool arguments that need not agree, such as `["reason", "items.note"]`.
            same: Returns whether two answers are equal. Like `extract`, it may be async.
            ladder: A cascade of cheaper settings to try first, such as `[{"effort": "low"}]`.
            spare: Hedged samples to keep in flight. The vote returns without waiting for them, and cancels them on a
                host with `stops_on_disconnect`; a sync client can do so only on the default HTTP/1.1 transport.
                Elsewhere they are billed in full, and `close()` waits for them.
            wave: The minimum batch size. A larger one costs tokens and lowers latency.
            concurrency: The maximum number of samples in flight.
            max_cost_usd: A hard limit on the cost of the samples, the reader and the verifier's guarded calls. It is
                enforced as a scope's `max_usd`, and raises `BudgetExceededError` if it cannot cover one sample.
            max_seconds: Starts no sample that is expected to end later, and times out samples still running.
            max_failures: Stops once more samples than this have failed. If unset, 6 consecutive errors stop it.
            verifier_timeout: The seconds after which a verifier leaves its sample unscored.
        """
        return self._select("vote", _collect_options(locals()), request)

    def best_of(
        self,
        *,
        verifier: Verifier,
        n: int = 9,
        accept_at: float | None = None,
        extract: Callable[[str], Any] | None = None,
        field: str | None = None,
        ladder: Ladder = (),
        wave: int | None = None,
        concurrency: int = 8,
        max_cost_usd: float | None = None,
        max_seconds: float | None = None,
        max_failures: int | None = None,
        verifier_timeout: float | None = 120,
        **request: Any,
    ) -> T:
        """Draw up to `n` samples, and return the `Selection` of the first accepted one or the highest score.

        `verifier` takes a `Sample` and returns a truth value or a score. With `accept_at`, a score at least that high
        is an acceptance. Raises `NoAnswerError` if none is accepted. The other keywords are those of `vote`.
        """
        return self._select("best_of", _collect_options(locals()), request)

    def _select(self, strategy: Strategy, options: dict[str, Any], request: dict[str, Any]) -> T:
        raise NotImplementedError


def _collect_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given. `None` means unset, except that it disables `verifier_timeout`."""
    named = {name: value for name, value in arguments.items() if name not in ("self", "request")}
    return {name: value for name, value in named.items() if value is not None or name == "verifier_timeout"}


def get_sdk_method(client: Any, request: dict[str, Any]) -> Callable[..., Any]:
    """Return the SDK method that takes these keywords."""
    resource = client.chat.completions if "messages" in request else client.responses
    parses = "text_format" in request or isinstance(request.get("response_format"), type)
    method: Callable[..., Any] = resource.parse if parses else resource.create
    return method
