"""Type-checks the sample calls as a user's code would be checked."""

import subprocess
import sys
from pathlib import Path

import pytest

CALLS = Path(__file__).with_name("calls.py")


@pytest.mark.integration
def test_the_sdks_types_survive():
    pytest.importorskip("mypy")
    # Silent imports report on this file alone, as for an installed package.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(CALLS)]
    checked = subprocess.run(command, cwd=CALLS.parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
