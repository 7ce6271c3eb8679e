"""Rotary position embeddings, and the schemes that stretch them over a longer context."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.errors import UserError, require

_BLENDING = ("factor", "original_max_position_embeddings")
_SCALING_FIELDS = {
    "linear": ("factor",),
    "llama3": (*_BLENDING, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_BLENDING, "beta_fast", "beta_slow", "truncate", "attention_factor"),
}


def scaling_fields(rope_type: str) -> tuple[str, ...]:
    """The fields of `RopeScaling` that a scheme reads. Refuses an unknown scheme."""
    if rope_type not in _SCALING_FIELDS:
        raise UserError(
            f"RoPE type {rope_type!r} is not supported. "
            f"The supported types are default, {', '.join(_SCALING_FIELDS)}."
        )
    return _SCALING_FIELDS[rope_type]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Slows some or all RoPE frequencies by `factor`. Fields have their names in `config.json`.

    `linear` slows all of them. `llama3` and `yarn` count the turns that each frequency makes over the
    original context: those with few turns are slowed, those with many are kept, and the rest are blended.
    """

    rope_type: str
    factor: float
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0  # llama3: slowed below this many turns
    high_freq_factor: float = 4.0  # llama3: kept above this many turns
    beta_slow: float = 1.0  # yarn: slowed below this many turns
    beta_fast: float = 32.0  # yarn: kept above this many turns
    truncate: bool = True  # yarn: widen the blended range to whole frequency indices
    attention_factor: float | None = None  # yarn: multiplies queries and keys; None is 1 + 0.1 ln(factor)

    def __post_init__(self) -> None:
        scaling_fields(self.rope_type)
        require(self.factor > 0, f"The RoPE scaling factor must be positive, not {self.factor!r}.")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def rope_table(
    positions: jax.Array, head_size: int, theta: float, scaling: RopeScaling | None
) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines for `positions[N]`, each float32 [N, 1, head_size / 2]."""
    # In float32, as in training. Any difference in rounding here would grow with the position.
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    gain = 1.0
    if scaling is not None:
        slowed = _slowed_share(frequencies, theta, scaling)
        frequencies = frequencies * (1 - slowed) + frequencies / scaling.factor * slowed
        if scaling.rope_type == "yarn":
            gain = scaling.attention_factor or yarn_gain(scaling.factor)
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies.astype(np.float32)
    # XLA would compute these again for every head of every layer, and JAX 0.10 does so even past a barrier.
    # It cannot past a matrix product.
    table = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    table = jnp.matmul(table, np.eye(head_size, dtype=np.float32), precision="highest")
    cos, sin = jnp.split(gain * table, 2, axis=-1)
    return cos, sin


def rotate(x: jax.Array, table: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Rotates `x[N, H, Dh]` in float32. Feature `i` pairs with `i + Dh / 2`, as in Hugging Face weights."""
    cos, sin = table
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """YaRN's correction for the flatter attention of a context that is `factor` times longer."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _slowed_share(frequencies: np.ndarray, theta: float, scaling: RopeScaling) -> np.ndarray:
    """For each frequency, 0 if it is kept, 1 if it is divided by the factor, or a blend."""
    context = scaling.original_max_position_embeddings
    if scaling.rope_type == "linear":
        return np.ones_like(frequencies)
    if scaling.rope_type == "llama3":
        turns = context * frequencies / (2 * math.pi)
        return np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [1, 0])

    # YaRN blends linearly in the frequency's index rather than in its turns.
    count = len(frequencies)
    limits = scaling.beta_fast, scaling.beta_slow
    start, end = (count * math.log(context / (2 * math.pi * turns), theta) for turns in limits)
    if scaling.truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * count - 1)
    return np.clip((np.arange(count) - start) / (end - start or 1e-3), 0, 1)
