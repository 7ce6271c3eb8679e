"""A range of a run's steps, reduced to the sums that the diagnosis reads."""

import collections
import math
from collections.abc import Iterable, Sequence

from gfcr_jax.storage import Row


class Window:
    """A metric that no step logged is NaN, so every comparison with it is false.

    Attributes:
        step: The last step.
        held_out: The `eval/...` metrics that belong to these steps, if any.
    """

    def __init__(self, rows: Sequence[Row], held_out: Row | None = None):
        self.step, self.held_out = rows[-1]["step"], held_out or {}
        self._sums: collections.Counter[str] = collections.Counter()
        self._counts = collections.Counter(name for row in rows for name in row)
        for row in rows:
            self._sums.update(row)

    def names(self) -> Iterable[str]:
        return self._sums.keys()

    def total(self, *names: str) -> float:
        return sum(self._sums.get(name, 0) for name in names)

    def mean(self, name: str) -> float:
        return self._sums[name] / self._counts[name] if name in self._sums else math.nan

    @property
    def imitates(self) -> bool:
        """Whether these steps learn from given answers or from a teacher, with no reward."""
        taught = [name for name in self._sums if name.endswith("/teacher_tokens")]
        return "reward" not in self._sums and self.total("tokens/supervised", *taught) > 0

    @property
    def compared_groups(self) -> float:
        """The closed groups that had two or more rollouts sampled."""
        return self.total("groups/closed") - self.total("groups/single", "groups/replayed") or math.nan

    @property
    def group_size(self) -> float:
        """Their mean number of outcomes."""
        return (self.total("rollouts/judged") - self.total("groups/single")) / self.compared_groups

    def share(self, part: str, *whole: str) -> float:
        return self.total(part) / self.total(*whole) if self.total(*whole) else math.nan
