"""The library's own mix of the published methods."""

from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives, replay
from gfcr_jax.core import chain
from gfcr_jax.recipes._recipe import Recipe


def gfcr(config: ConfigDict) -> Recipe:
    """Screens each prompt with one rollout, trains on a right and a wrong answer, and replays the right one.

    Paper: This library's own design.
    """
    rollouts = chain(
        control.retire_solved(revisit=0.25),
        control.initial_size(1),
        replay.reuse_groups(0.5, max_age=30, max_reuses=4, capacity=config.replay.capacity),
        generate.april(4, round_size=2),  # most groups in flight have one rollout, and most are dropped
        filter.reward(config.reward),
        control.screen_promising(),
        control.drop_flat(),
        filter.mask_replayed_failures(),
        filter.best_and_worst(),
    )
    return Recipe(rollouts, objectives.tapered())
