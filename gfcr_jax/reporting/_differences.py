"""The keys in which the configs of several runs differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gfcr_jax.reporting._changes import brief, by_name, is_a_chain
from gfcr_jax.reporting._texts import excerpt

_ABSENT = object()
_LONGEST_CELL = 80
_LONGEST_NOTE = 2000


class Cell(NamedTuple):
    text: str
    note: str
    """The value at more length, such as a function with its arguments."""


def differences(configs: Sequence[dict[str, Any]]) -> dict[str, list[Cell | None]]:
    """By dotted key, a cell for each config. It is None where the key does not apply.

    A chain's part that some configs lack takes one row. Its arguments are compared among those that have it.
    """
    settings = {index: config | {"changes": None} for index, config in enumerate(configs)}
    table: dict[str, list[Cell | None]] = {}
    for path, values in _compare((), settings):
        row = table.setdefault(".".join(path), [None] * len(configs))
        for index, cell in zip(values, _cells(path, list(values.values())), strict=True):
            row[index] = cell
    return table


def _compare(
    path: tuple[str, ...], values: dict[int, Any]
) -> Iterator[tuple[tuple[str, ...], dict[int, Any]]]:
    """Each key under `path` that differs, with its value in each config to which it applies."""
    kinds = {index: _kind(value) for index, value in values.items()}
    distinct = [kind for at, kind in enumerate(kinds.values()) if kind not in list(kinds.values())[:at]]
    if len(distinct) > 1:
        yield path, values
    for kind in distinct:
        alike = {index: by_name(values[index]) or {} for index in values if kinds[index] == kind}
        if all(is_a_chain(values[index]) for index in alike):
            shared = set.intersection(*map(set, alike.values()))
            orders = {index: " + ".join(n for n in parts if n in shared) for index, parts in alike.items()}
            yield from _compare((*path, "order"), orders)
        for name in dict.fromkeys(name for each in alike.values() for name in each):
            inner = path if name in ("arguments", "reads") else (*path, name)
            # A function that has no arguments, or reads nothing, is stored without that key.
            missing = {} if inner is path else _ABSENT
            yield from _compare(inner, {index: each.get(name, missing) for index, each in alike.items()})


def _kind(value: Any) -> Any:
    """Equal for values that are the same, and for nested ones whose insides can be compared."""
    if by_name(value) is None:
        return value
    return ("nested", brief(value) if _is_a_call(value) else None)


def _is_a_call(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("function") or value.get("class"))


def _cells(path: tuple[str, ...], values: list[Any]) -> list[Cell]:
    texts = [_text(value) for value in values]
    if path[0] == "chain" and len(path) == 2:  # the row has the part's name already
        texts = ["yes" if text == path[1] else text for text in texts]
    return [
        Cell(excerpt(text, texts, _LONGEST_CELL), _note(value)[:_LONGEST_NOTE])
        for text, value in zip(texts, values, strict=True)
    ]


def _text(value: Any) -> str:
    if value is _ABSENT:
        return "-"
    if _is_a_call(value):
        return brief(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value) if str(value).strip() else repr(value)


def _note(value: Any) -> str:
    if _is_a_call(value) and isinstance(arguments := value.get("arguments"), dict):
        return f"{brief(value)}({', '.join(f'{name}={_text(each)}' for name, each in arguments.items())})"
    return "not in this config" if value is _ABSENT else _text(value)
