"""The changes of config that a run's `config.json` records, and their descriptions."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

CONFIG = "config.json"
"""Its name in a run's folder."""
_MOST_SHOWN = 4
_LONGEST_VALUE = 60

Change = dict[str, Any]
"""A `key`, its value `before` and `after`, and `from_step`, the first step that ran with the new one."""


def read_config_record(folder: epath.Path) -> dict[str, Any] | None:
    """The folder's `config.json`, or None if it has none that a run wrote."""
    try:
        record = json.loads((folder / CONFIG).read_bytes())
        is_whole = isinstance(record["chain"], list) and all(
            isinstance(change["from_step"], int) and isinstance(change["key"], str) and "before" in change
            for change in record["changes"]
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return record if is_whole else None


def in_words(change: Change) -> str:
    """Such as `optimizer.learning_rate: 1e-06 -> 1e-05`. A nested value shows only the parts that differ."""
    found = list(_differences(change["key"], change["before"], change.get("after")))
    return "; ".join(found[:_MOST_SHOWN]) + ("; ..." if found[_MOST_SHOWN:] else "")


def _differences(path: str, before: Any, after: Any) -> Iterator[str]:
    if before == after:
        return
    old, new = by_name(before), by_name(after)
    if old is not None and new is not None and list(old) == list(new):
        for name in old:
            inner = path if name in ("arguments", "reads") else f"{path}.{name}"
            yield from _differences(inner, old[name], new[name])
    elif path.endswith(".code"):
        yield f"{path.removesuffix('.code')}: its code was edited"
    elif brief(before) == brief(after):
        yield f"{path}: {brief(after)}, with other values"
    else:
        yield f"{path}: {brief(before)} -> {brief(after)}"


def by_name(value: Any) -> dict[str, Any] | None:
    """The parts of a nested value, or None for a plain one."""
    if is_a_chain(value):
        return {part["name"]: part for part in value}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else None


def is_a_chain(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and "name" in x for x in value)


def brief(value: Any) -> str:
    if is_a_chain(value):
        return " + ".join(str(part["name"]) for part in value)
    if isinstance(value, dict) and (name := value.get("function") or value.get("class")):
        return brief(name) if isinstance(name, dict) else str(name).partition(".<locals>")[0]
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
