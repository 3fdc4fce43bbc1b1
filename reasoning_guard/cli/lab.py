"""`reasoning-guard lab`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
lazy import openai

from reasoning_guard import lab
from reasoning_guard.cli import lab_options as options
from reasoning_guard.cli.output import AsJson, PolicyPath, print_json, print_report_table, sanitize_text
from reasoning_guard.lab.report.formats import format_significant
lazy from reasoning_guard.lab.data.records import Run
lazy from reasoning_guard.lab.data.storage import read_task
lazy from reasoning_guard.lab.report import lab_tables, lab_text
lazy from reasoning_guard.lab.report.lab_json import encode_result
lazy from reasoning_guard.text_files import read_text

app = typer.Typer(rich_markup_mode=None)

Target = Annotated[float | None, typer.Option(help="The accuracy to reach, such as 0.9.")]
Tolerance = Annotated[
    float | None,
    typer.Option(help="The accepted loss of accuracy (default 0.01), or of agreement with a reference (0.02)."),
]
CostUnit = Annotated[
    Literal["usd", "tokens"] | None,
    typer.Option(help="The unit of cost. The default is usd if all settings have a price."),
]


@app.command(cls=options.EachOptionOnce)
def run(
    directory: options.Directory,
    questions: Annotated[Path, typer.Argument(help="A workbook, CSV or JSON Lines file of questions or requests.")],
    setting: Annotated[
        list[str], typer.Option("--setting", "-s", help="model[:effort][@max_tokens]. Repeat it for each setting.")
    ],
    reference: options.Reference = None,
    repeats: Annotated[int, typer.Option(help="Samples for each question and setting.")] = 5,
    api: Annotated[
        Literal["chat", "responses"] | None,
        typer.Option(help="The API. The default is chat, or the one that full requests use."),
    ] = None,
    instructions: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    request: Annotated[str, typer.Option(help="Further fields of every request, as a JSON object.")] = "{}",
    schema: Annotated[Path | None, typer.Option(help="A file with the JSON Schema of the responses.")] = None,
    field: options.Field = None,
    ignore: options.Ignore = None,
    choices: options.Choices = None,
    scorer: options.ScorerName = None,
    reader: Annotated[
        str | None, typer.Option(help="A model that extracts and compares answers. The default is the reference's.")
    ] = None,
    no_reader: Annotated[bool, typer.Option("--no-reader", help="Use no reader model.")] = False,
    question_column: options.QuestionColumns = None,
    answer_column: options.AnswerColumns = None,
    template: options.Template = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    as_written: options.AsWritten = False,
    max_usd: options.MaxUsd = None,
    max_tokens: options.MaxTokens = None,
    concurrency: options.Concurrency = 8,
    base_url: options.BaseUrl = None,
    policy: PolicyPath = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Show the estimate and stop.")] = False,
    yes: options.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Sample each setting on each question. Run it again to resume or add a setting. Exits with 1 if unfinished."""
    if reader and no_reader:
        raise lab.LabError("Give --reader or --no-reader, not both.")
    labels = options.parse_list(choices)
    parsed_questions = lab.read_questions(
        questions,
        question_column=question_column or "question",
        answer_column=answer_column or (None if reference else "answer"),
        template=template,
        choices=labels or (),
        saved_as=lab.SavedAs(sheet=sheet, encoding=encoding, decimal=decimal, dates=dates, as_written=as_written),
    )
    experiment = lab.Experiment(
        directory,
        parsed_questions,
        setting,
        repeats=repeats,
        client=openai.OpenAI(base_url=base_url),
        api=api,
        instructions=instructions,
        request=options.parse_json_object(request, "--request"),
        schema=options.parse_json_object(read_text(schema), "--schema") if schema else None,
        field=field,
        ignore=options.parse_list(ignore) or (),
        choices=labels,
        scorer=options.load_scorer(scorer),
        reference=reference,
        reader=False if no_reader else reader,
        policy=policy,
    )
    estimates = experiment.estimate()
    if not as_json:
        typer.echo(sanitize_text(lab_text.describe_task(experiment.task)))
        print_report_table(lab_tables.build_estimate_table(estimates))
    status = None
    if not estimate:
        may_spend = any(part.calls for part in estimates) or experiment.task.reader is not None
        options.confirm(yes or not may_spend, as_json)
        with options.show_progress() as bar:
            status = experiment.run(max_usd=max_usd, max_tokens=max_tokens, concurrency=concurrency, on_progress=bar)
    if as_json:
        print_json({"estimate": list(map(encode_result, estimates)), "run": status and encode_result(status)})
    elif status:
        typer.echo(sanitize_text(lab_text.describe_status(status)))
    raise typer.Exit(1 if status and status.stopped != "done" else 0)


@app.command("import", cls=options.EachOptionOnce)
def import_samples(
    directory: options.Directory,
    samples: Annotated[Path, typer.Argument(help="A workbook, CSV or JSON Lines file with one sample a row.")],
    field: options.Field = None,
    ignore: options.Ignore = None,
    choices: options.Choices = None,
    reference: options.Reference = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    as_written: options.AsWritten = False,
    policy: PolicyPath = None,
    as_json: AsJson = False,
) -> None:
    """Make a run from samples that were recorded elsewhere."""
    saved_run = lab.import_samples(
        directory,
        samples,
        field=field,
        ignore=options.parse_list(ignore) or (),
        choices=options.parse_list(choices),
        reference=reference,
        saved_as=lab.SavedAs(sheet=sheet, encoding=encoding, decimal=decimal, dates=dates, as_written=as_written),
        policy=policy,
    )
    _print_run("Imported", saved_run, as_json)


@app.command(cls=options.EachOptionOnce)
def rescore(
    directory: options.Directory,
    field: options.Field = None,
    ignore: options.Ignore = None,
    choices: options.Choices = None,
    scorer: options.ScorerName = None,
    no_scorer: Annotated[bool, typer.Option("--no-scorer", help="Compare with the known answers again.")] = False,
    reference: options.Reference = None,
    answers: Annotated[Path | None, typer.Option(help="A file of some or all questions, with known answers.")] = None,
    question_column: options.QuestionColumns = None,
    answer_column: options.AnswerColumns = None,
    template: options.Template = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    as_written: options.AsWritten = False,
    as_json: AsJson = False,
) -> None:
    """Score the saved responses again, without calling a model. An omitted option is kept, and "" removes it."""
    if scorer and no_scorer:
        raise lab.LabError("Give --scorer or --no-scorer, not both.")
    labels, known = options.parse_list(choices), None
    if answers:
        known = lab.read_questions(
            answers,
            question_column=question_column or "question",
            answer_column=answer_column or "answer",
            template=template,
            choices=read_task(directory)[1].choices if labels is None else labels,
            saved_as=lab.SavedAs(sheet=sheet, encoding=encoding, decimal=decimal, dates=dates, as_written=as_written),
        )
    saved_run = lab.rescore(
        directory,
        field=field,
        ignore=options.parse_list(ignore),
        choices=labels,
        scorer=False if no_scorer else options.load_scorer(scorer),
        answers=known,
        reference=reference,
    )
    _print_run("Rescored", saved_run, as_json)


@app.command("analyze", cls=options.EachOptionOnce, hidden=True)
@app.command(cls=options.EachOptionOnce)
def analyse(
    directory: options.Directory,
    target: Target = None,
    tolerance: Tolerance = None,
    reference: options.Reference = None,
    unit: CostUnit = None,
    route: Annotated[str, typer.Option(help="The route's name in the recommended block.")] = "default",
    html: Annotated[Path | None, typer.Option(help="Also write a page with plots to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the settings, simulate majority votes and cascades, and recommend a route policy."""
    analysis: lab.Analysis | lab.ReferenceAnalysis
    run = lab.load(directory)
    if target is None and (reference or run.task.reference):
        analysis = lab.compare(run, reference=reference, tolerance=tolerance, route=route, unit=unit)
    elif reference:
        raise lab.LabError("A target is an accuracy, which a reference cannot show. Give a tolerance.")
    else:
        analysis = lab.analyse(run, target=target, tolerance=tolerance, route=route, unit=unit)
    if html:
        analysis.write_html(html)
    if as_json:
        print_json(analysis.to_dict())
        return
    typer.echo(sanitize_text(f"{lab_text.describe_run(analysis)}\n"))
    for table in lab_tables.build_tables(analysis):
        print_report_table(table)
    notes = [f"- {note}" for note in analysis.notes if note != analysis.withheld]
    lines = [*notes, "", lab_text.format_headline(analysis), *lab_text.explain_recommendation(analysis)]
    typer.echo(sanitize_text("\n".join(lines)))
    if analysis.recommendation:
        block = analysis.block if isinstance(analysis, lab.ReferenceAnalysis) else analysis.recommendation.block
        typer.echo(sanitize_text(f"\nTo use it, paste this into your policy file:\n\n{block}"))


@app.command(cls=options.EachOptionOnce)
def trial(
    directory: options.Directory,
    target: Target = None,
    tolerance: Tolerance = None,
    unit: CostUnit = None,
    strategy: Annotated[
        str | None, typer.Option(help="A strategy from analyse's table or JSON. The default is the recommended one.")
    ] = None,
    repeats: Annotated[int, typer.Option(help="Times to ask each held-out question.")] = 1,
    scorer: options.ScorerName = None,
    max_usd: options.MaxUsd = None,
    max_tokens: options.MaxTokens = None,
    concurrency: options.Concurrency = 4,
    base_url: options.BaseUrl = None,
    policy: PolicyPath = None,
    yes: options.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Run the recommended policy for real, and compare it with the simulation. Exits with 1 if it stops early."""
    analysis = lab.analyse(directory, target=target, tolerance=tolerance, unit=unit)
    client, score = openai.OpenAI(base_url=base_url), options.load_scorer(scorer)
    live_trial = lab.Trial(
        directory, analysis, strategy=strategy, repeats=repeats, client=client, scorer=score, policy=policy
    )
    calls, cost = live_trial.estimate()
    price = f"{format_significant(cost)} {lab_text.UNIT_NAMES[analysis.unit]}"
    typer.echo(
        sanitize_text(f"Trying {live_trial.strategy.format_description()} on {calls:,} prompts, for about {price}."),
        err=True,
    )
    options.confirm(yes, as_json)
    with options.show_progress() as bar:
        result = live_trial.run(max_usd=max_usd, max_tokens=max_tokens, concurrency=concurrency, on_progress=bar)
    if as_json:
        print_json(encode_result(result))
    else:
        print_report_table(lab_tables.build_trial_table(result, analysis.unit))
        typer.echo(sanitize_text(lab_text.describe_status(result.status)))
        typer.echo(lab_text.describe_trial(result))
    raise typer.Exit(0 if result.status.stopped == "done" else 1)


def _print_run(verb: str, saved_run: Run, as_json: bool) -> None:
    settings, questions = [str(setting) for setting in saved_run.task.settings], len(saved_run.task.questions)
    if as_json:
        print_json({"samples": len(saved_run.records), "questions": questions, "settings": settings})
    else:
        typer.echo(
            sanitize_text(
                f"{verb} {len(saved_run.records):,} samples of {questions:,} questions: {', '.join(settings)}."
            )
        )
