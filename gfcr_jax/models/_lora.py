"""Adding and removing low-rank adapters."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._blocks.parts import Adapter, Linear
from gfcr_jax.models._decoder import Decoder

EXPERTS = "experts"


def add_lora(
    model: Decoder, *, rank: int, alpha: float, targets: Sequence[str] | None = None, seed: int = 0
) -> Decoder:
    """A model that shares the arrays of `model`, with adapters whose update starts at zero.

    Each targeted kernel `W` acts as `W + alpha / rank * A @ B`. `A` and `B` are `nnx.LoRAParam`, so
    `nnx.split(model, nnx.LoRAParam, ...)` separates what to train.

    Args:
        model: a model without adapters. It is left unchanged.
        rank: the inner size of `A @ B`.
        alpha: sets the scale of the update.
        targets: Hugging Face names of linear layers, such as "q_proj". By default, all of a layer's but its
            experts, which "experts" names.
        seed: seeds `A`. `B` starts at zero.
    """
    known = list(dict.fromkeys(name for _, name, _ in projections(model)))
    names = [targets] if isinstance(targets, str) else targets
    names = [name for name in known if name != EXPERTS] if names is None else list(names)
    unknown = [name for name in names if name not in known]
    if unknown or not names:
        problem = f"Unknown LoRA target {unknown[0]!r}" if unknown else "LoRA needs at least one target"
        raise UserError(f"{problem}. Choose from {', '.join(known)}.")
    require(isinstance(rank, int) and rank >= 1, f"The LoRA rank must be a positive integer, not {rank!r}.")
    require(alpha > 0, f"LoRA's alpha must be positive, not {alpha!r}; at zero nothing can be learned.")
    if any(linear.adapter is not None for _, _, linear in projections(model)):
        raise UserError("The model already has LoRA adapters. Drop them with `without_lora` first.")

    adapted = nnx.clone(model)
    rngs = nnx.Rngs(seed)
    for _, name, linear in projections(adapted):
        if name in names:
            (*experts, inputs, outputs), dtype = linear.kernel.shape, linear.kernel.dtype
            bound = inputs**-0.5  # PEFT's initial range, so that learning rates carry over
            a = jax.random.uniform(rngs.params(), (*experts, inputs, rank), dtype, -bound, bound)
            linear.adapter = Adapter(a, jnp.zeros((*experts, rank, outputs), dtype), float(alpha))
    return adapted


def without_lora(model: Decoder) -> Decoder:
    """The base model under the adapters, sharing its arrays. It works inside `jax.jit`."""
    base = nnx.clone(model)
    for _, _, linear in projections(base):
        linear.adapter = nnx.data(None)
    return base


def merged_kernel(kernel: np.ndarray, a: Any, b: Any, alpha: float) -> np.ndarray:
    """A kernel with its adapter added. On the host, as an accelerator may multiply less exactly."""
    return kernel + alpha / b.shape[-2] * (np.asarray(a, np.float32) @ np.asarray(b, np.float32))


def projections(model: Decoder) -> Iterator[tuple[int, str, Linear]]:
    """Every linear layer that LoRA can adapt, with its decoder layer's index and its name as a target."""
    for index, layer in enumerate(model.layers):
        yield from ((index, name, linear) for name, linear in layer.linears.items())
        if model.config.num_experts:
            yield from ((index, EXPERTS, linear) for linear in layer.experts.projections.values())
