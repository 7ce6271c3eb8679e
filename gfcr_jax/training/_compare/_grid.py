"""The settings of a sweep: each has a name that can be a folder's, and values for config keys."""

import itertools
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from gfcr_jax.errors import UserError, require

Grid = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]
_OWN_PIPELINE = "config"
_LONGEST_NAME = 200  # bytes, within every file system's limit
_SET_ELSEWHERE = {"seed": "seeds", "pipeline": "pipelines"}


def settings_of(pipelines: Sequence[str] | Mapping[str, Any], grid: Grid | None) -> dict[str, dict[str, Any]]:
    """Each pipeline at each point of the grid."""
    if isinstance(pipelines, Mapping):
        chosen = [(name, {"pipeline": each}) for name, each in pipelines.items()]
    else:
        require(
            _is_list(pipelines) and all(isinstance(each, str) for each in pipelines),
            "pipelines must be a list of recipes' names, or a dict from names to your own pipelines.",
        )
        chosen = [(name, {} if name == _OWN_PIPELINE else {"pipeline": name}) for name in pipelines]
    require(chosen, "Give at least one pipeline to compare.")
    settings: dict[str, dict[str, Any]] = {}
    for (name, pipeline), (index, point) in itertools.product(chosen, list(enumerate(_points(grid)))):
        for key in point.keys() & _SET_ELSEWHERE:
            raise UserError(f"{key} cannot be in the grid. Give its values as {_SET_ELSEWHERE[key]}.")
        parts = (f"{key}={_spelled(value, index)}" for key, value in point.items())
        label = _as_folder(",".join([str(name), *parts]))
        require(label not in settings, f"The setting {label} is given twice. Leave one out.")
        settings[label] = {**pipeline, **point}
    return settings


def _points(grid: Grid | None) -> list[Mapping[str, Any]]:
    if not isinstance(grid, Mapping):
        require(
            grid is None or (_is_list(grid) and grid and all(isinstance(each, Mapping) for each in grid)),
            "grid must be a dict from config keys to lists of values, or a list of dicts of single values.",
        )
        return list(grid or [{}])
    for key, values in grid.items():
        require(
            _is_list(values) and len(values), f"The grid needs a list of values for {key}, not {values!r}."
        )
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _spelled(value: Any, index: int) -> str:
    """A value that has no stable text, such as a schedule, goes by its point's place in the grid."""
    return str(value) if isinstance(value, str | int | float | os.PathLike | None) else f"point-{index}"


def _as_folder(name: str) -> str:
    """A name that has to be changed gets a checksum, so that it stays different from the others."""
    safe = re.sub(r"[^\w.=,+-]|^\.", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return name if name and safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"
