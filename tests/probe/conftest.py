import json
from functools import partial

import openai
import pytest
from typer.testing import CliRunner

from reasoning_guard.cli.app import app


@pytest.fixture
def run_probe(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")

    def run(server, *options, model="m", stdin=None):
        with monkeypatch.context() as patch:
            patch.setattr(openai, "OpenAI", partial(openai.OpenAI, http_client=server.create_http_client()))
            return CliRunner().invoke(app, ["probe", model, "--base-url", server.url, *map(str, options)], input=stdin)

    return run


@pytest.fixture
def get_result(run_probe):
    """The JSON output, with each finding's value under `values`."""

    def get(server, *options, **keywords):
        result = json.loads(run_probe(server, "--yes", "--json", *options, **keywords).stdout)
        return result | {"values": {name: finding["value"] for name, finding in result.get("findings", {}).items()}}

    return get
