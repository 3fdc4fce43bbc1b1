"""Reads the code blocks that a release published."""

import re
import shlex
from pathlib import Path


def read_blocks(release, language):
    """Return the blocks by page. A block that the release marked `notest` has the language `python notest`."""
    text = Path(__file__).with_name(f"blocks_{release.replace('.', '_')}.txt").read_text("utf-8")
    _, *parts = re.split(r"^== (.+)\n", text, flags=re.MULTILINE)
    pattern = re.compile(rf"^```{language}\n(.*?)^```$", re.DOTALL | re.MULTILINE)
    pages = zip(parts[::2], parts[1::2], strict=True)
    return {page: blocks for page, page_text in pages if (blocks := pattern.findall(page_text))}


def read_commands(release):
    """Return the arguments of each `reasoning-guard` line, by page."""
    commands = {}
    for page, scripts in read_blocks(release, "sh").items():
        for line in "".join(scripts).replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "reasoning-guard":
                commands.setdefault(page, []).append(arguments)
    return commands
