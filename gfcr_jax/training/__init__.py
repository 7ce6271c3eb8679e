"""The application: it builds an `Algorithm` from a config, and trains or evaluates it."""

from gfcr_jax.training._evaluate import evaluate
from gfcr_jax.training._loop import train
from gfcr_jax.training._profiling_pass import profile
from gfcr_jax.training._stored import stored_rollouts

__all__ = ["evaluate", "profile", "stored_rollouts", "train"]
