"""Several sources in one run: their shares of the data order, and their metrics."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Mix:
    """The sources' prompts lie end to end, in this order."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    draws: tuple[int, ...]
    """Each source's places in an epoch. Without weights, they are the sizes."""

    @classmethod
    def of(cls, sizes: Mapping[str, int], weights: Mapping[str, float] | None = None) -> "Mix":
        counts = np.array(list(sizes.values()))
        draws = counts if weights is None else _apportion(counts.sum(), [weights[name] for name in sizes])
        return cls(tuple(sizes), tuple(counts.tolist()), tuple(draws.tolist()))

    def source(self, prompt_id: jax.Array) -> jax.Array:
        """The index of each prompt's source. A task that the run proposed has the one past the last."""
        return jnp.searchsorted(np.cumsum(self.sizes), prompt_id, side="right", method="compare_all")


def checked_weights(weights: Any, names: list[str], is_ordered: bool) -> dict[str, float] | None:
    """`data.weights` by the sources' names. Only sources that `is_ordered`, as a list is, may take a list."""
    if weights is None:
        return None
    example = dict.fromkeys(names, 1)
    require(
        len(names) > 1,
        "data.weights is set, but data.train is one source. Give it a list of files or a dict of sources.",
    )
    if is_ordered and isinstance(weights, list | tuple) and len(weights) == len(names):
        weights = dict(zip(names, weights, strict=True))
    require(
        hasattr(weights, "items") and sorted(map(str, weights)) == sorted(names),
        f"data.weights must have a number for each source of data.train and no other, as in {example}.",
    )
    weights = {str(name): weight for name, weight in weights.items()}
    require(
        all(isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in weights.values())
        and any(weights.values()),
        f"data.weights is {weights}, but each must be a number from 0 up, and one must be above 0.",
    )
    return weights


def _apportion(total: int, weights: list[float]) -> np.ndarray:
    """Whole numbers in the weights' proportions that add up to `total`. Only a weight of 0 gets none."""
    exact = total * np.array(weights, float) / sum(weights)
    counts = np.maximum(np.floor(exact), exact > 0).astype(int)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(counts)] -= 1
    return counts
