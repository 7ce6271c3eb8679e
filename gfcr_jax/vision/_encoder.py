"""What a tower computes: from one piece's patches to its tokens' features."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.vision._attention import full_attention, window_attention
from gfcr_jax.vision._config import TowerConfig
from gfcr_jax.vision._patches import (
    bucketed_positions,
    interpolated_positions,
    patch_places,
    rotary_angles,
    window_ids,
)

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}

Tensors = dict[str, jax.Array]


class StackedTower(NamedTuple):
    """A tower's weights, ready for a loop over its layers."""

    layers: Tensors  # each [layers, ...], by its name within a layer
    others: Tensors


@functools.partial(jax.jit, static_argnums=0)
def encode(config: TowerConfig, weights: StackedTower, patches: jax.Array, grid: jax.Array) -> jax.Array:
    """`[tokens, config.width]` The features of a piece of `grid[2]` tokens, followed by those of padding.

    Args:
        patches: [tokens x patches a token, patch features], as `as_patches` gives them.
    """
    # Every caller must get the same bits. So nothing may fuse with the code around this, and the precision
    # does not follow the caller's.
    weights, patches, grid = jax.lax.optimization_barrier((weights, patches, grid))
    dtype = weights.others[f"{config.family.patch_embedding}.weight"].dtype
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        return jax.lax.optimization_barrier(_features(config, weights, patches.astype(dtype), grid))


def _features(config: TowerConfig, weights: StackedTower, patches: jax.Array, grid: jax.Array) -> jax.Array:
    family, others = config.family, weights.others
    places = patch_places(config, grid, len(patches))
    is_real = places[:, 0] < grid[0] * config.merge_size
    x = _linear(others, family.patch_embedding, patches)
    if family.position_table:
        table = others[f"{family.position_table}.weight"]
        if family.tiled:
            x += bucketed_positions(table, places)
        else:
            x += interpolated_positions(table, places, grid * config.merge_size)

    if config.window_size:
        windows = window_ids(config, grid, places, is_real)
        order = jnp.argsort(windows, stable=True)  # padding stays at the end, so `is_real` still holds
        x, taps = _run_layers(config, weights.layers, x[order], places[order], is_real, windows[order])
        x = x[jnp.argsort(order)]
    else:
        x, taps = _run_layers(config, weights.layers, x, places, is_real, None)

    tokens = len(x) // config.patches_per_token
    merged = _norm(config, others, family.merger_norm, x).reshape(tokens, -1)
    features = [_project(others, family.merger, merged)]
    for index, tap in enumerate(taps):
        norm, *linears = family.depth_merger(index)  # these norms come after merging
        features.append(_project(others, linears, _norm(config, others, norm, tap.reshape(tokens, -1))))
    return jnp.concatenate(features, axis=1)


def _run_layers(
    config: TowerConfig,
    layers: Tensors,
    x: jax.Array,
    places: jax.Array,
    is_real: jax.Array,
    windows: jax.Array | None,
) -> tuple[jax.Array, list[jax.Array]]:
    """The output of the last layer, and that of each of `config.depth_layers`."""
    angles = rotary_angles(config, places)[:, None, :] if config.rope_theta else None
    rope = None if angles is None else (jnp.cos(angles), jnp.sin(angles))
    everywhere = functools.partial(full_attention, is_real=is_real)

    def attend(index: jax.Array, *qkv: jax.Array) -> jax.Array:
        if windows is None:
            return everywhere(*qkv)
        assert config.window_size
        longest = min(len(x), config.window_size**2 * config.patches_per_token)
        in_windows = functools.partial(window_attention, windows=windows, longest=longest)
        is_full = (index == np.array(config.full_layers, np.int32)).any()
        return jax.lax.cond(is_full, everywhere, in_windows, *qkv)

    def step(
        carry: tuple[jax.Array, list[jax.Array]], layer: tuple[jax.Array, Tensors]
    ) -> tuple[tuple[jax.Array, list[jax.Array]], None]:
        (x, taps), (index, tensors) = carry, layer
        x = _layer(config, tensors, x, rope, functools.partial(attend, index))
        taps = [jnp.where(index == at, x, tap) for at, tap in zip(config.depth_layers, taps, strict=True)]
        return (x, taps), None

    start = x, [jnp.zeros_like(x)] * config.depth_features
    return jax.lax.scan(step, start, (jnp.arange(config.num_layers), layers))[0]


def _layer(
    config: TowerConfig,
    tensors: Tensors,
    x: jax.Array,
    rope: tuple[jax.Array, jax.Array] | None,
    attend: Callable[..., jax.Array],
) -> jax.Array:
    family = config.family
    normed = _norm(config, tensors, family.norms[0], x)
    projected = [_linear(tensors, name, normed) for name in family.qkv]
    if len(projected) == 1:
        projected = jnp.split(projected[0], 3, axis=1)
    q, k, v = (y.reshape(len(x), config.num_heads, config.head_size) for y in projected)
    q, k = (_rotate(y.astype(jnp.float32), rope) for y in (q, k))
    attended = attend((q * config.head_size**-0.5).astype(x.dtype), k.astype(x.dtype), v)
    x += _linear(tensors, family.attention_output, attended.reshape(x.shape))

    normed = _norm(config, tensors, family.norms[1], x)
    first, *gated = (_linear(tensors, name, normed) for name in family.mlp_inputs)
    inner = math.prod(gated, start=ACTIVATIONS[config.activation](first))
    return x + _linear(tensors, family.mlp_output, inner)


def _rotate(x: jax.Array, rope: tuple[jax.Array, jax.Array] | None) -> jax.Array:
    if rope is None:
        return x
    (cos, sin), (first, second) = rope, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _project(tensors: Tensors, names: Sequence[str], x: jax.Array) -> jax.Array:
    for name in names[:-1]:
        x = ACTIVATIONS["gelu"](_linear(tensors, name, x))
    return _linear(tensors, names[-1], x)


def _linear(tensors: Tensors, name: str, x: jax.Array) -> jax.Array:
    weight = tensors[f"{name}.weight"]
    # A convolution whose stride is its size is a linear layer on flattened patches.
    y = jnp.einsum("ni,oi->no", x, weight.reshape(len(weight), -1))
    return y + tensors[f"{name}.bias"] if f"{name}.bias" in tensors else y


def _norm(config: TowerConfig, tensors: Tensors, name: str, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    if not config.family.rms_norm:
        wide -= wide.mean(axis=-1, keepdims=True)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + config.norm_eps)
    return (unit * tensors[f"{name}.weight"] + tensors.get(f"{name}.bias", 0)).astype(x.dtype)
