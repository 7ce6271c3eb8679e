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

from gfcr_jax.core import Context, Host, Mean, Metrics, Needs, Pool, Transform, recorded
from gfcr_jax.core._host import rollout_columns
from gfcr_jax.core._rollout import ENVIRONMENT_REWARD
from gfcr_jax.errors import require
from gfcr_jax.filter._reward_functions import RewardFunctions
from gfcr_jax.filter._tasks import judge_tasks, together
from gfcr_jax.filter._without_gold import Labeller
from gfcr_jax.rewards import DEFAULT_TIMEOUT, Scorer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verifier(Transform):
    """What `reward` returns. Evaluation finds it in the chain, so that it judges as training does."""

    final_answer: Callable[[str], Hashable | None] | None
    functions: RewardFunctions
    by_gold: "Verifier | None" = None
    """The same without its `without_gold`, if it has one: a model must not mark its own evaluation."""


@recorded
def reward(
    functions: Any,
    weights: Sequence[float] | None = None,
    *,
    correct_at: float = 1.0,
    num_tasks: int | None = None,
    final_answer: Callable[[str], Hashable | None] | None = None,
    without_gold: Labeller | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Transform:
    """Scores each rollout once, when its group finishes.

    The score is the weighted sum over the functions that gave a value. A rollout that none could score
    (None, NaN or infinity) is left out of its group's baseline and of the loss.

    The first function's value is the outcome, which decides correctness. Where it gives none, that of the
    row's own task does: a built-in, or a function that scores only rows which the earlier tasks' do not. So a
    format or length reward never decides.

    Args:
        functions: A name ("math", "code", "sql", "environment"), a function with TRL's signature, a
            `jax_reward`, or a list of them. The result of another call passes through as it is, so
            `config.reward` can hold one when it needs options.
        weights: One for each function; 1 by default.
        correct_at: A rollout is correct when its outcome reaches this.
        num_tasks: Says that just the first so many functions judge tasks. By default their values show it.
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
            (weights, correct_at, num_tasks, final_answer, without_gold, timeout)
            == (None, 1.0, None, None, None, DEFAULT_TIMEOUT),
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
    require(
        num_tasks is None or (isinstance(num_tasks, int) and 1 <= num_tasks <= len(functions)),
        f"filter.reward: num_tasks is {num_tasks!r}, but must be from 1 to {len(functions)}.",
    )
    listed = RewardFunctions(functions, num_tasks, timeout)
    names, on_host, scorer = listed.names, listed.on_host, listed.scorer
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

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        due = pool.finished[:, None] & pool.fresh & ~pool.scored
        metrics: Metrics = {}
        values = jnp.full((*due.shape, len(functions)), jnp.nan)
        for index, function in listed.on_device.items():
            values = values.at[..., index].set(function(pool, context))
        no_gold, earned = jnp.zeros_like(due), pool.columns.get(ENVIRONMENT_REWARD)
        if without_gold:
            lacking, pool = context.host.for_rollouts(
                lambda rollouts: [each.row["answer"] is None for each in rollouts], jnp.int32(0), pool, due
            )
            no_gold = lacking > 0
            labels, pool = without_gold.label(pool, no_gold, context, final_answer)
            due &= ~pool.failed
            metrics["without_gold"] = Mean.of(no_gold, where=due)
        tasks = jnp.array(listed.declared)
        if scorer:
            (host_values, failures, found), failed = context.host.call(
                functools.partial(_score_on_host, listed, other_scorer, context.host, context.spec.steps),
                (
                    jnp.zeros((*due.shape, len(on_host))),
                    jnp.zeros((len(on_host), 2), jnp.int32),
                    jnp.zeros((len(due), 1, len(functions)), jnp.int32),
                ),
                *(due.any(axis=1), jnp.stack([due & ~no_gold, due & no_gold]), context.step, values),
                jnp.full(due.shape, jnp.nan) if earned is None else earned.sum(axis=-1),
                *rollout_columns(pool),
            )
            pool, due = pool.replace(failed=pool.failed | failed), due & ~failed
            values, tasks = values.at[..., np.array(on_host)].set(host_values), tasks | (found > 0)
            for column, index in enumerate(on_host):
                metrics[f"{names[index]}/timeouts"], metrics[f"{names[index]}/crashes"] = failures[column]
        elif listed.finder:  # nothing leaves the device, so the pool's own rollouts must show the tasks
            given = jnp.isfinite(values) & (pool.fresh & pool.finished[:, None])[..., None]
            tasks = jnp.stack(judge_tasks(together(given.reshape(-1, len(functions))), listed.declared))
        if without_gold:
            of_another_task = (jnp.isfinite(values) & tasks)[..., 1:].any(axis=-1)
            labels = jnp.where(of_another_task, jnp.nan, labels)
            values = values.at[..., 0].set(jnp.where(no_gold, labels, values[..., 0]))
        given = jnp.isfinite(values)
        total = jnp.where(given, values * jnp.array(weights), 0).sum(axis=-1)
        decides = given & tasks
        for index in listed.maths if listed.executed else ():  # a row with tests or a database is theirs
            is_executed = given[..., np.array(listed.executed)].any(axis=-1)
            decides = decides.at[..., index].set(decides[..., index] & ~is_executed)
        first = jnp.take_along_axis(values, decides.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
        outcome = jnp.where(decides.any(axis=-1), first, jnp.nan)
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
        for index, name in enumerate(names):
            metrics[f"{name}/mean"] = Mean.of(values[..., index], where=due & given[..., index])
        metrics["unscored"] = unscored.sum()
        return state, pool, metrics

    options: dict[str, Any] = {"correct_at": correct_at, "final_answer": final_answer, "timeout": timeout}
    by_gold: Any = without_gold and reward(functions, weights, num_tasks=num_tasks, **options)
    return Verifier(
        name="rewards",
        phase="score",
        apply=apply,
        check=functools.partial(listed.check, only_with_gold=without_gold is not None),
        needs=lambda spec: without_gold.needs if without_gold else Needs(),
        final_answer=final_answer,
        functions=listed,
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
    functions: RewardFunctions,
    without_first: Scorer | None,
    host: Host,
    steps: int,
    own_rows: np.ndarray,
    due: np.ndarray,
    step: np.ndarray,
    values: np.ndarray,
    earned: np.ndarray,
    *columns: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The host functions' values and failures, and for each row the functions found to judge tasks.

    `due[2, R, G]` marks the rollouts with gold, and those without. `values[R, G, K]` holds the device's.
    """
    due, on_host = due & own_rows[:, None], np.array(functions.on_host)
    failures = np.zeros((len(on_host), 2), np.int32)
    for scorer, members in zip((functions.scorer, without_first), due, strict=True):
        if scorer is None or not members.any():
            continue
        places, last = np.nonzero(members), slice(-len(scorer.names), None)
        rewards = [None if math.isnan(value) else value for value in earned[places].tolist()]
        scores = scorer.rollouts(host, host.rollouts(places, *columns), int(step), steps, rewards)
        for name, value in scores.metrics.items():
            host.logged.setdefault(f"rewards/logged/{name}", []).append(value)
        values[places[0][:, None], places[1][:, None], on_host[last]] = scores.values
        failures[last] += scores.failures
    found = functions.tasks(np.isfinite(values[due[0]]))
    # The processes' results are added up, so each gives 0 for the others' rollouts.
    own_values = np.where(due.any(axis=0)[..., None], values[..., on_host], 0)
    return own_values, failures, own_rows[:, None, None] & found
