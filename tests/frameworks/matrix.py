"""Runs each framework's tool loop against each mock. `python -m tests.frameworks.matrix` prints the results."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.frameworks.harness import OFFLINE_ENVIRONMENT
from tests.frameworks.state_servers.conversation import ANSWERS, FOLLOW_UP, FOLLOW_UP_INDEX
from tests.frameworks.state_servers.serving import SERVERS, ConversationLog, serve

LOOPS_DIRECTORY = Path(__file__).parent / "unedited" / "loops"


class Program(NamedTuple):
    module: str
    command: str
    apis: tuple[str, ...] = ("chat", "responses")
    stream_modes: tuple[bool, ...] = (False, True)
    expected_answer: str = ANSWERS[FOLLOW_UP_INDEX]


PROGRAMS = {
    # `litellm.responses` sends its own HTTP, so the guard never sees it.
    "litellm": Program("litellm", "with_litellm.py", ("chat",)),
    "llama-index": Program("llama_index", "with_llama_index.py"),
    "langgraph": Program("langgraph", "with_langgraph.py"),
    "pydantic-ai": Program("pydantic_ai", "with_pydantic_ai.py"),
    "openai-agents": Program("agents", "with_openai_agents.py"),
    # On a stream or on the Responses API, Instructor's retry holds no assistant turn, so there is no tool loop.
    "instructor": Program("instructor", "with_instructor.py", ("chat",), (False,), "5"),
    "hand-written": Program("openai", "hand_written.py"),
    "hand-written-normalized": Program("openai", "hand_written.py normalize"),
}


class LoopResult(NamedTuple):
    server: str
    is_streamed: bool
    is_finished: bool
    output: dict
    log: ConversationLog

    @property
    def has_reasoning(self):
        return self.is_finished and not self.log.lost_turns


def run_program(program, *, is_guarded):
    """Run all of the program's loops in one process."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cases, logs = [], []
        for name, mock in SERVERS.items():
            if mock.api not in program.apis:
                continue
            base_url, conversation_logs = stack.enter_context(serve(mock))
            for stream in program.stream_modes:
                question = f"How many pages has report {len(cases)}?"
                case = {"server": name, "base_url": base_url, "stream": stream, "questions": [question, FOLLOW_UP]}
                cases.append(case | {"api": mock.api, "model": mock.model, "extra_body": mock.extra_body})
                logs.append(conversation_logs[question])
        (directory / "cases.json").write_text(json.dumps(cases))
        script, *arguments = program.command.split()
        guard = [sys.executable, "-m", "reasoning_guard.cli", "run", "--"] if is_guarded else []
        command = [*guard, sys.executable, LOOPS_DIRECTORY / script, "cases.json", "outputs.json", *arguments]
        environment = os.environ | OFFLINE_ENVIRONMENT
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
        assert process.returncode == 0, process.stderr
        outputs = json.loads((directory / "outputs.json").read_text())
    return [
        LoopResult(
            case["server"], case["stream"], output.get("answer", "").endswith(program.expected_answer), output, log
        )
        for case, output, log in zip(cases, outputs, logs, strict=True)
    ]


def run_matrix(names):
    """Return the results by program name and `is_guarded`."""
    keys = [(name, is_guarded) for name in names for is_guarded in (False, True)]
    with ThreadPoolExecutor(min(os.process_cpu_count(), 4)) as executor:
        results = executor.map(lambda key: run_program(PROGRAMS[key[0]], is_guarded=key[1]), keys)
        return dict(zip(keys, results, strict=True))


def format_table(matrix):
    rows = {name: (matrix[name, False], matrix[name, True]) for name, _ in matrix}
    rows["Total"] = [[result for row in rows.values() for result in row[column]] for column in (0, 1)]
    lines = [
        "| Program | Loops | Finished, SDK | With reasoning, SDK | Finished, guard | With reasoning, guard |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, columns in rows.items():
        counts = [f"{sum(r.is_finished for r in c)} | {sum(r.has_reasoning for r in c)}" for c in columns]
        lines.append(f"| {name} | {len(columns[0])} | {' | '.join(counts)} |")
    return "\n".join(lines)


def describe_failures(results):
    return [
        f"{r.server}{', streamed' if r.is_streamed else ''}: "
        + (f"lost turns {sorted(r.log.lost_turns)}" if r.is_finished else f"{r.output!s:.300}")
        for r in results
        if not r.has_reasoning
    ]


if __name__ == "__main__":
    matrix = run_matrix(sys.argv[1:] or PROGRAMS)
    for (name, is_guarded), results in matrix.items():
        for line in describe_failures(results):
            print(name, "guarded" if is_guarded else "unguarded", line)
    print(format_table(matrix))
