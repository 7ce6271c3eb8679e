"""Online ridge regression, with which a selector learns from one prompt about the others."""

import functools

import jax
import jax.numpy as jnp
from flax import struct

_SOLVER_STEPS = 12  # each fit starts from the last, so a few are enough
# On an accelerator the default precision would lose the small differences between prompts.
_dot = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Regression(struct.PyTreeNode):
    """A linear fit of k targets to d features, over examples whose weight decays as new ones come."""

    count: jax.Array  # [] the examples' total weight
    mean: jax.Array  # [d + k] of the features, and then of the targets
    scatter: jax.Array  # [d, d + k] sums of products of deviations from the mean
    weights: jax.Array  # [d, k]

    @classmethod
    def empty(cls, features: int, targets: int) -> "Regression":
        shapes = (), (features + targets,), (features, features + targets), (features, targets)
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    def predict(self, features: jax.Array) -> jax.Array:
        """[n, k] for `features[n, d]`. It is 0 before the first example."""
        size = len(self.weights)
        return self.mean[size:] + _dot(features - self.mean[:size], self.weights)

    def fitted(
        self, features: jax.Array, targets: jax.Array, where: jax.Array, *, memory: float, prior: float
    ) -> "Regression":
        """Takes in the examples that `where[n]` marks.

        Args:
            memory: The number of later examples after which one's weight has fallen to 1/e.
            prior: The ridge penalty on standardised features, in examples.
        """
        size, rows = len(self.weights), jnp.concatenate([features, targets], axis=1)
        decay = jnp.exp(-where.sum() / memory)
        kept, count = decay * self.count, decay * self.count + where.sum()
        shift = jnp.where(where[:, None], rows - self.mean, 0).sum(axis=0) / jnp.maximum(count, 1)
        mean = self.mean + shift
        deviations = jnp.where(where[:, None], rows - mean, 0)
        scatter = decay * self.scatter + kept * jnp.outer(shift[:size], shift)
        scatter += _dot(deviations[:, :size].T, deviations)

        # Conjugate gradients need no solver library, so this compiles for every platform.
        spread = jnp.sqrt(jnp.diag(scatter) + 1e-6 * (count + 1))[:, None]
        system = scatter[:, :size] / spread / spread.T + prior / jnp.maximum(count, 1) * jnp.eye(size)
        scaled, _ = jax.scipy.sparse.linalg.cg(
            lambda x: _dot(system, x),
            scatter[:, size:] / spread,
            self.weights * spread,
            maxiter=_SOLVER_STEPS,
        )
        return Regression(count, mean, scatter, scaled / spread)
