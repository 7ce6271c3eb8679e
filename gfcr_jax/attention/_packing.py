"""The packed layout, and the mask that defines attention over it."""

import jax
import jax.numpy as jnp
from flax import struct


class Packing(struct.PyTreeNode):
    """The group, rollout and position of each of N packed tokens.

    A group's tokens are contiguous: its shared prompt, which may be empty, then its whole rollouts one after
    another. Padding comes last, and has a row of its own, a negative index and position 0.
    """

    row: jax.Array  # [N] the group
    member: jax.Array  # [N] the rollout within the group
    index: jax.Array  # [N] within the rollout; negative in the shared prompt
    positions: jax.Array  # [N] within prompt + rollout

    def visible(self, window: int | None) -> jax.Array:
        """[N, N] Whether a query sees a key: its group's prompt and its own rollout, up to itself."""
        distance = self.positions[:, None] - self.positions
        own = (self.member[:, None] == self.member) & (self.index[:, None] >= 0)
        visible = (self.row[:, None] == self.row) & ((self.index < 0) | own) & (distance >= 0)
        return visible if window is None else visible & (distance < window)


def pad_to_blocks(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, block: int
) -> tuple[jax.Array, jax.Array, jax.Array, Packing]:
    """Appends padding, in a row of its own, until `block` divides the number of tokens."""
    extra = -len(q) % block
    if not extra:  # JAX 0.11.2 crashes on the empty arrays, in a sharded step
        return q, k, v, packing

    def pad(array: jax.Array, fill: jax.Array | int = 0) -> jax.Array:
        return jnp.concatenate([array, jnp.full((extra, *array.shape[1:]), fill, array.dtype)])

    padded = Packing(
        row=pad(packing.row, packing.row.max() + 1),
        member=pad(packing.member),
        index=pad(packing.index, -1),
        positions=pad(packing.positions),
    )
    return pad(q), pad(k), pad(v), padded
