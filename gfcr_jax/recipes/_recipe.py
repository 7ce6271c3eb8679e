"""A method as a whole: its rollout chain and its objective."""

import dataclasses
import functools

from gfcr_jax import objectives
from gfcr_jax.core import Transform, insert


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A rollout chain and how to learn from it. `config.objective` and `learner.minibatches` override it."""

    chain: Transform
    objective: objectives.Objective = dataclasses.field(default_factory=objectives.grpo)
    minibatches: int = 1
    """Optimiser updates for each batch."""

    def add(self, *transforms: Transform) -> "Recipe":
        """Returns this recipe with each transform, or chain, inserted at its phase ("score" if it has none).

        >>> import gfcr_jax as gfcr
        >>> gfcr.recipes.grpo(gfcr.default_config()).add(gfcr.filter.mask_truncated()).chain.name
        'sync+rewards+mask_truncated+group_advantage'
        """
        return dataclasses.replace(self, chain=functools.reduce(insert, transforms, self.chain))
