"""The learner's forward pass: packed microbatches, through the model, to each token's log-prob."""

from gfcr_jax.step._forward._logprobs import Microbatch, PackedForward, Tables
from gfcr_jax.step._forward._memory import Memory
from gfcr_jax.step._forward._sizes import microbatch_sizes, power_of_two, round_up

__all__ = ["Memory", "Microbatch", "PackedForward", "Tables", "microbatch_sizes", "power_of_two", "round_up"]
