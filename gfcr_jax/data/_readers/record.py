"""What every reader yields."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    """One row as its source holds it, before any column is given a meaning."""

    place: str  # "line 7" or "row 7", for messages
    value: Any
    json_text: str | None = None  # keeps the digits of a number that a float would round
