"""Separates a turn's reasoning from the part that may call tools."""

import re

from gfcr_jax.data import CALL_OPENINGS

_TAG = re.compile(r"</?(?:seed:)?think>|\[/?THINK\]")
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(?=\s*+[,:}\])])"""
# Runs over a call's JSON or Python, and stops at any tag that is not inside a string. It does not parse,
# so that a malformed call keeps its strings too.
_BODY = re.compile(rf"""(?:[{{\[(:,=]\s*+{_STRING}|[^<"'\[]|\[(?!/?THINK\]|TOOL_CALLS\]))*+""", re.DOTALL)
_UNTAGGED_START = re.compile(r"\s*+(?:```\w*+\s*+)?(?:[\w.-]{1,64}+)?[{\[]")
_LANDMARK = re.compile(
    "|".join([f"(?P<tag>{_TAG.pattern})", r"<function=[\w.-]{1,64}>", *map(re.escape, CALL_OPENINGS)])
)


def outside_reasoning(text: str) -> str:
    """Returns what follows the last reasoning block, up to one that is never closed.

    A tag inside a call's string is the call's data, and neither opens nor closes a block.
    """
    if not _TAG.search(text):
        return text
    start, end = 0, None
    position = end_of_untagged(text, 0)
    while landmark := _LANDMARK.search(text, position):
        if not landmark["tag"]:
            position = _end_of_body(text, landmark.end())
        elif "/" in landmark["tag"]:
            start, end = landmark.end(), None
            position = end_of_untagged(text, start)
        else:
            end = landmark.start() if end is None else end
            position = landmark.end()
    return text[start:end]


def end_of_untagged(text: str, position: int) -> int:
    """Passes over what could be a call with no tag before it."""
    return _end_of_body(text, position) if _UNTAGGED_START.match(text, position) else position


def _end_of_body(text: str, position: int) -> int:
    body = _BODY.match(text, position)
    return body.end() if body else position
