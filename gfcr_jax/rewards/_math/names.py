"""Tells the name of a quantity, as in "|PQ| = 13", from one side of an equation, as in "2x = 5"."""

import re
from collections.abc import Sequence

from gfcr_jax.rewards._math.latex import HAN, split_outside_brackets

_SUBSCRIPT = re.compile(r"_ ?(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w)")
_PRIMES = re.compile(r"'+|\^\{?(?:(?:\\prime ?)+|\*|-1|\(\w\)|T\b)\}?")
_ARGUMENTS = re.compile(r"(?<=[a-zA-Z}])(?:\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\])")
_FUNCTION_OF_NUMBER = re.compile(
    r"(\\(?:sin|cos|tan|cot|log|ln|lg))(?:\^\{?2\}?)? ?(?:\d+°?|\\frac(\{[^{}]*\})\{\d+\})?"
)
_SQUARE = re.compile(r"(?:(?<=\\sigma)|(?<=\\chi)|(?<=[A-Z|s]))\^\{?2\}?")  # A variance, or a length squared.
_TEXT = re.compile(r"\\text ?\{[^{}]*\}")
_WORD = re.compile(r"\\text ?\{ ?[a-zA-Z][a-z]{2}[^{}]*\}")
_NOT_IN_A_NAME = re.compile(r"[\d^<>!=]|\\(?:[lgn]e|in|pm|mp|sqrt|approx|lor|land)(?![a-zA-Z])")
_OPERATORS = re.compile(r"\\(?:pi|frac|cdot|times|infty)(?![a-zA-Z])")
_DECORATION = re.compile(
    r"\\(?:overline|triangle|angle|text)|m(?= ?\\angle)|\|(?=[A-Z]{2})|(?<=[A-Z]{2})\||[{} ]"
)
_COORDINATE = re.compile(r"([a-zA-Z])(?:_\{?(\d)\}?)?")


def is_name(text: str, *, may_be_sum: bool = False) -> bool:
    """Whether the text has letters, and no numbers except in subscripts and a function's arguments."""
    text = _PRIMES.sub("", _SUBSCRIPT.sub("", _TEXT.sub("x", text)))
    text = _SQUARE.sub("", _FUNCTION_OF_NUMBER.sub(r"\1 \2", _ARGUMENTS.sub("", text)))
    if _NOT_IN_A_NAME.search(text) or text.startswith("-") or (re.search("[-+]", text) and not may_be_sum):
        return False
    is_list = len(split_outside_brackets(text, ",") or "..") > 1
    return not is_list and bool(re.search(f"[a-zA-Z{HAN}]", _OPERATORS.sub("", text)))


def name_and_value(answer: str) -> tuple[str, str]:
    """Splits "x = 5". The name is "" for anything else."""
    sides = split_outside_brackets(answer, "=") or []
    return (sides[0], sides[1]) if len(sides) == 2 and is_name(sides[0]) else ("", answer)


def same_name(first: str, second: str) -> bool:
    """Whether they name one quantity: PQ and |PQ|, S and S_{ABC}, f(x) and y."""
    if is_name(second) and bool(_WORD.fullmatch(first)) != bool(_WORD.fullmatch(second)):
        return True  # A word, such as "area", may stand for any symbol.
    short, long = sorted((_DECORATION.sub("", name) for name in (first, second)), key=len)
    if short == "y" and re.fullmatch(r"[a-z]\(x\)", long):
        return True
    return short == long or bool(re.fullmatch(rf"{re.escape(short)}(?:_\\?[a-zA-Z]{{3,}}|\([a-z]\))", long))


def coordinates(items: Sequence[str]) -> list[str] | None:
    """Returns the values of "y = 8", "x = 5" in the order of a tuple; None unless each has its own name."""
    named = dict(map(name_and_value, items))
    if "" in named or len(named) != len(items):
        return None
    parsed = [match for name in named if (match := _COORDINATE.fullmatch(name))]
    letters = {match[1] for match in parsed}
    # a, b, c and x_1, x_2 have an order of their own. A slope m and an intercept b do not.
    in_a_row = bool(letters) and ord(max(letters)) - ord(min(letters)) == len(letters) - 1
    if len(parsed) < len(named) or not (in_a_row or letters == {"x", "z"}):
        return list(named.values())
    parsed.sort(key=lambda match: (match[2] or "", match[1] == "w", match[1]))
    return [named[match[0]] for match in parsed]
