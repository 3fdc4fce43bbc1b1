"""`reasoning-guard plan`: one command for each accuracy curve, and one for the monthly cost."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from inspect import signature
from math import inf
from typing import Annotated, Any

import typer

from reasoning_guard import plan
from reasoning_guard.cli.output import AsJson, Command, print_json, print_table
from reasoning_guard.plan.spending import MAX_N, Curve

app = typer.Typer(rich_markup_mode=None)

_DEFAULT_SAMPLE_COUNTS = (1, 3, 5, 9, 17, 33, 65)
_LABELS = {"cut": "truncated", "blank": "empty"}

Probability = Annotated[float, typer.Argument(help="The probability that one sample is correct.")]
Pair = tuple[float, float]


def _show_curve(
    curve: Curve,
    *,
    sample_counts: Annotated[
        list[int] | None,
        typer.Option(
            "--n", "-n", metavar="N", help="A sample count to show. Repeatable. By default 1, 3, 5, 9, 17, 33 and 65."
        ),
    ] = None,
    target: Annotated[float | None, typer.Option(help="Find the smallest n that reaches this accuracy.")] = None,
    cost: Annotated[float | None, typer.Option(help="Dollars per sample. Adds the cost per correct answer.")] = None,
    versus: Annotated[
        Pair | None,
        typer.Option(metavar="ACCURACY COST", help="Compare with one stronger call at equal spend. Needs --cost."),
    ] = None,
    max_n: Annotated[int, typer.Option(help="The largest n that --target and --versus try.")] = MAX_N,
    as_json: AsJson = False,
) -> None:
    points = [{"n": n, "accuracy": curve(n)} for n in sample_counts or _DEFAULT_SAMPLE_COUNTS]
    result: dict[str, Any] = {"curve": points}
    messages = []
    if cost is not None:
        for point in points:
            n = int(point["n"])
            point |= {"cost": n * cost, "cost_per_correct": plan.cost_per_correct(cost, point["accuracy"], n)}
    if target is not None:
        result["smallest_n"] = min_n = plan.smallest_n(curve, target, max_n=max_n)
        messages.append(
            f"The smallest n that reaches {target:g} is {min_n}."
            if min_n
            else f"No n up to {max_n} reaches {target:g}."
        )
    if versus:
        if cost is None:
            raise ValueError("--versus needs --cost, the price of one sample")
        best = plan.equal_spend(curve, sample_cost=cost, strong_accuracy=versus[0], strong_cost=versus[1], max_n=max_n)
        result["equal_spend"] = asdict(best) | {"samples_win": best.samples_win}
        messages.append(
            f"{'Sampling wins' if best.samples_win else 'Sampling does not win'}: n = {best.n} gives "
            f"{best.accuracy:.4f} for ${best.cost:g}, against {best.strong_accuracy:g} for ${best.strong_cost:g}."
        )
    if as_json:
        print_json(result)
        return
    rows = ([_format_cell(key, value) for key, value in point.items()] for point in points)
    print_table(list(map(_format_label, points[0])), rows)
    for message in messages:
        typer.echo(message)


def _register_curve(name: str) -> Callable[[Callable[..., Curve]], None]:
    """Register a command that takes the decorated function's parameters and the options of `_show_curve`."""

    def register_command(build_curve: Callable[..., Curve]) -> None:
        parameters = signature(build_curve).parameters
        _, *options = signature(_show_curve).parameters.values()

        def run_command(**values: Any) -> None:
            _show_curve(build_curve(**{key: values.pop(key) for key in parameters}), **values)

        vars(run_command)["__signature__"] = signature(run_command).replace(parameters=[*parameters.values(), *options])
        app.command(name, cls=Command, help=build_curve.__doc__)(run_command)

    return register_command


@_register_curve("best-of-n")
def _build_best_of_n(p: Probability) -> Curve:
    """The accuracy of best-of-n with a perfect verifier."""
    return partial(plan.best_of_n, p)


@_register_curve("majority")
def _build_majority(p: Probability) -> Curve:
    """The accuracy of a majority vote, in which a tie loses."""
    return partial(plan.majority, p)


@_register_curve("plurality")
def _build_plurality(
    probs: Annotated[list[float], typer.Argument(help="The probability of each answer, the correct one first.")],
    abstain: Annotated[float, typer.Option(help="The probability of no answer. With PROBS it must sum to 1.")] = 0,
) -> Curve:
    """The accuracy of a vote that the most common answer wins."""
    return partial(plan.plurality, probs, abstain=abstain)


@_register_curve("coverage")
def _build_coverage(
    a: Annotated[float, typer.Argument(help="The beta distribution's first shape parameter.")],
    b: Annotated[float, typer.Argument(help="Its second shape parameter. The mean of p is A / (A + B).")],
) -> Curve:
    """The accuracy of best-of-n where p varies by question as Beta(A, B)."""
    return partial(plan.coverage, a, b)


@_register_curve("verified")
def _build_verified(
    p: Probability,
    tpr: Annotated[float, typer.Option(help="The probability that the verifier accepts a correct sample.")],
    fpr: Annotated[float, typer.Option(help="The probability that the verifier accepts a wrong sample.")],
) -> Curve:
    """The accuracy of the first sample that an imperfect verifier accepts."""
    return partial(plan.verified, p, tpr=tpr, fpr=fpr)


@_register_curve("top-score")
def _build_top_score(
    p: Probability,
    right: Annotated[Pair, typer.Option(metavar="MEAN SD", help="The normal distribution of correct samples' scores.")],
    wrong: Annotated[Pair, typer.Option(metavar="MEAN SD", help="The normal distribution of wrong samples' scores.")],
) -> Curve:
    """The accuracy of the sample with the highest score."""
    return partial(plan.top_score, p, right=right, wrong=wrong)


@app.command("month", cls=Command)
def show_month(
    context: typer.Context,
    requests: Annotated[float, typer.Option(help="Calls per month.")],
    input_tokens: Annotated[float, typer.Option(help="Input tokens per call.")],
    median_reasoning: Annotated[float, typer.Option(help="Reasoning tokens of the median call.")],
    visible_tokens: Annotated[float, typer.Option(help="Visible output tokens per call.")],
    input_rate: Annotated[float, typer.Option(help="Dollars per million input tokens.")],
    output_rate: Annotated[float, typer.Option(help="Dollars per million output tokens.")],
    caps: Annotated[list[int] | None, typer.Option("--cap", help="An output cap to compare. Repeatable.")] = None,
    sigma: Annotated[float, typer.Option(help="The standard deviation of the log of the reasoning length.")] = 0.6,
    accuracy: Annotated[float, typer.Option(help="The accuracy of a call that is not truncated.")] = 1,
    tokens_per_second: Annotated[
        float | None, typer.Option(help="The generation speed. Adds the wait for the first visible token.")
    ] = None,
    startup_seconds: Annotated[float, typer.Option(help="The time to the first token of any kind.")] = 0,
    as_json: AsJson = False,
) -> None:
    """A route's monthly cost, with and without an output cap.

    Reasoning length is lognormal. A truncated call is billed at the cap, is not retried, and counts as wrong. In JSON,
    "cut" is the fraction of calls that are truncated, and "blank" the fraction with an empty response.
    """
    arguments = {name: value for name, value in context.params.items() if name not in ("caps", "as_json")}
    months = {cap: asdict(plan.project_month(cap=cap, **arguments)) for cap in (*(caps or ()), None)}
    if as_json:
        print_json([{"cap": cap, **month} for cap, month in months.items()])
        return
    rows = ([_format_label(key), *(_format_cell(key, month[key]) for month in months.values())] for key in months[None])
    print_table(["", *(f"cap {cap:,}" if cap else "no cap" for cap in months)], rows)


def _format_label(key: str) -> str:
    return _LABELS.get(key, key).replace("_", " ")


def _format_cell(key: str, value: float | None) -> str | None:
    if value is None or value == inf:
        return None
    if key.startswith("cost"):
        return f"${value:,.2f}" if value >= 1 else f"${value:.3g}"
    if key.endswith("wait"):
        return f"{value:,.1f} s"
    return f"{value:.4f}" if key in ("accuracy", "cut", "blank") else f"{value:,.0f}"
