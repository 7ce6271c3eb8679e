"""Scores finished groups with weighted reward functions, on the host or on the device."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax._errors import require
from gfcr_jax.core import Context, Host, Mean, Metrics, Needs, Pool, Transform
from gfcr_jax.core._host import rollout_columns
from gfcr_jax.core._rollout import ENVIRONMENT_REWARD
from gfcr_jax.filter._jax_reward import JaxReward
from gfcr_jax.filter._without_gold import Labeller
from gfcr_jax.rewards import Scorer
from gfcr_jax.rewards._function import DEFAULT_TIMEOUT


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verifier(Transform):
    """What `reward` returns. Evaluation finds it in the chain, so that it judges as training does."""

    final_answer: Callable[[str], Hashable | None] | None
    by_gold: "Verifier | None" = None
    """The same without its `without_gold`, if it has one: a model must not mark its own evaluation."""


def reward(
    functions: Any,
    weights: Sequence[float] | None = None,
    *,
    correct_at: float = 1.0,
    final_answer: Callable[[str], Hashable | None] | None = None,
    without_gold: Labeller | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Transform:
    """Scores each rollout once, when its group finishes.

    The score is the weighted sum over the functions that gave a value. A rollout that none could score
    (None, NaN or infinity) is left out of its group's baseline and of the loss.

    Args:
        functions: A name ("math", "code", "sql", "environment"), a function with TRL's signature, a
            `jax_reward`, or a list of them. The first decides correctness. The result of another call
            passes through as it is, so `config.reward` can hold one when it needs options.
        weights: One for each function; 1 by default.
        correct_at: A rollout is correct when the first function's value reaches this.
        final_answer: Maps a completion's text to its answer, or None, for the majority vote of
            `gfcr eval`. By default it is the maths extractor.
        without_gold: `majority_vote()` or `self_judge()`, which stands in for the first function on the
            training rows whose `answer` is None. Evaluation never uses it.
        timeout: Seconds that one call of a Python function may take before the run stops; None for no limit.

    >>> def short(completions, **columns):
    ...     return [float(len(text) < 200) for text in completions]
    >>> reward(["math", short], weights=[1.0, 0.1]).phase
    'score'
    """
    if isinstance(functions, Verifier):
        require(
            (weights, correct_at, final_answer, without_gold, timeout)
            == (None, 1.0, None, None, DEFAULT_TIMEOUT),
            "filter.reward got the result of another filter.reward, and options too. Give them in one call.",
        )
        return functions
    require(functions is not None, "Set config.reward to 'math', 'code', 'sql' or your own function.")
    functions = jax.tree.leaves(functions, is_leaf=lambda item: not isinstance(item, list | tuple))
    require(
        not any(isinstance(function, Verifier) for function in functions),
        "filter.reward got a list that holds the result of another filter.reward, as config.reward may be. "
        "List the functions themselves, with all their weights.",
    )
    require(functions, "filter.reward needs at least one reward function. Set config.reward.")
    weights = [1.0] * len(functions) if weights is None else list(weights)
    require(
        len(weights) == len(functions)
        and all(isinstance(w, numbers.Real) and math.isfinite(w) for w in weights),
        f"There are {len(functions)} reward functions, so give as many numbers as weights, not {weights}.",
    )
    on_host = [index for index, function in enumerate(functions) if not isinstance(function, JaxReward)]
    on_device = {index: function for index, function in enumerate(functions) if index not in on_host}
    scorer = Scorer([functions[index] for index in on_host], timeout) if on_host else None
    others = [functions[index] for index in on_host if index]
    other_scorer = Scorer(others, timeout) if without_gold and others else None
    if final_answer is None and scorer and scorer.can_vote:
        final_answer = scorer.vote_key
    require(
        without_gold is None or isinstance(without_gold, Labeller),
        f"filter.reward: without_gold must be majority_vote() or self_judge(), not {without_gold!r}.",
    )
    require(
        final_answer or not (without_gold and without_gold.compares_answers),
        "filter.majority_vote compares final answers, and this reward has no way to find them. Give "
        "filter.reward a final_answer, which maps a text to its answer.",
    )
    names = dict(zip(on_host, scorer.names if scorer else (), strict=True))
    for index, function in on_device.items():
        names[index] = f"{function.name}_{index}" if function.name in names.values() else function.name

    def check(host: Host) -> None:
        if scorer:
            rows = (row for row in host.all_rows() if not without_gold or row["answer"] is not None)
            scorer.check(host.data.column_names, rows)
        for function in on_device.values():
            function.columns(host)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        due = pool.finished[:, None] & pool.fresh & ~pool.scored
        metrics: Metrics = {}
        by_index = {index: function(pool, context) for index, function in on_device.items()}
        no_gold, earned = jnp.zeros_like(due), pool.columns.get(ENVIRONMENT_REWARD)
        if without_gold:
            lacking, pool = context.host.for_rollouts(
                lambda rollouts: [each.row["answer"] is None for each in rollouts], jnp.int32(0), pool, due
            )
            no_gold = lacking > 0
            labels, pool = without_gold.label(pool, no_gold, context, final_answer)
            due &= ~pool.failed
            metrics["without_gold"] = Mean.of(no_gold, where=due)
        if scorer:
            (host_values, failures), failed = context.host.call(
                functools.partial(_score_on_host, (scorer, other_scorer), context.host, context.spec.steps),
                (jnp.zeros((*due.shape, len(on_host))), jnp.zeros((len(on_host), 2), jnp.int32)),
                *(due.any(axis=1), jnp.stack([due & ~no_gold, due & no_gold]), context.step),
                jnp.full(due.shape, jnp.nan) if earned is None else earned.sum(axis=-1),
                *rollout_columns(pool),
            )
            pool, due = pool.replace(failed=pool.failed | failed), due & ~failed
            for column, index in enumerate(on_host):
                by_index[index] = host_values[..., column]
                metrics[f"{names[index]}/timeouts"], metrics[f"{names[index]}/crashes"] = failures[column]
        if without_gold:
            by_index[0] = jnp.where(no_gold, labels, by_index[0])
        values = jnp.stack([by_index[index] for index in range(len(functions))], axis=-1)
        given = jnp.isfinite(values)
        total = jnp.where(given, values * jnp.array(weights), 0).sum(axis=-1)
        outcome = jnp.where(given[..., 0], values[..., 0], jnp.nan)
        unscored = due & ~given.any(axis=-1)
        pool = pool.replace(
            scored=pool.scored | due,
            score=jnp.where(due & ~unscored, total, pool.score),
            reward=pool.reward + jnp.where(due, total, 0),
            valid=pool.valid & ~unscored,
            weight=jnp.where(unscored, 0, pool.weight),
            outcome=jnp.where(due, outcome, pool.outcome),
            correct=jnp.where(due, outcome >= correct_at, pool.correct),
        )
        for index, name in names.items():
            metrics[f"{name}/mean"] = Mean.of(values[..., index], where=due & given[..., index])
        metrics["unscored"] = unscored.sum()
        return state, pool, metrics

    options: dict[str, Any] = {"correct_at": correct_at, "final_answer": final_answer, "timeout": timeout}
    by_gold: Any = without_gold and reward(functions, weights, **options)
    return Verifier(
        name="rewards",
        phase="score",
        apply=apply,
        check=check,
        needs=lambda spec: without_gold.needs if without_gold else Needs(),
        final_answer=final_answer,
        by_gold=by_gold,
    )


def verifier_of(rollouts: Transform) -> Verifier:
    """The chain's `filter.reward`, as evaluation judges with it."""
    verifiers = [part for part in rollouts.parts or () if isinstance(part, Verifier)]
    require(
        len(verifiers) == 1,
        f"The pipeline needs one gfcr.filter.reward(config.reward), which decides what is correct, and has "
        f"{len(verifiers)}. A reward of your own is a function to pass to it; see gfcr.filter.jax_reward.",
    )
    return verifiers[0].by_gold or verifiers[0]


def _score_on_host(
    scorers: tuple[Scorer, Scorer | None],
    host: Host,
    steps: int,
    own_rows: np.ndarray,
    due: np.ndarray,
    step: np.ndarray,
    earned: np.ndarray,
    *columns: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """`scorers` and `due[2, R, G]` are for the rollouts with gold, and for those without."""
    values = np.zeros((*earned.shape, len(scorers[0].names)), np.float32)
    failures = np.zeros((values.shape[-1], 2), np.int32)
    for scorer, members in zip(scorers, due & own_rows[:, None], strict=True):
        if scorer is None or not members.any():
            continue
        places, last = np.nonzero(members), slice(-len(scorer.names), None)
        rewards = [None if math.isnan(value) else value for value in earned[places].tolist()]
        scores = scorer.rollouts(host, host.rollouts(places, *columns), int(step), steps, rewards)
        for name, value in scores.metrics.items():
            host.logged.setdefault(f"rewards/logged/{name}", []).append(value)
        values[places[0], places[1], last] = scores.values
        failures[last] += scores.failures
    return values, failures
