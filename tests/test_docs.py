"""The docs' code runs and prints what they show, their policies load, their links resolve, their tables are current."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple, get_args

import pytest

from reasoning_guard import Policy
from reasoning_guard.causes import ChangeCause, RefusalCause
from reasoning_guard.testing import StandIn
from tools.causes import CHANGES, REFUSALS
from tools.reference import regenerate_blocks

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL, *sorted(ROOT.glob("examples/*/README.md"))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
END_OF_STEP = "-- end of step --"


class Step(NamedTuple):
    code: str
    expected: str | None = None
    """The `text` block that follows it on the page."""


def list_blocks(page):
    return FENCE.findall(page.read_text("utf-8"))


def list_steps(page):
    """Its Python, the policies that it names in their first line, and the commands whose output it shows."""
    blocks = list_blocks(page)
    for (language, text), (following, output) in zip(blocks, [*blocks, ("", "")][1:], strict=True):
        expected = output if following == "text" else None
        if language == "python":
            yield Step(text, expected)
        elif language == "toml" and (named := re.match(r"# (\w+\.toml)\n", text)):
            yield Step(f"__import__('pathlib').Path({named[1]!r}).write_text({text!r})")
        elif language == "sh" and expected:
            program, *arguments = shlex.split(text)
            assert program == "reasoning-guard"
            command = [sys.executable, "-m", "reasoning_guard.cli", *arguments]
            yield Step(f"__import__('subprocess').run({command!r}, check=True)", expected)


def matches_expected(output, expected):
    """Spacing does not count, and `...` matches any text."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in expected.split("..."))
    return re.fullmatch(pattern, " ".join(output.split())) is not None


def list_policies(page):
    return [text for language, text in list_blocks(page) if language == "toml"]


def read_prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def list_links(page):
    """Each relative link, as the path and the anchor that it names."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parametrize_pages(having=lambda page: [page]):
    selected = [page for page in PAGES if list(having(page))]
    return pytest.mark.parametrize("page", selected, ids=lambda page: page.relative_to(ROOT).as_posix())


@parametrize_pages(having=list_steps)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    steps = list(list_steps(page))
    program = "".join(f"{step.code}\nprint({END_OF_STEP!r})\n" for step in steps)
    with StandIn().serve() as url:
        credentials = {} if page == TUTORIAL else {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        result = subprocess.run(
            [sys.executable, "-u", "-c", program],
            cwd=tmp_path,
            env=os.environ | credentials | {"COLUMNS": "120", "PYTHONUTF8": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
    assert result.returncode == 0, result.stdout
    for step, output in zip(steps, result.stdout.split(END_OF_STEP)[:-1], strict=True):
        if step.expected or page == TUTORIAL:
            assert matches_expected(output, step.expected or ""), f"{step.code}\nprinted:\n{output}"


@parametrize_pages(having=list_policies)
def test_the_policies_load(page):
    assert all(Policy(**tomllib.loads(text)).model_fields_set for text in list_policies(page))


@parametrize_pages(having=list_links)
def test_the_links_and_their_anchors_resolve(page):
    def is_resolvable(path, anchor):
        return path.exists() and (not anchor or anchor in list_anchors(path))

    assert [link for link in list_links(page) if not is_resolvable(*link)] == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in MANUAL} <= {path for path, _ in list_links(README)}


@parametrize_pages()
def test_the_generated_tables_are_current(page):
    assert regenerate_blocks(page) == page.read_text("utf-8"), "run `make docs`"


@pytest.mark.parametrize(("causes", "meanings"), [(ChangeCause, CHANGES), (RefusalCause, REFUSALS)])
def test_every_cause_has_a_meaning(causes, meanings):
    assert {cause for cause, meaning in meanings.items() if meaning} == set(get_args(causes)), "see tools/causes.py"
