"""Reads a run's metrics and rollouts, which may still be growing."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from gfcr_jax.errors import UserError, require
from gfcr_jax.reporting._changes import read_config_record
from gfcr_jax.storage import Row, locate, logged_rows

_MOST_STEPS_SHOWN = 24
_MOST_STEPS_OF_ALL_RUNS = 48
_MOST_ROLLOUTS_A_STEP = 32


@dataclasses.dataclass(frozen=True)
class Logs:
    name: str
    folder: epath.Path
    metrics: list[Row]
    rollouts: list[Row]
    """The rollouts of some evenly spaced steps, and of the latest step."""
    config: dict[str, Any] | None
    """Its `config.json`, which a run of format 1 lacks."""

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """Every metric that it logged, in order of appearance."""
        return dict.fromkeys(name for row in self.metrics for name in row)

    def column(self, name: str, missing: float = math.nan) -> np.ndarray:
        """One value for each line of metrics."""
        return np.array([row.get(name, missing) for row in self.metrics], float)

    def total(self, name: str) -> float:
        return self.column(name, 0).sum()

    def latest(self, name: str, missing: Any = None) -> Any:
        return next((row[name] for row in reversed(self.metrics) if name in row), missing)

    def names_under(self, prefix: str) -> list[str]:
        return [name for name in self.names if name.startswith(prefix)]


def read_logs(workdirs: Sequence[str | os.PathLike[str]]) -> list[Logs]:
    """Reads each run. Its name is the shortest end of its path that tells the runs apart."""
    require(workdirs, "Give the workdir of at least one run.")
    paths = list(dict.fromkeys(map(locate, workdirs)))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    # An even number, so that halving the kept steps leaves them evenly spaced.
    most_steps = min(2 * max(_MOST_STEPS_OF_ALL_RUNS // len(paths) // 2, 1), _MOST_STEPS_SHOWN)
    return [_read(path, "/".join(path.parts[-depth:]), most_steps) for path in paths]


def _read(folder: epath.Path, name: str, most_steps: int) -> Logs:
    try:
        require(
            folder.is_dir() and (folder / "metrics.jsonl").exists(),
            f"{folder} holds no run (it has no metrics.jsonl). Give the --workdir of `gfcr train`.",
        )
        metrics = [_numbers(row) for row, _ in logged_rows(folder / "metrics.jsonl")]
        with (folder / "metrics.jsonl").open("rb") as file:
            start = file.read(2**16)
        require(
            metrics or not (b"\n" in start or b"\r" in start),
            f"{folder / 'metrics.jsonl'} has no line that training wrote: a JSON object with a whole `step`.",
        )
        rollouts = _spread(folder / "rollouts.jsonl", most_steps)
        return Logs(name, folder, metrics, rollouts, read_config_record(folder))
    except OSError as error:
        raise UserError(f"Cannot read the run in {folder}: {error.strerror or error}.") from None


def _numbers(row: Row) -> Row:
    return {
        name: value for name, value in row.items() if isinstance(value, int | float) and abs(value) < 1e300
    }


def _spread(path: epath.Path, most_steps: int) -> list[Row]:
    """The rollouts of evenly spaced steps. It drops steps as it reads, so any file takes little memory."""
    kept: list[list[Row]] = []
    latest: list[Row] = []
    steps, stride = 0, 1
    for row, _ in logged_rows(path):
        if not latest or row["step"] != latest[0]["step"]:
            if len(kept) == most_steps:
                kept, stride = kept[::2], 2 * stride
            latest = []
            if steps % stride == 0:
                kept.append(latest)
            steps += 1
        if len(latest) < _MOST_ROLLOUTS_A_STEP:
            latest.append(row)
        elif row.get("prompt_id") == latest[-1].get("prompt_id"):  # so that its group is counted in full
            counted = {name: row.get(name) for name in ("step", "prompt_id", "correct")}
            latest.append(counted | {"hidden": True})
    return [row for step in kept if step is not latest for row in step] + latest
