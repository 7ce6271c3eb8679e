"""What each run of a sweep spent to reach one accuracy."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from gfcr_jax.reporting._costs import COMPILED, modelled_seconds, spent_tokens
from gfcr_jax.storage import Row

COSTS = {"tokens": "Tokens", "seconds": "Seconds", "modelled_seconds": "Modelled seconds"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve:
    """A run's evaluations."""

    workdir: str
    seed: int
    accuracy: np.ndarray  # [evaluations]
    spent: np.ndarray  # [evaluations, costs] up to each
    error: str | None = None

    @classmethod
    def of(cls, rows: Iterable[Row], *, workdir: str, seed: int, error: str | None = None) -> "Curve":
        lines = [
            (
                *(spent_tokens(row), row.get("step_time", 0), modelled_seconds(row)),
                *(row.get("eval/accuracy", np.nan), row.get(COMPILED, 0), row["step"]),
            )
            for row in rows
        ]
        table = np.array(lines, float).reshape(-1, 6)
        costs, (accuracy, compiled, step) = table[:, :3], table[:, 3:].T
        # A step that compiled goes by its tokens, since a first step may sample far more than the others.
        tokens, seconds, _ = costs[(compiled == 0) & (step > 0)].sum(axis=0)
        estimate = costs[:, 0] * (seconds / tokens if tokens else np.nan)
        costs[:, 1] = np.where(compiled > 0, np.minimum(costs[:, 1], estimate), costs[:, 1])
        evaluated = np.isfinite(accuracy)
        spent = costs.cumsum(axis=0)[evaluated]
        return cls(workdir=workdir, seed=seed, accuracy=accuracy[evaluated], spent=spent, error=error)

    @property
    def tokens(self) -> float:
        return self.spent[:, 0].max(initial=0)

    def best(self, cap: float) -> float:
        """The highest accuracy within the cap. A capped run's last evaluation lies just past it."""
        return float(self.accuracy[self.spent[:, 0] <= cap].max(initial=0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrival:
    """One run of a comparison. If it never reached the target, its costs are those of twice the cap."""

    workdir: str
    seed: int
    tokens: float
    seconds: float
    modelled_seconds: float
    accuracy: float
    """At its last evaluation."""
    failure: str | None
    """Why it did not reach the target."""
    error: str | None
    """The exception that ended it, if one did."""


def arrival(curve: Curve, target: float, cap: float) -> Arrival:
    """The cost at which the line between two evaluations first crosses the target."""
    costs, failure = None, None
    if (reached := np.flatnonzero(curve.accuracy >= target)).size:
        around = slice(max(reached[0] - 1, 0), reached[0] + 1)
        costs = [np.interp(target, curve.accuracy[around], spent) for spent in curve.spent[around].T]
    if costs is None or costs[0] > cap:
        # Its seconds are extrapolated at its own pace.
        rates = curve.spent[-1] / curve.tokens if curve.tokens else np.array([1, np.nan, np.nan])
        costs = list(2 * cap * rates)
        cause = "It spent the cap" if curve.tokens >= cap else f"It ended after {curve.tokens:,.0f} tokens"
        failure = curve.error or f"{cause}, with an accuracy of {curve.best(cap):.3f} at best."
    return Arrival(
        workdir=curve.workdir,
        seed=curve.seed,
        **dict(zip(COSTS, map(float, costs), strict=True)),
        accuracy=float(curve.accuracy[-1]) if curve.accuracy.size else np.nan,
        failure=failure,
        error=curve.error,
    )
