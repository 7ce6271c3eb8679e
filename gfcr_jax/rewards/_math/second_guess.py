"""Decides whether the text beside a box hedges ("4 or 5 apples") or restates it ("120, or 2 hours")."""

import re
from fractions import Fraction

from gfcr_jax.rewards._math.latex import HAN, normalize
from gfcr_jax.rewards._math.numbers import Number, parse_number

_NUMBER_WORDS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty""".split()  # noqa: SIM905
_MAX_UNIT_WORDS = 2
_OFFER = re.compile(
    rf"(?:\\[)\]]|[ $*])*+(?P<unit>(?:\\?%|°|\\text\{{[a-z ]+\}}| ?\b[a-z]+\b){{0,3}}?|[{HAN}]{{1,3}}?)"
    r"(?:\\[)\]]|[\s$*.,;(\uff0c\uff08。])*+(?:\\text\{ ?)?"
    r"(?:(?<=, )\$?-?\d[\d./]*\$?,? ){0,3}"  # The middle of "12, 13 or 14".
    r"(?:(?:(?:and/)?or|maybe|perhaps|possibly|alternatively|(?:but )?it (?:could|might|may)(?: also)? be)"
    r"(?: else| even| it is| it's)?(?:,? | ?\})|或者是?|或许是?|或是?|还是|也?可能是){1,2}"
    r"(?P<rough>about|around|roughly|approximately|nearly|almost)?"
    r"(?:\\\(|[ *]|\\?\$)*+(?:(?-i:x) ?= ?)?"
    r"(?P<value>-?(?:\\d?frac\{\d+\}\{\d+\}|\d(?:[\d,./]*\d)?)|\(?(?-i:[A-J])\b|"
    rf"(?:{'|'.join(_NUMBER_WORDS)})\b(?!-))"
    r"(?P<rest>(?:[^.,;?!\n\uff0c。]|\.(?=\S))*)",
    re.IGNORECASE,
)
# The number must stand alone: "2 + 2 or" and "= 48, or" lead up to a box that restates them.
_OFFER_BEFORE = re.compile(
    r"(?:\A|\b(?:is|are|be|has|have|either|maybe|perhaps) )\$?(?P<value>-?\d+(?:\.\d+)?)\$?"
    r"(?P<unit> [a-z]+)? or (?:maybe |perhaps )?(?:\$|\\\()? ?\Z",
    re.IGNORECASE,
)
# "Or 3 \times 4" and "or 1 hour 30 minutes" break the answer down.
_WORKS_IT_OUT = re.compile(r"(?<!\^)\d|[+=\u00d7]|\\(?!text|%)[a-z]|\b(?:half|rounded)\b")
# So does "12, or 4 each", but not "12, or 13 each".
_SHARES_IT_OUT = re.compile(r"\b(?:each|per|every|apiece|an?|of|times)\b|[/每]")
# The units of one kind, each as a multiple of the smallest.
_SIZES: list[dict[str, int]] = [
    {"s": 1, "min": 60, "h": 3600, "day": 86400, "week": 604800},
    {"month": 1, "year": 12, "decade": 120},
    {"week": 1, "year": 52},
    {"day": 1, "year": 365},
    {"day": 1, "month": 30},
    {"mm": 1, "cm": 10, "m": 1000, "km": 10**6},
    {"in": 1, "ft": 12, "yd": 36, "mi": 63360},
    {"mg": 1, "g": 1000, "kg": 10**6, "ton": 10**9},
    {"oz": 1, "lb": 16, "ton": 32000},
    {"ml": 1, "l": 1000},
    {"oz": 1, "cup": 8, "pint": 16, "quart": 32, "gallon": 128},
    {"cent": 1, "dollar": 100},
]


def second_guess(boxed: str, following: str) -> str | None:
    """Returns the other answer that the text after a box offers, if it offers one."""
    offer = _OFFER.match(following)
    if offer is None:
        return None
    written = offer["value"].lstrip("(")
    rest = re.sub(r"\\[)\]]|[$*)\uff09]", "", re.split(r"\bor\b|或", offer["rest"])[0]).rstrip()
    lead = following[: offer.start("value")]
    is_new_sentence = re.search(r"[.\n]", lead)
    if is_new_sentence and len(rest.split()) > _MAX_UNIT_WORDS:
        return None  # "Alternatively, 2 pairs make the same total."
    if re.fullmatch("[A-J]", written):
        return written if not rest and re.fullmatch(r"(?:\\text\{)?\(?[A-J]\)?\}?", boxed) else None
    if written.lower() in _NUMBER_WORDS:
        written = str(_NUMBER_WORDS.index(written.lower()))
    written = normalize(written)
    # A lone dollar sign is money. One with a partner opens a formula.
    is_money = r"\$" in offer[0] or (lead.endswith("$") and "$" not in offer["rest"])
    first = _with_unit(boxed, offer["unit"])
    second = _with_unit(written, "dollars" if is_money else rest)
    if first is None or second is None:
        return None
    if _WORKS_IT_OUT.search(rest) or _converts(first, boxed, second, written):
        return None
    if offer["rough"] and _is_roughly(first, second, written):
        return None
    smaller, larger = sorted((abs(first.value), abs(second.value)))
    if smaller and larger % smaller == 0 and _SHARES_IT_OUT.search(rest):
        return None
    # With no way to convert 48 cookies to 4 boxes, the second is taken to say the same.
    if first.unit and second.unit and not _same_unit(first, second) and not _conversions(first, second):
        return None
    return written


def first_guess(preceding: str, boxed: str, following: str) -> str | None:
    """Returns the other answer that the text before a box offers, as in "either 4 or"."""
    offer = _OFFER_BEFORE.search(preceding, max(len(preceding) - 80, 0))
    if offer is None:
        return None
    first = parse_number(offer["value"] + (offer["unit"] or ""))
    second = _with_unit(boxed, re.sub(r"\\\)|[$*]|[.,;].*", "", following, flags=re.DOTALL))
    if first is None or second is None or _converts(second, boxed, first, offer["value"]):
        return None
    if first.unit and not _same_unit(first, second):
        return None  # "4 boxes or 48"
    return offer["value"]


def without_conversion(answer: str) -> str:
    """Turns "120 minutes, or 2 hours" into "120 minutes"."""
    head, _, tail = answer.replace(" (or ", " or ").partition(" or ")
    head, tail = head.rstrip(","), tail.rstrip(")")
    first, second = parse_number(head), parse_number(tail)
    if first and second and first.unit and second.unit and _converts(first, head, second, tail):
        return head
    return answer


def _converts(first: Number, first_text: str, second: Number, second_text: str) -> bool:
    """Whether they can be one quantity, to as many decimals as either is written with."""
    return any(
        _rounds_to(first.value * factor, second.value, second_text)
        or _rounds_to(second.value / factor, first.value, first_text)
        for factor in _conversions(first, second)
    )


def _is_roughly(exact: Number, rough: Number, written: str) -> bool:
    """Whether they agree to the last digit that is not a trailing zero, as 118 and 120 do."""
    zeros = len(written) - len(written.rstrip("0")) if written.isdigit() else 0
    step = 10**zeros if written.isdigit() else abs(rough.value) / 10
    return any(abs(exact.value * factor - rough.value) < step for factor in _conversions(exact, rough))


def _with_unit(number: str, following: str) -> Number | None:
    """Reads the number with the first of the following words that make a unit."""
    words = normalize(following).split()
    readings = (parse_number(" ".join([number, *words[:count]])) for count in (1, 0))
    return next(filter(None, readings), None)


def _same_unit(first: Number, second: Number) -> bool:
    return bool(first.unit) and first.unit == second.unit


def _conversions(first: Number, second: Number) -> list[Fraction]:
    """Returns each factor that could turn the first number's unit into the second's."""
    units = (first.unit, second.unit)
    factors = [Fraction(1)] if first.unit == second.unit or not all(units) else []
    if not first.unit and second.unit in ("", "%") and abs(first.value) < (1 if not second.unit else 10):
        factors.append(Fraction(100))
    if not second.unit and (first.unit == "%" or (not first.unit and abs(second.value) < 1)):
        factors.append(Fraction(1, 100))
    for sizes in _SIZES:
        sources, targets = ([sizes[unit]] if unit in sizes else [] for unit in units)
        if any(units) and not all(units):  # The one with no unit may be in any of the other's kind.
            sources, targets = (sources, [*sizes.values()]) if first.unit else ([*sizes.values()], targets)
        factors += [Fraction(source, target) for source in sources for target in targets]
    return factors


def _rounds_to(exact: Fraction, shown: Fraction, written: str) -> bool:
    decimals = re.search(r"\.(\d+)", written)
    return exact == shown or bool(decimals and abs(exact - shown) * 10 ** len(decimals[1]) < 1)
