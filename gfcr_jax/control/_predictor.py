"""Choosing among prompts that have never run, from how the policy reads them."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.control._regression import Regression
from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Spec, Transform, is_flat, recorded
from gfcr_jax.errors import require, require_shares

_PRIOR = 30
_CALIBRATION = ("predicted", "observed", "error", "constant_error")


class PredictorState(struct.PyTreeNode):
    model: Regression  # from a prompt's features to whether its group is mixed
    probed_id: jax.Array  # [n] this round's probed prompts, or -1
    probed: jax.Array  # [n, features]
    row_id: jax.Array  # [R] the prompt whose features each row holds, or -1
    rows: jax.Array  # [R, features]
    calibration: dict[str, Mean]  # of the groups that the last round closed


@recorded
def predict_mixed(
    candidates: float = 3.0, *, explore: float = 0.1, features: int = 64, memory: int = 2000
) -> Transform:
    """Prefers the prompts that are predicted to give a mixed group, whether or not they have ever run.

    The policy reads each candidate once, and `probed_tokens` counts that. A linear model over a fixed random
    projection of its last hidden state is fitted to the run's own groups. It pays where answers are much
    longer than prompts.

    Its calibration is logged for each group before the model learns from it: the mean `predicted` and
    `observed` shares of mixed groups, the squared `error`, and the `constant_error` of predicting the mean.

    Paper: This library's own design, after "Improving Data Efficiency for LLM Reinforcement Fine-tuning
    Through Difficulty-targeted Online Data Selection and Rollout Replay", https://arxiv.org/abs/2506.05316

    Args:
        candidates: Prompts read for each one admitted.
        explore: The share of admissions that ignore the prediction.
        features: The size of the projection.
        memory: The number of later groups after which one's weight in the fit has fallen to 1/e.

    Odd prompts give mixed groups. No prompt comes twice here, and it still learns to choose those:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> predictor = gfcr.control.predict_mixed(8, explore=0)
    >>> run = ScriptedRun(predictor, outcomes=[[1, 1], [1, 0]], prompts=1000, groups=8)
    >>> batch, _ = [run.step() for _ in range(8)][-1]
    >>> set((batch.prompt_id % 2).tolist())
    {1}
    """
    require(
        candidates >= 1 and features >= 1 and memory >= 1,
        "control.predict_mixed: candidates, features and memory must each be at least 1.",
    )
    require_shares("control.predict_mixed", explore=explore)

    def most_probed(spec: Spec) -> int:
        return min(math.ceil(candidates * spec.launch), spec.num_prompts)

    def init(spec: Spec) -> PredictorState:
        return PredictorState(
            model=Regression.empty(features, 1),
            probed_id=jnp.full(most_probed(spec), -1),
            probed=jnp.zeros((most_probed(spec), features)),
            row_id=jnp.full(spec.rows, -1),
            rows=jnp.zeros((spec.rows, features)),
            calibration=dict.fromkeys(_CALIBRATION, Mean.of(0, where=False)),
        )

    def apply(state: PredictorState, pool: Pool, context: Context) -> tuple[PredictorState, Pool, Metrics]:
        offered = pool.candidates
        assert offered is not None
        rank = jnp.cumsum(offered.allowed) - 1
        is_read = offered.allowed & (
            rank < jnp.minimum(jnp.ceil(candidates * offered.limit), len(state.probed))
        )
        (places,) = jnp.nonzero(is_read, size=len(state.probed))
        ids, wanted = offered.prompt_id[places], jnp.arange(len(places)) < is_read.sum()
        hidden = context.embed(context.prompts, ids, wanted)
        probed = hidden @ jax.random.normal(jax.random.key(0), (hidden.shape[1], features))
        probed /= jnp.maximum(jnp.linalg.norm(probed, axis=1, keepdims=True), 1e-9) / math.sqrt(features)

        at_random = jax.random.bernoulli(context.key, explore / candidates, wanted.shape)
        chance = jnp.where(at_random, 2, state.model.predict(probed)[:, 0])
        priority = offered.priority + chance.at[rank].get(mode="clip")
        metrics = state.calibration | {"probed_tokens": context.prompts.lengths(ids).sum(where=wanted)}
        state = state.replace(probed_id=jnp.where(wanted, ids, -1), probed=probed)
        return state, pool.replace(candidates=offered.replace(allowed=is_read, priority=priority)), metrics

    def observe(state: PredictorState, pool: Pool, context: Context) -> PredictorState:
        # A probed prompt was not in the pool, so a row that has it was admitted in this round.
        matches = pool.prompt_id[:, None] == state.probed_id
        row_id = jnp.where(matches.any(axis=1), pool.prompt_id, state.row_id)
        rows = jnp.where(matches.any(axis=1)[:, None], state.probed[matches.argmax(axis=1)], state.rows)

        known = pool.closed & (row_id == pool.prompt_id) & (pool.judged.sum(axis=1) > 1)
        mixed = 1.0 - is_flat(pool.outcome, pool.judged)
        predicted, usual = jnp.clip(state.model.predict(rows)[:, 0], 0, 1), state.model.mean[-1]
        figures = predicted, mixed, (predicted - mixed) ** 2, (usual - mixed) ** 2
        return state.replace(
            model=state.model.fitted(rows, mixed[:, None], known, memory=memory, prior=_PRIOR),
            row_id=row_id,
            rows=rows,
            calibration={
                name: Mean.of(each, known) for name, each in zip(_CALIBRATION, figures, strict=True)
            },
        )

    return Transform(
        name="predict_mixed",
        phase="select",
        needs=lambda spec: Needs(candidates=math.ceil(candidates * spec.launch)),
        init=init,
        apply=apply,
        observe=observe,
    )
