"""Compares answers to multiple-choice questions: a letter, several, or a letter with its option."""

import re
from collections.abc import Callable

from gfcr_jax.rewards._math.latex import without_text_commands

_LETTER = re.compile(r"\(?([A-J])\)?|\(([a-j])\)|\[([A-J])\]")
_NAMED = re.compile(r"^(?:(?i:options?|choices?) |选项? ?)|(?<=[A-J]) ?选?项$")
_LABEL_FIRST = re.compile(
    r"(?:\((?P<a>[A-J])\)[.:]? ?|\((?P<b>[a-j])\) |(?P<c>[A-J])(?:[.)] ?|: ))(?P<option>[^ ^_=/*+,].*)"
)
_LABEL_LAST = re.compile(r"(?P<option>.*[^ ,=+*/-]) \((?:(?i:option|choice) )?(?P<a>[A-J])\)")
_LETTER_THEN_OPTION = re.compile(r"(?P<a>[A-J]) \((?P<option>[^()]+)\)")
# "Vitamin C" and "A fall in price" are options. "or B" and "(B) 15" are second choices.
_ANOTHER_CHOICE = re.compile(
    r"(?:^|[,;/] ?|\b(?i:or|and|maybe|perhaps|also) |(?<=\d) )(?:[B-HJ]\b|[AI]\b(?! [a-z]))(?![_^'(-])"
    r"(?<!\d [A-J](?=$))|(?<![\w}])\([A-J]\)|(?<![\w(°])[A-J][.):] "
)
_ABOUT_OTHERS = re.compile(r"(?i:both|neither|all of|none of)\b[^(]*$|I+(?:,? (?:and )?I[IV]*)*(?: only)?$")


def compare_choices(gold: str, answer: str, same: Callable[[str, str], bool]) -> bool | None:
    """Returns None unless one of the two names a choice."""
    gold_letter, gold_option = _choice(gold)
    letter, option = _choice(answer)
    if gold_letter and gold_option:
        if letter:
            return letter == gold_letter and (not option or same(gold_option, option))
        return same(gold_option, answer)
    if gold_letter and letter:
        return letter == gold_letter
    if letter and re.fullmatch("[a-e]", gold):  # Some data sets letter their options in lower case.
        return letter.lower() == gold
    if letter and option:
        return same(gold, option)
    gold_letters, letters = _letters(gold.replace(" or ", ",")), _letters(answer)
    if len(gold_letters) < 2 or not letters:
        return None
    if gold_letters == sorted(set(gold_letters)):
        return sorted(letters) == gold_letters
    # "CAB" may be an order to find, but "C, A" is a list.
    if re.fullmatch("[A-J]+", answer) and "," in gold:
        return sorted(letters) == sorted(gold_letters)
    return letters == gold_letters or None


def _choice(answer: str) -> tuple[str, str]:
    """Returns the letter, in upper case, and the option quoted with it. Either may be empty."""
    text = _NAMED.sub("", without_text_commands(answer))
    if alone := _LETTER.fullmatch(text):
        return "".join(alone.groups("")).upper(), ""
    for form in (_LABEL_FIRST, _LABEL_LAST, _LETTER_THEN_OPTION):
        if (match := form.fullmatch(text)) is None:
            continue
        groups = match.groupdict("")
        option = groups.pop("option")
        # "A (1, 2)" is a point, and "F (x)" a function.
        is_argument = form is _LETTER_THEN_OPTION and re.search(r",|^[a-z]$", option)
        if not is_argument and (_ABOUT_OTHERS.match(option) or not _ANOTHER_CHOICE.search(option)):
            return "".join(groups.values()).upper(), option
    return "", ""


def _letters(answer: str) -> list[str]:
    """Returns the letters of "BD", "B, D" or "(B) and (D)", or nothing if there is more to the answer."""
    text = _NAMED.sub("", without_text_commands(answer))
    if text.startswith("['"):  # A list, as Python prints it.
        text = text.replace("'", "")
    letters = re.sub(r"\band\b|\\?[&{}]|[ ,;()\[\]和]", "", text)
    return list(letters) if re.fullmatch("[A-J]+", letters) else []
