"""The text with which a completion stops working and announces its answer."""

import re

_USUAL = r"\\boxed|####|<answer>|</think>|(?i:answer(?: is|\W*:))|答案[是为:\uff1a]"


def answer_marks(end: str | None) -> str:
    """A regular expression for the usual marks, and for the text `end`."""
    return f"{_USUAL}|{re.escape(end)}" if end else _USUAL
