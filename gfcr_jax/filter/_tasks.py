"""Tells the reward functions that judge a task from those that only shape the reward.

In TRL's idiom each task's function returns None for the other tasks' rows. A format or length reward scores
those rows too. So a function has a task of its own if it never scores a rollout that an earlier task's does.
"""

import contextlib
import logging
import random
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gfcr_jax.errors import UserError

_log = logging.getLogger("gfcr_jax")
_ROWS_SAMPLED = 64
_ROWS_A_TRIAL = 16


def together(given: Any) -> Any:
    """[K, K] Whether two functions scored one rollout, from `given[n, K]`. It takes NumPy or JAX arrays."""
    return (given[:, :, None] & given[:, None]).any(axis=0)


def judge_tasks(seen_together: Any, declared: Sequence[bool], certain: Sequence[int] = ()) -> list[Any]:
    """For each function, whether it is known to judge a task.

    The `certain` ones take only their own task's rows, wherever they stand in the list.
    """
    tasks: list[Any] = []
    for index, is_declared in enumerate(declared):
        compared, overlaps = np.False_, np.False_
        for earlier, is_task in enumerate(tasks):
            compared |= is_task & seen_together[earlier, earlier]
            overlaps |= is_task & seen_together[earlier, index]
        for other in certain:
            overlaps |= seen_together[other, index]
        tasks.append(is_declared | (compared & ~overlaps))
    return tasks


def sample_rows(data: Any) -> list[dict[str, Any]]:
    """Some rows of a prompt set, always the same ones, and from each of its sources."""
    rows, start = [], 0
    for size in getattr(data, "sources", {"": len(data)}).values():
        rows += data.rows(random.Random(0).sample(range(start, start + size), min(size, _ROWS_SAMPLED)))
        start += size
    return rows


class TaskFinder:
    """Learns which functions judge tasks from the rollouts that they score.

    Rollouts of one task alone cannot show it. Then it tries the functions on other rows of the run's data.

    Args:
        names: Of the K functions.
        declared: Those known to judge a task.
        certain: As for `judge_tasks`.
        score: Returns the `[n, K]` values of a stand-in completion for each row.
    """

    def __init__(
        self,
        names: Sequence[str],
        declared: Sequence[bool],
        certain: Sequence[int],
        score: Callable[[list[dict[str, Any]]], np.ndarray],
    ):
        self._certain = certain
        self._names, self._declared, self._score = names, declared, score
        self._together = np.zeros((len(names), len(names)), bool)
        self._sets: Callable[[], Iterable[Any]] = tuple
        self._has_tried = True
        self._lock = threading.Lock()

    def expect(self, sets: Callable[[], Iterable[Any]]) -> None:
        """Takes a function that gives all of a run's prompt sets. It is called only if needed."""
        if sets != self._sets:
            self._sets, self._has_tried = sets, False

    def tasks(self, given: np.ndarray) -> np.ndarray:
        """[K] The functions that judge tasks, once it has seen which of them scored some rollouts."""
        with self._lock:
            self._together |= together(given)
            settled = self._known() & ~self._in_doubt()
            if given[~given[:, settled].any(axis=1)][:, self._in_doubt()].any():
                self._try_other_rows()
            return self._known()

    def settled(self) -> list[bool]:
        """The functions that judge tasks, with no rollouts to go by."""
        with self._lock:
            self._try_other_rows()
            return self._known().tolist()

    def _known(self) -> np.ndarray:
        return np.array(judge_tasks(self._together, self._declared, self._certain))

    def _in_doubt(self) -> np.ndarray:
        """The functions that overlap no earlier task's, of which one has yet to score anything."""
        tasks = np.triu(self._known()[:, None] & np.ones_like(self._together), 1)  # [earlier, later]
        unseen = (tasks & ~self._together.diagonal()[:, None]).any(axis=0)
        return unseen & ~(tasks & self._together).any(axis=0) & ~np.array(self._declared)

    def _try_other_rows(self) -> None:
        if self._has_tried or not self._in_doubt().any():
            return
        rows, self._has_tried = [row for each in self._sets() for row in sample_rows(each)], True
        random.Random(0).shuffle(rows)
        for start in range(0, len(rows), _ROWS_A_TRIAL):
            # A function may well refuse a completion that no model wrote.
            with contextlib.suppress(UserError):
                self._together |= together(np.isfinite(self._score(rows[start : start + _ROWS_A_TRIAL])))
            if not self._in_doubt().any():
                return
        if unknown := np.array(self._names)[self._in_doubt() & ~self._known()].tolist():
            _log.warning(
                "The reward %s scores none of the rows tried, so nothing shows whether %s judges a task or a "
                "format. Rows that only it scores count as neither right nor wrong. If it judges a task, say "
                "so with gfcr.filter.reward([...], num_tasks=N).",
                *(self._names[0], " or ".join(unknown)),
            )
