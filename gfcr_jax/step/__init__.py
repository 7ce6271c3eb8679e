"""The pure library: `Algorithm`, and the pieces of its step. It knows no config, file or signal."""

from gfcr_jax.step._algorithm import Algorithm, Application, learnable_chain, with_extra_arguments
from gfcr_jax.step._collector import Collector, Progress, Rollouts, Round, finish_groups, must_decode
from gfcr_jax.step._frozen import FrozenWeights, opened
from gfcr_jax.step._learner import AppliedRate, Extras
from gfcr_jax.step._lost_images import unless_failed
from gfcr_jax.step._mix import checked_weights
from gfcr_jax.step._policy import Lora, Params, Policy, load_fixed_policy, load_policy, split_model
from gfcr_jax.step._program import Program, Sampler, State
from gfcr_jax.step._settings import Rule, Settings, above, at_least, check_value, one_of
from gfcr_jax.step._setup import Setup
from gfcr_jax.step._target import Target

__all__ = ["Algorithm", "Settings"]
