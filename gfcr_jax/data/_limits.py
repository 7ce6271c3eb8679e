"""The limits on data, and the error message for each. docs/data.md lists them."""

import re
from collections.abc import Mapping
from typing import Any

from gfcr_jax.errors import UserError, require

MAX_ROW_CHARACTERS = 2**26
# A value of three characters, such as `[],`, takes some seventy bytes of memory.
MAX_ROW_VALUES = 2**23
MAX_COLUMNS = 2**14
MAX_DEPTH = 100
MAX_IMAGE_PIXELS = 2**26  # 8,192 each way
# For a cell that holds a list as Python prints it. Python's parser takes hundreds of bytes for a value.
MAX_LITERAL_CHARACTERS = 2**20
# A compressed file may grow to whichever of these is more. A fixed size would either refuse large data
# sets or take minutes to reach.
MAX_EXPANSION = 200
ANY_FILE_MAY_EXPAND_TO = 2**28

ROW_TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or split it."
TOO_MANY_VALUES = f"the row is over the limit of {MAX_ROW_VALUES:,} values. Shorten or split it."
TOO_MANY_COLUMNS = f"the table is over the limit of {MAX_COLUMNS:,} columns. Remove those that you don't use."
TOO_DEEP = f"the row is nested too deeply, over the limit of {MAX_DEPTH} levels. Flatten it."
EXPANDS_TOO_MUCH = (
    f"the file is over the limit on decompressed size: {ANY_FILE_MAY_EXPAND_TO >> 20} MiB, or "
    f"{MAX_EXPANSION} times its size on disk if that is more. If the data really is this repetitive, "
    "give it as uncompressed JSONL or CSV."
)

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def allowed_expansion(bytes_on_disk: int) -> int:
    """The most bytes that a compressed file may stand for."""
    return max(ANY_FILE_MAY_EXPAND_TO, MAX_EXPANSION * bytes_on_disk)


def check_json_text(text: str) -> None:
    """Raises UserError if the text, which may be cut short, would decode to a row that is too large."""
    require(len(text) <= MAX_ROW_CHARACTERS, ROW_TOO_LONG)
    if len(text) > MAX_ROW_VALUES and sum(map(text.count, ",[{")) > MAX_ROW_VALUES:
        outside_strings = _JSON_STRING.sub("", text, count=2 * MAX_ROW_VALUES)
        require(sum(map(outside_strings.count, ",[{")) <= MAX_ROW_VALUES, TOO_MANY_VALUES)


def check_row(row: Any) -> None:
    """Raises UserError, without the row's place, if it is past a limit. It may even contain itself."""
    level, values, characters = [row], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        is_nested = False
        for value in level:
            if isinstance(value, str | bytes):
                characters += len(value)
            elif value is None or isinstance(value, int | float):
                continue  # Testing for a Mapping is slow.
            elif isinstance(value, list | tuple | Mapping):
                is_nested = True
                values += len(value)
                require(values <= MAX_ROW_VALUES, TOO_MANY_VALUES)
                below += value.values() if isinstance(value, Mapping) else value
        require(characters <= MAX_ROW_CHARACTERS, ROW_TOO_LONG)
        if not is_nested:
            return
        level = below
    raise UserError(TOO_DEEP)
