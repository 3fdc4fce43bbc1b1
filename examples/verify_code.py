"""Best-of-n for code: the first sample that passes its unit tests wins.

It calls a fake server whose first sample is wrong. With --real it sends billed requests to the API.
A subprocess is not a sandbox: run code from untrusted prompts in a container.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from reasoning_guard import GuardedClient, Sample
from reasoning_guard.testing import StandIn, Turn

TASK = "Write a Python function is_leap(year). Reply with one code block."
TESTS = """
import unittest
from solution import is_leap

class LeapYears(unittest.TestCase):
    def test_centuries(self):
        self.assertEqual([is_leap(year) for year in (1900, 2000, 2023, 2024)], [False, True, False, True])
"""


def run_unit_tests(sample: Sample) -> bool:
    block = re.search(r"```(?:python)?\n(.*?)```", sample.text, re.DOTALL)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "solution.py").write_text(block[1] if block else sample.text)
        Path(directory, "test_solution.py").write_text(TESTS)
        try:
            # An empty environment keeps the API key from the model's code.
            run = subprocess.run(
                [sys.executable, "-m", "unittest"], cwd=directory, env={}, capture_output=True, timeout=30
            )
        except subprocess.TimeoutExpired:
            return False
    return run.returncode == 0 and b"Ran 1 test" in run.stderr


expressions = ["year % 4 == 0", "year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)"]
server = StandIn([Turn(text=f"```python\ndef is_leap(year):\n    return {rule}\n```") for rule in expressions])
client = GuardedClient(**({} if "--real" in sys.argv else server.options()))

result = client.best_of(model="gpt-6.2-sol", input=TASK, n=8, verifier=run_unit_tests)
print(result.answer)
print(f"Verdicts: {[sample.score for sample in result.samples]}, cost ${result.cost_usd:.4f}")
