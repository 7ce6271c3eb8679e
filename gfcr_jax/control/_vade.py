"""VADE: choose prompts by Thompson sampling from each one's posterior success rate."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require_shares

_TRIES = 3
_MOST_INFORMATION = 0.15  # just above the maximum of p (1 - p)^2, so that a revisit comes first


class VadeState(struct.PyTreeNode):
    successes: jax.Array  # [N] decayed counts
    failures: jax.Array  # [N]
    sampled: jax.Array  # [N] whether the prompt gave a result in this step


@recorded
def vade(*, sampled_decay: float = 0.2, idle_decay: float = 0.999, revisit: float = 0.0) -> Transform:
    """Prefers the prompts that are likely to be informative, by Thompson sampling of their success rates.

        p ~ Beta(successes + 1, failures + 1)
        priority = p (1 - p)^2
        after a group, successes = sampled_decay x successes + its correct rollouts; failures likewise

    The priority peaks at p = 1/3, so it leans towards the harder of the informative prompts.

    Paper: "VADE: Variance-Aware Dynamic Sampling via Online Sample-Level Difficulty Estimation for Multimodal
    RL", https://arxiv.org/abs/2511.18902

    Args:
        sampled_decay: What a prompt's counts are multiplied by before a new group is added to them.
        idle_decay: What the other prompts' counts are multiplied by each step, back towards the prior.
        revisit: The share of admissions that go to random prompts. At 0 a solved prompt hardly ever runs
            again, so the model can forget it unnoticed.

    The draws are random, but the counts are not. After two groups they are 0.2 x 1 + 1 and 0.2 x 3 + 3:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.control.vade(), outcomes=[[1, 0, 0, 0]])
    >>> _ = run.step(), run.step()
    >>> counts = run.state.transforms["vade"]
    >>> round(counts.successes.item(), 2), round(counts.failures.item(), 2)
    (1.2, 3.6)
    """
    require_shares("control.vade", sampled_decay=sampled_decay, idle_decay=idle_decay, revisit=revisit)

    def init(spec: Spec) -> VadeState:
        counts = jnp.zeros(spec.num_prompts, jnp.float32)
        return VadeState(successes=counts, failures=counts, sampled=jnp.zeros(spec.num_prompts, bool))

    def apply(state: VadeState, pool: Pool, context: Context) -> tuple[VadeState, Pool, Metrics]:
        candidates = pool.candidates
        assert candidates is not None
        alpha, beta = state.successes[candidates.prompt_id] + 1, state.failures[candidates.prompt_id] + 1
        rate = _draw_beta(context.key, alpha, beta)
        metrics: Metrics = {"success_rate": Mean.of(alpha / (alpha + beta), where=candidates.allowed)}
        chance = revisit * candidates.limit / jnp.maximum(candidates.allowed.sum(), 1)
        at_random = jax.random.bernoulli(context.fold_in(1).key, chance, rate.shape)
        information = jnp.where(at_random, _MOST_INFORMATION, rate * (1 - rate) ** 2)
        candidates = candidates.replace(priority=candidates.priority + information)
        return state, pool.replace(candidates=candidates), metrics

    def observe(state: VadeState, pool: Pool, context: Context) -> VadeState:
        rows = pool.closed & pool.judged.any(axis=1)

        def add(counts: jax.Array, members: jax.Array) -> jax.Array:
            return pool.by_prompt(counts, rows, sampled_decay * counts[pool.prompt_id] + members.sum(axis=1))

        return VadeState(
            successes=add(state.successes, pool.judged & pool.correct),
            failures=add(state.failures, pool.judged & ~pool.correct),
            sampled=pool.by_prompt(state.sampled, rows, True),
        )

    def end_step(state: VadeState, context: Context) -> VadeState:
        decay = jnp.where(state.sampled, 1, idle_decay)
        return VadeState(state.successes * decay, state.failures * decay, jnp.zeros_like(state.sampled))

    return Transform(
        name="vade",
        phase="select",
        needs=lambda spec: Needs(candidates=spec.num_prompts),
        init=init,
        apply=apply,
        observe=observe,
        end_step=end_step,
    )


def _draw_beta(key: jax.Array, alpha: jax.Array, beta: jax.Array) -> jax.Array:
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
