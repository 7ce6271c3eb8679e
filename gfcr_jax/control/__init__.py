"""Control: where the budget goes."""

from gfcr_jax.control._breadth import keep_breadth
from gfcr_jax.control._buckets import retire_solved, success_buckets
from gfcr_jax.control._category_bandit import category_bandit
from gfcr_jax.control._draw_by_variance import draw_by_variance
from gfcr_jax.control._drop_flat import drop_flat
from gfcr_jax.control._early_exit import stop_at_answer, stop_repetition, stop_when
from gfcr_jax.control._greso import greso
from gfcr_jax.control._group_size import grow_groups, initial_size, knapsack
from gfcr_jax.control._mopps import mopps
from gfcr_jax.control._predictor import predict_mixed
from gfcr_jax.control._prune import prune_branches
from gfcr_jax.control._sampling import prompt_budget, prompt_temperature, scheduled_budget, think_or_not
from gfcr_jax.control._screen import screen_mixed, screen_promising
from gfcr_jax.control._vade import vade
from gfcr_jax.control._variance import drop_low_variance, variance_bank

__all__ = [
    "category_bandit",
    "draw_by_variance",
    "drop_flat",
    "drop_low_variance",
    "greso",
    "grow_groups",
    "initial_size",
    "keep_breadth",
    "knapsack",
    "mopps",
    "predict_mixed",
    "prompt_budget",
    "prompt_temperature",
    "prune_branches",
    "retire_solved",
    "scheduled_budget",
    "screen_mixed",
    "screen_promising",
    "stop_at_answer",
    "stop_repetition",
    "stop_when",
    "success_buckets",
    "think_or_not",
    "vade",
    "variance_bank",
]
