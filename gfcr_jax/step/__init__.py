"""The pure library: `Algorithm`, and the pieces of its step. It knows no config, file or signal."""

from gfcr_jax.step._collector import Collector, Progress, Rollouts, Round, finish_groups
from gfcr_jax.step._learner import AppliedRate, Learner
from gfcr_jax.step._logprobs import PackedForward
from gfcr_jax.step._mix import Mix, checked_weights
from gfcr_jax.step._policy import Lora, Params, Policy, load_policy, split_model
from gfcr_jax.step._program import Sampler, State, Trainer
from gfcr_jax.step._sample import describe

__all__ = [
    "AppliedRate",
    "Collector",
    "Learner",
    "Lora",
    "Mix",
    "PackedForward",
    "Params",
    "Policy",
    "Progress",
    "Rollouts",
    "Round",
    "Sampler",
    "State",
    "Trainer",
    "checked_weights",
    "describe",
    "finish_groups",
    "load_policy",
    "split_model",
]
