"""A prompt selector written from the manual alone: an upper confidence bound on each prompt's variance."""

import jax.numpy as jnp

import gfcr_jax as gfcr
from gfcr_jax.configs import quickstart


def variance_ucb(exploration=0.1):
    """Prefers prompts whose outcomes have varied, or that have seldom run."""

    def init(spec):
        return {"visits": jnp.zeros(spec.num_prompts), "total": jnp.zeros(spec.num_prompts)}

    def apply(state, pool, context):
        visits = jnp.maximum(state["visits"], 1)
        bound = state["total"] / visits + exploration * jnp.sqrt(jnp.log1p(state["visits"].sum()) / visits)
        bound = jnp.where(state["visits"] > 0, bound, 1e3)
        priority = pool.candidates.priority + bound[pool.candidates.prompt_id]
        pool = pool.replace(candidates=pool.candidates.replace(priority=priority))
        return state, pool, {"visits": gfcr.Mean.of(state["visits"])}

    def observe(state, pool, context):
        seen = pool.closed & pool.judged.any(axis=1)
        gains = {"visits": 1, "total": gfcr.core.group_std(pool.outcome, pool.judged, ddof=0) ** 2}
        return {k: pool.by_prompt(v, seen, v[pool.prompt_id] + gains[k]) for k, v in state.items()}

    return gfcr.Transform(name="ucb", phase="select", init=init, apply=apply, observe=observe)


def get_config():
    config = quickstart.get_config()
    config.pipeline = lambda config: gfcr.recipes.grpo(config).add(variance_ucb())
    config.data.train, config.data.eval = config.data.train[:8], None
    config.batch.groups, config.batch.group_size = 4, 4
    config.steps = 6
    return config
