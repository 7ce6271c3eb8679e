"""The learner's forward pass: packed microbatches, through the model, to each token's log-prob."""

from gfcr_jax.step._forward._defaults import LearnerDefaults
from gfcr_jax.step._forward._logprobs import Microbatch, PackedForward, Tables
from gfcr_jax.step._forward._sizes import round_up
