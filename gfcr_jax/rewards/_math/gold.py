"""Reads a row's gold answer for the maths reward."""

import contextlib
import json
import re

from gfcr_jax.rewards._math.extract import MAX_ANSWER_CHARS, marked_answer
from gfcr_jax.rewards._math.latex import closing_brace, count_words, normalize, split_outside_brackets
from gfcr_jax.rewards._math.numbers import parse_number
from gfcr_jax.rewards._reward import Row, UnusableRowError

_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
_MAX_GOLD_WORDS = 4
# In a run with several tasks, another task's reference solution may be in the answer's column.
_PROGRAM = re.compile(
    r"(?i:select\b.*\bfrom\b|select +\w+\(|with +\w+ +as *\()|(?:def|class) \w+ ?[(:]"
    r"|(?:import|return|lambda) \S|from [\w.]+ import |print\(",
    re.DOTALL,
)
_LABELLED = re.compile(r"(?P<value>[^()]+?) ?\((?P<label>[^()+=<>\\]*)\)")


def gold_answers(row: Row) -> list[str]:
    """Returns the normalised ways to read the gold, which may be given bare or as a worked solution."""
    value = row.get("answer")
    if isinstance(value, str) and value.startswith('["'):  # The reader's text for a list of strings.
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    text = "" if value is None else str(value).strip()
    last = text.rpartition("####")[2].strip()
    if _PLAIN_NUMBER.fullmatch(last):
        return [last]
    if text.lower() in ("", "nan", "null", "n/a"):
        raise UnusableRowError("the gold answer is empty")
    gold = marked_answer(text)
    if gold is None and _PROGRAM.match(text):
        raise UnusableRowError(f"the gold {text!r:.60} is a program or a query")
    if gold is None and len(last) <= MAX_ANSWER_CHARS and r"\boxed" not in last:
        gold = normalize(last)
    if not gold or not re.search(r"\w", gold) or closing_brace(f"{{{gold}}}", 0) != len(gold) + 1:
        raise UnusableRowError(f"no answer can be read in the gold {text!r:.60}")
    if parse_number(gold) is None and (parts := split_outside_brackets(gold, ";")):
        parts = parts if len(parts) > 1 else split_outside_brackets(gold, ",") or parts
    else:
        parts = [gold]
    if any(bare := [_without_label(part) for part in parts]):
        unlabelled = ", ".join(new or old for new, old in zip(bare, parts, strict=True))
        return list(dict.fromkeys([gold, unlabelled]))
    words = count_words(gold)
    is_prose = words > _MAX_GOLD_WORDS or (words > 1 and re.search(r"\d", gold))
    if is_prose and not all(map(parse_number, parts)):
        raise UnusableRowError(f"the gold {text!r:.60} is prose with no marked answer")
    return [gold]


def _without_label(gold: str) -> str | None:
    """Returns the 7 of "7 (packs of 10)" or "7 (dozen)", where the brackets do not read as a plain unit."""
    if not (labelled := _LABELLED.fullmatch(gold)):
        return None
    # Words, an abbreviation, or what is left of "($)". The "(ab)" of a product is none of these.
    if not (count_words(labelled["label"]) or re.search(r"^$|[a-z]\.|^[A-Z]{2}", labelled["label"])):
        return None
    bare, whole = parse_number(labelled["value"]), parse_number(gold)
    if bare is None:
        return labelled["value"] if re.fullmatch(r"\d+:\d+", labelled["value"]) else None
    return None if whole and whole.value == bare.value else labelled["value"]
