"""The application: it builds an `Algorithm` from a config, and trains or evaluates it."""

from gfcr_jax.training._check import check, check_plan, gpu_target, tpu_target
from gfcr_jax.training._check_config import check_config
from gfcr_jax.training._compare import COMPARISON_PAGE, compare, compare_in, settings_of
from gfcr_jax.training._evaluate import evaluate
from gfcr_jax.training._job import Job, build
from gfcr_jax.training._loop import train, train_in
from gfcr_jax.training._method import resolve_recipe
from gfcr_jax.training._profiling_pass import profile
from gfcr_jax.training._sample import sample
from gfcr_jax.training._stored import stored_rollouts
