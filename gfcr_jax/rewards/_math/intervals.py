"""Compares sets of real numbers, written as intervals, as inequalities or in set-builder notation."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gfcr_jax.rewards._math.latex import split_outside_brackets

_INFINITY, _MINUS_INFINITY = r"\infty", r"-\infty"
_RELATION = re.compile(r" ?([<>=]|\\(?:le|ge|ne|in)(?![a-zA-Z])) ?")
_REVERSED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le"}
_HAS_CONDITION = re.compile(r"[<>]|\\(?:le|ge|ne|mid|setminus|backslash)(?![a-zA-Z])|\\mathbb")
_VARIABLE = re.compile(r"(?:[a-df-zA-Z]|\\(?:alpha|beta|theta|lambda|mu|omega|phi|varphi))(?:_\{?\w\}?)?")
_REALS = r"(?:\\mathbb ?\{R\}|\\mathbb R|R)"
_BUILDER = re.compile(
    rf"\\\{{ ?({_VARIABLE.pattern})(?: ?\\in ?{_REALS})? ?(?:\||:|\\mid|\\vert|\\colon) ?(.+?) ?\\\}}"
)
_WITHOUT = re.compile(r"(.+?) ?(?:\\setminus|\\backslash|-) ?\\\{(.+)\\\}")


class _Interval(NamedTuple):
    has_low: bool
    low: str
    high: str
    has_high: bool


_ALL = _Interval(False, _MINUS_INFINITY, _INFINITY, False)


def compare_sets_of_reals(gold: str, answer: str, same: Callable[[str, str], bool]) -> bool | None:
    """Returns None unless both are such sets, and at least one is not written with intervals alone."""
    has_condition = _HAS_CONDITION.search(f"{gold} {answer}")
    if not has_condition and r"\cup" not in gold + answer:
        return None
    (gold_variable, gold_readings), (variable, readings) = _read(gold), _read(answer)
    if not (gold_readings and readings) or (gold_variable and variable and gold_variable != variable):
        return None

    def same_end(first: str, second: str) -> bool:
        return first == second if _INFINITY in first + second else same(first, second)

    def same_interval(first: _Interval, second: _Interval) -> bool:
        same_brackets = (first.has_low, first.has_high) == (second.has_low, second.has_high)
        return same_brackets and same_end(first.low, second.low) and same_end(first.high, second.high)

    def same_union(first: list[_Interval], second: list[_Interval]) -> bool:
        return (
            len(first) == len(second)
            and all(any(same_interval(one, other) for other in second) for one in first)
            and all(any(same_interval(one, other) for one in first) for other in second)
        )

    if any(same_union(first, second) for first in gold_readings for second in readings):
        return True
    return False if has_condition else None  # math-verify can merge intervals that touch.


def _read(text: str) -> tuple[str, list[list[_Interval]]]:
    """Returns the variable, if it matters, and each union of intervals that the text may mean."""
    builders = [_BUILDER.fullmatch(part.strip()) for part in text.split(r"\cup")]
    if builder := builders[0]:
        variable, text = builder.groups() if len(builders) == 1 else (builder[1], text)
    else:
        terms = [term.strip() for term in _RELATION.split(re.sub(r",|\\lor|\\land", "=", text))[::2]]
        letters = [term for term in terms if _VARIABLE.fullmatch(term)] if _RELATION.search(text) else []
        # In "a < x < b" it is the middle one.
        is_chain = len(_RELATION.findall(text)) == 2 and len(terms) == 3 and terms[1] in letters
        variable = terms[1] if is_chain else "x" if "x" in letters else next(iter(letters), "")
    # A comma may mean "or" or "and". The wrong reading is empty or overlaps itself, and so matches nothing.
    parts = split_outside_brackets(text, ",") or []
    unions = (_union(joined, variable) for joined in {r" \lor ".join(parts), r" \land ".join(parts)})
    return "" if builder else variable, [union for union in unions if union]


def _union(text: str, variable: str) -> list[_Interval] | None:
    intervals = []
    for part in re.split(r"\\(?:lor|cup)(?![a-zA-Z])", text):
        part = re.sub(rf"^{re.escape(variable)} ?\\in(?![a-zA-Z]) ?", "", part.strip())
        if not (found := _named_set(part) or _conditions(part, variable)):
            return None
        intervals += found
    return intervals


def _named_set(text: str) -> list[_Interval] | None:
    """Reads an interval, a few points, the reals, or one of these without a point."""
    if re.fullmatch(_REALS, text):
        return [_ALL]
    if builder := _BUILDER.fullmatch(text):
        return _conditions(builder[2], builder[1])
    if without := _WITHOUT.fullmatch(text):
        whole = _named_set(without[1]) or []
        removed = split_outside_brackets(without[2], ",") or []
        return _punctured(whole[0], removed) if len(whole) == 1 else None
    if _RELATION.search(text):
        return None
    if points := re.fullmatch(r"\\\{(.+)\\\}", text):
        return [_Interval(True, point, point, True) for point in split_outside_brackets(points[1], ",") or []]
    ends = split_outside_brackets(text[1:-1], ",") or []
    if len(ends) == 2 and text[0] in "([" and text[-1] in ")]":
        return [_Interval(text[0] == "[", ends[0], ends[1], text[-1] == "]")]
    return None


def _conditions(text: str, variable: str) -> list[_Interval] | None:
    """Reads conditions that all hold, each of which sets the variable against something without it."""
    interval, excluded = _ALL, []
    for condition in text.split(r"\land"):
        condition = condition.strip()
        if re.fullmatch(rf"{re.escape(variable)} ?\\in ?{_REALS}", condition):
            continue
        terms = _RELATION.split(condition)
        if len(terms) == 1:
            return None
        for left, relation, right in zip(terms[::2], terms[1::2], terms[2::2], strict=False):
            if right == variable:
                left, relation, right = right, _REVERSED.get(relation, relation), left
            if not variable or left != variable or variable in re.findall(r"\\[a-zA-Z]+|.", right):
                return None
            if relation == r"\ne":
                excluded.append(right)
            elif relation == "=" and interval == _ALL:
                interval = _Interval(True, right, right, True)
            elif relation in (">", r"\ge") and interval.low == _MINUS_INFINITY:
                interval = interval._replace(low=right, has_low=relation == r"\ge")
            elif relation in ("<", r"\le") and interval.high == _INFINITY:
                interval = interval._replace(high=right, has_high=relation == r"\le")
            else:
                return None
    return _punctured(interval, excluded)


def _punctured(interval: _Interval, points: list[str]) -> list[_Interval] | None:
    """Cuts the points out of the interval. Several must be plain numbers, so that they can be sorted."""
    if len(points) > 1:
        if not all(re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", point) for point in points):
            return None
        points = sorted(points, key=float)
    pieces = []
    for point in points:
        pieces.append(interval._replace(high=point, has_high=False))
        interval = interval._replace(low=point, has_low=False)
    return [*pieces, interval]
