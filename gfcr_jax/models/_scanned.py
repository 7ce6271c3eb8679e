"""A decoder whose layers run in one loop, so that what is compiled does not grow with its depth."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct

from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._decoder import Decoder, layer_inputs
from gfcr_jax.models._layers import KEPT, RMSNorm
from gfcr_jax.models._sharding import Layout

Weights = dict[str, Any]

Layers = Weights | list[Weights]
"""Weights stacked along a first axis, or a list by layer where a stack would be a needless copy."""

Sums = dict[str, Any]
"""Float32 sums of the gradients of the weights that learn, under those weights' names.

"layers" has a leading axis for the layer. The others have one for the shard of the tokens, so that each
device adds to its own and nothing is sent until the end.

JAX would give each microbatch a gradient of its own, as large as the model. Instead the sums pass through the
forward pass untouched. Given as their own cotangent, they come back with the microbatch's gradient added.
"""


class ScannedDecoder(struct.PyTreeNode):
    """A `Decoder` as the learner runs it. Make it once for many microbatches."""

    ends: Weights  # "embedding", and "lm_head" unless it is tied
    final_norm: RMSNorm
    learning: Layers
    frozen: Layers
    layer: nnx.GraphDef = struct.field(pytree_node=False)
    config: DecoderConfig = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, model: Decoder, layout: Layout, *, gather: bool, learns: type[nnx.Param] | None = None
    ) -> "ScannedDecoder":
        """`gather` keeps every layer whole on each device. Otherwise each is gathered as it runs."""

        def placed(weights: Any, *leading: None, whole: bool = gather) -> Any:
            # Pinned as they are stored, or XLA would gather the float32 weights and cast them afterwards.
            stored = layout.constrain_weights(weights, *leading)
            return layout.constrain_weights(stored, *leading, compute=True) if whole else stored

        learning, others = (
            [nnx.to_pure_dict(nnx.filter_state(nnx.state(layer), kind)) for layer in model.layers]
            for kind in (learns, nnx.Not(learns))
        )
        # Weights that learn are copied anyway, if they are cast or gathered.
        is_copy = model.head().dtype != jnp.float32 or layout.ways("embed") > 1
        ends = {"embedding": model.embedding, "lm_head": model.lm_head}
        return cls(
            ends=placed({name: end[...] for name, end in ends.items() if end is not None}, whole=True),
            final_norm=model.final_norm,
            learning=placed(_stacked(learning), None) if is_copy else placed(learning),
            frozen=placed(others),
            layer=nnx.graphdef(model.layers[0]),
            config=model.config,
            layout=layout,
        )

    @property
    def head_name(self) -> str:
        return "lm_head" if "lm_head" in self.ends else "embedding"

    def head(self) -> jax.Array:
        return self.ends[self.head_name]

    def no_sums(self, params: Weights) -> Sums:
        """Zeros, for the weights that learn."""
        shards = self.layout.ways("tokens")
        sums = jax.tree.map(
            lambda weight: jnp.zeros((shards, *weight.shape), jnp.float32), _outside_layers(params)
        )
        layers = jax.tree.map(
            lambda weight: jnp.zeros((self.config.num_layers, *weight.shape), jnp.float32),
            params["layers"][0],
        )
        return self.place(sums | {"layers": layers})

    def place(self, sums: Sums) -> Sums:
        layers = self.layout.constrain_weights(sums["layers"], None)
        return self.layout.constrain_weights(_outside_layers(sums), "tokens", compute=True) | {
            "layers": layers
        }

    def gradients(self, sums: Sums) -> Weights:
        """The sums over all shards. "layers" is still stacked; see `unstacked`."""
        totals = jax.tree.map(lambda by_shard: by_shard.sum(axis=0), _outside_layers(sums))
        return self.layout.constrain_weights(totals) | {"layers": sums["layers"]}

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Callable[[int | None, jax.Array, jax.Array, jax.Array], jax.Array],
        sums: Sums,
        *,
        remat: bool = False,
    ) -> tuple[jax.Array, Sums]:
        """As `Decoder.hidden`, but `attend` is pure, and gets the layer's window in place of its index.

        The backward pass keeps only the results of matmuls and attention. With `remat` it keeps only each
        layer's input. `sums` may be empty.
        """
        config, layout, sums = self.config, self.layout, dict(sums)
        windows = list(dict.fromkeys(config.windows))
        kinds = jnp.array([windows.index(window) for window in config.windows])
        by_shard = layout.constrain(tokens.reshape(layout.ways("tokens"), -1), "tokens")

        rows = self.ends["embedding"][by_shard]
        if "embedding" in sums:
            rows, sums["embedding"] = _summing(_add_rows, rows, sums["embedding"], by_shard)
        x, ropes = layer_inputs(config, rows.reshape(len(tokens), -1), positions)
        ropes = _stacked([ropes[window] for window in windows])

        def run_layer(carry: tuple[jax.Array, Weights], index: jax.Array) -> tuple[tuple, None]:
            x, layer_sums = layout.constrain(carry[0], "tokens"), carry[1]
            learning, others = layout.constrain_weights(
                (_layer(self.learning, index), _layer(self.frozen, index)), compute=True
            )
            if layer_sums:
                add = functools.partial(_add_layer, layout)
                learning, layer_sums = _summing(add, learning, layer_sums, index)
            layer, kind = nnx.merge(self.layer, learning, others), kinds[index] if len(windows) > 1 else 0
            qkv = layer.before_attention(x, jax.tree.map(lambda tables: tables[kind], ropes))
            attended = jax.lax.switch(kind, [functools.partial(attend, window) for window in windows], *qkv)
            return (layout.constrain(layer.after_attention(x, attended), "tokens"), layer_sums), None

        kept = None if remat else jax.checkpoint_policies.save_only_these_names(KEPT)
        (x, layer_sums), _ = jax.lax.scan(
            jax.checkpoint(run_layer, prevent_cse=False, policy=kept),
            (x, sums.get("layers", {})),
            jnp.arange(config.num_layers),
        )
        norms = jax.tree.map(lambda scale: jnp.tile(scale, (len(by_shard), 1)), self.final_norm)
        if "final_norm" in sums:
            graph, scales = nnx.split(norms)
            scales, sums["final_norm"] = _summing(_add, nnx.to_pure_dict(scales), sums["final_norm"], None)
            norms = nnx.merge(graph, scales)
        hidden = jax.vmap(RMSNorm.__call__)(norms, x.reshape(*by_shard.shape, -1)).reshape(x.shape)
        return hidden, sums | {"layers": layer_sums} if sums else sums


def unstacked(gradients: Weights) -> Weights:
    """In the weights' own shapes, which an optimiser needs if it works on matrices or goes by names."""
    layers = gradients["layers"]
    indices = range(len(jax.tree.leaves(layers)[0]))
    return gradients | {"layers": {i: jax.tree.map(operator.itemgetter(i), layers) for i in indices}}


def _outside_layers(weights: Weights) -> Weights:
    return {name: each for name, each in weights.items() if name != "layers"}


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *each: jnp.stack(each), *trees)


def _layer(layers: Any, index: jax.Array) -> Any:
    if isinstance(layers, list):
        return layers[0] and jax.lax.switch(index, [lambda each=each: each for each in layers])
    take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: take(stack, index), layers)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summing(add: Callable[..., jax.Array], values: Any, sums: Any, index: Any) -> tuple[Any, Any]:
    """Changes nothing. The backward pass does `add(sums, gradient of values, index)`."""
    return values, sums


_summing.defvjp(
    lambda add, values, sums, index: ((values, sums), index),
    lambda add, index, cotangents: (None, add(cotangents[1], cotangents[0], index), None),
)


def _add(sums: Weights, gradients: Weights, index: None) -> Weights:
    return jax.tree.map(jnp.add, sums, gradients)


def _add_rows(sums: jax.Array, gradients: jax.Array, tokens: jax.Array) -> jax.Array:
    return jax.vmap(lambda table, rows, ids: table.at[ids].add(rows))(
        sums, gradients.astype(sums.dtype), tokens
    )


def _add_layer(layout: Layout, sums: Weights, gradients: Weights, index: jax.Array) -> Weights:
    def add(stack: jax.Array, gradient: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(stack, _layer(stack, index) + gradient, index, 0)

    return layout.constrain_weights(jax.tree.map(add, sums, layout.constrain_weights(gradients)), None)
