"""What every part of accelerator.py runs: a model's shape, and the lengths of prompts and responses."""

import dataclasses
import time

import jax
import numpy as np

from gfcr_jax.models import DecoderConfig

_QWEN3 = {"model_type": "qwen3", "tie_embeddings": True, "max_positions": 40_960, "rope_theta": 1e6}


@dataclasses.dataclass(frozen=True)
class Workload:
    model: DecoderConfig
    groups: int
    group_size: int
    prompt_tokens: int
    median: int
    limit: int
    matrix: int
    """The side of the square matrices that measure the device."""

    def lengths(self, *shape: int) -> np.ndarray:
        """Of responses: log-normal with a sigma of 0.9, and cut at the limit."""
        drawn = np.random.default_rng(0).lognormal(np.log(self.median), 0.9, shape)
        return np.clip(drawn, 1, self.limit).astype(np.int32)


FULL = Workload(
    DecoderConfig(  # Qwen3-1.7B's
        num_layers=28,
        hidden_size=2048,
        mlp_size=6144,
        num_heads=16,
        num_kv_heads=8,
        head_size=128,
        vocab_size=151_936,
        **_QWEN3,
    ),
    groups=32,
    group_size=8,
    prompt_tokens=140,
    median=500,
    limit=4096,
    matrix=8192,
)
TOY = Workload(
    DecoderConfig(
        num_layers=1,
        hidden_size=32,
        mlp_size=64,
        num_heads=2,
        num_kv_heads=1,
        head_size=16,
        vocab_size=2048,
        **_QWEN3,
    ),
    groups=2,
    group_size=4,
    prompt_tokens=9,
    median=12,
    limit=64,
    matrix=256,
)


def seconds(function, *arguments, calls: int = 10) -> float:
    """The mean time of a JAX function's calls, after one that compiles it."""
    jax.block_until_ready(function(*arguments))
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
