"""VADE: choose prompts by Thompson sampling from each one's posterior success rate."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.control._beta import counts_after, draw_beta
from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require_shares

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
        rate = draw_beta(context.key, alpha, beta)
        metrics: Metrics = {"success_rate": Mean.of(alpha / (alpha + beta), where=candidates.allowed)}
        chance = revisit * candidates.limit / jnp.maximum(candidates.allowed.sum(), 1)
        at_random = jax.random.bernoulli(context.fold_in(1).key, chance, rate.shape)
        information = jnp.where(at_random, _MOST_INFORMATION, rate * (1 - rate) ** 2)
        candidates = candidates.replace(priority=candidates.priority + information)
        return state, pool.replace(candidates=candidates), metrics

    def observe(state: VadeState, pool: Pool, context: Context) -> VadeState:
        sampled = pool.by_prompt(state.sampled, pool.closed & pool.judged.any(axis=1), True)
        return VadeState(*counts_after(pool, state.successes, state.failures, sampled_decay), sampled)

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
