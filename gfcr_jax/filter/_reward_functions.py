"""A run's list of reward functions: where each runs, what data it needs, and which judge tasks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gfcr_jax._errors import UserError
from gfcr_jax._rows import Row
from gfcr_jax.core import Host
from gfcr_jax.filter._jax_reward import JaxReward
from gfcr_jax.filter._tasks import TaskFinder, sample_rows
from gfcr_jax.rewards import Scorer

_STAND_IN_COMPLETION = r"The answer is \boxed{1}."


class RewardFunctions:
    """K functions, each known by its index in the list.

    Attributes:
        scorer: Of the functions `on_host`, if there are any.
        declared: For each function, whether it is known beforehand to judge a task.
        finder: Learns that of the others. None if there is nothing to learn.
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
        self.finder = None
        if num_tasks is None and not all(self.declared):
            self.finder = TaskFinder(self.names, self.declared, self._score_stand_ins)
        self._sets: Callable[[], Sequence[Any]] = tuple

    def expect(self, sets: Callable[[], Sequence[Any]]) -> None:
        """Takes a function that gives all of a run's prompt sets. It is called only to tell tasks apart."""
        self._sets = sets
        if self.finder:
            self.finder.expect(lambda: [row for each in sets() for row in sample_rows(each)])

    def check(self, host: Host, *, only_with_gold: bool = False) -> None:
        if self.scorer:
            sample = sample_rows(host.data) if len(self.names) > 1 else []
            rows = (row for row in host.all_rows() if not only_with_gold or row["answer"] is not None)
            self.scorer.check(host.data.column_names, rows, sample)
            # A column that only some rows fill is one task's, and another task's evaluation set may lack it.
            self.scorer.add_columns(name for row in sample for name, value in row.items() if value is None)
        for function in self.on_device.values():
            function.columns(host)

    def check_held_out(self, host: Host) -> None:
        """`check`, for an evaluation set, which need hold only one of several tasks."""
        try:
            self.check(host)
        except UserError:
            tasks = self.finder.settled() if self.finder else self.declared
            if not self.scorer or sum(tasks) < 2:
                raise
            self.scorer.add_columns(name for each in self._sets() for name in each.column_names)
            user_tasks = any(task and not known for task, known in zip(tasks, self._built_in, strict=True))
            self.scorer.check_some_task(host.data.column_names, host.all_rows(), user_tasks)
            for function in self.on_device.values():
                function.columns(host)

    def _score_stand_ins(self, rows: list[Row]) -> np.ndarray:
        values = np.full((len(rows), len(self.names)), np.nan)
        if self.scorer:
            scores = self.scorer(rows, [_STAND_IN_COMPLETION] * len(rows), [[0]] * len(rows))
            values[:, self.on_host] = scores.values
        return values
