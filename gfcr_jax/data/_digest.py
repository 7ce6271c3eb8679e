"""Digests a row's content, to find repeated rows and to fingerprint a data set."""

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


def content_digest(prompt: Any, row: Mapping[str, Any]) -> bytes:
    """Digests what the model is shown and every column that could change its reward."""
    content = _without_bookkeeping(row)
    content.pop("prompt", None)
    content.pop(ORIGINAL_ANSWER, None)
    if isinstance(content.get("extra_info"), Mapping):  # verl numbers its rows here
        content["extra_info"] = _without_bookkeeping(content["extra_info"])
    return hashlib.blake2b(_ENCODER.encode(_in_order([prompt, content])).encode(), digest_size=15).digest()


def _without_bookkeeping(row: Mapping[str, Any]) -> dict[str, Any]:
    filled = {key: value for key, value in row.items() if value is not None}
    return {key: value for key, value in filled.items() if not _BOOKKEEPING.fullmatch(fold(str(key)))}


def _in_order(value: Any) -> Any:
    """Sorts keys as text; JSON's own sorting fails on a Python dict with keys of several types."""
    if isinstance(value, dict):
        return {str(key): _in_order(value[key]) for key in sorted(value, key=str)}
    return [_in_order(item) for item in value] if isinstance(value, list | tuple) else value
