"""Routing replay (R3, https://arxiv.org/abs/2510.11370): the experts that the sampler used for each token.

A top-k is discontinuous, so rounding alone would make the learner choose other experts than the sampler did.

Each record carries a hash of the tokens up to its own, and counts only for those very tokens. So
transforms may cut, copy or replace rollouts and know nothing of this. A token with no record, such as one
from a replay store, is routed afresh.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import Pool, Spec
from gfcr_jax.models import DecoderConfig

_EXPERTS, _HASHES = "routing/experts", "routing/hashes"


class Routing(struct.PyTreeNode):
    """Two of the pool's columns, by position in prompt and response. One member holds a shared prompt's."""

    experts: jax.Array  # [R, G, L, layers x k]
    hashes: jax.Array  # [R, G, L] see `prefix_hashes`; 0 for no record

    @staticmethod
    def columns(config: DecoderConfig, spec: Spec) -> dict[str, jax.Array]:
        """Their values for a blank row."""
        shape = spec.members, spec.max_prompt_tokens + spec.max_new_tokens
        dtype = np.min_scalar_type(config.num_experts - 1)
        return {
            _EXPERTS: jnp.zeros((*shape, config.num_layers * config.active_experts), dtype),
            _HASHES: jnp.zeros(shape, jnp.uint32),
        }

    @classmethod
    def of(cls, pool: Pool) -> "Routing | None":
        return cls(pool.columns[_EXPERTS], pool.columns[_HASHES]) if _HASHES in pool.columns else None

    def into(self, pool: Pool) -> Pool:
        return pool.replace(columns=pool.columns | {_EXPERTS: self.experts, _HASHES: self.hashes})

    def look_up(self, row: jax.Array, member: jax.Array, position: jax.Array, wanted: jax.Array) -> jax.Array:
        """[N, layers x k] The member's own record, or else that of a sibling with the same tokens, or -1."""
        matches = self.hashes[row, :, position] == wanted[:, None]
        source = jnp.where(matches[jnp.arange(len(row)), member], member, matches.argmax(axis=1))
        return jnp.where(
            matches.any(axis=1)[:, None], self.experts[row, source, position].astype(jnp.int32), -1
        )

    def record(self, sequence: jax.Array, position: jax.Array, hashes: jax.Array, experts: Any) -> "Routing":
        """Notes `experts[N, layers x k]`, except where `sequence[N]` is -1. `hashes` is `[R x G, L]`."""
        row, member = jnp.divmod(sequence, self.hashes.shape[1])
        place = jnp.where(sequence >= 0, row, len(self.hashes)), member, position
        return Routing(
            self.experts.at[place].set(experts.astype(self.experts.dtype), mode="drop"),
            self.hashes.at[place].set(hashes[sequence, position], mode="drop"),
        )


def prefix_hashes(tokens: jax.Array) -> jax.Array:
    """[..., L] For each position, a hash of the tokens up to it. None is 0."""
    mixed = tokens.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + jnp.arange(
        tokens.shape[-1], dtype=jnp.uint32
    )
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(factor)
    return jnp.cumsum(mixed ^ (mixed >> 16), axis=-1) | 1
