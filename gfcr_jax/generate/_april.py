"""APRIL: active partial rollouts."""

import math

import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require

_MOST_ROUNDS = 4  # that refilling cuts a step into; each one calls the rewards and the selectors


@recorded
def april(
    oversample: float = 2.0,
    *,
    refresh_kv: bool = False,
    max_age: int | None = None,
    refill: bool = True,
    round_size: float = 0.0,
) -> Transform:
    """Launches more groups than the batch needs, and stops decoding as soon as the batch is full.

    Unfinished and surplus groups stay in the pool, and the next step continues them. Each token keeps its
    behaviour log-prob and policy version, from which the learner corrects for staleness. When slots
    stand idle before the batch is full, new groups take the places of the finished ones.

        groups in flight = ceil(oversample x batch.groups)

    Paper: "APRIL: Active Partial Rollouts in Reinforcement Learning to Tame Long-tail Generation",
    https://arxiv.org/abs/2509.18521

    Args:
        oversample: Groups in flight, as a multiple of the batch.
        refresh_kv: Free the KV during the update, and rebuild it by prefill under the new weights.
            By default a paused rollout keeps its pages and resumes at no cost.
        max_age: Discard groups still unfinished after this many steps. There is no limit by default,
            because a limit biases training towards short rollouts.
        refill: Whether new groups may start in the middle of a step, which the paper's do not. It needs an
            `oversample` above 1.
        round_size: The fewest groups that finish before decoding pauses for the rest of the chain, as a
            multiple of the batch. Raise it if the chain drops or reopens most groups, since a step would
            otherwise take many short rounds.

    Prompt 0 fills the first batch after two tokens. Prompt 1 gets its third token from the next policy:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.generate.april(), outcomes=1, lengths=[[2, 2], [3, 3]], groups=1)
    >>> (first, _), (second, _) = run.step(), run.step()
    >>> by_prompt(first, first.length), by_prompt(second, second.length)
    ({0: [2, 2]}, {1: [3, 3]})
    >>> second.version[0, 0, :3].tolist()
    [0, 0, 1]
    """
    require(oversample >= 1, f"generate.april: oversample must be at least 1, not {oversample}.")
    require(max_age is None or max_age >= 0, f"generate.april: max_age must be 0 or more, not {max_age}.")
    require(
        0 <= round_size <= oversample,
        f"generate.april: round_size must be from 0 to oversample ({oversample}), not {round_size}.",
    )
    refills = refill and oversample > 1

    def needs(spec: Spec) -> Needs:
        launch = math.ceil(oversample * spec.batch_groups)
        waiting = spec.batch_groups - 1 if refills else 0  # finished groups, while the batch fills
        return Needs(launch=launch, rows=launch + waiting, carry_over=True, keep_kv=not refresh_kv)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        if max_age is not None:
            pool = pool.abandon(pool.running & (pool.age > max_age))
        groups = context.spec.batch_groups
        fewest, missing = math.ceil(round_size * groups), groups - pool.ready.sum()
        refill_at = max(math.ceil(groups / _MOST_ROUNDS), fewest) if refills else None
        return state, context.decode(pool, until_groups=jnp.maximum(missing, fewest), refill_at=refill_at), {}

    return Transform(name="april", phase="generate", needs=needs, apply=apply)
