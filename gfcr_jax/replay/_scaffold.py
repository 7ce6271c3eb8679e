"""Segment replay: a verified prefix starts the groups of a prompt that keeps failing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import (
    Context,
    Host,
    Mean,
    Metrics,
    Pool,
    Rollout,
    Spec,
    Transform,
    group_mean,
    recorded,
    top_members,
)
from gfcr_jax.errors import require, require_column
from gfcr_jax.reasoning import answer_marks
from gfcr_jax.replay._store import DEFAULT_CAPACITY, Store


class ScaffoldState(struct.PyTreeNode):
    store: Store
    level: jax.Array  # [N] the prefix is level / levels of the working


@recorded
def scaffold(
    *,
    column: str | None = None,
    levels: int = 4,
    shorten_at: float = 0.5,
    end: str | None = None,
    capacity: int = DEFAULT_CAPACITY,
) -> Transform:
    """Starts every member of a failing prompt's group from the opening of a correct answer.

    The working is the part of that answer before the gold answer, or a mark such as `\\boxed`, first appears.
    A prompt's level starts at 0. It rises by 1 after an all-wrong group, and falls by 1 after a group whose
    success rate reaches `shorten_at`.

        prefix tokens = floor(min(working tokens, budget) x level / levels), with 0 <= level < levels

    The prefix gets no loss, and counts against the budget. Selectors do not learn from scaffolded groups.

    Paper: This library's own design.

    Args:
        column: A data column with a reference solution, for prompts that the model has never solved. It is
            not verified. With none, only the model's own latest correct answer is used.
        levels: The number of prefix lengths, the empty one included.
        shorten_at: The success rate at which a prefix is shortened.
        end: Further text that ends the working.
        capacity: Tokens that the store holds; the oldest are overwritten.

    The prompt keeps failing, so each step gives it one more quarter of the working "3 4 5 6":

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> rows = [{"prompt": "p", "answer": "9", "solution": "3 4 5 6 9"}]
    >>> run = ScriptedRun(gfcr.replay.scaffold(column="solution"), outcomes=[[0]], lengths=4, rows=rows)
    >>> [run.step()[0].tokens[0, 0, :4].tolist() for _ in range(4)]
    [[2, 2, 2, 2], [3, 2, 2, 2], [3, 4, 2, 2], [3, 4, 5, 2]]
    """
    require(levels >= 2, f"replay.scaffold: levels must be at least 2, not {levels}.")
    require(0 < shorten_at <= 1, f"replay.scaffold: shorten_at must be in (0, 1], not {shorten_at}.")

    def working(host: Host, rollout: Rollout, width: int) -> np.ndarray:
        """[1 + width] The number of tokens before the answer, followed by those tokens, padded."""
        first_turn = rollout.turns[0][1] if rollout.tokens else []
        tokens = first_turn or host.tokenizer.encode(str(rollout.row.get(column or "") or ""))
        ends = [answer_marks(end)]
        if gold := rollout.row.get("answer"):
            ends.append(rf"(?<![\w.]){re.escape(gold)}(?!\w)")
        tokens = tokens[: min(host.text.tokens_before("|".join(ends), tokens), width)]
        return np.pad([len(tokens), *tokens], (0, width - len(tokens)))

    def apply(state: ScaffoldState, pool: Pool, context: Context) -> tuple[ScaffoldState, Pool, Metrics]:
        level, width = state.level[pool.prompt_id], context.spec.max_new_tokens
        stored = state.store.view(pool, context.spec)
        rows = pool.admitted & pool.fresh.any(axis=1) & ~pool.length.any(axis=1) & (level > 0)
        found, stored = context.host.for_rollouts(
            lambda rollouts: [working(context.host, each, width) for each in rollouts],
            jnp.zeros(1 + width, jnp.int32),
            stored,
            rows[:, None] & ((stored.length > 0) | bool(column)),
        )
        working_length, working_tokens = found[..., 0], found[..., 1:]
        count = jnp.minimum(working_length, pool.budget[:, :1]) * level[:, None] // levels
        helped = jnp.broadcast_to(count > 0, pool.length.shape)
        pool = pool.extend(helped, working_tokens, count)
        pool = pool.replace(assisted=pool.assisted | helped, failed=pool.failed | stored.failed)
        store = state.store.count_reuse(pool, (count > 0) & (stored.length > 0))
        metrics = {
            "expired": store.expired(pool, rows),
            "groups": (count > 0).sum(),
            "prefix_tokens": Mean.of(count, where=count > 0),
        }
        return state.replace(store=store), pool, metrics

    def observe(state: ScaffoldState, pool: Pool, context: Context) -> ScaffoldState:
        known = pool.closed[:, None] & pool.fresh & jnp.isfinite(pool.outcome)
        rate = group_mean(pool.correct, known)
        level = jnp.clip(state.level[pool.prompt_id] + (rate == 0) - (rate >= shorten_at), 0, levels - 1)
        # Store the longest correct answer, because a short lucky guess has no working to reuse.
        best = top_members(pool.length, known & pool.correct, 1)
        return ScaffoldState(
            state.store.add(pool, best, context.step), pool.by_prompt(state.level, known.any(axis=1), level)
        )

    def init(spec: Spec) -> ScaffoldState:
        return ScaffoldState(Store.empty(spec, capacity, 1), jnp.zeros(spec.num_prompts, jnp.int32))

    def check(host: Host) -> None:
        if column:
            require_column("replay.scaffold", column, host.data.column_names)

    return Transform(name="scaffold", phase="prepare", init=init, apply=apply, observe=observe, check=check)
