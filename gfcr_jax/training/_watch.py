"""Watches each step's metrics: keeps the run's totals, warns, and stops a run that cannot learn."""

import dataclasses
import logging
from typing import Any

import jax

_log = logging.getLogger("gfcr_jax")
_TOTALS = ("tokens/generated", "tokens/trained", "rollouts/generated")
_STEPS_BETWEEN_WARNINGS = 100
_STEPS_TO_FIRST_USE = 50
_NOTHING_TO_SCREEN = "Groups start at their full size. Add control.initial_size."
# Parts that the rest of a chain can leave with nothing to do: a count of their work, the epoch from which to
# expect some, and what to look at.
_EASILY_UNUSED = {
    "grow_groups/reopened": (
        0,
        "No group fell short, or groups start at its max_size. Raise that, or use control.initial_size.",
    ),
    "screen_mixed/screened": (0, _NOTHING_TO_SCREEN),
    "screen_promising/screened": (0, _NOTHING_TO_SCREEN),
    "retry_with_hint/groups": (
        0,
        "No group was all wrong, or the rows gave no hint, or none fitted: see its `no_room` and `overlong`.",
    ),
    "reuse_members/rollouts": (
        2,  # RePO replays from a prompt's third visit
        "No prompt came back with min_stored rollouts. With recalled_only, the chain needs a selector that "
        "recalls prompts, such as control.success_buckets.",
    ),
}


@dataclasses.dataclass
class Watch:
    """The host's part of a run's state. Totals are Python ints, since int32 would overflow."""

    totals: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(_TOTALS, 0))
    idle_steps: int = 0
    """Steps in a row that taught nothing, though not for being solved."""
    solved: bool = False
    """Whether the latest rollouts held a correct one."""
    warned_at: dict[str, int] = dataclasses.field(default_factory=dict)
    unused_steps: dict[str, int | None] = dataclasses.field(default_factory=dict)
    """How long each of `_EASILY_UNUSED` has waited for its first work. None once it has had some."""

    def add_totals(self, row: dict[str, Any]) -> dict[str, int]:
        self.totals = {name: total + row[name] for name, total in self.totals.items()}
        return {f"total/{name}": total for name, total in self.totals.items()}

    def review(self, row: dict[str, Any], *, batch_groups: int, max_idle_steps: int) -> str | None:
        """Logs any warning about this step, and returns the reason to stop if there is one."""
        for name in row:
            if name.endswith("/expired") and row[name]:
                self._warn(
                    row,
                    name,
                    f"{name} is {row[name]}: stored rollouts were overwritten before their prompt came round "
                    "again. Raise replay.capacity (or the transform's), or use fewer prompts.",
                )
        self._review_unused(row)
        if row["groups/closed"]:
            self.solved = row.get("accuracy", 0) > 0
        if row["groups/informative"] and row["updates"]:
            self.idle_steps = 0
            if row["groups/trained"] < batch_groups:
                self._warn(
                    row,
                    "short",
                    f"only {row['groups/trained']} of {batch_groups} groups were kept within "
                    "batch.max_groups, so the batch was short. Raise it, or use prompts of mixed difficulty.",
                )
            return None

        kind, diagnosis = _diagnose(row)
        stuck = not self.solved or kind == "non_finite"
        self.idle_steps = self.idle_steps + 1 if stuck else 0
        if 0 < max_idle_steps <= self.idle_steps:
            steps, self.idle_steps = self.idle_steps, 0
            return f"Stopped at step {row['step']}, after {steps} steps that taught nothing: {diagnosis}"
        self._warn(row, kind, f"nothing to learn from: {diagnosis}")
        return None

    def _review_unused(self, row: dict[str, Any]) -> None:
        for name, (first_epoch, advice) in _EASILY_UNUSED.items():
            steps = self.unused_steps.get(name, 0)
            if name not in row or steps is None:
                continue
            self.unused_steps[name] = None if row[name] else steps + (row["prompts/epoch"] >= first_epoch)
            if self.unused_steps[name] == _STEPS_TO_FIRST_USE:
                part = name.partition("/")[0]
                self._warn(row, name, f"{part} has done nothing in {_STEPS_TO_FIRST_USE} steps. {advice}")

    def _warn(self, row: dict[str, Any], kind: str, message: str) -> None:
        if kind not in self.warned_at or row["step"] - self.warned_at[kind] >= _STEPS_BETWEEN_WARNINGS:
            self.warned_at[kind] = row["step"]
            if jax.process_index() == 0:
                _log.warning("Step %d: %s", row["step"], message)


def _diagnose(row: dict[str, Any]) -> tuple[str, str]:
    if row["updates/non_finite"]:
        return (
            "non_finite",
            "the gradient was not finite. Lower the learning rate, and check the rewards' scale.",
        )
    if not row["groups/closed"] and not row["groups/trained"]:
        return "skipped", "the selectors skipped every prompt. Loosen them, or add prompts."
    if row["groups/closed"] and "reward" not in row:
        return "unscored", "no rollout could be scored (every reward was None or NaN). Try `gfcr score`."
    if row.get("accuracy") == 1:
        return "all_correct", "every answer was correct. The model needs harder prompts."
    if row.get("completions/clipped_ratio") == 1:
        return "truncated", "every rollout was truncated. Raise sampling.max_new_tokens."
    if row.get("accuracy") == 0:
        return "all_wrong", (
            "every answer was wrong. Check the reward on a right answer with `gfcr score`, then use easier "
            "prompts, a larger batch.group_size or a reward with partial credit."
        )
    return "flat", "each group's rewards were all the same. Try the `dapo` pipeline or a larger batch."
