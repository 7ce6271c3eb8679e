"""The packed mask for cuDNN's flash attention.

JAX's public call has no segments, so cuDNN gets the whole mask, as one bias that all heads share.
"""

from typing import Literal

import jax

from gfcr_jax.attention._packing import Packing, pad_to_blocks
from gfcr_jax.errors import UserError


def cudnn_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    packing: Packing,
    window: int | None,
    *,
    backend: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """The `backend` "xla" makes the same call without cuDNN, which needs no GPU."""
    tokens = len(q)
    # With a bias, the backward pass refuses an odd length. This also aligns the bias's rows in memory.
    q, k, v, packing = pad_to_blocks(q, k, v, packing, 16)
    try:
        # The mask is causal already. Saying so lets cuDNN skip the tiles above the diagonal.
        mixed = jax.nn.dot_product_attention(
            q, k, v, mask=packing.visible(window), scale=1.0, is_causal=True, implementation=backend
        )
    except RuntimeError as error:
        raise UserError(f'Attention "cudnn" cannot run here: {error} Use "blockwise".') from error
    return mixed[:tokens]
