"""A decoder whose layers run in one loop, so that what is compiled does not grow with its depth."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct

from gfcr_jax.models._blocks.delta_rule import DeltaInputs
from gfcr_jax.models._blocks.experts import CHOSEN, Spread
from gfcr_jax.models._blocks.parts import KEPT, RMSNorm
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._decoder import Decoder, PassInputs, layer_inputs, with_depth_features
from gfcr_jax.models._sharding import Layout
from gfcr_jax.vision import Tower

Weights = dict[str, Any]

Layers = Weights | list[Weights]
"""Weights stacked along a first axis, or a list where a stack would be a needless copy."""

Sums = dict[str, Any]
"""Float32 sums of the gradients of the weights that learn, under those weights' names.

"layers" has a stack for each place in the period. The others have a leading axis for the shard of the tokens,
so that each device adds to its own and nothing is sent until the end.

JAX would give each microbatch a gradient of its own, as large as the model. Instead the sums pass through the
forward pass untouched. Given as their own cotangent, they come back with the microbatch's gradient added.
"""


class ScannedDecoder(struct.PyTreeNode):
    """A `Decoder` as the learner runs it. Make it once for many microbatches.

    A trip of the loop runs one period of layers. That is one layer, unless they are of two kinds.
    """

    ends: Weights  # "embedding", and "lm_head" unless it is tied
    final_norm: RMSNorm
    tower: Tower | None
    learning: list[Layers]  # for each place in the period
    frozen: list[Layers]
    graphs: tuple[nnx.GraphDef, ...] = struct.field(pytree_node=False)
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
        period = _period(model.config)
        learning_by_place = [learning[place::period] for place in range(period)]
        return cls(
            ends=placed({name: end[...] for name, end in ends.items() if end is not None}, whole=True),
            final_norm=model.final_norm,
            tower=model.tower,
            learning=[
                placed(_stacked(each), None) if is_copy else placed(each) for each in learning_by_place
            ],
            frozen=[placed(others[place::period]) for place in range(period)],
            graphs=tuple(nnx.graphdef(model.layers[place]) for place in range(period)),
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
        period = len(self.graphs)
        layers = jax.tree.map(
            lambda weight: jnp.zeros((self.config.num_layers // period, *weight.shape), jnp.float32),
            [params["layers"].get(place, {}) for place in range(period)],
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
        inputs: PassInputs,
        attend: Callable[[int | None, jax.Array, jax.Array, jax.Array], jax.Array],
        recur: Callable[[DeltaInputs], jax.Array],
        sums: Sums,
        *,
        remat: bool = False,
    ) -> tuple[jax.Array, Sums]:
        """As `Decoder.run`, but `attend` is pure, and gets the layer's window in place of its index.

        The backward pass keeps only the results of matmuls and attention. With `remat` it keeps only each
        layer's input. `sums` may be empty.
        """
        config, layout, sums = self.config, self.layout, dict(sums)
        period, by_shard = len(self.graphs), inputs.text_ids.reshape(layout.ways("tokens"), -1)
        by_shard = layout.constrain(by_shard, "tokens")

        rows = self.ends["embedding"][by_shard]
        if "embedding" in sums:
            rows, sums["embedding"] = _summing(_add_rows, rows, sums["embedding"], by_shard)
        x, tables = layer_inputs(config, rows.reshape(len(inputs.ids), -1), inputs)
        ropes, rope_of = _kinds([config.rope(index) for index in range(config.num_layers)])
        windows, window_of = _kinds(config.windows)
        rope_tables = _stacked([tables[rope] for rope in ropes])

        def run_layer(place: int, x: jax.Array, layer_sums: Weights, trip: jax.Array) -> tuple:
            x, index = layout.constrain(x, "tokens"), trip * period + place
            learning, others = layout.constrain_weights(
                (_layer(self.learning[place], trip), _layer(self.frozen[place], trip)), compute=True
            )
            if layer_sums:
                add = functools.partial(_add_layer, layout)
                learning, layer_sums = _summing(add, learning, layer_sums, trip)
            layer = nnx.merge(self.graphs[place], learning, others)
            exchanged, gate = layer.before_mixing(x, _layer(rope_tables, rope_of(index)))
            if layer.is_recurrent:
                mixed = recur(exchanged)
            else:
                by_window = [functools.partial(attend, window) for window in windows]
                mixed = jax.lax.switch(window_of(index), by_window, *exchanged)
            given = None if inputs.experts is None else inputs.experts[:, index].astype(jnp.int32)
            x, _ = layer.after_mixing(x, mixed, gate, given, Spread(layout))
            return layout.constrain(with_depth_features(x, inputs, index), "tokens"), layer_sums

        kept = jax.checkpoint_policies.save_only_these_names(CHOSEN, *([] if remat else [KEPT]))

        def run_period(carry: tuple[jax.Array, list[Weights]], trip: jax.Array) -> tuple[tuple, None]:
            x, by_place = carry[0], list(carry[1])
            for place in range(period):
                run = jax.checkpoint(functools.partial(run_layer, place), prevent_cse=False, policy=kept)
                x, by_place[place] = run(x, by_place[place], trip)
            return (x, by_place), None

        start = x, sums.get("layers", [{}] * period)
        (x, layer_sums), _ = jax.lax.scan(run_period, start, jnp.arange(config.num_layers // period))
        norms = jax.tree.map(lambda scale: jnp.tile(scale, (len(by_shard), 1)), self.final_norm)
        if "final_norm" in sums:
            graph, scales = nnx.split(norms)
            scales, sums["final_norm"] = _summing(_add, nnx.to_pure_dict(scales), sums["final_norm"], None)
            norms = nnx.merge(graph, scales)
        hidden = jax.vmap(RMSNorm.__call__)(norms, x.reshape(*by_shard.shape, -1)).reshape(x.shape)
        return hidden, sums | {"layers": layer_sums} if sums else sums


def unstacked(gradients: Weights) -> Weights:
    """In the weights' own shapes, which an optimiser needs if it works on matrices or goes by names."""
    stacks = gradients["layers"]
    layers = {
        trip * len(stacks) + place: jax.tree.map(operator.itemgetter(trip), stack)
        for trip in range(len(jax.tree.leaves(stacks)[0]))
        for place, stack in enumerate(stacks)
        if stack  # LoRA may adapt only one kind of layer
    }
    return gradients | {"layers": layers}


def _period(config: DecoderConfig) -> int:
    """The fewest layers after which their kinds repeat."""
    kinds = [config.is_recurrent(index) for index in range(config.num_layers)]
    return next(size for size in range(1, len(kinds) + 1) if kinds == kinds[:size] * (len(kinds) // size))


def _kinds(by_layer: Sequence[Any]) -> tuple[list[Any], Callable[[jax.Array], Any]]:
    """The distinct values, and a function from a layer's index to its place among them."""
    distinct = list(dict.fromkeys(by_layer))
    places = jnp.array([distinct.index(value) for value in by_layer])
    return distinct, lambda index: places[index] if len(distinct) > 1 else 0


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
