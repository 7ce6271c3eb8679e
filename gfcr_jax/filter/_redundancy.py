"""DECS: penalise the reasoning that follows the answer, and train on more easy prompts as it shrinks."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, is_flat, recorded, standardise
from gfcr_jax.errors import require, require_shares
from gfcr_jax.filter._steps import scored_steps


def mentions_answer(steps: list[list[str]], answer: list[Any], **columns: Any) -> list[list[bool]]:
    """A checker for `step_rewards`: whether each step holds the gold answer as a whole word.

    Paper: This library's own design. It stands in for the judge model of DECS; see `redundancy_advantage`.

    Args:
        steps: For each completion, the texts of its steps.
        answer: For each completion, the gold answer.

    >>> import gfcr_jax as gfcr
    >>> gfcr.filter.mentions_answer([["Try 142.", "Or 42.5?", "It is 42."]], answer=["42"])
    [[False, False, True]]
    """
    return [
        [bool(re.search(rf"(?<![\w.]){re.escape(str(gold))}(?!\w|\.\d)", step)) for step in each]
        for each, gold in zip(steps, answer, strict=True)
    ]


def _spans(pool: Pool, reader: str) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Three `[R, G]` arrays: the correct members that have steps, and two lengths in tokens.

    The lengths reach to the end of the first step with the answer, and to the end of the last step.
    """
    rewards, given = scored_steps(pool, reader)
    lengths = jnp.arange(rewards.shape[-1]) + 1
    reasoning = jnp.where(given, lengths, 0).max(axis=-1)
    necessary = jnp.where(given & (rewards > 0), lengths, reasoning[..., None]).min(axis=-1)
    return pool.correct & (reasoning > 0), necessary, reasoning


@recorded
def redundancy_advantage(bonus: float = 0.1) -> Transform:
    """Penalises the reasoning that a correct rollout adds after it has reached its answer.

    Reasoning is redundant after the first step that `step_rewards` scored above 0. Each position earns a
    value. The values are standardised across the group at each position, padding included.

        wrong rollout                 reward
        correct rollout               reward + bonus
        its redundant reasoning       reward + bonus x (1 - length / max_new_tokens)

    Paper: "Overthinking Reduction with Decoupled Rewards and Curriculum Data Scheduling",
    https://arxiv.org/abs/2509.25827

    Args:
        bonus: What a correct rollout earns on top of its reward.

    Both rollouts have the answer in their first token. The longer one loses only on its later tokens:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> steps = gfcr.filter.step_rewards(gfcr.filter.mentions_answer, separator="")
    >>> parts = steps, gfcr.filter.redundancy_advantage()
    >>> run = ScriptedRun(*parts, outcomes=1, lengths=[[1, 3]], rows=[{"prompt": "p", "answer": "1"}])
    >>> batch, _ = run.step()
    >>> batch.advantage[0, 1, :3].astype(float).round(2).tolist()
    [0.0, -0.71, -0.71]
    """
    require(bonus >= 0, f"filter.redundancy_advantage: bonus must be 0 or more, not {bonus}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members, necessary, reasoning = _spans(pool, "redundancy_advantage")
        limit = context.spec.max_new_tokens
        # Positions come first, [T, R, G], because `standardise` works over the last axis.
        position = jnp.arange(limit)[:, None, None]
        redundant = (position >= necessary) & (position < reasoning)
        earned = pool.reward + pool.correct * bonus * (1 - redundant * pool.length / limit)
        advantage = jnp.moveaxis(standardise(earned, jnp.broadcast_to(pool.valid, earned.shape)), 0, -1)
        return state, pool.add_advantage(advantage), {"tokens": Mean.of(reasoning - necessary, where=members)}

    return Transform(name="redundancy_advantage", phase="advantage", apply=apply)


class PaceState(struct.PyTreeNode):
    easy_share: jax.Array  # [] k, the share of the kept groups that may be all correct
    previous: jax.Array  # [] the last step's necessary share of the reasoning
    necessary: Mean  # that share in this step
    kept: jax.Array  # [2] mixed and all-correct groups kept in this step


@recorded
def pace_easy_groups(rate: float = 0.2, *, start: float = 0.0, max_share: float = 0.9) -> Transform:
    """Drops flat groups like `control.drop_flat`, but keeps more all-correct ones as reasoning gets leaner.

    Let s be the share of correct rollouts' reasoning that was necessary: up to the first step that
    `step_rewards` scored above 0. It starts at 0.5. The share k of all-correct groups follows it.

        all-correct groups kept = floor(k x mixed groups / (1 - k))
        after each step, k = clip(k + rate x (s - previous s), 0, max_share)

    Paper: "Overthinking Reduction with Decoupled Rewards and Curriculum Data Scheduling",
    https://arxiv.org/abs/2509.25827

    Args:
        rate: How far k moves for a change in s.
        start: The first k.
        max_share: The largest k.

    At k = 0.5, one all-correct group joins the mixed one. Then s = 1/4, so k falls by 0.2 x 0.25:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> steps = gfcr.filter.step_rewards(gfcr.filter.mentions_answer, separator="")
    >>> parts = gfcr.generate.sync(oversample=1.5), steps, gfcr.filter.pace_easy_groups(start=0.5)
    >>> rows = [{"prompt": "p", "answer": "1"}] * 3
    >>> run = ScriptedRun(*parts, outcomes=[[1, 0], [1, 1], [0, 0]], lengths=4, groups=2, rows=rows)
    >>> batch, _ = run.step()
    >>> by_prompt(batch, batch.reward)
    {0: [1.0, 0.0], 1: [1.0, 1.0]}
    >>> round(float(run.state.transforms["pace_easy_groups"].easy_share), 2)
    0.45
    """
    require_shares("filter.pace_easy_groups", start=start)
    require(0 <= max_share < 1, f"filter.pace_easy_groups: max_share must be in [0, 1), not {max_share}.")

    def fresh_step(easy_share: jax.Array | float, previous: jax.Array | float) -> PaceState:
        share = jnp.clip(jnp.float32(easy_share), 0, max_share)
        return PaceState(share, jnp.float32(previous), Mean.of(0, where=False), jnp.zeros(2, jnp.int32))

    def apply(state: PaceState, pool: Pool, context: Context) -> tuple[PaceState, Pool, Metrics]:
        members, necessary, reasoning = _spans(pool, "pace_easy_groups")
        share = Mean.of(necessary / jnp.maximum(reasoning, 1), where=members)
        mixed = pool.finished & ~is_flat(pool.correct, pool.valid)
        easy = pool.finished & ~mixed & (pool.valid & pool.correct).any(axis=1)
        mixed_before, easy_before = state.kept
        quota = jnp.floor(state.easy_share * (mixed_before + mixed.sum()) / (1 - state.easy_share) + 1e-4)
        easy &= easy_before + jnp.cumsum(easy) <= quota
        state = state.replace(
            necessary=jax.tree.map(jnp.add, state.necessary, share),
            kept=state.kept + jnp.stack([mixed.sum(), easy.sum()]),
        )
        metrics = {
            "easy_share": Mean.of(state.easy_share),
            "necessary_share": share,
            "easy_groups": easy.sum(),
        }
        return state, pool.drop(~mixed & ~easy), metrics

    def end_step(state: PaceState, context: Context) -> PaceState:
        latest = jnp.where(state.necessary.count > 0, state.necessary.value, state.previous)
        return fresh_step(state.easy_share + rate * (latest - state.previous), latest)

    return Transform(
        name="pace_easy_groups",
        phase="drop",
        init=lambda spec: fresh_step(start, 0.5),
        apply=apply,
        end_step=end_step,
    )
