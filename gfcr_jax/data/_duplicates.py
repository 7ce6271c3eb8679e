"""Recognises rows that repeat an earlier one, and digests a data set's content."""

import enum
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from gfcr_jax.data._rows.columns import fold
from gfcr_jax.data._rows.reader import ORIGINAL_ANSWER
from gfcr_jax.data._values import to_json_value

# Columns that say where a row came from, not what it asks. Not every *_id: `db_id` picks a database.
_BOOKKEEPING = re.compile(
    r"((row|task|problem|question|prompt|sample|example|unique)_?)?(id|idx|index)"
    r"|u?uid|qid|row|row_number|split|source|source_file|url|column_1|unnamed:_0|_index_level_0_"
)
_ENCODER = json.JSONEncoder(default=to_json_value, separators=(",", ":"))


class Repetition(enum.Enum):
    NEW = enum.auto()
    DUPLICATE = enum.auto()
    CONFLICT = enum.auto()  # an earlier row's prompt, with another answer or other content


class DuplicateFinder:
    """Remembers two short digests a row, never the row."""

    def __init__(self) -> None:
        self._first_content: dict[bytes, bytes] = {}
        self._later_contents: set[bytes] = set()

    def see(self, prompt: Any, content: bytes) -> Repetition:
        """Classifies a row by its prompt and its `content_digest`."""
        key = _digest(prompt)
        first = self._first_content.get(key)
        if first is None:
            self._first_content[key] = content
            return Repetition.NEW
        if content == first or content in self._later_contents:
            return Repetition.DUPLICATE
        self._later_contents.add(content)
        return Repetition.CONFLICT


def content_digest(prompt: Any, row: Mapping[str, Any]) -> bytes:
    """Digests what the model is shown and every column that could change its reward."""
    content = _without_bookkeeping(row)
    content.pop("prompt", None)
    content.pop(ORIGINAL_ANSWER, None)
    if isinstance(content.get("extra_info"), Mapping):  # verl numbers its rows here
        content["extra_info"] = _without_bookkeeping(content["extra_info"])
    return _digest([prompt, content])


def _without_bookkeeping(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in row.items()
        if value is not None and not _BOOKKEEPING.fullmatch(fold(str(key)))
    }


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(_ENCODER.encode(_in_order(value)).encode(), digest_size=15).digest()


def _in_order(value: Any) -> Any:
    """Sorts keys as text; JSON's own sorting fails on a Python dict with keys of several types."""
    if isinstance(value, dict):
        return {str(key): _in_order(value[key]) for key in sorted(value, key=str)}
    return [_in_order(item) for item in value] if isinstance(value, list | tuple) else value
