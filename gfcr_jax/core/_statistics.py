"""Masked statistics: over the members of each group, and for metrics."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike


def group_mean(values: jax.Array, where: jax.Array) -> jax.Array:
    """The mean of the marked members; 0 where there are none."""
    return jnp.where(where, values, 0).sum(-1) / jnp.maximum(where.sum(-1), 1)


def group_std(values: jax.Array, where: jax.Array, ddof: int = 1) -> jax.Array:
    """The standard deviation of the marked members; 0 where there are fewer than two."""
    deviations = jnp.where(where, values - group_mean(values, where)[..., None], 0)
    return jnp.sqrt(jnp.square(deviations).sum(-1) / jnp.maximum(where.sum(-1) - ddof, 1))


def is_flat(values: jax.Array, where: jax.Array) -> jax.Array:
    """Whether no two marked members differ.

    This compares the extremes, because the float32 standard deviation of equal values is often not 0.
    """
    return jnp.where(where, values, -jnp.inf).max(-1) <= jnp.where(where, values, jnp.inf).min(-1)


def standardise(values: jax.Array, where: jax.Array, *, ddof: int = 1, epsilon: float = 1e-6) -> jax.Array:
    """[R, G] (value - mean) / (deviation + epsilon). It is exactly 0 in flat groups and where not marked."""
    scaled = (values - group_mean(values, where)[..., None]) / (
        group_std(values, where, ddof)[..., None] + epsilon
    )
    return jnp.where(where & ~is_flat(values, where)[..., None], scaled, 0)


def lead_of_best(values: jax.Array, where: jax.Array) -> jax.Array:
    """[R] (best - mean) / (best - worst) of the marked members, and 0 in a flat group.

    >>> lead_of_best(jnp.array([[0.0, 1, 0, 0], [1, 1, 1, 1]]), jnp.ones((2, 4), bool)).tolist()
    [0.75, 0.0]
    """
    best = values.max(axis=-1, where=where, initial=-jnp.inf)
    worst = values.min(axis=-1, where=where, initial=jnp.inf)
    return jnp.where(best > worst, (best - group_mean(values, where)) / (best - worst), 0)


def top_members(values: jax.Array, where: jax.Array, count: ArrayLike) -> jax.Array:
    """[R, G] Marks the `count` (a number, or `[R]`) largest of the marked members. Ties go to the earlier."""
    order = jnp.lexsort((-values.astype(jnp.float32), ~where), axis=-1)
    return where & (jnp.argsort(order, axis=-1) < jnp.asarray(count)[..., None])


def pushed(recent: jax.Array, values: jax.Array, where: jax.Array) -> jax.Array:
    """`recent[n]` with the marked `values[R]` put at its front. The oldest fall off its end.

    >>> pushed(jnp.array([1, 2, 3]), jnp.array([7, 8]), jnp.array([False, True])).tolist()
    [8, 1, 2]
    """
    (newest_first,) = jnp.nonzero(jnp.append(where, jnp.ones(len(recent), bool)), size=len(recent))
    return jnp.append(values, recent)[newest_first]


class Mean(struct.PyTreeNode):
    """An average that stays exact when rounds of different sizes are added up.

    >>> float(Mean.of(jnp.array([1.0, 2.0, 9.0]), where=jnp.array([True, True, False])).value)
    1.5
    """

    total: jax.Array  # []
    count: jax.Array  # []

    @classmethod
    def of(cls, values: ArrayLike, where: ArrayLike = True) -> "Mean":
        """The mean of `values` over the entries that `where` marks."""
        values, where = jnp.broadcast_arrays(jnp.asarray(values, jnp.float32), where)
        return cls(total=jnp.sum(values, where=where), count=jnp.sum(where, dtype=jnp.float32))

    @property
    def value(self) -> jax.Array:
        """NaN for the mean of nothing, which the log leaves out."""
        return self.total / self.count


Metrics = dict[str, Any]
"""Scalars and `Mean`s, by name. Scalars add up over a step's rounds, and a `Mean` averages over them."""
