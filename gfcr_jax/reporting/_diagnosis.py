"""Follows a run's metrics line by line, so that training and the report come to the same findings."""

import collections
import dataclasses
from collections.abc import Iterable

from gfcr_jax.reporting._faults import CHECKS, checks_for
from gfcr_jax.reporting._window import Window
from gfcr_jax.storage import Row

WINDOW_STEPS = 30
STEPS_BETWEEN_CHECKS = 10
_FIRST_STEPS = 5
_MOST_EARLIER_WINDOWS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault that a run's metrics point to."""

    name: str
    """Such as `"zero_reward"`. docs/runs.md lists them."""
    stage: str
    """Generate, Filter, Control or Replay."""
    evidence: str
    advice: str
    config: str
    """A line of a config file to try."""
    first_step: int
    last_step: int

    @property
    def title(self) -> str:
        steps = f"steps {self.first_step} to" if self.first_step < self.last_step else "step"
        return f"{self.name.replace('_', ' ').capitalize()} ({self.stage}), {steps} {self.last_step}"

    def __str__(self) -> str:
        return f"{self.title}: {self.evidence} {self.advice}\n    {self.config}"


class Diagnosis:
    """Checks a run's metrics for faults as they arrive. Its memory does not grow with the run."""

    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        self._recent: collections.deque[Row] = collections.deque(maxlen=WINDOW_STEPS)
        self._earlier: list[Window] = []
        self._first_evaluation: Row = {}

    def add(self, row: Row) -> list[Finding]:
        """Takes in a line of metrics. Returns the findings that hold now, if a check is due."""
        held_out = {name: value for name, value in row.items() if name.startswith("eval/")}
        if not row["step"]:
            self._first_evaluation = held_out
            return []
        self._recent.append(row)
        if row["step"] == _FIRST_STEPS:
            self._earlier.append(Window(self._recent, self._first_evaluation))
        if row["step"] < STEPS_BETWEEN_CHECKS or (row["step"] % STEPS_BETWEEN_CHECKS and not held_out):
            return []
        now = Window(self._recent, held_out)
        found = self._check(now)
        if held_out or (not self._first_evaluation and row["step"] % WINDOW_STEPS == 0):
            self._earlier.append(now)
            if len(self._earlier) > _MOST_EARLIER_WINDOWS:
                del self._earlier[1::2]
        return found

    def _check(self, now: Window) -> list[Finding]:
        found = []
        for name in checks_for(now):
            if fault := CHECKS[name](now, self._earlier):
                first = self.findings[name].first_step if name in self.findings else now.step
                self.findings[name] = Finding(
                    name=name, first_step=first, last_step=now.step, **fault._asdict()
                )
                found.append(self.findings[name])
        return found


def diagnose(rows: Iterable[Row]) -> list[Finding]:
    """Every finding of a run, with its latest evidence."""
    diagnosis = Diagnosis()
    for row in rows:
        diagnosis.add(row)
    return list(diagnosis.findings.values())
