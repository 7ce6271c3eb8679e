"""Looks through the data, before training, for rows that the built-in rewards cannot score."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping

from gfcr_jax.rewards._reward import Row, UnusableRowError

_log = logging.getLogger("gfcr_jax")
_CHECK_SECONDS = 10.0
_ROWS_SHOWN = 3
_ALL = ""  # in place of a reward's name, for the rows that every one refuses


class Survey:
    """Counts the rows that each reward's check accepts. It stops reading after ten seconds."""

    def __init__(self, checks: Mapping[str, Callable[[Row], object]], rows: Iterable[Row]) -> None:
        self.usable, self.seen, self._scope = dict.fromkeys(checks, 0), 0, ""
        self._refused_by_all, self._reasons = 0, dict[str, list[str]]()
        deadline = time.monotonic() + _CHECK_SECONDS
        for row in rows if checks else ():
            self.seen += 1
            refusals = {}
            for name, check in checks.items():
                try:
                    check(row)
                    self.usable[name] += 1
                except UnusableRowError as error:
                    refusals[name] = str(error)
                    self._keep(name, str(error))
            if len(refusals) == len(checks):
                self._refused_by_all += 1
                self._keep(_ALL, ", and ".join(refusals.values()))
            if time.monotonic() > deadline:
                self._scope = "the first "
                break

    def failures(self, name: str) -> str:
        return self._sentence(f"The {name} reward", self.seen - self.usable[name], name)

    def warn(self) -> None:
        if self._refused_by_all:
            names, is_one = " and ".join(self.usable), len(self.usable) == 1
            found = self._sentence(f"The {names} reward{'' if is_one else 's'}", self._refused_by_all, _ALL)
            _log.warning("%s %s their completions no reward.", found, "It gives" if is_one else "They give")

    def _keep(self, name: str, reason: str) -> None:
        if len(kept := self._reasons.setdefault(name, [])) < _ROWS_SHOWN:
            kept.append(f"row {self.seen}: {reason}")

    def _sentence(self, who: str, count: int, name: str) -> str:
        shown = "; ".join(self._reasons.get(name, ()))
        return f"{who} cannot score {count:,} of {self._scope}{self.seen:,} rows ({shown})."
