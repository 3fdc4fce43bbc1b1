"""The child process behind `math_process`: it reads one JSON request per line, and writes one byte for each."""

import contextlib
import faulthandler
import json
import os
import re
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, NoReturn

_START_TIMEOUT_SECONDS = 60
_MAX_MEMORY_BYTES = 2 << 30
_LITERAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
# Products that the converter misreads: 2(3) as the mixed number 5, and x(x + 1) as a function call.
_PRODUCT = re.compile(
    r"(?<![_^\d])\d+ ?(?=\()|\) ?(?=[(\d])|(?<![\\A-Za-z_^])[a-z]{0,2}[a-ei-z] ?(?=\([^(),]+[-+][^(),]+\))"
)


def forbid_evaluation() -> None:
    """Prevent sympy from passing text to `eval`.

    sympy runs `sympify` on any string it is given, and the LaTeX converter gives it some. They all
    reach `parse_expr`, which is replaced by an exact parser of number literals.
    """
    from sympy import Rational
    from sympy.parsing import sympy_parser

    # simplify imports this on first use, and it runs sympify on its own unit names as it loads.
    import_module("sympy.physics.units")

    def reject_evaluation(*args: object, **kwargs: object) -> NoReturn:
        raise ValueError("text is never evaluated")

    def parse_literal(text: str, *args: object, **kwargs: object) -> Any:
        return Rational(text) if _LITERAL.fullmatch(text) else reject_evaluation()

    sympy_parser.parse_expr = parse_literal
    sympy_parser.eval_expr = reject_evaluation  # For the modules that already hold the original parse_expr.


@lru_cache(maxsize=256)
def _parse_latex(latex: str) -> Any:
    from math_verify.grader import should_treat_as_complex
    from sympy import I

    # math_verify.parse is not used: it searches text for an answer, and sends plain sums to eval.
    converter = import_module("latex2sympy2_extended.latex2sympy2")
    expression = converter.latex2sympy(
        _PRODUCT.sub(r"\g<0> \\cdot ", latex),
        # Over the reals, any two equations without a real root would count as equal.
        is_real=None if "=" in latex or should_treat_as_complex(latex) else True,
        normalization_config=None,
        conversion_config=converter.ConversionConfig(lowercase_symbols=False),
    )
    imaginary = {symbol: I for symbol in expression.free_symbols if symbol.name == "i"}
    return expression.xreplace(imaginary)


@lru_cache(maxsize=256)
def _evaluate_constant(latex: str) -> Any:
    """Return the finite value of an expression without variables, to 60 digits, or None."""
    expression = _parse_latex(latex)
    if not getattr(expression, "is_number", False):
        return None
    value = expression.doit().evalf(60)
    return value if value.is_finite else None


def _compare_expressions(expressions: list[str], error: str) -> bool:
    from math_verify import verify
    from sympy import Rational

    values = [_evaluate_constant(latex) for latex in expressions]
    if len(expressions) == 1:
        return True
    if None not in values:
        # math-verify drops tiny differences, and so equates 1/3^60 and 1/3^61.
        difference = abs(values[0] - values[1])
        if Rational(error):
            return bool(difference <= Rational(error))
        if difference > max(map(abs, values)) / 10**50 and 0 not in values:
            return False
        exact = [_parse_latex(latex).doit() for latex in expressions]
        return bool((exact[0] - exact[1]).equals(0))
    a, b = map(_parse_latex, expressions)
    # In both directions, because `verify` equates an equation with its right-hand side in one.
    return all(verify(x, y, numeric_precision=100, timeout_seconds=None) for x, y in ((a, b), (b, a)))


def main() -> None:
    # faulthandler's watchdog needs no GIL, and ends this process even if the parent has gone.
    faulthandler.dump_traceback_later(_START_TIMEOUT_SECONDS, exit=True)
    responses = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # A library's print must not be read as a response.
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    forbid_evaluation()
    _compare_expressions([r"\frac{x + 1}{2}", r"\sqrt{2} x"], "0")  # Late imports stay out of the first timeout.
    faulthandler.cancel_dump_traceback_later()
    responses.write(b"R")
    for line in sys.stdin.buffer:
        timeout_s, expressions, error = json.loads(line)
        faulthandler.dump_traceback_later(timeout_s, exit=True)
        try:
            is_equal = _compare_expressions(expressions, error)
        except Exception:  # The converter raises plain Exception for text that it cannot read.
            is_equal = False
        faulthandler.cancel_dump_traceback_later()
        responses.write(b"1" if is_equal else b"0")


if __name__ == "__main__":
    main()
