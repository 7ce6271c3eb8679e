"""A run's list of reward functions: where each runs, what data it needs, and which judge tasks."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gfcr_jax.core import Host
from gfcr_jax.errors import UserError
from gfcr_jax.filter._jax_reward import JaxReward
from gfcr_jax.filter._tasks import TaskFinder, sample_rows
from gfcr_jax.rewards import Scorer

_log = logging.getLogger("gfcr_jax")
_STAND_IN_COMPLETION = r"The answer is \boxed{1}."


class RewardFunctions:
    """K functions, each known by its index in the list.

    Attributes:
        scorer: Of the functions `on_host`, if there are any.
        declared: For each function, whether it is known beforehand to judge a task.
        maths, executed: The built-ins among those: `math`, and `code` and `sql`.
        finder: Learns which of the others judge tasks. None if there is nothing to learn.
    """

    def __init__(self, functions: Sequence[Any], num_tasks: int | None, timeout: float | None):
        indices = range(len(functions))
        self.on_host = [index for index in indices if not isinstance(functions[index], JaxReward)]
        self.on_device = {index: functions[index] for index in indices if index not in self.on_host}
        self.scorer = Scorer([functions[index] for index in self.on_host], timeout) if self.on_host else None

        names = dict(zip(self.on_host, self.scorer.names if self.scorer else (), strict=True))
        for index, function in self.on_device.items():
            names[index] = f"{function.name}_{index}" if function.name in names.values() else function.name
        self.names = [names[index] for index in indices]

        checks_rows = dict(zip(self.on_host, self.scorer.checks_rows if self.scorer else (), strict=True))
        self._built_in = [checks_rows.get(index, False) for index in indices]
        self.declared = [i < num_tasks if num_tasks else i == 0 or self._built_in[i] for i in indices]
        # The maths reward takes any row with a short answer, which one of another task may well have.
        as_text = dict(zip(self.on_host, self.scorer.compares_text if self.scorer else (), strict=True))
        tasks = [index for index in indices if self._built_in[index] and self.declared[index]]
        self.maths = [index for index in tasks if as_text[index]]
        self.executed = [index for index in tasks if not as_text[index]]
        self._seen_beside_maths = np.zeros((2, len(functions)), bool)  # [gave a value, gave none]
        self.finder = None
        if num_tasks is None and not all(self.declared):
            self.finder = TaskFinder(self.names, self.declared, self.executed, self._score_stand_ins)

    def tasks(self, given: np.ndarray) -> np.ndarray:
        """[K] The functions that judge tasks. `given[n, K]` says which scored each of some new rollouts."""
        if not self.finder:
            return np.array(self.declared)
        tasks = self.finder.tasks(given)
        if self.maths:
            self._warn_of_a_hidden_task(given[given[:, self.maths[0]]], tasks)
        return tasks

    def check(self, host: Host, *, only_with_gold: bool = False) -> None:
        if self.finder:
            self.finder.expect(host.prompt_sets)
        if self.scorer:
            sample = sample_rows(host.data) if len(self.names) > 1 else []
            rows = (row for row in host.all_rows() if not only_with_gold or row["answer"] is not None)
            self.scorer.check(host.data.column_names, rows, sample)
            self.scorer.add_columns(_columns_of_one_task(sample))
        for function in self.on_device.values():
            function.columns(host)

    def check_held_out(self, host: Host) -> None:
        """`check`, for an evaluation set, which need hold only one of several tasks."""
        if self.scorer and len(self.names) > 1 and not all(self._built_in):
            for each in host.prompt_sets():
                self.scorer.add_columns(_columns_of_one_task(sample_rows(each)))
        try:
            self.check(host)
        except UserError:
            tasks = self.finder.settled() if self.finder else self.declared
            if not self.scorer or sum(tasks) < 2:
                raise
            self.scorer.add_columns(name for each in host.prompt_sets() for name in each.column_names)
            user_tasks = any(task and not known for task, known in zip(tasks, self._built_in, strict=True))
            self.scorer.check_some_task(host.data.column_names, host.all_rows(), user_tasks)
            for function in self.on_device.values():
                function.columns(host)

    def _warn_of_a_hidden_task(self, given: np.ndarray, tasks: np.ndarray) -> None:
        """Nothing tells a task whose answers `math` can read from a length reward that skips some rows."""
        was_known = self._seen_beside_maths.all(axis=0)
        self._seen_beside_maths |= np.stack([given.any(axis=0), (~given).any(axis=0)])
        for index in np.flatnonzero(self._seen_beside_maths.all(axis=0) & ~was_known & ~tasks):
            _log.warning(
                "The reward %s scores only some rows, but math scores those too, and decides what is "
                "correct. If it judges a task of its own, list it before math. If not, say so with "
                "gfcr.filter.reward([...], num_tasks=N).",
                self.names[index],
            )

    def _score_stand_ins(self, rows: list[dict[str, Any]]) -> np.ndarray:
        values = np.full((len(rows), len(self.names)), np.nan)
        if self.scorer:
            scores = self.scorer(rows, [_STAND_IN_COMPLETION] * len(rows), [[0]] * len(rows))
            values[:, self.on_host] = scores.values
        return values


def _columns_of_one_task(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Those that only some rows fill. Another task's evaluation set may lack them."""
    return (name for row in rows for name, value in row.items() if value is None)
