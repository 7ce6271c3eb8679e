"""Keeps a transform's edits from silently doing nothing, or the wrong thing, where it stands in its chain."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from gfcr_jax.core._context import Context
from gfcr_jax.core._edits import Edits, recording
from gfcr_jax.core._pool import Pool
from gfcr_jax.core._results import checked_apply
from gfcr_jax.core._spec import Spec
from gfcr_jax.core._statistics import Metrics
from gfcr_jax.core._status import Status
from gfcr_jax.core._transform import PHASES, Phase, Transform
from gfcr_jax.errors import require

Placed = list[tuple[Transform, Phase]]
"""A chain's parts in the order that they run, each with its phase."""

_BEFORE_ANY_FINISH = PHASES[:3]
# For an edit to have its effect: the phase to declare, and the phases in which it has none.
_FUTILE_FIELDS: dict[str, tuple[Phase, tuple[Phase, ...]]] = {
    "candidates": ("select", PHASES[1:]),
    "budget": ("prepare", ("select",)),
    "temperature": ("prepare", ("select", *PHASES[2:])),
    "wanted": ("reopen", ("select", "reuse", "drop", "advantage")),
    "reward": ("score", ("select", "prepare", "advantage")),
    "valid": ("score", ("select", "prepare", "advantage")),
    "weight": ("score", ("select", "prepare")),
    "advantage": ("advantage", PHASES[:-1]),
}
_FUTILE_METHODS: dict[str, tuple[Phase, tuple[Phase, ...]]] = {
    "recall": ("select", PHASES[1:]),
    "resize": ("prepare", ("select", *PHASES[2:])),
    "reopen": ("reopen", _BEFORE_ANY_FINISH),
    "append": ("reuse", ("generate",)),
    "drop": ("drop", _BEFORE_ANY_FINISH),
    "add_advantage": ("advantage", _BEFORE_ANY_FINISH),
}
_SET_BY_APPEND = ("reward", "valid", "weight")


def guarded(placed: Placed, index: int) -> Transform:
    """The part `placed[index]`, with its edits checked and completed."""
    part, phase = placed[index]

    def apply(state: Any, pool: Pool, context: Context) -> tuple[Any, Pool, Metrics]:
        with recording(part.name) as edits:
            result = part.apply(state, pool, context)
        state, edited, metrics = checked_apply(result, state, pool, f"{part.name}.apply")
        # An edit makes a new array, so identity tells which fields were touched before any value is known.
        changed = {name for name, column in vars(edited).items() if column is not getattr(pool, name)}
        if "append" in edits.methods:
            _check_append(placed, index, edits, changed, context.spec)
            changed -= set(_SET_BY_APPEND)
        if "fork" in edits.methods:
            _check_fork(placed, index, context.spec)
        for method, (needed, futile) in _FUTILE_METHODS.items():
            is_futile = method in edits.methods and phase in futile
            require(not is_futile, _misplaced(part, f"calls pool.{method}", phase, needed))
        for field, (needed, futile) in _FUTILE_FIELDS.items():
            # A part that declares its phase may know better, as one that shapes rewards for its own use.
            is_futile = part.phase is None and field in changed and phase in futile
            require(not is_futile, _misplaced(part, f"changes pool.{field}", phase, needed))
        return state, _with_logprobs(edited, pool, context) if edits.lacks_logprobs else edited, metrics

    return dataclasses.replace(part, apply=apply)


def _misplaced(part: Transform, edit: str, phase: Phase, needed: Phase) -> str:
    return (
        f"{part.name!r} {edit}, but stands in the {phase} phase, where that is too early or too late. "
        f"Give it phase={needed!r} and move it there, as Recipe.add does."
    )


def _check_append(placed: Placed, index: int, edits: Edits, changed: set[str], spec: Spec) -> None:
    """Refuses newcomers that are certain to find no group, no place, no reward or no advantage."""
    part, phase = placed[index]
    earlier, later = ([at for _, at in parts] for parts in (placed[:index], placed[index + 1 :]))
    finds_groups = phase != "select" or "recall" in edits.methods or "select" in earlier
    gets_advantage = phase != "advantage" or "advantage" in changed or "advantage" in later
    require(finds_groups and gets_advantage, _misplaced(part, "calls pool.append", phase, "reuse"))
    # When a group finishes, its members' weights and validity are reset.
    is_reset = edits.gives_weights and phase in _BEFORE_ANY_FINISH
    require(not is_reset, _misplaced(part, "appends rollouts with weight= or valid=", phase, "reuse"))

    may_be_small = "wanted" in changed or "select" in earlier or "prepare" in earlier
    require(
        spec.members > spec.group_size or may_be_small,
        f"{part.name!r} calls pool.append, but every place in a group is taken. Ask for more with "
        "Transform(needs=lambda spec: gfcr.Needs(spare_members=1)).",
    )
    is_past_scoring = any(each.phase == "score" for each, _ in placed[:index])
    rewards_them = "reopen" in edits.methods or changed & {"reward", "advantage"}
    require(
        not (edits.lacks_score and is_past_scoring) or rewards_them,
        f"{part.name!r} appends rollouts with no score after filter.reward has run, so they would count as "
        "failures. Give pool.append their score=..., or append them in phase='prepare' to have them scored.",
    )


def _check_fork(placed: Placed, index: int, spec: Spec) -> None:
    may_be_small = any(at in ("select", "prepare") for _, at in placed)
    require(
        spec.members - spec.needs.spare_members > spec.group_size or may_be_small,
        f"{placed[index][0].name!r} calls fork, but every place in a group is taken. Ask for more with "
        "Transform(needs=lambda spec: gfcr.Needs(members=2 * spec.group_size)).",
    )


def _with_logprobs(edited: Pool, before: Pool, context: Context) -> Pool:
    """Counts new trained tokens with no behaviour log-prob as the current policy's.

    The blank value, 0, claims that they were certain. Their importance weight would then be their
    probability, and the least likely would hardly be trained.
    """
    existed = before.token_mask & (before.status != Status.EMPTY)[..., None]
    blank = edited.written & ~existed & (edited.behaviour_logprobs == 0)
    logprobs, _ = context.score(edited, blank.any(axis=-1))
    return edited.replace(
        behaviour_logprobs=jnp.where(blank, logprobs, edited.behaviour_logprobs),
        version=jnp.where(blank, context.version, edited.version),
    )
