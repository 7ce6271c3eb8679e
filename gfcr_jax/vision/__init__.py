"""Frozen vision towers, and the way from a prompt's image tokens to their features."""

from gfcr_jax.vision._cache import FeatureCache
from gfcr_jax.vision._config import TowerConfig, tower_name, tower_shapes
from gfcr_jax.vision._config_json import parse_tower
from gfcr_jax.vision._images import Images
from gfcr_jax.vision._tower import Tower, TowerWeight

__all__: list[str] = []
