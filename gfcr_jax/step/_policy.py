"""A decoder split for training: float32 weights that learn, and weights that do not."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.typing import DTypeLike

from gfcr_jax import models
from gfcr_jax.models import ONE_DEVICE, Layout, place

Params = dict[str, Any]


class Policy(struct.PyTreeNode):
    """Everything about the model but its trainable weights. The step reads it and never changes it."""

    frozen: Params  # under LoRA the base weights, in the compute dtype; and any vision tower
    initial: Params | None  # the reference of a full fine-tune with KL
    graph: nnx.GraphDef = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False)
    others: dict[str, Any] = dataclasses.field(default_factory=dict)  # the chain's `models`, by name

    @property
    def learns(self) -> type[nnx.Param]:
        return nnx.LoRAParam if "layers" in self.frozen else nnx.Param

    def model(self, params: Params) -> models.Decoder:
        """The decoder with these trainable weights, in the compute dtype."""
        return nnx.merge(self.graph, _cast(params, self.dtype), self.frozen)

    def reference(self, params: Params) -> models.Decoder:
        """The model before training: under LoRA, simply the adapter switched off."""
        return models.without_lora(self.model(params)) if self.initial is None else self.model(self.initial)


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: list[str] | None


def sharded_copy(
    model: models.Decoder | models.StoredModel, layout: Layout, dtype: DTypeLike | None = None
) -> models.Decoder:
    """A new copy of the model in the layout's shards. Each tensor is cast to any `dtype` on the host."""

    def into_shards(name: str, tensor: np.ndarray) -> jax.Array:
        if dtype is not None:
            tensor = tensor.astype(dtype, copy=False)
        return place(tensor, layout.weight_sharding(name, tensor.shape))

    if isinstance(model, models.StoredModel):
        return model.load(into_shards)
    return jax.tree.map_with_path(lambda path, w: into_shards(jax.tree_util.keystr(path), np.array(w)), model)


def load_policy(
    model: models.Decoder | models.StoredModel, layout: Layout = ONE_DEVICE, **options: Any
) -> tuple[Policy, Params]:
    """`split_model` of a new copy of the model, in the layout's shards."""
    # Under LoRA it is frozen, so the devices need never hold it in float32.
    copy = sharded_copy(model, layout, options["dtype"] if options.get("lora") else None)
    policy, params = split_model(copy, **options)
    if options.get("lora"):  # the adapters were made here, on one device
        params = jax.tree.map(lambda weight: place(np.asarray(weight), layout.sharding()), params)
    return policy, params


def load_fixed_policy(model: models.StoredModel, layout: Layout, dtype: DTypeLike) -> Policy:
    """A policy with no trainable weights, to sample from."""
    graph, weights = nnx.split(sharded_copy(model, layout, dtype))
    return Policy(nnx.to_pure_dict(weights), None, graph, dtype)


def split_model(
    model: models.Decoder, *, dtype: DTypeLike, lora: Lora | None, seed: int = 0, keep_reference: bool = False
) -> tuple[Policy, Params]:
    """The policy, and its trainable weights in float32: the adapters if there are any, or else all."""
    graph, weights = nnx.split(model)
    has_adapters = bool(nnx.filter_state(weights, nnx.LoRAParam))
    trainable, frozen = nnx.split_state(weights, nnx.LoRAParam if has_adapters else nnx.Param, ...)
    if lora:
        # An adapter is drawn in its kernel's dtype, and must start the same whatever the base is stored in.
        shapes = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), weights)
        adapted = models.add_lora(
            nnx.merge(graph, shapes), rank=lora.rank, alpha=lora.alpha, targets=lora.targets, seed=seed
        )
        graph, trainable, frozen = nnx.graphdef(adapted), nnx.state(adapted, nnx.LoRAParam), weights
    params = _cast(nnx.to_pure_dict(trainable), jnp.float32)
    needs_copy = keep_reference and not (lora or has_adapters)
    # A copy, because the step donates the trainable weights.
    initial = jax.tree.map(lambda w: w.astype(dtype).copy(), params) if needs_copy else None
    return Policy(_cast(nnx.to_pure_dict(frozen), dtype), initial, graph, dtype), params


def _cast(params: Params, dtype: DTypeLike) -> Params:
    return jax.tree.map(lambda weight: weight.astype(dtype), params)
