"""Compares a program's result with one that a data set keeps as text or JSON. It also runs in the sandbox."""

from __future__ import annotations

import json
import math
import re

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# No leading zeros: "007" is a string of digits.
_NUMBER = r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_WHOLE = r"-?[0-9]+"
# LeetCode's solutions often end in `return groups.values()`. A view arrives as a stand-in of that name.
_LIKE_LISTS = ("deque", "dict_values", "dict_keys")


def same_output(printed: str, expected: str) -> bool:
    """Words and line breaks count; other white space does not, nor how a decimal number is written."""
    ours, theirs = ([line.split() for line in text.strip().split("\n")] for text in (printed, expected))
    if ours == theirs or list(map(len, ours)) != list(map(len, theirs)):
        return ours == theirs
    return all(all(map(_same_word, *lines)) for lines in zip(ours, theirs, strict=True))


def _same_word(printed: str, expected: str) -> bool:
    words = (printed, expected)
    if printed == expected or not all(len(word) < 400 and re.fullmatch(_NUMBER, word) for word in words):
        return printed == expected
    if all(re.fullmatch(_WHOLE, word) for word in words):
        return False
    return _is_close(float(printed), int(expected) if re.fullmatch(_WHOLE, expected) else float(expected))


def _is_close(result: float, expected: float) -> bool:
    """Judges allow an error of 1e-6, absolute or relative. Here it never grows to a cent, or a whole unit."""
    if isinstance(expected, int):
        return result == expected or (abs(expected) < 1e9 and abs(result - expected) <= 1e-9)
    if not (math.isfinite(expected) and abs(result) < math.inf):
        return result == expected or (result != result and expected != expected)
    size = abs(expected)
    return abs(result - expected) <= max(1e-6, min(1e-6 * size, 1e-3), 1e-15 * size)


def returns(function: Callable[..., Any], *readings: tuple[list[Any], list[Any]]) -> bool:
    """Whether some reading of a JSON case, as arguments and the results to accept, passes."""
    for arguments, accepted in readings:
        try:
            result = function(*arguments)
        except Exception:
            if arguments is readings[-1][0]:
                raise
        else:
            if any(_same_as_json(result, expected) for expected in accepted):
                return True
    return False


def _same_as_json(result: Any, expected: Any) -> bool:
    """JSON has no tuples or arrays, only strings as keys, and floats that may have been rounded."""
    if type(result).__module__ == "numpy":
        result = result.tolist()
    if isinstance(expected, list | tuple):
        is_sequence = isinstance(result, list | tuple) or type(result).__name__ in _LIKE_LISTS
        items = list(result) if is_sequence else []
        return is_sequence and len(items) == len(expected) and all(map(_same_as_json, items, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict):
            return False
        ours, theirs = ({_json_key(key): value[key] for key in value} for value in (result, expected))
        same_keys = len(result) == len(ours) and ours.keys() == theirs.keys()
        return same_keys and all(_same_as_json(ours[key], theirs[key]) for key in theirs)
    if {type(result), type(expected)} in ({float}, {float, int}):
        # LeetCode shows five decimals.
        is_shown = type(expected) is float and expected != 0 and round(result, 5) == expected
        return is_shown or _is_close(result, expected)
    return bool(result == expected)


def _json_key(key: Any) -> Any:
    return json.dumps(key) if key is None or type(key) in (int, float, bool) else key
