"""Trees: fork rollouts at fixed intervals (TreeRPO), or at their most surprising tokens (TreeRL)."""

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import (
    Context,
    Metrics,
    Needs,
    Origin,
    Pool,
    Rollout,
    Spec,
    Transform,
    fork,
    is_written_or_shared,
    recorded,
)
from gfcr_jax.errors import require
from gfcr_jax.generate._ranks import FORK
from gfcr_jax.reasoning import answer_marks

_ROUNDS = "fork_surprising/rounds"


@recorded
def fork_every(interval: int | None = None, *, branches: int = 2, depth: int = 3) -> Transform:
    """Splits every rollout into `branches` after each `interval` of the model's tokens.

    The group's `batch.group_size` rollouts are the tree's first level. The last level runs to its end.

        leaves <= group_size x branches^(depth - 1)

    Paper: "TreeRPO: Tree Relative Policy Optimization", https://arxiv.org/abs/2506.05183

    Args:
        interval: Tokens in a level. By default, the limit on new tokens divided by `depth`.
        branches: Children of each node. The rollout that is split continues as the first.
        depth: Levels in the tree.

    Two rollouts of four tokens each fork after two. Four leaves then cost 12 tokens in place of 16:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.generate.fork_every(2, depth=2), outcomes=[[1, 0]], lengths=4)
    >>> batch, metrics = run.step()
    >>> by_prompt(batch, batch.parent), by_prompt(batch, batch.forked_at), metrics["tokens/generated"]
    ({0: [-1, -1, 0, 1]}, {0: [0, 0, 2, 2]}, 12)
    """
    require(
        branches >= 2 and depth >= 2 and (interval is None or interval >= 1),
        f"generate.fork_every: branches ({branches}) and depth ({depth}) must be at least 2, and interval "
        f"({interval}) at least 1.",
    )

    def spacing(spec: Spec) -> int:
        tokens = interval or max(spec.max_new_tokens // depth, 1)
        require(
            tokens < spec.max_new_tokens,
            f"generate.fork_every would first fork after {tokens} tokens, and the limit is "
            f"{spec.max_new_tokens}. Lower the interval (tree.interval).",
        )
        return tokens

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        # A rollout does not wait at a fork. It continues as the first branch, and the others start later.
        model_tokens = jnp.cumsum(pool.token_mask & is_written_or_shared(pool.origin), axis=-1)
        level_ends = spacing(context.spec) * jnp.arange(1, depth)
        at = (model_tokens[:, :, None, :] <= level_ends[:, None]).sum(axis=-1)  # [R, G, depth - 1]
        wanted = _may_fork(pool)[..., None] & (at < pool.length[..., None]) & (at > pool.forked_at[..., None])
        pool, metrics = _fork_all(pool, wanted & ~_has_fork_at(pool, at), at, branches - 1)
        return state, pool, metrics

    def needs(spec: Spec) -> Needs:
        members = spec.group_size * branches ** (depth - 1)
        return Needs(members=members, reuse_kv=True, pause_every=spacing(spec) + 1)

    return Transform(name="fork_every", phase="generate", rank=FORK, needs=needs, apply=apply)


@recorded
def fork_surprising(
    points: int = 2, *, branches: int = 2, rounds: int = 1, end: str | None = None
) -> Transform:
    """Once a group's rollouts have ended, forks each one's tree at its least likely tokens.

    Tokens after the text announces its answer, as with `\\boxed`, are never chosen.

        surprisal = -behaviour log-prob
        leaves <= group_size x (1 + points x branches x rounds)

    Paper: "TreeRL: LLM Reinforcement Learning with On-Policy Tree Search", https://arxiv.org/abs/2506.11902

    Args:
        points: Tokens chosen in each tree and round.
        branches: New rollouts from each chosen token, which they sample again.
        rounds: How many times the trees are forked.
        end: Further text that announces the answer.

    The third token is made unlikely, so both forks keep the two tokens before it:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> def doubt(state, pool, context):
    ...     return state, pool.replace(behaviour_logprobs=pool.behaviour_logprobs.at[..., 2].set(-5)), {}
    >>> sampler = gfcr.generate.sync(), gfcr.Transform(name="doubt", phase="generate", apply=doubt)
    >>> run = ScriptedRun(gfcr.generate.fork_surprising(points=1), *sampler, outcomes=[[1]], lengths=4)
    >>> batch, _ = run.step()
    >>> by_prompt(batch, batch.parent), by_prompt(batch, batch.forked_at)
    ({0: [-1, 0, 0]}, {0: [0, 2, 2]})
    """
    require(
        min(points, branches, rounds) >= 1,
        f"generate.fork_surprising: points ({points}), branches ({branches}) and rounds ({rounds}) must be "
        "at least 1.",
    )

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        def find_answers(rollouts: list[Rollout]) -> list[int]:
            turns = [each.turns[-1][1] if each.turns[-1][0] == "model" else [] for each in rollouts]
            return [
                len(each.tokens) - len(turn) + context.host.text.tokens_before(answer_marks(end), turn)
                for each, turn in zip(rollouts, turns, strict=True)
            ]

        ended = ~pool.unfinished.any(axis=1) & (pool.columns[_ROUNDS] < rounds)
        members = ended[:, None] & _may_fork(pool) & (pool.length > 0)
        answer_at, pool = context.host.for_rollouts(find_answers, jnp.int32(0), pool, members)
        members &= ~pool.failed
        positions = jnp.arange(pool.tokens.shape[-1])
        sampled = pool.token_mask & (pool.origin == Origin.SAMPLED)
        eligible = members[..., None] & sampled & (positions <= answer_at[..., None])
        # Exclude the positions that have a fork already, both in the fork and in its parent.
        eligible &= (pool.parent < 0)[..., None] | (positions > pool.forked_at[..., None])
        rows, parent = jnp.arange(len(members)), jnp.where(pool.parent < 0, members.shape[1], pool.parent)
        eligible = eligible.at[rows[:, None], parent, pool.forked_at].set(False, mode="drop")

        # Take each member's best positions, and then the best of those within each tree.
        surprisal, at = jax.lax.top_k(
            jnp.where(eligible, -pool.behaviour_logprobs, -jnp.inf), min(points, len(positions))
        )
        tree = jnp.repeat(_roots(pool), at.shape[-1], axis=1)
        rank = jnp.argsort(jnp.argsort(-surprisal.reshape(tree.shape), axis=1), axis=1)
        same_tree = tree[:, None, :] == tree[..., None]
        rank_in_tree = (same_tree & (rank[:, None, :] < rank[..., None])).sum(axis=-1).reshape(at.shape)
        pool = pool.replace(columns=pool.columns | {_ROUNDS: pool.columns[_ROUNDS] + members.any(axis=1)})
        pool, metrics = _fork_all(pool, (rank_in_tree < points) & (surprisal > -jnp.inf), at, branches)
        return state, pool, metrics

    def needs(spec: Spec) -> Needs:
        members = spec.group_size * (1 + points * branches * rounds)
        return Needs(members=members, reuse_kv=True, pause_every=spec.max_new_tokens)

    return Transform(
        name="fork_surprising",
        phase="generate",
        rank=FORK,
        needs=needs,
        columns=lambda spec: {_ROUNDS: np.int32(0)},
        apply=apply,
    )


def _may_fork(pool: Pool) -> jax.Array:
    return pool.running[:, None] & pool.fresh & ~pool.scored & ~pool.failed


def _fork_all(pool: Pool, wanted: jax.Array, at: jax.Array, times: int) -> tuple[Pool, Metrics]:
    """Forks each member `times` times at those of its positions `at[R, G, n]` that `wanted` marks."""
    parent = jnp.broadcast_to(jnp.arange(at.shape[1])[:, None], at.shape)
    grown, new = fork(
        pool, *(jnp.repeat(each.reshape(len(at), -1), times, axis=1) for each in (wanted, parent, at))
    )
    metrics = {"forks": new.sum(), "shared_tokens": grown.forked_at.sum(where=new)}
    # No group's status changed. `chain` adds a drop metric unless it gets the same array object back.
    return grown.replace(group_status=pool.group_status), metrics


def _has_fork_at(pool: Pool, positions: jax.Array) -> jax.Array:
    """[R, G, n] Whether each member has a fork that keeps `positions[R, G, n]` of its tokens."""
    is_child = pool.parent[:, None, :] == jnp.arange(pool.parent.shape[1])[:, None]  # [R, parent, child]
    return (is_child[:, :, None, :] & (pool.forked_at[:, None, None, :] == positions[..., None])).any(axis=-1)


def _roots(pool: Pool) -> jax.Array:
    """[R, G] The first-level rollout that each member descends from."""
    root = jnp.where(pool.parent < 0, jnp.arange(pool.parent.shape[1]), pool.parent)
    for _ in range(root.shape[1].bit_length()):  # each pass doubles the number of generations covered
        root = jnp.take_along_axis(root, root, axis=1)
    return root
