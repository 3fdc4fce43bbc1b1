from datetime import UTC, datetime, timedelta

import pytest

from reasoning_guard.lab.usage import Period


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


NOW = at("2026-03-15T12:00")


@pytest.mark.parametrize(
    ("text", "since", "until"),
    [
        ("2026-02-28", "2026-02-28", "2026-03-01"),
        (" 2026/2/3 ", "2026-02-03", "2026-02-04"),
        ("2025-12", "2025-12-01", "2026-01-01"),
        ("yesterday", "2026-03-14", "2026-03-15"),
        ("2026-03-01 09:30 UTC", "2026-03-01T09:30", None),
        ("2026-03-01T09:30:05Z", "2026-03-01T09:30:05", None),
        ("2026-03-01T00:30+02:00", "2026-02-28T22:30", None),
        ("7d", "2026-03-08T12:00", None),
        ("1.5H", "2026-03-15T10:30", None),
        ("30min", "2026-03-15T11:30", None),
        ("2w", "2026-03-01T12:00", None),
    ],
)
def test_each_form_at_each_end(text, since, until):
    assert Period.parse(text, now=NOW) == Period(at(since), None)
    assert Period.parse(None, text, now=NOW) == Period(None, at(until or since))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--since 01/02/2026", "ambiguous: day and month"),
        ("--until 1.2.26", "ambiguous: day and month"),
        ("--since 03-04", "ambiguous: day and month"),
        ("--since 3m", "ambiguous: write minutes"),
        ("--since 2026-02-30", "not a real date"),
        ("--since 2026-02-00", "not a real date"),
        ("--since 99999999999d", "not a real date"),
        ("--since 7", "cannot read '7'"),
        ("--since=", "cannot read ''"),
        ("--since 1d --until 7d", "must start before it ends"),
        ("--compare", "needs --since"),
        ("--since 7d --against 14d", "is an instant"),
        ("--since 7d --against 14d..6d", "must end before"),
        ("--since 0001-01-02 --compare", "too long"),
    ],
)
def test_bad_times_are_messages(run, sample, arguments, message):
    result = run("report", sample, *arguments.split())
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("period", "previous"),
    [("2026-03", "2026-02"), ("2026-01..2026-03", "2025-10..2025-12"), ("2026-03-01", "2026-02-28")],
)
def test_the_previous_period(period, previous):
    assert Period.parse_range(period).get_previous() == Period.parse_range(previous)


def test_periods_that_meet_share_no_call(run_json_report, write_log, build_line):
    log = write_log(
        build_line("2026-02-28T23:59:59.9"),
        build_line("2026-03-01"),
        build_line("2026-03-31T23:59:59.9"),
        build_line("2026-04-01"),
    )
    march = run_json_report(log, "--since", "2026-03", "--until", "2026-03")
    assert march["period"] == {"since": "2026-03-01T00:00:00Z", "until": "2026-04-01T00:00:00Z"}
    assert (march["total"]["calls"], round(march["days"])) == (2, 31)
    assert run_json_report(log, "--until", "2026-03-01T00:00")["total"]["calls"] == 1
    assert run_json_report(log, "--since", "2026-03-01T00:00")["total"]["calls"] == 3


def test_a_span_counts_back_from_now(run_json_report, write_log, build_line):
    log = write_log(*(build_line((datetime.now(UTC) - timedelta(days=days)).isoformat()) for days in (1, 6, 8, 15)))
    result = run_json_report(log, "--since", "7d", "--compare")["comparison"]
    assert (result["before"]["calls"], result["after"]["calls"]) == (1, 2)


def test_a_period_with_no_calls_says_when_there_were_some(run, write_log, build_line):
    assert "The log runs from 2026-03-10" in run("report", write_log(build_line()), "--since", "2026-04").stdout
