"""Reads plain numbers exactly, with their units."""

import re
from fractions import Fraction
from typing import NamedTuple

from gfcr_jax.rewards._math.latex import HAN, without_text_commands

_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)(?:\.\d+)?|\d+(?:\.\d*)?|\.\d+)"
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:"
    rf"(?:(?P<whole>\d+) ?)?\\frac ?\{{ ?(?P<top>[-+]?{_DECIMAL}) ?\}} ?\{{ ?(?P<bottom>[-+]?{_DECIMAL}) ?\}}"
    r"|(?P<mixed>\d+) (?P<mixed_top>\d+)/(?P<mixed_bottom>\d+)"
    rf"|(?P<dividend>{_DECIMAL}) ?/ ?(?P<divisor>-?{_DECIMAL})"
    r"|(?P<head>\d*\.\d*)\\overline ?\{(?P<cycle>\d+)\}"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}})"
    r"| ?(?:\\times|\\cdot|\*) ?10\^(?:\{(?P<power>[-+]?\d{1,3})\}|(?P<bare_power>-?\d{1,3})))?"
    r")(?P<rest>.*)",
    re.ASCII,
)
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "万": 10**4,
    "亿": 10**8,
}
# Each line is one unit: its canonical spelling, then the others. Plurals are handled apart.
_UNITS = """\
% percent pct
° degree deg 度
rad radian
mm millimeter millimetre 毫米
cm centimeter centimetre 厘米
dm decimeter decimetre 分米
m meter metre 米
km kilometer kilometre 千米 公里
in inch inches
ft foot feet
yd yard
mi mile
mg milligram
g gram 克
kg kilogram kilo 千克 公斤
lb pound
oz ounce
ml milliliter millilitre 毫升
l liter litre 升
s sec second 秒
min minute 分钟
h hr hour 小时
day 天
week 周
month 个月
year yr 年
dollar usd
cent
euro eur
mph
am
pm"""
_SPELLINGS = {word: line.split()[0] for line in _UNITS.splitlines() for word in line.split()}
_MEASURES = frozenset(_SPELLINGS.values())
_SPELLINGS |= {"celsius": "c", "centigrade": "c", "fahrenheit": "f"}  # Not measures: "2 c" is a product.
_UNIT_SHAPE = re.compile(r"(?:[a-z]{1,30}\b|[%°/ .'-]|\^\{?[23]\}?)+")
# Words after a number that change its value, or take back the claim.
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|no|than|maybe|perhaps|if|but|is|plus|minus|over|divided|power|factorial|least|most|root|"
    r"sqrt|sin|cos|tan|cot|log|ln|exp|pi|mod|half|halves|third|thirds|fourths|fifths|tenths|hundredths|"
    r"[eixyz]|xyz|abc|times (?:the|as|that))\b|^(?:squared|cubed)|\b(?:of|the)$"
)
_LONG_HAN_UNITS = [word for word in _SPELLINGS if len(word) > 1 and word[0] >= "\u4e00"]
_HAN_WORD = re.compile("|".join([*_LONG_HAN_UNITS, "平方", "立方", "[^ ]"]))
# The same in Chinese: or, to, not, more than, about, half, a remainder, powers, fractions and numerals.
_NOT_A_HAN_UNIT = re.compile(
    "[或和至到不非没多几半余的是加减乘除负吗百十]|千(?![米克瓦])|以[上下内]|左右|分之|次方|方$|可能"
)


class Number(NamedTuple):
    """An exact value and its unit: "" if it has none, "_8" for digits in base 8."""

    value: Fraction
    unit: str


def parse_number(answer: str) -> Number | None:
    """Reads a normalised integer, decimal, fraction or mixed number; None for anything else."""
    if answer.startswith(r"\text"):
        answer = without_text_commands(answer)
    match = _NUMBER.fullmatch(answer)
    if match is None or (unit := _unit(match["rest"])) is None:
        return None
    try:
        value = _magnitude(match)
    except (ZeroDivisionError, ValueError):
        return None
    scale, _, rest = unit.partition(" ")
    if scale in _SCALES:
        value, unit = value * _SCALES[scale], rest
    return Number(-value if match["sign"] == "-" else value, unit)


def same_number(gold: Number, answer: Number) -> bool:
    """Compares exactly. A unit may be left off, but not swapped for another; 50% is both 50 and 1/2."""
    if gold.unit.startswith("_") or answer.unit.startswith("_"):
        return gold.value == answer.value and answer.unit in ("", gold.unit)
    if _conflict(gold.unit, answer.unit):
        return False
    if gold.value == answer.value:
        # A bare 0.25 is a proportion, which 25% matches. So 0.25% cannot match it too.
        return answer.unit != "%" or gold.unit == "%" or not 0 < abs(gold.value) < 1
    if (gold.unit == "%") != (answer.unit == "%"):
        return as_fraction(gold) == as_fraction(answer)
    # Gold that went through a float, such as 0.3333333333333333, stands for the fraction it came from.
    was_float = 10**16 <= abs(gold.value.numerator) * 1000 < 10**21 and 10**30 % gold.value.denominator == 0
    if was_float and gold.value.denominator > 10**10 and 10**30 % answer.value.denominator:
        return abs(gold.value - answer.value) <= abs(gold.value) / 10**15
    return False


def as_fraction(number: Number) -> Fraction:
    """Returns the value, with a percentage divided by 100."""
    return number.value / 100 if number.unit == "%" else number.value


def _magnitude(match: re.Match[str]) -> Fraction:
    def read(group: str) -> Fraction:
        return Fraction(re.sub("[, ]", "", match[group] or "0"))

    if match["top"]:
        return read("whole") + read("top") / read("bottom")
    if match["mixed"]:
        return read("mixed") + read("mixed_top") / read("mixed_bottom")
    if match["dividend"]:
        return read("dividend") / read("divisor")
    if match["cycle"]:
        places = len(match["head"].partition(".")[2])
        return Fraction(f"0{match['head']}0") + read("cycle") / (10 ** len(match["cycle"]) - 1) / 10**places
    exponent = match["exponent"] or match["power"] or match["bare_power"] or 0
    return read("decimal") * Fraction(10) ** int(exponent)


def _unit(rest: str) -> str | None:
    """Returns the canonical unit that follows a number, or None if what follows is not a unit."""
    if not rest.strip():
        return ""
    if base := re.fullmatch(r"_(?:(\d+)|\{(\d+)\})", rest):
        return f"_{base[1] or base[2]}"
    text = without_text_commands(rest).lower()
    if bracketed := re.fullmatch(r"\((.+)\)", text):  # As in "16 (pencils)" and "9 (cm2)".
        is_set_apart = rest[0] == " " or r"\text" in rest or not text.isascii() or len(text) > 5
        inside = re.sub(r"(?<=[a-z])([23])$", r"^\1", bracketed[1])
        return _unit(f" {inside}") if is_set_apart and "(" not in inside else None
    if re.fullmatch(f"[{HAN}][{HAN}/ ]{{0,7}}", text):
        return None if _NOT_A_HAN_UNIT.search(text) else _canonical(_HAN_WORD.findall(text))
    if len(text) > 60 or not _UNIT_SHAPE.fullmatch(text) or _NOT_A_UNIT.search(text) or text[0] in "^/.'-":
        return None
    words = re.findall(r"[a-z]+|[%°]|\d", text.replace("/", " per "))
    # Outside \text, "2m" and "2 ab" are products, while "2 m", "2kg" and "2 apples" have units.
    if r"\text" not in rest and words[0] not in ("%", "°"):
        known = _spelling(words[0]) in _MEASURES
        if not ((known or len(words[0]) > 2) if rest[0] == " " else (known and len(words[0]) > 1)):
            return None
    return _canonical(words)


def _canonical(words: list[str]) -> str:
    powers = {"square": "2", "sq": "2", "squared": "2", "平方": "2", "cubic": "3", "cubed": "3", "立方": "3"}
    canonical = [powers.get(word) or _spelling("per" if word in "/每" else word) for word in words]
    unit = " ".join(sorted(canonical, key=str.isdigit))
    return unit.replace("mi per h", "mph")


def _spelling(word: str) -> str:
    singular = re.sub(r"(?<=x|h)es$|(?<=ss)es$|(?<!s)s$", "", word) if len(word) > 2 else word
    singular = re.sub(r"(?<=\w\w)ie$", "y", singular)  # Whether of "candies" or of "cookies".
    return _SPELLINGS.get(word) or _SPELLINGS.get(singular, singular)


def _conflict(first: str, second: str) -> bool:
    """Units conflict unless one only adds words to the other, as "apple" and "red apple" do."""
    if not first or not second:
        return False
    if "dollar" in (first, second):  # A price may be "each" or "per hour", but not in cents.
        return any(unit.split()[0] in _MEASURES - {"dollar"} for unit in (first, second))
    shorter, longer = sorted((set(first.split()), set(second.split())), key=len)
    return not shorter <= longer or any(word in _MEASURES or word.isdigit() for word in longer - shorter)
