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
    "longrope": (*_BLENDING, "short_factor", "long_factor", "attention_factor"),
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

    `longrope` has a factor for each frequency. Past the original context transformers changes to the long
    ones for every position, which no KV cache can follow. So such a model's context is the original one.
    """

    rope_type: str
    factor: float
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0  # llama3: slowed below this many turns
    high_freq_factor: float = 4.0  # llama3: kept above this many turns
    beta_slow: float = 1.0  # yarn: slowed below this many turns
    beta_fast: float = 32.0  # yarn: kept above this many turns
    truncate: bool = True  # yarn: widen the blended range to whole frequency indices
    attention_factor: float | None = None  # multiplies queries and keys; None derives it from `factor`
    short_factor: tuple[float, ...] = ()  # longrope
    long_factor: tuple[float, ...] = ()  # longrope: only written back

    def __post_init__(self) -> None:
        scaling_fields(self.rope_type)
        require(self.factor > 0, f"The RoPE scaling factor must be positive, not {self.factor!r}.")

    @property
    def gain(self) -> float:
        if self.rope_type == "yarn":
            return self.attention_factor or yarn_gain(self.factor)
        if self.rope_type == "longrope":
            stretch = math.log(max(self.factor, 1), self.original_max_position_embeddings)
            return self.attention_factor or math.sqrt(1 + stretch)
        return 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """How one layer rotates its queries and keys."""

    size: int  # the leading features of a head that turn
    theta: float
    scaling: RopeScaling | None = None
    is_off: bool = False
    sections: tuple[int, ...] = ()  # how many frequencies follow time, height and width
    interleaved: bool = False

    @property
    def axes(self) -> np.ndarray:
        """[size / 2] Which of a token's three positions each frequency follows."""
        if not self.interleaved:
            return np.repeat(np.arange(3), self.sections)
        turn, axis = np.divmod(np.arange(self.size // 2), 3)
        return axis * (turn < np.array(self.sections)[axis])


@functools.partial(jax.jit, static_argnums=1)
def rope_table(positions: jax.Array, rope: Rope) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines for `positions`, [N] or [N, 3]. Each is float32 [N, 1, rope.size / 2]."""
    # In float32, as in training. Any difference in rounding here would grow with the position.
    frequencies = 1 / np.float32(rope.theta) ** (np.arange(0, rope.size, 2, dtype=np.float32) / rope.size)
    gain, scaling = 1.0, rope.scaling
    if rope.is_off:
        frequencies = np.zeros_like(frequencies)
    elif scaling is not None and scaling.rope_type == "longrope":
        gain, frequencies = scaling.gain, frequencies / np.array(scaling.short_factor, np.float32)
    elif scaling is not None:
        gain, slowed = scaling.gain, _slowed_share(frequencies, rope.theta, scaling)
        frequencies = frequencies * (1 - slowed) + frequencies / scaling.factor * slowed
    by_frequency = positions[:, None] if positions.ndim == 1 else positions[:, rope.axes]
    angles = by_frequency.astype(jnp.float32)[:, None] * frequencies.astype(np.float32)
    # XLA would compute these again for every head of every layer, and JAX 0.10 does so even past a barrier.
    # It cannot past a matrix product.
    table = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    table = jnp.matmul(table, np.eye(rope.size, dtype=np.float32), precision="highest")
    cos, sin = jnp.split(gain * table, 2, axis=-1)
    return cos, sin


def rotate(x: jax.Array, table: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Rotates `x[N, H, Dh]` in float32. Feature `i` pairs with `i + size / 2`, as in Hugging Face weights."""
    (cos, sin), half = table, table[0].shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*turned, rest] if rest.size else turned, axis=-1)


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
