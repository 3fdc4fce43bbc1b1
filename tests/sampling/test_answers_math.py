"""Equality through math-verify, and the process that it runs in."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reasoning_guard.sampling.answers import group_answers, math_process, same_answer

pytest.importorskip("math_verify")


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (r"\sqrt{8}", r"2\sqrt2"),
        (r"\sqrt{2}", "1.414"),
        ("2^10", "1,024"),
        ("x(x+1)", "x^2+x"),
        (r"\frac{3^n}{3}", "3^{n-1}"),
        ("(1+i)^2", "2i"),
        (r"\sin^2 x + \cos^2 x", "1"),
        (r"\frac{x^2 - 1}{x - 1}", "x + 1"),
        ("pi/2", r"90^\circ"),
        ("y = 2x + 1", "2x - y + 1 = 0"),
        (r"(\sqrt{4}, 1)", "(2, 1)"),
        (r"\begin{pmatrix} 0.1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/10 \\ 2 \end{pmatrix}"),
    ],
)
def test_equivalent_answers_are_equal(a, b):
    assert same_answer(a, b)
    assert same_answer(b, a)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("1/3^60", "1/3^61"),
        ("x/3^{600}", "x/3^{601}"),
        ("10^{100}+1", "10^{100}"),
        ("9:00", "3:00"),
        ("{4,9}", "{9}"),
        ("2(3)", "5"),
        ("2x + z = 1", "1"),
        ("x^2 + 1 = 0", "x^2 + 2 = 0"),
        ("x + y < 1", "x + y < 2"),
        ("R + 1", "r + 1"),
        ("10-15", "20-25"),
        ("2024-01-05", "2024-05-01"),
        ("listen", "silent"),
        (r"\frac{1}{", "1"),
    ],
)
def test_distinct_answers_differ(a, b):
    assert not same_answer(a, b)
    assert not same_answer(b, a)


@pytest.mark.integration
def test_a_runaway_power_is_stopped_once_off_the_main_thread(monkeypatch, caplog):
    assert group_answers(["2^5", "32", "33"]) == [[0, 1], [2]]
    process = math_process._worker.process
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(math_process, "TIMEOUT_SECONDS", 0.5)
        groups = pool.submit(group_answers, ["9^{9^{9^{9^9}}}", "2^5", "32", "33"]).result()
    assert groups == [[0], [1, 2], [3]]
    assert process.poll() is not None
    assert caplog.text.count("did not finish") == 1
    assert same_answer("2^6", "64")


def test_a_worker_that_cannot_start_leaves_the_plain_rules(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(math_process, "_worker", math_process._Worker())
    monkeypatch.setattr(math_process, "_compare_expressions", math_process._compare_expressions.__wrapped__)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert group_answers(["2^7", "128", "128.0"]) == [[0], [1, 2]]
    assert caplog.text.count("could not be started") == 1


@pytest.mark.integration
def test_sympy_cannot_evaluate_text_in_the_worker(tmp_path):
    script = """
import pathlib, runpy, sys
import math_verify.parser, sympy

target = pathlib.Path(sys.argv[2])
code = f"open({str(target)!r}, 'w').close()"
sympy.sympify(code)
print(target.exists())
target.unlink()
runpy.run_path(sys.argv[1])["forbid_evaluation"]()
for evaluate in (sympy.sympify, sympy.Number, sympy.parse_expr, math_verify.parser.parse_expr_cached):
    try:
        evaluate(code)
    except ValueError:
        print("refused")
print(target.exists(), sympy.Number("0.25"))
"""
    worker = math_process.__file__.replace("math_process", "math_worker")
    output = run_python("-c", script, worker, str(tmp_path / "made"))
    assert output == ["True", *["refused"] * 4, "False", "1/4"]


@pytest.mark.parametrize("template", ["{}", r"\text{{{}}} + 1", r"\begin{{pmatrix}}{}\end{{pmatrix}}"])
def test_code_in_an_answer_does_not_run(template, tmp_path):
    target = tmp_path / "made"
    assert not same_answer(template.format(f"open({str(target)!r}, 'w')"), "x + 1")
    assert not target.exists()


@pytest.mark.integration
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_worker_is_lazy_survives_a_fork_and_leaves_main_alone(tmp_path):
    script = tmp_path / "app.py"
    script.write_text("""
import os, sys
from reasoning_guard.sampling.answers import group_answers, math_process, same_answer

worker = math_process._worker
group_answers(["1,250", "1/2", "B", "Paris"])
print(worker.process is None, same_answer("2^3", "8"), flush=True)
parent_pid = worker.process.pid
worker.lock.acquire()
if os.fork() == 0:
    print(same_answer("2^4", "16"), worker.process.pid != parent_pid, flush=True)
    sys.exit()
worker.lock.release()
os.wait()
print(same_answer("3^2", "9"), worker.process.pid == parent_pid, not {"sympy", "numpy"} & set(sys.modules))
""")
    assert run_python(str(script)) == ["True"] * 7
