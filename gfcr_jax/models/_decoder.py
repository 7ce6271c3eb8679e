"""The decoder-only transformer."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfcr_jax.errors import UserError
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._layers import (
    FusedLayer,
    Layer,
    RMSNorm,
    attention,
    embed,
    random_matrix,
    weights_on_the_left,
)
from gfcr_jax.models._rope import rope_table

Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]
"""`attend(layer_index, q[N, H, Dh], k[N, Hkv, Dh], v[N, Hkv, Dh]) -> [N, H, Dh]`; see `Decoder.hidden`."""

_LEAST_WIDTH_TO_FUSE = 256
_FEW_TOKENS = 64  # for more, transposing the logits costs more than the weights on the left save


class Decoder(nnx.Module):
    """A causal language model. It holds only parameters, and computes in their dtype.

    `Decoder(config)` has random float32 weights, from seed 0 unless `rngs` is given; `load` gives
    pretrained ones.
    """

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs | None = None):
        rngs = nnx.Rngs(0) if rngs is None else rngs
        shape, std = (config.vocab_size, config.hidden_size), config.hidden_size**-0.5
        self.config = config
        self.embedding = random_matrix(rngs, shape, std)  # [V, hidden]
        # A list, because a loop over layers would copy their weights for each token that it decodes.
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.num_layers)])
        self.final_norm = RMSNorm(config.hidden_size, config)
        self.lm_head = None if config.tie_embeddings else random_matrix(rngs, shape, std)  # [V, hidden]

    def __call__(self, tokens: jax.Array | np.ndarray | Sequence[Sequence[int]]) -> jax.Array:
        """Maps `tokens[B, T]` to float32 `logits[B, T, V]`. Rows start at position 0, so pad on the right."""
        ids = _checked_tokens(tokens, self.config.vocab_size)
        batch, length = ids.shape
        positions = jnp.arange(length)
        distance = positions[:, None] - positions  # [query, key]
        masks = {size: (distance >= 0) & (distance < (size or length)) for size in set(self.config.windows)}

        def attend(index: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            rows = (x.reshape(batch, length, *x.shape[1:]) for x in (q, k, v))
            return _attention_by_row(*rows, masks[self.config.windows[index]]).reshape(q.shape)

        hidden = self.hidden(ids.reshape(-1), jnp.tile(positions, batch), attend)
        return self.logits(hidden).reshape(batch, length, -1)

    def hidden(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, *, remat: bool = False
    ) -> jax.Array:
        """The states [N, hidden] after the final norm, for a flat axis of tokens.

        Tokens interact only in `attend`, so the caller decides their layout: packed sequences, or one new
        token for each slot of a KV cache.

        Args:
            tokens: [N] ids.
            positions: [N], each token's position in its own sequence.
            attend: called once a layer, in order. Queries and keys arrive normalised and rotated, and
                queries scaled. It must apply the causal mask and `config.windows[layer_index]`.
            remat: recompute each layer in the backward pass instead of keeping its activations.
                `attend` must then be pure; otherwise it may have side effects, such as collecting a cache.
        """
        x, ropes = layer_inputs(self.config, embed(self.embedding[...], tokens), positions)

        def run_layer(index: int, layer: Layer, x: jax.Array, rope: tuple[jax.Array, jax.Array]) -> jax.Array:
            return layer.after_attention(x, attend(index, *layer.before_attention(x, rope)))

        for index, (layer, window) in enumerate(zip(self.layers, self.config.windows, strict=True)):
            run = functools.partial(run_layer, index)
            x = (jax.checkpoint(run) if remat else run)(layer, x, ropes[window])
        return self.final_norm(x)

    def head(self) -> jax.Array:
        """The output matrix [V, hidden], which is the embedding when tied: `logits = hidden @ head.T`."""
        return (self.embedding if self.lm_head is None else self.lm_head)[...]

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Maps `hidden[N, hidden]` to float32 `logits[N, V]`."""
        return jnp.einsum("nd,vd->nv", hidden, self.head(), preferred_element_type=jnp.float32)


def layer_inputs(
    config: DecoderConfig, embedded: jax.Array, positions: jax.Array
) -> tuple[jax.Array, dict[int | None, tuple[jax.Array, jax.Array]]]:
    """The first layer's input, and the rotary table for each of the layers' windows."""
    table = functools.partial(rope_table, positions, config.head_size)
    global_rope = table(config.rope_theta, config.rope_scaling)
    local_rope = global_rope if config.local_rope_theta is None else table(config.local_rope_theta, None)
    x = embedded * config.hidden_size**0.5 if config.family.scaled_embedding else embedded
    return x, {window: local_rope if window else global_rope for window in config.windows}


class _CpuDecoder(Decoder):
    def __init__(self, model: Decoder):
        self.config = model.config
        self.embedding = model.embedding
        self.layers = nnx.List([FusedLayer(layer) for layer in model.layers])
        self.final_norm = model.final_norm
        self.lm_head = model.lm_head

    def logits(self, hidden: jax.Array) -> jax.Array:
        if len(hidden) > _FEW_TOKENS:
            return super().logits(hidden)
        return weights_on_the_left(hidden, self.head())


def for_cpu_decoding(model: Decoder) -> Decoder:
    """A model with the same outputs, up to rounding, that is faster on a CPU for passes of a few tokens.

    It holds a float32 copy of the layers' weights, so make it once for many passes. It cannot be trained or
    saved. A model that is too small to gain is returned as it is.
    """
    if model.config.hidden_size < _LEAST_WIDTH_TO_FUSE or isinstance(model, _CpuDecoder):
        return model
    return _CpuDecoder(model)


_attention_by_row = jax.jit(jax.vmap(attention, in_axes=(0, 0, 0, None)))


def _checked_tokens(tokens: jax.Array | np.ndarray | Sequence[Sequence[int]], vocab_size: int) -> jax.Array:
    try:
        ids = jnp.asarray(tokens)
    except (TypeError, ValueError) as error:
        raise UserError("tokens must be rows of integer ids, padded on the right to one length.") from error
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(f"tokens must be integer ids of shape [batch, length], not {ids.dtype}{ids.shape}.")
    # JAX would clamp a bad id and return plausible logits.
    if not isinstance(ids, jax.core.Tracer):
        values = np.asarray(ids)
        outside = values[(values < 0) | (values >= vocab_size)]
        if outside.size:
            raise UserError(
                f"Token id {outside[0]} is outside the model's vocabulary of {vocab_size}. "
                "Use the model's own tokenizer."
            )
    return ids
