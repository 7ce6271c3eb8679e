"""Turns JSON cases for a function, as in APPS, TACO and LiveCodeBench, into asserts."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from gfcr_jax.rewards._reward import UnusableRowError

# The module is in the sandbox under this name. The floats are how `repr` writes them.
SETUP = "from gfcr_jax.rewards._code.match import returns as _returns\nfrom math import inf, nan"


def case_as_assert(name: str, given: Any, expected: Any) -> str:
    """Returns an assert that the function, or the method of `Solution`, gives `expected`."""
    if isinstance(given, str):  # One JSON argument a line, and a JSON result.
        try:
            arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        except ValueError:
            raise UnusableRowError(f"the input {given!r:.60} is not one JSON argument a line") from None
        with contextlib.suppress(ValueError):  # Then the result is plain text.
            expected = json.loads(expected) if isinstance(expected, str) else expected
        accepted = [expected]
    else:
        arguments = list(given) if isinstance(given, list | tuple) else [given]
        is_wrapped = isinstance(expected, list) and len(expected) == 1  # As most results in APPS are.
        accepted = [expected, *(expected if is_wrapped else [])]
    readings = [(arguments, accepted)]
    # JSON has no integer keys, so a dict whose keys spell integers could have had either.
    if (with_integers := _rewritten(arguments, _integer_keys)) != arguments:
        readings.append((with_integers, accepted))
    # APPS keeps LeetCode's strings with their quotation marks.
    if not isinstance(given, str) and (unquoted := _rewritten(readings[0], _unquoted)) != list(readings[0]):
        readings.append(tuple(unquoted))
    function = f"Solution().{name} if 'Solution' in globals() else {name}"
    return f"assert _returns({function}, {', '.join(map(repr, readings))})"


def _rewritten(value: Any, rewrite: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_rewritten(member, rewrite) for member in value]
    if isinstance(value, dict):
        value = {key: _rewritten(member, rewrite) for key, member in value.items()}
    return rewrite(value)


def _integer_keys(value: Any) -> Any:
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,30}", str(key)) for key in value):
        return {int(key): member for key, member in value.items()}
    return value


def _unquoted(value: Any) -> Any:
    is_quoted = isinstance(value, str) and len(value) > 1 and value[0] == value[-1] == '"'
    return value[1:-1] if is_quoted else value
