"""Scores completions with a list of rewards, and checks beforehand that they can score the data."""

import dataclasses
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gfcr_jax.errors import UserError
from gfcr_jax.rewards._function import DEFAULT_TIMEOUT, trl_extras
from gfcr_jax.rewards._math.reward import vote_key
from gfcr_jax.rewards._resolve import as_reward
from gfcr_jax.rewards._reward import Grade, Row, Submissions, UnusableRowError, Verdict

_log = logging.getLogger("gfcr_jax")
_CHECK_SECONDS = 10.0
_ROWS_SHOWN = 3
_ALL = ""  # in place of a reward's name, for the rows that every one refuses


@dataclasses.dataclass(frozen=True)
class Scores:
    """The rewards of n completions under K functions."""

    values: np.ndarray  # float32 [n, K], unweighted; NaN where a function gave None, NaN or infinity
    failures: np.ndarray  # int32 [K, 2]: timeouts and crashes
    # The mean of each value that the functions passed to TRL's `log_metric`.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class Scorer:
    r"""Runs one reward or several on batches of completions.

    >>> scorer = Scorer("math")
    >>> scorer([{"prompt": "Half of 1?", "answer": "0.5"}], [r"\boxed{1/2}"], [[]]).values.tolist()
    [[1.0]]

    Args:
        reward: "math", "code", "sql", a function with TRL's signature, or a list of these.
        timeout: Seconds that one call of a function may take; None for no limit.
    """

    def __init__(self, reward: Any, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        listed = reward if isinstance(reward, list | tuple) else [reward]
        if not listed:
            raise UserError('The list of rewards is empty. Give at least one, such as "math".')
        self._rewards = [as_reward(item, timeout) for item in listed]
        self.names: tuple[str, ...] = _unique(item.__name__ for item in self._rewards)
        self.can_vote: bool = self._rewards[0].can_vote
        self.checks_rows: tuple[bool, ...] = tuple(item.row_check() is not None for item in self._rewards)
        """For each reward, whether it can tell from a row's columns that the row is of its task."""
        self.compares_text: tuple[bool, ...] = tuple(item.can_vote for item in self._rewards)
        self.only_shapes: tuple[bool, ...] = tuple(item.only_shapes for item in self._rewards)
        self.names_columns: bool = any(item.names_columns for item in self._rewards)
        self._blank_row: dict[str, None] = {}

    def add_columns(self, names: Iterable[str]) -> None:
        """Gives None in these columns to any row that lacks them, as one of another task may."""
        self._blank_row = self._blank_row | dict.fromkeys(names)

    def rules(self) -> list[bool]:
        """For each reward, whether it checks each completion by itself, whatever the rest of the batch."""
        return [item.is_rule() for item in self._rewards]

    def only(self, chosen: Iterable[bool]) -> "Scorer":
        """A scorer of the chosen rewards, with the columns added so far."""
        scorer = Scorer(list(itertools.compress(self._rewards, chosen)))
        scorer.add_columns(self._blank_row)
        return scorer

    def __call__(
        self,
        rows: Sequence[Row],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        step: int = 0,
        max_steps: int = 1,
        *,
        transcripts: Sequence[Any] | None = None,
        environment_rewards: Sequence[float | None] | None = None,
    ) -> Scores:
        """Scores each completion against its row.

        `step` and `max_steps` are for TRL's `trainer_state`. By default an episode is its completion alone.
        """
        if not len(rows) == len(completions) == len(completion_ids):
            raise ValueError("rows, completions and completion_ids must have the same length.")
        values = np.full((len(rows), len(self._rewards)), np.nan, np.float32)
        failures = np.zeros((len(self._rewards), 2), np.int32)
        if not rows:
            return Scores(values, failures)
        logged: dict[str, list[float]] = {}
        extras = {
            **trl_extras(step, max_steps, logged),
            "transcripts": transcripts or [[{"role": "assistant", "content": text}] for text in completions],
            "environment_rewards": environment_rewards or [None] * len(rows),
        }
        rows = [{**self._blank_row, **row} for row in rows] if self._blank_row else rows
        batch = Submissions(rows, completions, completion_ids, extras)
        for k, reward in enumerate(self._rewards):
            verdicts = reward.grade(batch)
            with np.errstate(over="ignore"):
                values[:, k] = [np.nan if verdict.reward is None else verdict.reward for verdict in verdicts]
            statuses = [verdict.status for verdict in verdicts]
            failures[k] = statuses.count(Grade.TIMEOUT), statuses.count(Grade.CRASH)
        values[np.isinf(values)] = np.nan  # Finite as a Python float, but too large for float32.
        return Scores(values, failures, {name: statistics.fmean(each) for name, each in logged.items()})

    def verdicts(
        self, rows: Sequence[Row], completions: Sequence[str], completion_ids: Sequence[Sequence[int]]
    ) -> list[list[Verdict]]:
        """Returns each reward's verdicts, outside a run. A verdict has `reward`, `status` and `detail`."""
        batch = Submissions(rows, completions, completion_ids, trl_extras(0, 1, {}))
        return [reward.grade(batch) for reward in self._rewards]

    def rollouts(
        self, host: Any, rollouts: Sequence[Any], step: int, max_steps: int, environment_rewards: Any = None
    ) -> Scores:
        """Scores `gfcr.core.Rollout`s, from inside a `Host` call."""
        # A lone turn's transcript is its completion, which is the default and needs no second decoding.
        has_turns = any(each.last_turn != each.tokens for each in rollouts)
        transcripts = list(map(host.text.transcript, rollouts)) if has_turns else None
        episodes = {"transcripts": transcripts, "environment_rewards": environment_rewards}
        rows, ids = [each.row for each in rollouts], [each.tokens for each in rollouts]
        return self(rows, host.completions(rollouts), ids, step, max_steps, **episodes)

    def check(self, column_names: Collection[str], rows: Iterable[Row], sample: Sequence[Row] = ()) -> None:
        """Raises UserError if a reward cannot work on this data, and logs the rows that none can score.

        `rows` is read once, and for ten seconds at most. A `sample` from all over the data stands in for the
        rest, which may hold another task.
        """
        for reward in self._rewards:
            reward.check_setup(column_names)
        checks = self._row_checks(range(len(self._rewards)))
        survey = _Survey(checks, rows)
        for name, check in checks.items():
            if survey.seen and not survey.usable[name] and not _Survey({name: check}, sample).usable[name]:
                raise UserError(f"{survey.failures(name)} Put the data right, or choose another reward.")
        survey.warn()

    def check_some_task(self, column_names: Collection[str], rows: Iterable[Row], user_tasks: bool) -> None:
        """Like `check`, but it is enough that one reward can score the data.

        With `user_tasks`, that one may be a user's function, whose rows cannot be checked.
        """
        problems, usable = [], []
        for index, reward in enumerate(self._rewards):
            if not self.checks_rows[index]:
                reward.check_setup([*dict.fromkeys([*column_names, *self._blank_row])])
                continue
            try:
                reward.check_setup(column_names)
                usable.append(index)
            except UserError as error:
                problems.append(str(error))
        if user_tasks:
            return
        checks = self._row_checks(usable)
        survey = _Survey(checks, rows)
        if not any(survey.usable.values()):
            problems += [survey.failures(name) for name in checks]
            raise UserError(f"No reward can score this data. {' '.join(problems)}")
        survey.warn()

    def _row_checks(self, indices: Iterable[int]) -> dict[str, Callable[[Row], object]]:
        return {self.names[index]: check for index in indices if (check := self._rewards[index].row_check())}

    def vote_key(self, completion: str) -> str | None:
        """Returns the final answer in a form in which equal numbers agree, or None if there is none."""
        return vote_key(completion)


class _Survey:
    """Counts the rows that each reward's check accepts. It stops reading after ten seconds."""

    def __init__(self, checks: Mapping[str, Callable[[Row], object]], rows: Iterable[Row]) -> None:
        self.usable, self.seen, self._scope = dict.fromkeys(checks, 0), 0, ""
        self._refused_by_all, self._reasons = 0, dict[str, list[str]]()
        deadline = time.monotonic() + _CHECK_SECONDS
        for row in rows if checks else ():
            self.seen += 1
            refusals = []
            for name, check in checks.items():
                try:
                    check(row)
                    self.usable[name] += 1
                except UnusableRowError as error:
                    refusals.append(str(error))
                    self._keep(name, str(error))
            if len(refusals) == len(checks):
                self._refused_by_all += 1
                self._keep(_ALL, ", and ".join(refusals))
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


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    taken: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        taken.append(next(each for each in itertools.chain([name], numbered) if each not in taken))
    return tuple(taken)
