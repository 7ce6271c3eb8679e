"""A calculator that evaluates arithmetic and nothing else, in bounded time and memory.

Integers of up to 3,000 digits are exact.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from gfcr_jax.environments._calls import FILE_NAME

_MAX_CHARACTERS = 1000
_MAX_BITS = 10_000  # about 3,000 digits
_MAX_SMALL = 1000  # for an argument whose size, and not its length, sets the work
_CONSTANTS = {"pi": math.pi, "e": math.e}
_SPELLINGS = str.maketrans(
    {"^": "**", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-", "\n": " "}
)


def calculator(expression: str) -> str:
    """Evaluates arithmetic: + - * / // % **, and functions such as sqrt, log, sin, round and factorial.

    Args:
        expression: For example (17 + 4) * 2 ** 0.5
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_CHARACTERS} characters")
    try:
        value = _evaluate(ast.parse(expression.translate(_SPELLINGS).strip(), FILE_NAME, "eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("the expression cannot be read") from None
    return str(value) if isinstance(value, int) else f"{value:.12g}"


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value=value) if type(value) in (int, float):
            result: Any = value
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise ValueError(f"use only numbers, operators, pi, e, and {', '.join(_FUNCTIONS)}")
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    if result.bit_length() > _MAX_BITS if isinstance(result, int) else not math.isfinite(result):
        raise OverflowError("the result is too large")
    return result


def _divide(a: Any, b: Any) -> Any:
    """Keeps a whole quotient exact."""
    return a // b if isinstance(a, int) and isinstance(b, int) and b and not a % b else a / b


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent > _MAX_BITS / math.log2(abs(base)):
        raise OverflowError("the result is too large")
    return base**exponent


def _small(number: Any) -> Any:
    if abs(number) > _MAX_SMALL:
        raise OverflowError(f"the argument must be at most {_MAX_SMALL}")
    return number


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": lambda number, digits=None: round(number, None if digits is None else _small(digits)),
    "factorial": lambda n: math.factorial(_small(n)),
    "comb": lambda n, k: math.comb(_small(n), k),
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "log10", "floor", "ceil", "gcd")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
}
