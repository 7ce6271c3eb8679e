"""SEC: a bandit over the prompts' categories."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import (
    Context,
    Host,
    Mean,
    Metrics,
    Needs,
    Pool,
    Spec,
    Transform,
    group_mean,
    recorded,
    standardise,
)
from gfcr_jax.errors import require, require_column, require_shares

_MAX_CATEGORIES = 1024
_CATEGORIES_LOGGED = 16


class BanditState(struct.PyTreeNode):
    value: jax.Array  # [_MAX_CATEGORIES] by the category's place in sorted order
    total: jax.Array  # [_MAX_CATEGORIES] the sum of |advantage| in this step
    count: jax.Array  # [_MAX_CATEGORIES] the rollouts in that sum


@recorded
def category_bandit(column: str = "category", *, rate: float = 0.1, temperature: float = 1.0) -> Transform:
    """Draws prompts more often from the categories whose recent rollouts had the largest advantages.

        P(category) = softmax(value / temperature)
        after each step, value += rate x (mean |advantage| - value)

    Values start at 0. The advantage here is the standardised outcome, whose mean size is largest where half
    are correct. Within a category, it takes the prompt that other selectors prefer, or else the next in the
    shuffled data.

    Paper: "Self-Evolving Curriculum for LLM Reasoning", https://arxiv.org/abs/2505.14970

    Args:
        column: The data column with each prompt's category: a difficulty, a subject, or both.
        rate: How far a value moves in a step that samples its category.
        temperature: Lower is sharper. Values lie in [0, 1], so at 1 no share exceeds e times another.

    The hard prompt's mean |advantage| is 0.75 and the easy one's is 0, which gives e^0.75 / (e^0.75 + 1):

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> rows = [{"prompt": "p0", "category": "hard"}, {"prompt": "p1", "category": "easy"}]
    >>> bandit = gfcr.control.category_bandit(rate=1.0)
    >>> run = ScriptedRun(bandit, outcomes=[[1, 0, 0, 0], [1, 1, 1, 1]], rows=rows)
    >>> [round(run.step()[1]["category_bandit/share/hard"], 2) for _ in range(2)]
    [0.5, 0.68]
    """
    require_shares("control.category_bandit", rate=rate)
    require(temperature > 0, f"control.category_bandit: temperature must be above 0, not {temperature}.")

    def categories(host: Host, num_prompts: int) -> tuple[list[str], np.ndarray]:
        """Their names, and each prompt's index among them. All proposed tasks are one category."""
        require_column("control.category_bandit (data.category_column)", column, host.data.column_names)
        labels = [str(row[column]) for row in host.all_rows()] + ["proposed"] * (num_prompts - len(host.data))
        index = {name: place for place, name in enumerate(sorted(set(labels)))}
        require(
            2 <= len(index) <= _MAX_CATEGORIES,
            f"control.category_bandit needs 2 to {_MAX_CATEGORIES} categories, and the column {column!r} has "
            f"{len(index)}. Name another column.",
        )
        return list(index), np.array([index[label] for label in labels], np.int32)

    def init(spec: Spec) -> BanditState:
        return BanditState(*[jnp.zeros(_MAX_CATEGORIES)] * 3)

    def apply(state: BanditState, pool: Pool, context: Context) -> tuple[BanditState, Pool, Metrics]:
        candidates = pool.candidates
        assert candidates is not None
        names, of_prompt = categories(context.host, context.spec.num_prompts)
        category = jnp.asarray(of_prompt)[candidates.prompt_id]
        log_share = jax.nn.log_softmax(state.value[: len(names)] / temperature)
        offered = jnp.zeros(len(names), bool).at[category].max(candidates.allowed)
        turns = jax.random.categorical(
            context.key, jnp.where(offered, log_share, -jnp.inf), shape=(context.spec.launch,)
        )
        metrics: Metrics = {"largest_share": Mean.of(jnp.exp(log_share.max()))}
        if len(names) <= _CATEGORIES_LOGGED:
            metrics |= {f"share/{name}": Mean.of(jnp.exp(log_share[i])) for i, name in enumerate(names)}
        return state, pool.replace(candidates=candidates.replace(stratum=category, turns=turns)), metrics

    def observe(state: BanditState, pool: Pool, context: Context) -> BanditState:
        members = pool.closed[:, None] & pool.judged
        category = jnp.asarray(categories(context.host, context.spec.num_prompts)[1])[pool.prompt_id]
        magnitude = group_mean(jnp.abs(standardise(pool.outcome, members)), members)
        count = members.sum(axis=1)
        return state.replace(
            total=state.total.at[category].add(magnitude * count), count=state.count.at[category].add(count)
        )

    def end_step(state: BanditState, context: Context) -> BanditState:
        moved = state.value + rate * (state.total / jnp.maximum(state.count, 1) - state.value)
        return init(context.spec).replace(value=jnp.where(state.count > 0, moved, state.value))

    def check(host: Host) -> None:
        categories(host, len(host.data))

    return Transform(
        name="category_bandit",
        phase="select",
        needs=lambda spec: Needs(candidates=spec.num_prompts),
        init=init,
        apply=apply,
        observe=observe,
        end_step=end_step,
        check=check,
    )
