"""A stretch of a run's steps, reduced to the sums that the diagnosis reads."""

import collections
import math
from collections.abc import Iterable, Sequence

from gfcr_jax.storage import Row


class Window:
    """A figure that no step has is NaN, so that no comparison with it holds.

    Attributes:
        step: The last step.
        held_out: The `eval/...` figures that belong to the stretch, if any.
    """

    def __init__(self, rows: Sequence[Row], held_out: Row | None = None):
        self.step, self.held_out = rows[-1]["step"], held_out or {}
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)
        for row in rows:
            for name, value in row.items():
                self._sums[name] += value
                self._counts[name] += 1

    def names(self) -> Iterable[str]:
        return self._sums.keys()

    def total(self, *names: str) -> float:
        return sum(self._sums.get(name, 0) for name in names)

    def mean(self, name: str) -> float:
        return self._sums[name] / self._counts[name] if name in self._sums else math.nan

    def share(self, part: str, *whole: str) -> float:
        return self.total(part) / self.total(*whole) if self.total(*whole) else math.nan
