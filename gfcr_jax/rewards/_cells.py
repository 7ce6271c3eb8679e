"""Reads a column that holds lists or dicts, in whichever form the data's file kept them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.rewards._reward import Row, UnusableRowError

_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(?P<next>\s++(?=['"]))?""")


def nested_cell(row: Row, column: str) -> Any:
    """Returns the row's cell as plain lists and dicts. Raises UnusableRowError if it has none."""
    # The workers that check maths and SQL import this package, and have no use for the data's readers.
    from gfcr_jax.data import is_missing, parse_nested

    cell = _plain(row.get(column))
    if is_missing(cell):
        raise UnusableRowError(f"its `{column}` is empty")
    if not isinstance(cell, str):
        return cell
    try:
        value = None if _is_printed_array(cell) else parse_nested(cell)
    except UserError as error:
        raise UnusableRowError(f"its `{column}` cannot be read: {str(error).rstrip('.')}") from None
    if value is None:
        raise UnusableRowError(f"its `{column}` is {cell!r:.60}, which is not a list or dict in JSON")
    return _plain(value)


def is_padding(value: object) -> bool:
    """A table fills what one row lacks with None, or in pandas with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_printed_array(text: str) -> bool:
    """NumPy prints an array with no commas, and Python would read ['a' 'b'] as ['ab']."""
    return any(found["next"] for found in _STRING.finditer(text))


def _plain(value: Any) -> Any:
    """pandas gives arrays of arrays where the file had lists of lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value
