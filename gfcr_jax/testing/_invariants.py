"""The invariants of docs/architecture.md that a transform can break, checked on one step's results."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gfcr_jax.core import GroupStatus, Origin, Spec, Status, is_written


def broken_invariants(
    spec: Spec, before: Any, after: Any, batch: Any, metrics: dict[str, float]
) -> list[str]:
    """What is wrong, given NumPy copies of the pool before and after a step, and of its batch."""
    checks = (*_ledger(spec, before, after, batch, metrics), *_batch(batch))
    return [problem for holds, problem in checks if not holds]


def _ledger(
    spec: Spec, before: Any, after: Any, batch: Any, metrics: dict[str, float]
) -> Iterator[tuple[Any, str]]:
    held_before, held = (
        pool.prompt_id[(pool.group_status != GroupStatus.EMPTY) & ~spec.is_probe].tolist()
        for pool in (before, after)
    )
    dropped = sum(count for name, count in metrics.items() if name.startswith("groups/dropped/"))
    accounted = (
        metrics["prompts/skipped"] + metrics["groups/trained"] + dropped + len(held) - len(held_before)
    )
    yield (
        metrics["prompts/drawn"] == accounted,
        f"{metrics['prompts/drawn']} prompts were drawn, but {accounted} were skipped, trained, dropped or "
        "kept in flight. Discard groups with pool.drop or pool.abandon, and start them with pool.recall.",
    )
    accounted = _sampled(batch) + metrics["tokens/dropped"] + _sampled(after) - _sampled(before)
    yield (
        metrics["tokens/generated"] == accounted,
        f"{metrics['tokens/generated']} tokens were generated, but {accounted} were trained, dropped or "
        "kept in flight. To leave a rollout out of the loss, set its weight to 0 and keep its length.",
    )
    present = held + batch.prompt_id[batch.ready].tolist()
    yield len(set(present)) == len(present), "A prompt has two groups at once."


def _batch(batch: Any) -> Iterator[tuple[Any, str]]:
    members, tokens = batch.status != Status.EMPTY, _tokens(batch)
    written, replayed = tokens & is_written(batch.origin) & members[..., None], batch.reuses > 0
    has_forks = (batch.parent[:, None, :] == np.arange(members.shape[1])[:, None]).any(axis=-1)
    yield not batch.unfinished.any(), "The batch holds a rollout that is still running."
    yield (
        not (batch.valid | (batch.weight != 0))[~members].any(),
        "An empty place is valid or has a weight. Mask the edit with pool.status != Status.EMPTY.",
    )
    for name in ("reward", "weight", "advantage", "behaviour_logprobs"):
        yield np.isfinite(getattr(batch, name)).all(), f"The batch's {name} holds NaN or infinity."
    yield (
        not batch.advantage[~(tokens & (batch.valid | has_forks)[..., None])].any(),
        "Padding or an invalid rollout has an advantage. pool.add_advantage masks them.",
    )
    yield (batch.length <= batch.budget)[batch.fresh].all(), "A fresh rollout is longer than its budget."
    yield (batch.behaviour_logprobs[written] <= 0).all(), "A trained token has a behaviour log-prob above 0."
    yield (
        not (written & (batch.origin == Origin.SAMPLED))[replayed].any(),
        "A replayed rollout has tokens that count as sampled. Give them Origin.REPLAYED.",
    )
    yield (
        all(len(set(ids[kept])) == kept.sum() for ids, kept in zip(batch.id, members, strict=True)),
        "A group holds one rollout twice.",
    )


# In NumPy, because each of the pool's own JAX operations would be compiled.
def _tokens(pool: Any) -> np.ndarray:
    return np.arange(pool.tokens.shape[-1]) < pool.length[..., None]


def _sampled(pool: Any) -> int:
    return int((_tokens(pool) & (pool.origin == Origin.SAMPLED)).sum())
