"""`gfcr check`: validates a run and compiles its real step, with shapes in place of the weights."""

from gfcr_jax.training._check._absent import gpu_target, tpu_target
from gfcr_jax.training._check._step import check, check_plan

__all__ = ["check", "check_plan", "gpu_target", "tpu_target"]
