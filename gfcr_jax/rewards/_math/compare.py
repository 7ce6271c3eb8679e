"""Decides whether two normalised answers are the same.

Numbers, words, equations and lists are settled here, since math-verify is lax about them. Only
expressions go on to it.
"""

import re
from collections.abc import Callable

from gfcr_jax.rewards._math.choices import compare_choices
from gfcr_jax.rewards._math.intervals import compare_sets_of_reals
from gfcr_jax.rewards._math.latex import HAN, is_prose, split_outside_brackets, without_text_commands
from gfcr_jax.rewards._math.names import coordinates, is_name, name_and_value, same_name
from gfcr_jax.rewards._math.numbers import parse_number, same_number

Symbolic = Callable[[str, str], bool]

_BRACKETED = re.compile(r"(\\\{|[(\[])(.*?)(\\\}|[)\]])")
_TRAILING_UNIT = re.compile(
    r"(?<=[\w})]) ?(?:°|\\text ?\{[a-zA-Z. ]{2,}\}(?:\^\{?[23]\}?)?)$"
    rf"|(?<=[a-z\d}})]) ?(?:\\text ?\{{ ?[{HAN}]+\}}|(?<!\{{)[{HAN}]+)$"
)
_MEMBERSHIP = re.compile(r"^[a-z] ?\\in(?![a-z]) ?")
_TEXT_WORD = re.compile(r"\\text ?\{[^{}]*(?:[a-zA-Z]{2}|[" + HAN + "])")
_CONNECTIVE = re.compile(r"\\(?:lor|land)(?![a-zA-Z])")
_CLOCK_TIME = re.compile(r"[12]?\d:[0-5]\d")
_LETTER = re.compile("[a-zA-Z]")
_MAX_DEPTH = 4


def same_answer(gold: str, answer: str, symbolic: Symbolic, depth: int = 0) -> bool:
    r"""Compares two answers, calling `symbolic(gold, answer)` only when no exact rule applies.

    `5 cm` is not `5 m`. `y = 8, x = 5` is `(5, 8)`. `B, D` is `BD`. `0.25\%` does not match a gold of `0.25`.
    """
    gold_number, number = parse_number(gold), parse_number(answer)
    if gold_number and number:
        return same_number(gold_number, number)
    if gold == answer or (not gold_number and not number and compact(gold) == compact(answer)):
        return True
    if not answer or depth > _MAX_DEPTH:
        return False
    if depth and _LETTER.fullmatch(gold) and _LETTER.fullmatch(answer):
        return False  # Inside a larger answer they are variables, whose case counts, and not choices.
    if _CLOCK_TIME.fullmatch(gold) and _CLOCK_TIME.fullmatch(answer):
        return False  # As ratios, 4:30 and 2:15 would be equal.

    def same(gold_part: str, answer_part: str) -> bool:
        return same_answer(gold_part, answer_part, symbolic, depth + 1)

    for rule in (compare_choices, compare_sets_of_reals):
        if (result := rule(gold, answer, same)) is not None:
            return result
    if {r"\lor", r"\land"} <= set(_CONNECTIVE.findall(f"{gold} {answer}")):
        return False
    gold, answer = (_CONNECTIVE.sub(",", _MEMBERSHIP.sub("", text)) for text in (gold, answer))
    for rule in (_compare_words, _compare_named_tuples, _compare_lists, _compare_equations):
        if (result := rule(gold, answer, same)) is not None:
            return result
    (gold, gold_unit), (answer, unit) = _split_unit(gold), _split_unit(answer)
    if gold_unit or unit:
        ones = f"1{gold_unit}", f"1{unit}"
        return all(map(parse_number, ones)) and same(*ones) and same(gold, answer)
    # math-verify would skip the words, as in "5 \text{ (or 6)}".
    if (is_prose(answer) and not is_prose(gold)) or (_TEXT_WORD.search(answer) and r"\text" not in gold):
        return False
    return symbolic(gold, answer)


def compact(answer: str) -> str:
    """Returns the answer without the spaces and braces that carry no meaning."""
    return re.sub(r"([_^])\{(\w)\}", r"\1\2", re.sub(r"(?<!\d) | (?!\d)", "", answer))


def as_words(answer: str) -> str | None:
    """Returns a word answer or a choice's letter in lower case; None for mathematics."""
    text = without_text_commands(answer)
    if choice := re.fullmatch(r"\(?([A-E])\)?|\(([a-e])\)", text):
        return (choice[1] or choice[2]).lower()
    if re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ '-])*", text) and (text != answer or is_prose(text)):
        return text.casefold()
    return None


def _compare_words(gold: str, answer: str, same: Symbolic) -> bool | None:
    words = as_words(gold)
    if words is None:
        return None
    both = f"{gold} {answer}"
    if re.fullmatch("[a-zA-Z]{3,4} [a-zA-Z]{3,4}", both) and re.search("[a-z][A-Z]", both):
        return None  # Products such as "maL", in which case counts.
    text = without_text_commands(name_and_value(answer)[1])
    return words == (as_words(text) or text.casefold())


def _compare_named_tuples(gold: str, answer: str, same: Symbolic) -> bool | None:
    """Matches "y = 8, x = 5" with (5, 8), where a list in any order would also match (8, 5)."""
    (gold_kind, gold_items), (kind, items) = _items(gold), _items(answer)
    if min(len(gold_items), len(items)) < 2 or not {gold_kind, kind} <= {"set", "()"}:
        return None
    gold_values, values = coordinates(gold_items), coordinates(items)
    if gold_values and values:
        return _compare_lists(", ".join(gold_items), ", ".join(items), same)
    if _are_roots(gold_items, items) or _are_roots(items, gold_items):
        gold, answer = (", ".join(name_and_value(item)[1] for item in side) for side in (gold_items, items))
        return _compare_lists(gold, answer, same)
    if gold_values and not any("=" in item for item in items):
        if kind == "set" and all(re.match(r"[a-z]_\{?\d", item) for item in gold_items):
            return None  # The roots x_1 and x_2 may be listed in any order.
        return not answer.startswith(r"\{") and _same_in_order(gold_values, items, same)
    if gold_kind == "()" and not gold_values and all(name_and_value(item)[0] for item in items):
        return values is not None and _same_in_order(gold_items, values, same)
    return None


def _are_roots(numbered: list[str], plain: list[str]) -> bool:
    """Whether they name the values of one unknown, as "x_1 = 2, x_2 = 3" and "x = 3, x = 2" do."""
    unknown = plain[0][:1]
    return all(name_and_value(item)[0] == unknown for item in plain) and all(
        re.fullmatch(rf"{re.escape(unknown)}_\{{?\d\}}?", name_and_value(item)[0]) for item in numbered
    )


def _same_in_order(gold_items: list[str], items: list[str], same: Symbolic) -> bool:
    return len(gold_items) == len(items) and all(map(same, gold_items, items))


def _compare_lists(gold: str, answer: str, same: Symbolic) -> bool | None:
    (gold_kind, gold_items), (kind, items) = _items(gold), _items(answer)
    if gold_kind == "set" and len(gold_items) > 1 and parse_number(answer):
        items = answer.split(",")  # Where a list is wanted, "100,200" is one.
    if len(gold_items) == len(items) == 1:
        unwrapped = (gold_items[0], items[0])
        return same(*unwrapped) if unwrapped != (gold, answer) else None
    if "set" in (gold_kind, kind) and gold_kind != kind:
        # "1, 2" may stand for the pair (1, 2), and an interval may be written as an inequality.
        if len(items) == 1 or len(gold_items) == 1:
            return None if re.search(r"[<>]|\\[lg]e(?![a-z])|\\begin", gold + answer) else False
        if gold_kind != "()" or answer.startswith(r"\{"):
            return False
    elif gold_kind != kind:
        return False
    if len(gold_items) == 1 and len(set(items)) == len(items) and "=" not in answer:
        return all(same(gold_items[0], item) for item in items)  # One value, written in several ways.
    if len(gold_items) != len(items):
        return False
    if gold_kind != "set":
        return all(map(same, gold_items, items))
    for gold_item in gold_items:
        match = next((item for item in items if same(gold_item, item)), None)
        if match is None:
            return False
        items.remove(match)
    return True


def _items(answer: str) -> tuple[str, list[str]]:
    """Returns "set" or the enclosing brackets, and the members. A lone value is a set of one."""
    name, value = name_and_value(answer)
    if parse_number(value):
        return "set", [answer]
    if re.fullmatch(r"-?[\d./]+(?:(?: | ?; ?| ?\\\\ ?)-?[\d./]+)+", answer) and " -" not in answer:
        return "set", re.findall(r"-?[\d./]+", answer)  # math-verify reads "3 8" as 11.
    kind, items = "set", split_outside_brackets(answer.replace(";", ","), ",") or [answer]
    # "P(1, 2)" is a point.
    if len(items) == 1 and (bracketed := _BRACKETED.fullmatch(re.sub(r"^[ABMNOPQ] ?(?=\(.*,)", "", value))):
        opening, inside, closing = bracketed.groups()
        inner = split_outside_brackets(inside, ",")
        if inner and opening == r"\{":
            items = inner
        elif inner and len(inner) > 1:
            names = split_outside_brackets(name[1:-1], ",") or []
            if name.startswith("(") and len(names) == len(inner):  # As in "(x, y) = (1, 2)".
                inner = [f"{each}={member}" for each, member in zip(names, inner, strict=True)]
            return opening + closing, inner
    expanded = []
    for item in items:
        parts = re.split(r"\\pm(?![a-z]) ?", item)
        expanded += ["+".join(parts), "-".join(parts)] if len(parts) == 2 else [item]
    return kind, expanded


def _compare_equations(gold: str, answer: str, same: Symbolic) -> bool | None:
    if re.search(r"[<>!]=", gold + answer):
        return None
    gold_sides = split_outside_brackets(gold, "=") or [gold]
    # What follows an approximation sign only illustrates the exact answer before it.
    exact, approximately, rounded = answer.partition(r"\approx")
    if approximately and parse_number(rounded.strip()):
        exact = exact.strip()
        return same(gold, exact if exact and not is_name(exact) else rounded.strip())
    sides = split_outside_brackets(answer, "=") or [answer]
    if len(gold_sides) == 1 and len(sides) > 1:
        # Every link of a chain must be the gold value, or "3 = 4 = 5" would pass for 5.
        values = sides[1:] if is_name(sides[0], may_be_sum=True) else sides
        while len(values) > 1 and re.fullmatch(r"\|?[A-Z]{2}\|?", values[0]):  # As in "AB = CD = 5".
            values = values[1:]
        if len(sides) == 2 and parse_number(sides[0]) and is_name(sides[1]):
            values = sides[:1]
        return all(same(gold, value) for value in values)
    if len(gold_sides) == 2 and len(sides) == 1:
        return is_name(gold_sides[0]) and same(gold_sides[1], answer)
    if len(gold_sides) == 2 and is_name(gold_sides[0]):
        if same_name(gold_sides[0], sides[0]):
            return all(same(gold_sides[1], value) for value in sides[1:])
        if is_name(sides[0]) and "(" in gold_sides[0] + sides[0]:
            return False  # math-verify finds no variable in f(1) = 3 or f(2) = 3, and calls them equal.
    return False if len(sides) > len(gold_sides) else None


def _split_unit(answer: str) -> tuple[str, str]:
    match = _TRAILING_UNIT.search(answer)
    return (answer[: match.start()], match[0]) if match else (answer, "")
