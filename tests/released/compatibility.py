"""The fixtures that release 0.2.0 wrote, and a comparison that lets a format gain keys."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reasoning_guard.cli.app import app

FIXTURES = Path(__file__).with_name("0_2_0")
RECORDING = json.loads((FIXTURES / "server.json").read_text())
MODEL = "gpt-6.2-sol"


def run_json_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_contains(actual, expected, *, volatile_keys=(), path="$"):
    """Assert that `actual` has each key and value of `expected`, at any depth. `volatile_keys` need only exist."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key in expected.keys() - set(volatile_keys):
            assert_contains(actual[key], expected[key], volatile_keys=volatile_keys, path=f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_contains(actual[index], item, volatile_keys=volatile_keys, path=f"{path}[{index}]")
    else:
        assert actual == pytest.approx(expected), path
