"""How each group is sampled: its token budget, its temperature, and whether it thinks."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gfcr_jax.core import Context, Host, Mean, Metrics, Origin, Pool, Transform, recorded
from gfcr_jax.errors import require


@recorded
def scheduled_budget(schedule: Callable[[jax.Array], ArrayLike]) -> Transform:
    """Limits the groups admitted in a step to `schedule(steps completed)` tokens. Any optax schedule fits.

    Budgets only ever lower `sampling.max_new_tokens`, so they stack.

    >>> import optax
    >>> scheduled_budget(optax.linear_schedule(512, 128, transition_steps=200)).phase
    'prepare'
    """
    require(
        callable(schedule),
        "control.scheduled_budget takes a function of the step. A fixed limit is sampling.max_new_tokens.",
    )
    return _budget("scheduled_budget", lambda pool, context: schedule(context.step - 1))


@recorded
def prompt_budget(headroom: float = 2.0, *, min_tokens: int = 32) -> Transform:
    """Limits a prompt to `headroom` times the mean length of the correct answers in its latest group.

    A prompt that is new, or whose latest group had no correct answer, gets the whole limit.

    Args:
        min_tokens: The smallest budget.

    >>> prompt_budget(1.5).phase
    'prepare'
    """
    require(headroom >= 1, f"control.prompt_budget: headroom must be at least 1, not {headroom}.")

    def tokens(pool: Pool, context: Context) -> jax.Array:
        length = context.history.correct_length[pool.prompt_id]
        return jnp.where(length > 0, jnp.maximum(jnp.ceil(headroom * length), min_tokens), jnp.inf)

    return _budget("prompt_budget", tokens)


def _budget(name: str, tokens: Callable[[Pool, Context], ArrayLike]) -> Transform:
    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        limit = jnp.clip(jnp.nan_to_num(tokens(pool, context)), 1, context.spec.max_new_tokens).astype(
            jnp.int32
        )
        rows = pool.admitted & pool.fresh.any(axis=1)
        budget = jnp.where(rows[:, None], jnp.minimum(pool.budget, limit[..., None]), pool.budget)
        # A prefix that was written under the larger budget must leave room to sample.
        length = jnp.where(budget < pool.budget, jnp.minimum(pool.length, budget * 3 // 4), pool.length)
        pool = pool.replace(budget=budget, length=length)
        return (
            state,
            pool.replace(origin=jnp.where(pool.token_mask, pool.origin, Origin.SAMPLED)),
            {"tokens": Mean.of(budget[:, 0], where=rows)},
        )

    return Transform(name=name, phase="prepare", apply=apply)


@recorded
def prompt_temperature(*, unsolved: float = 1.2, solved: float = 1.0) -> Transform:
    """Sets each group's temperature between two values, by the success rate of its prompt's latest group.

    The learner uses the same temperature. A prompt not seen yet keeps `sampling.temperature`.

    >>> prompt_temperature(unsolved=1.3, solved=0.8).phase
    'prepare'
    """
    require(
        0 < unsolved < math.inf and 0 < solved < math.inf,
        f"control.prompt_temperature: both temperatures must be above 0, not {unsolved} and {solved}.",
    )

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        history = jax.tree.map(lambda column: column[pool.prompt_id], context.history)
        rows = pool.admitted & pool.fresh.any(axis=1)
        chosen = unsolved + (solved - unsolved) * history.success_rate
        temperature = jnp.where(rows & history.seen, chosen, pool.temperature)
        return state, pool.replace(temperature=temperature), {"mean": Mean.of(temperature, where=rows)}

    return Transform(name="prompt_temperature", phase="prepare", apply=apply)


@recorded
def think_or_not(start: str = "Alright", end: str = "</think>") -> Transform:
    """Opens every other member of a group with `end`, and the rest with `start`. From AdaptThink.

    The first token is trained, with its true sampling probability of a half, so that the model learns
    which to choose. Any further tokens of an opening are forced.

    Args:
        start: Text with which the model starts to reason.
        end: Text that ends its reasoning.

    >>> think_or_not().phase
    'prepare'
    """

    def openings(host: Host) -> list[list[int]]:
        skipping, thinking = host.tokenizer.encode(end), host.tokenizer.encode(start)
        require(
            skipping and thinking and skipping[0] != thinking[0],
            f"control.think_or_not: {start!r} and {end!r} must start with different tokens. Set "
            "reasoning.start and reasoning.end to suit the model.",
        )
        return [skipping, thinking]

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        rows, places = pool.admitted & pool.fresh.any(axis=1), jnp.arange(pool.length.shape[1])
        first = (rows[:, None] & (pool.length == 0))[..., None] & (jnp.arange(pool.tokens.shape[-1]) == 0)
        for parity, tokens in enumerate(openings(context.host)):
            pool = pool.extend(first[..., 0] & (places % 2 == parity), jnp.array(tokens), len(tokens))
        pool = pool.replace(
            origin=jnp.where(first, Origin.STEERED, pool.origin),
            behaviour_logprobs=jnp.where(first, math.log(0.5), pool.behaviour_logprobs),
            version=jnp.where(first, context.version, pool.version),
        )
        return state, pool, {"rollouts": (first[..., 0] & pool.fresh).sum()}

    def check(host: Host) -> None:
        openings(host)

    return Transform(name="think_or_not", phase="prepare", apply=apply, check=check)
