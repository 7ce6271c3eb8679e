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
    """Limits the tokens of the groups admitted in a step by a schedule.

        budget = min(budget, max(floor(schedule(steps completed)), 1))

    A budget is only ever lowered, so of several limits the smallest applies.

    Paper: "Train Long, Think Short: Curriculum Learning for Efficient Reasoning",
    https://arxiv.org/abs/2508.08940

    Args:
        schedule: A JAX function from the steps completed to tokens. Any optax schedule fits.

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> import optax
    >>> budget = gfcr.control.scheduled_budget(optax.linear_schedule(8, 4, transition_steps=2))
    >>> run = ScriptedRun(budget, outcomes=[[1]], lengths=8)
    >>> [run.step()[0].length.item() for _ in range(4)]
    [8, 6, 4, 4]
    """
    require(
        callable(schedule),
        "control.scheduled_budget takes a function of the step. A fixed limit is sampling.max_new_tokens.",
    )
    return _budget("scheduled_budget", lambda pool, context: schedule(context.step - 1))


@recorded
def prompt_budget(headroom: float = 2.0, *, min_tokens: int = 32) -> Transform:
    """Limits a prompt's tokens by the length of the correct answers in its latest group.

        budget = min(budget, max(ceil(headroom x their mean length), min_tokens))

    A prompt that is new, or whose latest group had no correct answer, gets the whole limit.

    Paper: This library's own design.

    Args:
        headroom: The budget as a multiple of that mean length.
        min_tokens: The smallest budget.

    The correct answer took 2 tokens, so the next group's long rollout is cut at 3:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.control.prompt_budget(1.5, min_tokens=1), outcomes=[[1, 0]], lengths=[[2, 8]])
    >>> [run.step()[0].length[0].tolist() for _ in range(2)]
    [[2, 8], [2, 3]]
    """
    require(headroom >= 1, f"control.prompt_budget: headroom must be at least 1, not {headroom}.")

    def tokens(pool: Pool, context: Context) -> jax.Array:
        length = context.history.correct_length[pool.prompt_id]
        return jnp.where(length > 0, jnp.maximum(jnp.ceil(headroom * length), min_tokens), jnp.inf)

    return _budget("prompt_budget", tokens)


def _budget(name: str, tokens: Callable[[Pool, Context], ArrayLike]) -> Transform:
    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        asked = jnp.nan_to_num(tokens(pool, context))
        limit = jnp.clip(asked, 1, context.spec.max_new_tokens).astype(jnp.int32)
        rows = pool.admitted & pool.fresh.any(axis=1)
        budget = jnp.where(rows[:, None], jnp.minimum(pool.budget, limit[..., None]), pool.budget)
        # Cut any prefix to three quarters of the new budget, so that there is room left to sample.
        length = jnp.where(budget < pool.budget, jnp.minimum(pool.length, budget * 3 // 4), pool.length)
        pool = pool.replace(budget=budget, length=length)
        pool = pool.replace(origin=jnp.where(pool.token_mask, pool.origin, Origin.SAMPLED))
        return state, pool, {"tokens": Mean.of(budget[:, 0], where=rows)}

    return Transform(name=name, phase="prepare", apply=apply)


@recorded
def prompt_temperature(*, unsolved: float = 1.2, solved: float = 1.0) -> Transform:
    """Sets each group's temperature by the success rate of its prompt's latest group.

        temperature = unsolved + (solved - unsolved) x success rate

    The learner uses the same temperature. A prompt not seen yet keeps `sampling.temperature`.

    Paper: This library's own design.

    Args:
        unsolved: The temperature at a success rate of 0.
        solved: The temperature at a success rate of 1.

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.control.prompt_temperature(), outcomes=[[0, 0], [1, 0], [1, 1]])
    >>> _, (batch, _) = run.step(), run.step()
    >>> by_prompt(batch, batch.temperature)
    {0: 1.2, 1: 1.1, 2: 1.0}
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
    """Makes half of each group skip its reasoning: alternate members open with `end` and with `start`.

    The first token is trained, so that the model learns which opening to choose. Its behaviour log-prob is ln
    0.5, its true chance of being chosen. Any further tokens of an opening are forced, and not trained.

    Paper: "AdaptThink: Reasoning Models Can Learn When to Think", https://arxiv.org/abs/2505.13417

    Args:
        start: Text with which the model starts to reason.
        end: Text that ends its reasoning.

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.control.think_or_not(start="8", end="9"), outcomes=[[1, 1, 1, 1]])
    >>> batch, _ = run.step()
    >>> by_prompt(batch, batch.tokens[..., 0]), by_prompt(batch, batch.behaviour_logprobs[..., 0])
    ({0: [9, 8, 9, 8]}, {0: [-0.69, -0.69, -0.69, -0.69]})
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
        unstarted = rows[:, None] & (pool.length == 0)
        first = unstarted[..., None] & (jnp.arange(pool.tokens.shape[-1]) == 0)
        for parity, tokens in enumerate(openings(context.host)):
            pool = pool.extend(unstarted & (places % 2 == parity), jnp.array(tokens), len(tokens))
        pool = pool.replace(
            origin=jnp.where(first, Origin.STEERED, pool.origin),
            behaviour_logprobs=jnp.where(first, math.log(0.5), pool.behaviour_logprobs),
            version=jnp.where(first, context.version, pool.version),
        )
        return state, pool, {"rollouts": (unstarted & pool.fresh).sum()}

    def check(host: Host) -> None:
        openings(host)

    return Transform(name="think_or_not", phase="prepare", apply=apply, check=check)
