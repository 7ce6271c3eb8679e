"""MoPPS: run the prompts whose sampled success rate is nearest a target."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.control._beta import counts_after, draw_beta
from gfcr_jax.core import Context, Mean, Metrics, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require_shares


class MoppsState(struct.PyTreeNode):
    successes: jax.Array  # [N] decayed counts
    failures: jax.Array  # [N]


@recorded
def mopps(target: float = 0.5, *, decay: float = 0.5) -> Transform:
    """Draws a success rate for each candidate, and prefers those whose draw is nearest the target.

        p ~ Beta(successes + 1, failures + 1)
        priority = -|p - target|
        after a group, successes = decay x successes + its correct rollouts; failures likewise

    It chooses among eight times as many candidates as it admits, so prompts come round eight times as soon.

    Paper: "Can Prompt Difficulty be Online Predicted for Accelerating RL Finetuning of Reasoning Models?",
    https://arxiv.org/abs/2507.04632

    Args:
        target: The success rate to aim for.
        decay: What a prompt's counts are multiplied by before a new group is added to them.

    Once it has seen them, it seldom chooses the prompts that are always or never solved:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.control.mopps(), outcomes=[[1] * 8, [1, 0] * 4, [0] * 8], groups=1)
    >>> chosen = [run.step()[0].prompt_id.item() for _ in range(30)]
    >>> chosen.count(1) > 24
    True
    """
    require_shares("control.mopps", target=target, decay=decay)

    def init(spec: Spec) -> MoppsState:
        return MoppsState(*jnp.zeros((2, spec.num_prompts), jnp.float32))

    def apply(state: MoppsState, pool: Pool, context: Context) -> tuple[MoppsState, Pool, Metrics]:
        candidates = pool.candidates
        assert candidates is not None
        alpha, beta = state.successes[candidates.prompt_id] + 1, state.failures[candidates.prompt_id] + 1
        priority = candidates.priority - jnp.abs(draw_beta(context.key, alpha, beta) - target)
        metrics: Metrics = {"success_rate": Mean.of(alpha / (alpha + beta), where=candidates.allowed)}
        return state, pool.replace(candidates=candidates.replace(priority=priority)), metrics

    def observe(state: MoppsState, pool: Pool, context: Context) -> MoppsState:
        return MoppsState(*counts_after(pool, state.successes, state.failures, decay))

    return Transform(name="mopps", phase="select", init=init, apply=apply, observe=observe)
