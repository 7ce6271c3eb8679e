"""Each prompt's Beta posterior of its success rate: the counts, and draws from it."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Pool

_TRIES = 3


def counts_after(
    pool: Pool, successes: jax.Array, failures: jax.Array, decay: float
) -> tuple[jax.Array, jax.Array]:
    """[N] The counts once each closed group has been added to its prompt's decayed ones."""
    rows = pool.closed & pool.judged.any(axis=1)

    def add(counts: jax.Array, members: jax.Array) -> jax.Array:
        return pool.by_prompt(counts, rows, decay * counts[pool.prompt_id] + members.sum(axis=1))

    return add(successes, pool.judged & pool.correct), add(failures, pool.judged & ~pool.correct)


def draw_beta(key: jax.Array, alpha: jax.Array, beta: jax.Array) -> jax.Array:
    """Beta draws for parameters of 1 or more, as a ratio of Marsaglia and Tsang's gamma draws.

    `jax.random.beta` loops until every draw is accepted, which for 10,000 prompts costs a fifth of a
    quickstart step. Here at most one draw in 8,000 fails all its tries, and takes a central value.
    """
    d = jnp.stack([alpha, beta]) - 1 / 3
    normal_key, uniform_key = jax.random.split(key)
    x = jax.random.normal(normal_key, (_TRIES, *d.shape))
    v = (1 + x / jnp.sqrt(9 * d)) ** 3
    bound = x**2 / 2 + d * (1 - v + jnp.log(jnp.maximum(v, 1e-30)))
    accepted = (v > 0) & (jnp.log(jax.random.uniform(uniform_key, x.shape)) < bound)
    gamma = d * jnp.select(list(accepted), list(v), 1.0)
    return gamma[0] / gamma.sum(axis=0)
