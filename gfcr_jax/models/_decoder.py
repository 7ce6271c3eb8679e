"""The decoder-only transformer."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from gfcr_jax.data import FIRST_IMAGE_TOKEN
from gfcr_jax.errors import UserError, require
from gfcr_jax.models._blocks.delta_rule import DeltaInputs, packed_delta_rule
from gfcr_jax.models._blocks.experts import CHOSEN, Spread
from gfcr_jax.models._blocks.fused import FusedLayer, weights_on_the_left
from gfcr_jax.models._blocks.layer import Layer
from gfcr_jax.models._blocks.parts import RMSNorm, attention, embed, random_matrix
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._rope import Rope, rope_table
from gfcr_jax.vision import Tower, tower_shapes

Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]
"""`attend(layer_index, q[N, H, Dh], k[N, Hkv, Dh], v[N, Hkv, Dh]) -> [N, H, Dh]`; see `Decoder.hidden`."""

Recur = Callable[[int, DeltaInputs], jax.Array]
"""Does for a Gated DeltaNet's layer what `Attend` does for attention."""

_LEAST_WIDTH_TO_FUSE = 256
_FEW_TOKENS = 64  # for more, transposing the logits costs more than the weights on the left save


class PassInputs(struct.PyTreeNode):
    """A flat axis of N inputs."""

    ids: jax.Array  # [N]
    positions: jax.Array  # [N] in each token's own sequence; or [N, 3] for RoPE along three axes
    features: jax.Array | None = None  # [N, width] from the vision tower, for the ids of images
    experts: jax.Array | None = None  # [N, layers, k] to use in place of the router's choice; or -1

    @property
    def text_ids(self) -> jax.Array:
        return self.ids if self.features is None else jnp.where(self.ids >= FIRST_IMAGE_TOKEN, 0, self.ids)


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
        self.layers = nnx.List([Layer(config, rngs, index) for index in range(config.num_layers)])
        self.final_norm = RMSNorm(config.hidden_size, config, gain=1 / config.logits_scaling)
        self.lm_head = None if config.tie_embeddings else random_matrix(rngs, shape, std)  # [V, hidden]
        self.tower = None if config.tower is None else _random_tower(config, rngs)

    def __call__(self, tokens: jax.Array | np.ndarray | Sequence[Sequence[int]]) -> jax.Array:
        """Maps `tokens[B, T]` to float32 `logits[B, T, V]`. Rows start at position 0, so pad on the right."""
        ids = _checked_tokens(tokens, self.config.vocab_size)
        batch, length = ids.shape
        scaling = self.config.rope_scaling
        require(
            not (scaling and scaling.short_factor) or length <= self.config.max_positions,
            f"With longrope, a row may have at most {self.config.max_positions} tokens, not {length}.",
        )
        positions = jnp.arange(length)
        distance = positions[:, None] - positions  # [query, key]
        masks = {size: (distance >= 0) & (distance < (size or length)) for size in set(self.config.windows)}

        def attend(index: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            rows = (x.reshape(batch, length, *x.shape[1:]) for x in (q, k, v))
            return _attention_by_row(*rows, masks[self.config.windows[index]]).reshape(q.shape)

        def recur(index: int, inputs: DeltaInputs) -> jax.Array:
            return _delta_rule_by_row(inputs, jnp.arange(ids.size) // length, jnp.full(ids.size, -1))

        hidden, _ = self.run(PassInputs(ids.reshape(-1), jnp.tile(positions, batch)), attend, recur)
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
        require(
            self.config.delta is None,
            "This model has Gated DeltaNet layers, which `attend` cannot serve. Call the model itself.",
        )
        return self.run(PassInputs(tokens, positions), attend, remat=remat)[0]

    def run(
        self,
        inputs: PassInputs,
        attend: Attend,
        recur: Recur | None = None,
        *,
        remat: bool = False,
        spread: Spread = Spread(),  # noqa: B008 (a tuple)
    ) -> tuple[jax.Array, jax.Array | None]:
        """`hidden` for every family. Also returns the `[N, layers, k]` experts that were used, if any."""
        config, choices = self.config, []
        x, ropes = layer_inputs(config, embed(self.embedding[...], inputs.text_ids), inputs)

        def run_layer(index: int, layer: Layer, x: jax.Array, rope: tuple[jax.Array, jax.Array]) -> tuple:
            exchanged, gate = layer.before_mixing(x, rope)
            mixed = recur(index, exchanged) if recur and layer.is_recurrent else attend(index, *exchanged)
            given = None if inputs.experts is None else inputs.experts[:, index]
            return layer.after_mixing(x, mixed, gate, given, spread)

        kept = jax.checkpoint_policies.save_only_these_names(CHOSEN)
        for index, layer in enumerate(self.layers):
            run = functools.partial(run_layer, index)
            x, chosen = (jax.checkpoint(run, policy=kept) if remat else run)(
                layer, x, ropes[config.rope(index)]
            )
            x = with_depth_features(x, inputs, index)
            choices.append(chosen)
        return self.final_norm(x), jnp.stack(choices, axis=1) if config.num_experts else None

    def head(self) -> jax.Array:
        """The output matrix [V, hidden], which is the embedding when tied: `logits = hidden @ head.T`."""
        return (self.embedding if self.lm_head is None else self.lm_head)[...]

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Maps `hidden[N, hidden]` to float32 `logits[N, V]`."""
        return jnp.einsum("nd,vd->nv", hidden, self.head(), preferred_element_type=jnp.float32)


def layer_inputs(
    config: DecoderConfig, embedded: jax.Array, inputs: PassInputs
) -> tuple[jax.Array, dict[Rope, tuple[jax.Array, jax.Array]]]:
    """The first layer's input, and a table for each of the layers' kinds of RoPE."""
    scale = config.hidden_size**0.5 if config.family.scaled_embedding else config.embedding_multiplier
    x = embedded if scale == 1 else embedded * scale
    if inputs.features is not None:
        x = jnp.where((inputs.ids >= FIRST_IMAGE_TOKEN)[:, None], inputs.features[:, : config.hidden_size], x)
    kinds = dict.fromkeys(map(config.rope, range(config.num_layers)))
    return x, {rope: rope_table(inputs.positions, rope) for rope in kinds}


def with_depth_features(x: jax.Array, inputs: PassInputs, layer: int | jax.Array) -> jax.Array:
    """Some towers add further features to the outputs of the first layers. Those of text are zero."""
    if inputs.features is None or inputs.features.shape == x.shape:
        return x
    by_layer = inputs.features.reshape(len(x), -1, x.shape[1])[:, 1:]
    if isinstance(layer, int):
        return x + by_layer[:, layer] if layer < by_layer.shape[1] else x
    return x + by_layer.at[:, layer].get(mode="fill", fill_value=0)


class _CpuDecoder(Decoder):
    def __init__(self, model: Decoder):
        self.config = model.config
        self.embedding = model.embedding
        self.layers = nnx.List([FusedLayer(layer) for layer in model.layers])
        self.final_norm = model.final_norm
        self.lm_head = model.lm_head
        self.tower = model.tower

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
_delta_rule_by_row = jax.jit(packed_delta_rule)


def _random_tower(config: DecoderConfig, rngs: nnx.Rngs) -> Tower:
    assert config.tower is not None
    shapes, std = tower_shapes(config.tower), config.tower.hidden_size**-0.5
    return Tower(config.tower, lambda name: random_matrix(rngs, shapes[name], std)[...])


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
