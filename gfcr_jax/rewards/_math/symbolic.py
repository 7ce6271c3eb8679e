"""Compares expressions with math-verify. Only workers import this: SymPy cannot be interrupted."""

import functools
import logging
import re
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

# It warns on every call that its own time limits are off.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)
# Its parser lower-cases variables, so that T - t is 0, and it has no setting for that.
math_verify.parser.latex2sympy = functools.partial(
    latex2sympy, conversion_config=ConversionConfig(lowercase_symbols=False)
)
_CONFIG = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]


def equivalent(gold: str, answer: str) -> bool:
    """Whether two LaTeX expressions have the same value."""
    gold_value, value = _parse(gold), _parse(answer)
    if gold_value is None or value is None:
        return False
    same = math_verify.verify(gold_value, value, timeout_seconds=None, allow_set_relation_comp=True)
    return bool(same) and not _values_differ(gold_value, value)


def _parse(latex: str) -> Any:
    # It would read "2(3)" as a mixed number, 5.
    latex = re.sub(r"((?<![_^\d])\d+|\)) ?\(", r"\1 \\cdot (", latex)
    # It would drop the h of "2h" as a unit.
    latex = re.sub(r"(?<=[\d}])([a-zA-Z])$", r"\1 \\cdot 1", latex)
    # It would take both \gamma and \Gamma for Euler's constant.
    latex = re.sub(r"\\Gamma(?![a-zA-Z]| ?\()", r"\\Xi_{0}", latex)
    # Unboxed, it would search the text for a part that parses.
    boxed = "\\boxed{" + latex.replace("%", r"\%").replace("°", r"^\circ") + "}"
    parsed = math_verify.parse(
        boxed, _CONFIG, fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
    return parsed[0] if parsed else None


def _values_differ(gold: Any, answer: Any) -> bool:
    """math-verify rounds to a few decimals, so that all tiny values are equal. This looks closer."""
    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return any(map(_values_differ, gold, answer))
    if not (isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr)):
        return False
    # Decimals become the fractions that were written, and each variable some value that is nothing special.
    exact = {
        number: sympy.Rational(str(number)) for value in (gold, answer) for number in value.atoms(sympy.Float)
    }
    symbols = gold.free_symbols | answer.free_symbols
    names = sorted({str(symbol) for symbol in symbols})
    exact |= {symbol: sympy.Rational(17 + 6 * names.index(str(symbol)), 23) for symbol in symbols}
    gold, answer = gold.doit().xreplace(exact), answer.doit().xreplace(exact)
    if gold == answer:
        return False
    if (gold - answer).is_Rational:
        return bool(gold - answer != 0)
    gap, size = (abs(sympy.N(value, 50, maxn=200)) for value in (gold - answer, gold))
    return bool(gap.is_comparable and size.is_comparable and gap > (size or 1) * sympy.Rational(1, 10**40))


# The first parse builds the grammar's tables, which would otherwise count against a job's time limit.
equivalent(r"\frac{\sqrt{8}}{2} + x", r"x + \sqrt{2}")
