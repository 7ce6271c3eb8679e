"""Reads a run's JSONL files, which may be growing or may end in half a line."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

Row = dict[str, Any]


def logged_rows(path: epath.Path) -> Iterator[tuple[Row, int]]:
    """Each whole line that has a `step`, and the offset of its end. A missing file has none."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line[-1:] == b"\n" and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, end
