"""Each framework's tool loop, unedited under `run`, against a mock of each server's rules for reasoning state."""

from importlib.util import find_spec

import pytest

from tests.frameworks.harness import need
from tests.frameworks.matrix import LOOPS_DIRECTORY, PROGRAMS, describe_failures, format_table, run_matrix
from tests.frameworks.state_servers.serving import SERVERS


@pytest.fixture(scope="module")
def matrix(request):
    for program in PROGRAMS.values():
        if not find_spec(program.module):
            need(program.module)
    results = run_matrix(PROGRAMS)
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        print(f"\n{format_table(results)}")
    return results


def test_no_program_mentions_the_guard():
    scripts = list(LOOPS_DIRECTORY.glob("*.py"))
    assert scripts
    assert [script.name for script in scripts if "reasoning_guard" in script.read_text()] == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_guarded_loop_finishes_with_its_reasoning(matrix, name):
    assert describe_failures(matrix[name, True]) == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_turn_is_billed_once_and_a_loop_that_worked_gets_no_error(matrix, name):
    for unguarded, guarded in zip(matrix[name, False], matrix[name, True], strict=True):
        assert guarded.log.answered_turns == list(range(5 if name == "instructor" else 6)), guarded
        assert not (unguarded.has_reasoning and not unguarded.log.errors and guarded.log.errors), guarded


def test_each_mock_detects_lost_or_rejected_state_without_the_guard(matrix):
    results = [result for name in PROGRAMS for result in matrix[name, False]]
    assert {result.server for result in results if not result.has_reasoning} == SERVERS.keys() - {"openai-chat"}
    # A loop fails only because the mock rejected it, and never because of the program.
    assert [result for result in results if not (result.is_finished or result.log.errors)] == []
