"""How many rollouts each prompt gets: in stages (AR3PO, Reinforce-Ada), or from a budget (Knapsack RL)."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require


@recorded
def initial_size(size: int) -> Transform:
    """Starts every group with `size` rollouts in place of `batch.group_size`. `grow_groups` can add more.

    Paper: "Improving Sampling Efficiency in RLVR through Adaptive Rollout and Response Reuse",
    https://arxiv.org/abs/2509.25808

    Args:
        size: Rollouts in a group's first stage.

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.control.initial_size(2), outcomes=[[1, 0]], group_size=4).step()
    >>> by_prompt(batch, batch.outcome)
    {0: [1.0, 0.0]}
    """
    require(size >= 1, f"control.initial_size: size must be at least 1, not {size}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        assert pool.candidates is not None
        wanted = jnp.full_like(pool.candidates.wanted, size)
        return state, pool.replace(candidates=pool.candidates.replace(wanted=wanted)), {}

    return Transform(name="initial_size", phase="select", needs=lambda spec: Needs(members=size), apply=apply)


@recorded
def grow_groups(by: int, max_size: int, *, correct: int = 1, wrong: int = 0) -> Transform:
    """Adds rollouts to a group in stages, until it has enough correct ones and enough wrong ones.

    Paper: "Improving Sampling Efficiency in RLVR through Adaptive Rollout and Response Reuse",
    https://arxiv.org/abs/2509.25808
    Paper: "Reinforce-Ada: An Adaptive Sampling Framework for Reinforce-Style LLM Training",
    https://arxiv.org/abs/2510.04996

    Args:
        by: Rollouts added in each stage.
        max_size: The size at which a group stops growing.
        correct: Correct rollouts that are enough.
        wrong: Wrong rollouts that are enough.

    Groups start with two rollouts, and grow until one is correct or they have six:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> outcomes = [[1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    >>> batch, _ = ScriptedRun(gfcr.control.grow_groups(2, 6), outcomes=outcomes, group_size=2).step()
    >>> by_prompt(batch, batch.wanted)
    {0: 2, 1: 4, 2: 6}
    """
    require(
        by >= 1 and max_size >= 2,
        f"control.grow_groups: by ({by}) must be at least 1, and max_size ({max_size}) at least 2.",
    )

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        known, finished = pool.fresh & jnp.isfinite(pool.outcome), pool.finished
        num_correct, num_wrong = (known & pool.correct).sum(axis=1), (known & ~pool.correct).sum(axis=1)
        needs_more = (num_correct < correct) | (num_wrong < wrong)
        pool = pool.reopen(needs_more & pool.fresh.any(axis=1), jnp.minimum(pool.wanted + by, max_size))
        size = Mean.of(pool.fresh.sum(axis=1), where=pool.finished)
        return state, pool, {"reopened": (finished & pool.running).sum(), "size": size}

    return Transform(
        name="grow_groups", phase="reopen", needs=lambda spec: Needs(members=max_size), apply=apply
    )


@recorded
def knapsack(*, min_size: int = 2, max_size: int | None = None, prior: float = 0.5) -> Transform:
    """Shares out the rollouts of the groups admitted together, so that the most groups are informative.

    It chooses each group's size n, and keeps their total. The success rate is that of the prompt's latest
    group, and G is `batch.group_size`. Prompts not seen yet keep their size.

        p = (success rate x G + prior) / (G + 2 prior)
        maximise the sum over groups of (1 - p^n - (1 - p)^n) x p (1 - p)^2

    Paper: "Knapsack RL: Unlocking Exploration of LLMs via Optimizing Budget Allocation",
    https://arxiv.org/abs/2509.25849

    Args:
        min_size: The smallest group.
        max_size: The largest; by default 4 G.
        prior: Added to the successes and to the failures, since a p of 0 or 1 would be worth nothing.

    After one step p is 0.9 and 0.5. A third rollout for prompt 0 would add 0.0008 to the sum, and a sixth for
    prompt 1 adds 0.0039:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.control.knapsack(), outcomes=[[1, 1, 1, 1], [1, 1, 0, 0]])
    >>> _, (batch, _) = run.step(), run.step()
    >>> by_prompt(batch, batch.wanted)
    {0: 2, 1: 6}
    """
    require(prior > 0, f"control.knapsack: prior must be above 0, not {prior}.")

    def largest(spec: Spec) -> int:
        size = 4 * spec.group_size if max_size is None else max_size
        require(
            1 <= min_size <= spec.group_size <= size,
            f"control.knapsack: batch.group_size ({spec.group_size}) must lie between min_size ({min_size}) "
            f"and max_size ({size}), and min_size must be at least 1.",
        )
        return size

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        history = jax.tree.map(lambda column: column[pool.prompt_id], context.history)
        rows = pool.admitted & history.seen & (pool.wanted >= min_size)
        # Smooth with the usual size. With its real size, a group cut to two rollouts would look uncertain.
        usual = context.spec.group_size
        p = ((history.success_rate * usual + prior) / (usual + 2 * prior))[:, None]
        n = jnp.arange(min_size, largest(context.spec))
        # Rollout n + 1 adds (p^n (1 - p) + (1 - p)^n p) p (1 - p)^2. That falls with n, so greedy is optimal.
        log_gain = jnp.logaddexp(n * jnp.log(p) + jnp.log1p(-p), n * jnp.log1p(-p) + jnp.log(p))
        log_gain = jnp.where(rows[:, None], log_gain + jnp.log(p) + 2 * jnp.log1p(-p), -jnp.inf)
        rank = jnp.argsort(jnp.argsort(-log_gain.ravel())).reshape(log_gain.shape)
        spare_rollouts = jnp.sum(pool.wanted - min_size, where=rows)
        size = min_size + (rank < spare_rollouts).sum(axis=1)
        metrics = {
            "moved": jnp.sum(jnp.maximum(size - pool.wanted, 0), where=rows),
            "largest": Mean.of(jnp.max(size * rows), rows.any()),
        }
        return state, pool.resize(rows, size), metrics

    return Transform(
        name="knapsack", phase="prepare", needs=lambda spec: Needs(members=largest(spec)), apply=apply
    )
