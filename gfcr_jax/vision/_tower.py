"""A tower's weights, as a part of a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gfcr_jax.vision._config import TowerConfig, layer_shapes, tower_shapes
from gfcr_jax.vision._encoder import StackedTower


class TowerWeight(nnx.Variable):
    """A tensor of a tower. It is no `nnx.Param`, so nothing trains it."""


class Tower(nnx.Module):
    """A frozen vision tower with its merger, which `Images.features` runs.

    Args:
        read: Gives the tensor of each name in `tower_shapes(config)`. It is kept as it is.
    """

    def __init__(self, config: TowerConfig, read: Callable[[str], Any]):
        self.config = config
        # A list, since the rules that shard or adapt the decoder's weights go by names that these share.
        self.weights = nnx.List([TowerWeight(read(name)) for name in tower_shapes(config)])

    def tensors(self) -> dict[str, TowerWeight]:
        return dict(zip(tower_shapes(self.config), self.weights, strict=True))

    @property
    def dtype(self) -> jnp.dtype:
        """What it computes in."""
        return self.weights[0].dtype

    def stacked(self) -> StackedTower:
        """The weights as `encode` takes them. This copies those of the layers."""
        config = self.config
        left = {name: weight[...].astype(self.dtype) for name, weight in self.tensors().items()}
        prefixes = [f"{config.family.layers}.{index}." for index in range(config.num_layers)]
        layers: dict[str, jax.Array] = {
            name: jnp.stack([left.pop(prefix + name) for prefix in prefixes]) for name in layer_shapes(config)
        }
        return StackedTower(layers, left)
